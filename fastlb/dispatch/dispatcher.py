"""Turning tickets into leases."""

import asyncio
import logging
from math import inf
from time import monotonic
from typing import Final

from ..fleet.fleet import Fleet
from ..fleet.reasons import Reason
from ..fleet.worker import Worker
from ..policies.cache_aware.work import Rates
from ..protocol.request import NO_NEEDS, Body, RequestInfo
from ..roles import Role
from ..telemetry.counters import Counters
from .backlog import Backlog
from .direct_aborts import DirectAborts
from .dry_workers import DryWorkers
from .failures import EXPIRED, Failure
from .gossip import Gossip
from .labels import LabelCheck
from .lease import Books, Lease
from .load_polls import LoadPolls
from .matcher import Matcher
from .moves import Moves
from .placement import check_salt, role_for, splits
from .queue import Line, Queue, Wait, wait_of
from .rescue import Rescue
from .scheduler import TICK_SECS, urgency_at
from .shares import Share
from .signal import Signal
from .ticket import Demand, Ticket
from .tokenizer import WorkerTokenizer

log: Final = logging.getLogger("fastlb.dispatch")

_AT_ONCE: Final = 64  # More grants in one pass of the loop would delay the running streams.


class Dispatcher:
    """Has one model's tickets, from `submit` until `release`. It is all that the relay sees of the fleet.

    A ticket is in `queue`, or has one lease in `leases`, or neither. `submit` asks the matcher, and grants a lease in
    the same call when it can, so an idle router pays nothing. A ticket that must wait is submitted again:

        "hold"     by `_serve`, after a change in the fleet or the end of a sibling sample; and by `search_ended`
        "turn"     by `_serve`, when the scheduler says it is due: after a prefill's end, or at a time that it names
        "memory"   by `_serve`, when a cache has room after a turn's end or at the sweep; and by `_expire`
        "capacity" by `_serve`, when a worker that decodes has room after a request's end or a reading of its loads
        "backoff"  by `_expire`
    """

    def __init__(self, fleet: Fleet, counters: Counters) -> None:
        self.model, self.counters = fleet.name, counters
        self.queue: Queue[Ticket] = Queue(self._expire)
        self.leases: dict[Lease, Ticket] = {}  # The oldest comes first.
        self.changes = Signal()  # This fires when the fleet changes, a claim is released or a ticket is withdrawn.
        self.labels = LabelCheck(fleet)
        self._moves = Moves(fleet, self.leases)
        self.rescue = Rescue(fleet, self.leases, self._moves)
        self.matcher = Matcher(
            fleet, self.queue, self.rescue, Books(fleet.outliers, counters, self.changes), self._wake
        )
        self.scheduler = self.matcher.scheduler
        self.gossip = Gossip(fleet, self.matcher)
        self.direct_aborts = DirectAborts(fleet, self.queue, self.matcher, self.leases, self.gossip)
        self.backlog = Backlog(fleet, self.matcher.choosers, self.scheduler, self.queue, self.leases, monotonic())
        self._dry_workers = DryWorkers(fleet, self.scheduler)
        self._load_polls = LoadPolls(fleet, self.queue, self.matcher.capacities, self._wake)
        self._rates = Rates()
        self._fleet, self._args = fleet, fleet.args
        self._disaggregated = fleet.is_disaggregated
        self._is_waking = self._fleet_has_changed = self._sample_has_ended = False
        self._unheld: list[Ticket] = []  # These held tickets are yet to be tried after a change, from the last one on.
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        fleet.watch(self)

    def demand(
        self, info: RequestInfo, body: Body, handler: str, routing_key: bytes | None, authorization: bytes, share: Share
    ) -> Demand:
        """Raises HttpError if this fleet has no kind of worker for the request."""
        role: Role | None = None if self._disaggregated else "regular"
        if info.needs is not NO_NEEDS and info.needs.salted_since:
            check_salt(self._fleet.lineup, info.needs)
        if self._disaggregated and (info.needs is not NO_NEEDS or info.samples > 1 or handler != "pair"):
            role = role_for(self._fleet.lineup, info.needs, handler)
        split = info.samples > 1 and splits(self._fleet.lineup, info.needs, role)
        return Demand(self._fleet, info, body, role, split, routing_key, authorization, share, self._rates)

    def demand_of(self, url: str, info: RequestInfo, body: Body, share: Share) -> Demand:
        """An admin's request for one member, which passes all limits, holds and fences."""
        worker = self._fleet.workers[url]
        return Demand(self._fleet, info, body, worker.role, False, None, b"", share, self._rates, worker.endpoints[0])

    def urgency_of(self, demand: Demand) -> int:
        """The place that the engines would give a request's `priority`, lowest first."""
        lineup = self._fleet.lineup
        targets = lineup.prefill or lineup.alone["regular"]
        return urgency_at(targets[0], demand.priority) if targets else 0

    def tokenizer_for(self, demand: Demand, lease: Lease) -> WorkerTokenizer:
        return WorkerTokenizer(self._fleet, lease.main, demand.authorization)

    # A ticket's life

    def enter(self, ticket: Ticket) -> None:
        """Submit a new ticket. A tenant that asks for little goes before the others that wait in its class."""
        share, work = ticket.share, ticket.demand.work
        if work and self.queue.places:
            own = self.queue.count_of(share)
            if self.queue.of_class[share.class_] > own and share.is_light(own, work):
                ticket.give_rank(2 * share.class_)
        self.submit(ticket)

    def submit(self, ticket: Ticket) -> None:
        verdict = self.matcher.match(ticket)
        if isinstance(verdict, Lease):
            self.queue.remove(ticket)
            self.scheduler.withdraw(ticket)
            self.leases[verdict] = ticket
            if ticket.demand.split:
                ticket.demand.begin_sample(verdict, is_retry=ticket.retries is not None)
            if ticket.demand.work:
                ticket.demand.charge(ticket.rank)
            ticket.on_granted(verdict)
        elif isinstance(verdict, Failure):
            self.retry(ticket, None, verdict)
        else:
            self._wait(ticket, verdict, self._args.hold_timeout_secs)

    def retry(self, ticket: Ticket, lease: Lease | None, failure: Failure) -> None:
        """Submit a ticket again after its back-off, or deny it with this failure."""
        culprit_is_new = lease is not None and ticket.blame(lease, failure, may_retry=True)
        seconds = ticket.history().next_wait(failure.kind, culprit_is_new)
        if seconds is None:
            self._unqueue(ticket)
            ticket.on_denied(failure)
        else:
            log.debug("Retrying in %.3f s after: %r", seconds, failure.message)
            self.counters.count_retry(failure.kind.name)
            self._wait(ticket, "backoff", seconds)

    def withdraw(self, ticket: Ticket) -> None:
        self._unqueue(ticket)
        self.changes.fire()

    def release(self, lease: Lease, served: bool) -> None:
        ticket = self.leases.pop(lease)
        demand = ticket.demand
        if lease.prefill is not None:
            lease.prefill.release(served)
        lease.main.release(served)
        self.direct_aborts.released(lease, served)
        if served:
            demand.learn(lease)
        self.matcher.released(ticket, lease)
        self._wake()
        if demand.split:
            demand.end_sample(lease, keeps_weights=served and demand.has_output)
            if self.queue.has("hold"):  # A sibling may wait to learn which weights it needs.
                self._sample_has_ended = True
                self._wake()

    # Waiting

    def _wait(self, ticket: Ticket, line: Line, seconds: float) -> None:
        """`seconds` is the limit of a hold or a back-off."""
        wait = wait_of(line)
        if wait == "turn":
            self.queue.put(ticket, line)
            self._wake()  # This sets the timer for the ticket's turn.
        elif wait == "memory":
            ticket.begin_memory_wait()
            self.queue.put(ticket, line, ticket.patience + 0.003)
        elif wait == "capacity":
            self.queue.put(ticket, line)
            self._load_polls.start()
            self._wake()  # It may be ahead of those for whom there is no room.
        else:
            self.matcher.leave(ticket)
            self.queue.put(ticket, line, seconds)

    def _unqueue(self, ticket: Ticket) -> None:
        self.queue.remove(ticket)
        self.matcher.leave(ticket)

    def _wake(self) -> None:
        """Callers may be in the middle of a change, so the queue is served only when they have returned."""
        if not self._is_waking and (self.queue.places or self._fleet_has_changed or self._unheld):
            self._is_waking = True
            asyncio.get_running_loop().call_soon(self._serve)

    def _serve(self) -> None:
        has_changed, sample_has_ended, gate = self._fleet_has_changed, self._sample_has_ended, self._fleet.gate
        self._is_waking = self._fleet_has_changed = self._sample_has_ended = False
        if has_changed:
            self.rescue.evict_from_fenced(self._fleet.unpaused)
        if (has_changed or sample_has_ended) and self.queue.places and (not gate.reasons or gate.is_only_draining):
            self.matcher.offer(self._fleet.lineup)
            self._unheld = self.queue.in_line("hold")[::-1]
        if self._unheld:
            self._submit_unheld()
        for _ in range(_AT_ONCE):
            if (ticket := self.matcher.due()) is None:
                self._wake_at(self.scheduler.wake_at)
                return
            self.submit(ticket)
        self._wake()

    def _submit_unheld(self) -> None:
        """A drain looks only once for the samples that must go before it, so behind a closed gate all are tried now."""
        for _ in range(len(self._unheld) if self._fleet.gate.reasons else min(len(self._unheld), 4 * _AT_ONCE)):
            ticket = self._unheld.pop()
            place = self.queue.places.get(ticket)
            if place is not None and place.wait == "hold":  # It may have ended, or been submitted, in the meantime.
                self.submit(ticket)
        if self._unheld:
            self._wake()

    def _wake_at(self, at: float) -> None:
        if at < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = at
            self._timer = asyncio.get_running_loop().call_later(max(at - monotonic(), TICK_SECS), self._time_is_up)

    def _time_is_up(self) -> None:
        self._timer, self._timer_at = None, inf
        self._wake()

    def _expire(self, ticket: Ticket, wait: Wait) -> None:
        if wait != "hold":
            self.queue.remove(ticket)
            self.submit(ticket)
            return
        gate, lineup, role = self._fleet.gate, self._fleet.lineup, ticket.demand.role
        # A pause that the router did not relay may last as long as it would on one server.
        is_paused = not gate.reasons and any(Reason.PAUSED in each.reasons for each in lineup.needed(role))
        if (left := self._args.hold_timeout_secs - (0 if is_paused else gate.stalled_secs)) > 0.001:
            self.queue.expire_after(ticket, left)
        else:
            why = f", and {gate.why}." if gate.reasons else f". {lineup.shortage(role)}"
            self.retry(ticket, None, Failure(EXPIRED, 503, f"The request was held for --hold-timeout-secs{why}"))

    def has_waiting_samples(self) -> bool:
        """Whether a request that has begun has more samples to come, which need the present weights."""
        return any(each.has_begun and place.wait != "hold" for each, place in self.queue.places.items())

    # From the fleet and the router

    def fleet_changed(self) -> None:
        self._disaggregated = self._fleet.is_disaggregated
        self.matcher.fleet_changed()
        self.changes.fire()
        self._fleet_has_changed = True
        self._wake()

    def search_ended(self, name: str) -> None:
        for ticket in self.queue.in_line("hold"):
            if ticket.demand.info.needs.affinity == name and ticket in self.queue.places:
                self.submit(ticket)

    def cache_lost(self, worker: Worker) -> None:
        for endpoint in worker.endpoints:
            self.matcher.choosers[worker.role].forget(endpoint.target)
        if worker.role != "decode":
            self.matcher.memories[worker.role].flush(worker)

    def sweep(self, now: float) -> None:
        self.rescue.sweep(now)
        self._moves.sweep(now)
        self.backlog.sweep(now)
        self.direct_aborts.sweep(now)
        self._dry_workers.sweep(now)
        self.matcher.sweep(now)
        self.queue.promote_starved(self.leases.values(), now)
        self._wake()

    async def close(self) -> None:
        await self.labels.close()
        await self._dry_workers.close()
        await self._load_polls.close()
