"""Turning tickets into leases."""

import asyncio
import logging
from time import monotonic
from typing import Final

from ..fleet.health.evidence import SHAKY
from ..fleet.lineup import Candidate, Lineup, Standing
from ..fleet.reasons import FAIL, WAIT, Reason
from ..fleet.registry import Fleet
from ..fleet.worker import Endpoint, Worker
from ..front.admission import Admission
from ..protocol.request import NO_NEEDS, Body, RequestInfo
from ..roles import Role
from ..telemetry.counters import Counters
from .backlog import Backlog
from .choice import Choice
from .chooser import PrefillChooser
from .direct_aborts import DirectAborts
from .dry_workers import DryWorkers
from .failures import ERROR, EVICTED, EXPIRED, LOST, NO_WORKER, REJECTED, STALE, TRANSFER, Failure
from .gossip import Gossip
from .labels import LabelCheck
from .lease import Books, Claim, Lease
from .placement import capable, role_for
from .queue import Queue
from .rescue import Rescue
from .rooms import Rooms
from .signal import Signal
from .ticket import Demand, Ticket, Wait
from .turns import Turns

log: Final = logging.getLogger("fastlb.dispatch")

_MAX_DEATHS: Final = 2


class Dispatcher:
    """Decides which workers a ticket gets, and when. It is all that the relay sees of the fleet.

    `submit` grants a lease in the same call when it can, so an idle router pays nothing. Otherwise the ticket waits in
    the one queue, and is submitted again when its reason may have passed. A ticket is in the queue, or holds one lease,
    or neither. Every lease in `leases` comes back through `release`.
    """

    def __init__(self, fleet: Fleet, counters: Counters) -> None:
        args = fleet.args
        self.leases: dict[Lease, Ticket] = {}  # The oldest comes first.
        self.queue = Queue(self._expire, self._leave_turns)
        self.changes = Signal()  # This fires when the fleet changes or a claim is released.
        self.labels = LabelCheck(fleet)
        is_limited = args.max_concurrent_requests > 0 or args.rate_limit_tokens_per_second
        self.admission = Admission(args) if is_limited else None
        self._prefill = PrefillChooser(args, counters, self._wake_turns)
        self._books = Books(fleet.outliers, self.changes)
        self.choice = Choice(args, self._prefill, self._books)
        choosers, scheduler = self.choice.choosers, self._prefill.scheduler
        placers = {role: chooser.placer for role, chooser in choosers.items() if chooser.placer is not None}
        self.gossip = Gossip(fleet, placers, self._wake_turns)
        self.turns = None if scheduler is None else Turns(scheduler, self.submit)
        self._direct_aborts = None if self.turns is None else DirectAborts(fleet, self.turns, self.leases, self.gossip)
        self._dry_workers = DryWorkers(fleet, scheduler)
        self._backlog = Backlog(fleet, choosers, scheduler, monotonic())
        self._fleet, self._args, self._counters = fleet, args, counters
        self._disaggregated = args.pd_disaggregation
        self._rooms = Rooms(pins_every_request=bool(args.dp_aware))
        self._rescue = Rescue(fleet, self.leases)
        self._open_lineup: Lineup | None = None  # This is set only while the gate is open and nothing has changed.
        self._may_have_fenced = False
        self._wake: asyncio.Handle | None = None
        self._token_timer: asyncio.Handle | None = None
        fleet.watch(self)

    # A request's arrival and end

    def demand(
        self, info: RequestInfo, body: Body, handler: str, routing_key: bytes | None, authorization: bytes
    ) -> Demand:
        """Raises HttpError if this fleet has no kind of worker for the request."""
        role: Role | None = None if self._disaggregated else "regular"
        if self._disaggregated and (info.needs is not NO_NEEDS or info.samples > 1 or handler != "pair"):
            role = role_for(self._fleet.lineup, info.needs, handler)
        split = info.samples > 1 and (role is None or (self._has_grpc(role) and not info.needs.plain_only))
        return Demand(info, body, role, split, routing_key, authorization)

    def demand_of(self, url: str, info: RequestInfo, body: Body) -> Demand:
        """An admin's request for one member, which passes all limits, holds and fences."""
        worker = self._fleet.workers[url]
        return Demand(info, body, worker.role, False, None, b"", worker.endpoints[0])

    def _has_grpc(self, role: Role) -> bool:
        """The gRPC bridge takes one sample at a time, as a pair does."""
        return any(worker.address.scheme == "grpc" for worker in self._fleet.lineup.workers(role))

    def leave(self, demand: Demand) -> None:
        if self.admission is not None:
            self.admission.leave(demand)
            if self.admission.queued:
                self._wake_soon()

    def pin(self, name: str, lease: Lease) -> None:
        """Later requests that name this stored answer go to the worker that made it."""
        self._fleet.pin(name, lease.main.endpoint)

    # From a ticket to a lease

    def submit(self, ticket: Ticket) -> None:
        demand = ticket.demand
        if demand.named is not None:
            self._grant_to(ticket, demand.named)
            return
        if self.admission is not None and not self._admit(ticket, self.admission):
            return
        lineup = self._open_lineup
        if lineup is None:
            gate = self._fleet.gate
            if gate.reasons and not (demand.weights is not None and gate.is_only_draining):
                self._hold(ticket)
                return
            lineup = self._fleet.lineup
            self._open_lineup = None if gate.reasons else lineup
            self._prefill.offer(lineup.prefill)
        if lineup.needs_auth and self._fleet.probe_with_client_key(demand.authorization):
            self._hold(ticket)
        elif len(demand.lost_on) >= _MAX_DEATHS and not self._may_go_on(ticket):
            return
        elif demand.info.needs.affinity and (endpoint := self._fleet.pinned(demand.info.needs.affinity)):
            self._grant_pinned(ticket, endpoint)
        elif demand.info.needs.affinity and self._fleet.seek(demand.info.needs.affinity, demand.authorization):
            self._hold(ticket)
        else:
            self._choose(ticket, self._usable(lineup, demand) if demand.info.needs is not NO_NEEDS else lineup)

    def withdraw(self, ticket: Ticket) -> None:
        self.queue.remove(ticket)
        self.changes.fire()

    def _admit(self, ticket: Ticket, admission: Admission) -> bool:
        if admission.admit(ticket.demand):
            return True
        if admission.enqueue(ticket.demand):
            self.queue.put(ticket, "queue", self._args.queue_timeout_secs)
            if self._token_timer is None and (secs := admission.secs_until_token()) is not None:
                self._token_timer = asyncio.get_running_loop().call_later(secs, self._token_is_due)
        else:
            self._deny(ticket, Failure(REJECTED, 429, "The router is at its limit, and its queue is full."))
        return False

    def _may_go_on(self, ticket: Ticket) -> bool:
        """A request may be what kills its workers. Whether they died is known once they have been read again."""
        lost_on = ticket.demand.lost_on
        deaths = sum([worker.process is not process or not worker.is_up for worker, process in lost_on])
        if deaths >= _MAX_DEATHS:
            message = "Two workers died while they had this request, so it is not sent to another."
            self._deny(ticket, Failure(REJECTED, 502, message))
        elif any(Reason.RECHECKING in worker.reasons and worker.url in self._fleet.workers for worker, _ in lost_on):
            self._hold(ticket)
        else:
            return True
        return False

    def _usable(self, lineup: Lineup, demand: Demand) -> Lineup:
        able = capable(lineup, demand.info.needs)
        # If no worker of the role has the adapter, one of them says so in its own words.
        return lineup if demand.role is not None and not able.workers(demand.role) else able

    def _choose(self, ticket: Ticket, lineup: Lineup) -> None:
        demand = ticket.demand
        role, everyone = demand.role, lineup
        if demand.weights is not None:
            self._follow_weights(demand)
            lineup = self._with_weights(lineup, demand.weights)
        paired = role is None and lineup.paired
        if not (lineup.prefill if paired else lineup.alone[role or "regular"]):
            self._lack(ticket, lineup, everyone)
            return
        if self._books.outliers.unasked and demand.info.stream and ticket.retries is None:
            lineup = self._rescue.narrowed(lineup, demand, paired)
        turns = self.turns
        if not paired and role != "prefill":  # The pairs for which it waited may be gone.
            self.queue.remove(ticket)
        prompt = turns.prompts[ticket] if turns is not None and ticket in turns.prompts else demand.prompt()
        prefill: Claim | None = None
        main: Claim | None = None
        try:
            if not paired:
                main = self.choice.alone(role or "regular", lineup, prompt, ticket.retries)
            elif (pair := self.choice.pair(lineup, prompt, ticket.retries)) is not None:
                prefill, main = pair
        except Exception:
            log.exception("The policy could not choose a worker")
            self._deny(ticket, Failure(REJECTED, 500, "The router could not choose a worker; its log says why."))
            return
        if main is not None:
            self._grant(ticket, prefill, main)
        elif turns is not None:
            self.queue.put(ticket, "turn", 0)
            turns.hold(ticket, prompt)

    def _grant_pinned(self, ticket: Ticket, endpoint: Endpoint) -> None:
        standing = self._fleet.standing(endpoint.worker)
        if not FAIL.isdisjoint(standing.reasons):
            endpoint.worker.wanted.set()
            self.retry(ticket, None, Failure(NO_WORKER, 503, f"The worker that holds it cannot serve: {standing.why}."))
        elif not WAIT.isdisjoint(standing.reasons):
            self._hold(ticket)
        else:
            self._grant_to(ticket, endpoint)

    def _grant_to(self, ticket: Ticket, endpoint: Endpoint) -> None:
        candidate = Candidate(endpoint, self._fleet.standing(endpoint.worker), ())
        self._grant(ticket, None, Claim(candidate, None, ticket.demand.prompt(), self._books))

    def _grant(self, ticket: Ticket, prefill: Claim | None, main: Claim) -> None:
        demand = ticket.demand
        if prefill is None:
            lease = Lease(None, main, b"", self._rooms.edits_alone(demand.info, main.endpoint), False)
        else:
            to_prefill, to_decode = self._rooms.edits(demand.info, prefill.endpoint, main.endpoint)
            lease = Lease(prefill, main, to_prefill, to_decode, self.queue.waits.get(ticket) == "turn")
        if demand.split:
            demand.use_weights(self._weights_of(main.standing), lease)
        self.queue.remove(ticket)
        self.leases[lease] = ticket
        ticket.on_granted(lease)

    def _follow_weights(self, demand: Demand) -> None:
        """A trainer may update the workers under a sample that runs. As on one server, its siblings follow it."""
        for lease in demand.running:
            standing = self._fleet.standing(lease.main.worker)
            if lease.main.worker.process is lease.main.process and not standing.is_fenced:
                demand.follow_weights(self._weights_of(standing))
                return

    def has_waiting_samples(self) -> bool:
        """Whether a request that has begun has more samples to come, which need the present weights."""
        return any(each.demand.weights is not None and wait != "hold" for each, wait in self.queue.waits.items())

    def _with_weights(self, lineup: Lineup, weights: object) -> Lineup:
        return lineup.only(weights, lambda standing: self._weights_of(standing) == weights)

    def _weights_of(self, standing: Standing) -> object:
        """The count tells updates apart that kept the label."""
        return standing.weights, self._fleet.ledger.updates

    def _lack(self, ticket: Ticket, lineup: Lineup, everyone: Lineup) -> None:
        demand = ticket.demand
        for standing in everyone.needed(demand.role):  # What is known of them may be seconds old.
            if ticket not in self.queue.lines["hold"] and standing.reasons:
                standing.worker.wanted.set()
        weights_are_gone = lineup is not everyone and not lineup.expects(demand.role)
        if weights_are_gone and demand.has_output:
            self._deny(ticket, Failure(REJECTED, 503, "The weights changed before a failed sample could be retried."))
        elif weights_are_gone or lineup.expects(demand.role):
            self._hold(ticket)
        else:
            self.retry(ticket, None, Failure(NO_WORKER, 503, lineup.shortage(demand.role)))

    def _hold(self, ticket: Ticket) -> None:
        self.queue.put(ticket, "hold", self._args.hold_timeout_secs)

    def _deny(self, ticket: Ticket, failure: Failure) -> None:
        self.queue.remove(ticket)
        ticket.on_denied(failure)

    # A lease's end

    def accept(self, ticket: Ticket, lease: Lease, served: bool) -> None:
        """The ticket's output goes to the client, so it will not be tried again. It may be a refusal."""
        if ticket.retries is not None and served:
            ticket.retries.served([claim.worker for claim in lease.claims])
        if ticket.demand.split:
            self._follow_weights(ticket.demand)
            ticket.demand.keep_weights()

    def release(self, lease: Lease, served: bool) -> None:
        demand = self.leases.pop(lease).demand
        if lease.prefill is not None:
            lease.prefill.release(served)
        lease.main.release(served)
        if self._direct_aborts is not None:
            self._direct_aborts.released(lease, served)
        if demand.split:
            demand.end_sample(lease, keeps_weights=served and demand.has_output)
            if self.queue.waits:  # Another sample may wait to learn which weights it needs.
                self._wake_soon()

    def retry(self, ticket: Ticket, lease: Lease | None, failure: Failure) -> None:
        """Submit a ticket again after its back-off, or deny it with this failure."""
        culprit_is_new = lease is not None and self._note(ticket, lease, failure, may_retry=True)
        wait = ticket.history(self._fleet).next_wait(failure.kind, culprit_is_new)
        if wait is None:
            self._deny(ticket, failure)
        else:
            log.debug("Retrying in %.3f s after: %r", wait, failure.message)
            self._counters.count_retry(failure.kind.name)
            self.queue.put(ticket, "backoff", wait)

    def blame(self, ticket: Ticket, lease: Lease, failure: Failure) -> None:
        """Judge a failure that leads to no retry."""
        self._note(ticket, lease, failure, may_retry=False)

    def _note(self, ticket: Ticket, lease: Lease, failure: Failure, may_retry: bool) -> bool:
        culprit, partner = lease.sides(failure.role)
        demand = ticket.demand
        if failure.kind in (LOST, STALE, ERROR, TRANSFER):
            demand.note_loss(culprit.worker, culprit.process)
            if len(demand.lost_on) >= _MAX_DEATHS and failure.kind in (LOST, STALE):
                culprit.worker.recheck()
        return ticket.history(self._fleet).note(failure, culprit, partner, may_retry)

    def contests(self, ticket: Ticket, claim: Claim) -> bool:
        """Whether a refusal should be put to another worker, because this one has served nothing lately."""
        demand = ticket.demand
        if demand.named is not None or demand.info.needs.affinity or not self._args.retries_enabled:
            return False
        if claim.worker.legs.setbacks + 1 < SHAKY or (ticket.retries is not None and ticket.retries.contested):
            return False
        return bool(self._usable(self._fleet.lineup, demand).peers(claim.worker))

    def heard_abort(self, ticket: Ticket, lease: Lease) -> None:
        """A worker has ended this lease for an abort that did not come through the router."""
        if self._direct_aborts is not None:
            self._direct_aborts.hear(ticket, lease, monotonic())

    # Waking tickets

    def _wake_turns(self) -> None:
        if self.turns is not None:
            self.turns.wake()

    def _leave_turns(self, ticket: Ticket) -> None:
        if self.turns is not None:
            self.turns.leave(ticket)

    def fleet_changed(self) -> None:
        self._open_lineup, self._may_have_fenced = None, True
        self.changes.fire()
        self._wake_soon()

    def cache_lost(self, worker: Worker) -> None:
        for endpoint in worker.endpoints:
            self.choice.choosers[worker.role].forget(endpoint.target)

    def _wake_soon(self) -> None:
        if self._wake is None:
            self._wake = asyncio.get_running_loop().call_soon(self._serve_queue)

    def _token_is_due(self) -> None:
        self._token_timer = None
        self._wake_soon()

    def _serve_queue(self) -> None:
        self._wake = None
        if self._may_have_fenced:
            self._may_have_fenced = False
            # A worker that the router has paused may catch up before it continues.
            gate = self._fleet.gate
            self.evict_from_fenced([each for each in self._fleet.running if not gate.has_paused(each.suspended)])
        held, queued = self.queue.lines["hold"], self.queue.lines["queue"]
        if not self._fleet.gate.reasons or self._fleet.gate.is_only_draining:
            if self._open_lineup is None and self.turns is not None and self.turns.prompts:
                self._prefill.offer(self._fleet.lineup.prefill)
                self.turns.wake()
            for ticket in list(held):
                if ticket in held:  # The end of one sample ends the others.
                    self.submit(ticket)
        while queued:
            first = next(iter(queued))
            self.submit(first)
            if first in queued:
                break

    def evict_from_fenced(self, workers: list[Worker]) -> None:
        """End what runs on those of `workers` that are fenced, since it would go on with the wrong weights."""
        fleet = self._fleet
        for worker in [each for each in workers if fleet.standing(each).is_fenced and each.load]:
            message = f"The worker was fenced: {fleet.standing(worker).why}."
            for lease in [each for each in self.leases if each.holds(worker)]:
                ticket = self.leases.get(lease)
                if ticket is not None and ticket.demand.named is None:
                    ticket.on_evicted(Failure(EVICTED, 503, message, None, worker.role))

    def _expire(self, ticket: Ticket, wait: Wait) -> None:
        if wait == "backoff":
            self.queue.remove(ticket)
            self.submit(ticket)
        elif wait == "queue":
            self._deny(ticket, Failure(EXPIRED, 429, "The request waited in the queue for --queue-timeout-secs."))
        else:
            self._expire_hold(ticket)

    def _expire_hold(self, ticket: Ticket) -> None:
        """A pause that the router did not relay may last as long as it would on one server."""
        gate, lineup, role = self._fleet.gate, self._fleet.lineup, ticket.demand.role
        left = self._args.hold_timeout_secs - gate.stalled_secs
        if not gate.reasons and any(Reason.PAUSED in each.reasons for each in lineup.needed(role)):
            left = self._args.hold_timeout_secs
        if left > 0.001:
            self.queue.extend(ticket, left)
        else:
            why = f", and {gate.why}." if gate.reasons else f". {lineup.shortage(role)}"
            self._deny(ticket, Failure(EXPIRED, 503, f"The request was held for --hold-timeout-secs{why}"))

    def sweep(self, now: float) -> None:
        self._rescue.sweep(now)
        self._backlog.sweep(now)
        if self.turns is not None and self._direct_aborts is not None:
            self._direct_aborts.sweep(now)
            self._dry_workers.sweep(now)
            self.turns.scheduler.sweep()
            self.turns.wake()

    async def close(self) -> None:
        await self.labels.close()
        await self._dry_workers.close()

    def backlog_secs(self) -> dict[Role, float]:
        return self._backlog.secs(monotonic())
