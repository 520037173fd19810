"""The one test for room: whether a ticket can have workers now, and which."""

import logging
from collections.abc import Callable
from typing import Final

from ..fleet.fleet import Fleet
from ..fleet.lineup import Candidate, Lineup, Targets
from ..fleet.reasons import FAIL, WAIT, Reason
from ..fleet.worker import Endpoint
from ..policies import PolicyOptions, Prompt
from ..policies.cache_aware.placer import Placer
from ..protocol.counts import Counts
from ..protocol.request import NO_NEEDS
from ..roles import Role
from .capacity import Capacity, Rivalry
from .chooser import Chooser
from .failures import NO_WORKER, REJECTED, Failure
from .gauges import FULL
from .lease import Books, Claim, Lease
from .memory import Memory
from .placement import no_salt, takes_salt, usable
from .queue import Line, Queue
from .rescue import Rescue
from .rooms import Rooms
from .scheduler import Scheduler
from .ticket import MAX_DEATHS, Demand, Ticket

log: Final = logging.getLogger("fastlb.dispatch")

Verdict = Lease | Line | Failure


class Matcher:
    """`match` gives a ticket a lease, or names the line in which it must wait, or says why it can have no workers.

    It asks in this order: is the gate open, is the request tied to one worker, does the lineup have workers that can
    serve it, has a worker that decodes capacity, has a cache room for its conversation, and has prefill room. Then each
    role's policy chooses.
    """

    def __init__(self, fleet: Fleet, queue: Queue[Ticket], rescue: Rescue, books: Books, wake: Callable[[], None]):
        args = fleet.args
        self._prefill = Chooser("prefill", fleet.policy or args.prefill_policy or args.policy, args)
        self._decode = Chooser("decode", fleet.policy or args.decode_policy or args.policy, args)
        plain = Chooser("regular", fleet.policy or args.policy, args)
        self.choosers: dict[Role, Chooser] = {"prefill": self._prefill, "decode": self._decode, "regular": plain}
        placer = self._prefill.placer  # Only `cache_aware` knows the work of a prompt, and so can order prompts.
        is_on = placer is not None and not args.disable_prefill_queue
        self.scheduler = Scheduler(placer or Placer(PolicyOptions(), "prefill"), queue, wake, is_on)
        holds = args.memory_hold_secs > 0 and not args.disable_prefill_queue
        self._prefill_memory, self._plain_memory = Memory(self._prefill, queue, holds), Memory(plain, queue, holds)
        self.memories: dict[Role, Memory] = {"prefill": self._prefill_memory, "regular": self._plain_memory}
        self._rivalry = rivalry = Rivalry()
        self._decoders, self._plains = Capacity(self._decode, queue, rivalry), Capacity(plain, queue, rivalry)
        self.capacities = [self._decoders, self._plains]
        self._is_queuing = not args.disable_prefill_queue
        self._offered: Lineup | None = None
        self._fleet, self._queue, self._rescue, self._books = fleet, queue, rescue, books
        self._rooms = Rooms(names_every_rank=bool(args.dp_aware))
        self._open_lineup: Lineup | None = None  # This is set only while the gate is open and nothing has changed.

    def fleet_changed(self) -> None:
        self._open_lineup = None

    def offer(self, lineup: Lineup) -> None:
        if lineup is not self._offered:
            self._offered = lineup
            self.scheduler.offer(lineup.prefill)
            for memory in self.memories.values():
                memory.offer(lineup)
            for capacity in self.capacities:
                capacity.offer(lineup)

    def sweep(self, now: float) -> None:
        self.offer(self._fleet.lineup)
        self._rivalry.sweep(now)
        for capacity in self.capacities:
            capacity.sweep(now)
        self.scheduler.sweep()
        self.scheduler.shorten_steps(self._rivalry.passes_a_flood(self._queue))
        self._prefill_memory.sweep(self.scheduler.waiting + _queued_behind_decode(self._fleet.lineup), now)
        self._plain_memory.sweep(self._queue.count("capacity"), now)

    def due(self) -> Ticket | None:
        """A waiting ticket for which there may be room now."""
        ticket = self._decoders.due(self.scheduler.waiting) or self._plains.due(0)
        return ticket or self.scheduler.due() or self._prefill_memory.due() or self._plain_memory.due()

    def stand_still(self, seconds: float) -> None:
        """For this time, no ticket is due."""
        self.scheduler.stand_still(seconds)
        for memory in self.memories.values():
            memory.stand_still(seconds)
        for capacity in self.capacities:
            capacity.stand_still(seconds)

    def send_all(self) -> None:
        for memory in self.memories.values():
            memory.send_all()
        self.scheduler.send_all()

    def leave(self, ticket: Ticket) -> None:
        """A ticket that has no lease gives up its job and its memory."""
        self.scheduler.withdraw(ticket)
        if (conversation := ticket.conversation) is not None:
            ticket.join(None)
            self.memories[conversation.role].drop(conversation)

    def released(self, ticket: Ticket, lease: Lease) -> None:
        """The ticket's conversation rests if its prompt was computed, even if the answer was cut."""
        capacity = self._plains if lease.prefill is None else self._decoders
        if capacity.is_in_use:
            capacity.released(lease.main)
        if (conversation := ticket.conversation) is None:
            return
        if lease.main.has_output:
            ticket.join(None)
            first = lease.prefill or lease.main
            memory, counts = self.memories[conversation.role], first.counts
            memory.learn_rate(first.prompt, conversation.length, counts.prompt)
            memory.end(conversation, Counts(counts.prompt, counts.cached, lease.main.counts.output))
        self.leave(ticket)

    def match(self, ticket: Ticket) -> Verdict:
        demand, fleet, lineup = ticket.demand, self._fleet, self._open_lineup
        if demand.named is not None:
            return self._lease_at(demand, demand.named)
        if lineup is None:
            # A request that has begun may send its other samples while the gate only waits for running requests.
            if fleet.gate.reasons and not (ticket.has_begun and fleet.gate.is_only_draining):
                return "hold"
            lineup = fleet.lineup
            self._open_lineup = None if fleet.gate.reasons else lineup
            self.offer(lineup)
        if lineup.needs_auth and fleet.probe_with_client_key(demand.authorization):
            return "hold"
        if len(demand.lost_on) >= MAX_DEATHS and (verdict := self._if_deadly(demand)) is not None:
            return verdict
        needs = demand.info.needs
        if needs is NO_NEEDS:
            return self._among(ticket, lineup)
        if needs.affinity and (home := fleet.sessions.home_of(needs.affinity)):
            return self._at_home(ticket, home)
        if needs.affinity and fleet.sessions.seek(needs.affinity, demand.authorization):
            return "hold"
        return self._among(ticket, usable(lineup, needs, demand.role))

    def _if_deadly(self, demand: Demand) -> Verdict | None:
        """A request may be what kills its workers. Whether they died is known once they have been read again."""
        lost_on, members = demand.lost_on, self._fleet.workers
        if sum([worker.process is not process or not worker.is_up for worker, process in lost_on]) >= MAX_DEATHS:
            return Failure(REJECTED, 502, "Two workers died while they had this request, so it is not sent to another.")
        return "hold" if any(Reason.RECHECKING in each.reasons and each.url in members for each, _ in lost_on) else None

    def _at_home(self, ticket: Ticket, endpoint: Endpoint) -> Verdict:
        demand, standing = ticket.demand, self._fleet.standing(endpoint.worker)
        if not takes_salt(endpoint.worker, demand.info.needs):
            return Failure(REJECTED, 400, no_salt(demand.info.needs).message)
        if not FAIL.isdisjoint(standing.reasons):
            endpoint.worker.wanted.set()
            return Failure(NO_WORKER, 503, f"The worker that holds it cannot serve: {standing.why}.")
        if not WAIT.isdisjoint(standing.reasons):
            return "hold"
        self._rivalry.note(ticket.rank)
        if (
            ticket.needs_capacity
            and self._is_queuing
            and (line := self._plains.line_among(ticket, (endpoint.target,), 0))
        ):
            return line
        return self._lease_at(demand, endpoint)

    def _among(self, ticket: Ticket, usable: Lineup) -> Verdict:
        demand = ticket.demand
        lineup = usable if demand.weights is None else demand.with_its_weights(usable)
        if ticket.resumes is not None:
            lineup = demand.alike_in(lineup, ticket.resumes)
        paired, role = demand.role is None and lineup.paired, demand.role or "regular"
        if not (lineup.prefill if paired else lineup.alone[role]):
            return self._without_workers(ticket, lineup, usable)
        if self._books.outliers.unasked and demand.info.stream and ticket.retries is None:
            lineup = self._rescue.narrowed(lineup, demand, paired)
        chooser = self._prefill if paired else self.choosers[role]
        targets = self._narrowed(ticket, chooser, lineup.prefill if paired else lineup.alone[role], lineup)
        if chooser is not self._prefill:
            self.scheduler.withdraw(ticket)  # The pairs for which it waited may be gone.
        has_waited, prompt = ticket in self._queue.places, ticket.prompt or demand.prompt()
        memory = self._prefill_memory if paired else self._plain_memory
        capacity = self._decoders if paired else self._plains
        self._rivalry.note(ticket.rank)
        if ticket.needs_capacity and self._is_queuing and (paired or role == "regular"):
            pending = self.scheduler.waiting if paired else 0
            if (line := capacity.line_for(ticket, prompt, lineup, pending)) is not None:
                return line
        if not paired and capacity.is_in_use and not memory.thrashing.is_holding:
            targets = self._with_room(capacity, chooser, ticket, targets, prompt)
        is_followed = len(prompt.content) >= memory.least_length and (paired or role == "regular")
        if ticket.conversation is not None and not (is_followed and ticket.conversation.role == chooser.role):
            self.leave(ticket)  # The workers whose memory it waited for are gone.
            prompt = demand.prompt()
        if is_followed and (line := memory.line_for(ticket, prompt, targets)) is not None:
            return line
        if chooser is self._prefill and (line := self.scheduler.line_for(ticket, prompt, targets)) is not None:
            return line
        first: Claim | None = None
        try:
            candidate = chooser.choose(targets, lineup, prompt, ticket.retries is not None)
            first = Claim(candidate, chooser, prompt, self._books)
            if ticket.conversation is not None:
                memory.begin(ticket.conversation, candidate.endpoint.target)
            if not paired:
                return self._lease(demand, None, first, has_waited)
            return self._lease(demand, first, self._partner(ticket, candidate, lineup, prompt), has_waited)
        except Exception:  # A user's policy may raise anything.
            log.exception("The policy could not choose a worker")
            if first is not None:
                first.release(served=False)
            return Failure(REJECTED, 500, "The router could not choose a worker; its log says why.")

    def _partner(self, ticket: Ticket, prefill: Candidate, lineup: Lineup, prompt: Prompt) -> Claim:
        targets = self._narrowed(ticket, self._decode, prefill.partners, lineup)
        if self._decode.placer is not None or self._decoders.is_in_use:
            targets = self._with_room(self._decoders, self._decode, ticket, targets, prompt)
        candidate = self._decode.choose(targets, lineup, prompt, ticket.retries is not None)
        return Claim(candidate, self._decode, prompt, self._books)

    def _with_room(
        self, capacity: Capacity, chooser: Chooser, ticket: Ticket, targets: Targets, prompt: Prompt
    ) -> Targets:
        """A full worker is passed over, unless a routing key picks it. A cached prompt may fill one a little more."""
        if ticket.retries is not None or (chooser.goes_by_key and prompt.routing_key):
            return targets
        mark = self._rivalry.mark_for(ticket.rank) if ticket.demand.may_wait else FULL
        with_room, placer = capacity.with_room(targets, mark), chooser.placer
        if with_room is targets or placer is None or 2 * placer.conversation_of(prompt)[1] <= len(prompt.content):
            return with_room
        return capacity.with_room(targets, mark + 1)

    def _narrowed(self, ticket: Ticket, chooser: Chooser, targets: Targets, lineup: Lineup) -> Targets:
        if ticket.retries is not None:
            return ticket.retries.candidates(targets, lineup)
        return chooser.within_shares(targets, lineup) if lineup.shaky else targets

    def _without_workers(self, ticket: Ticket, lineup: Lineup, usable: Lineup) -> Verdict:
        """`lineup` is what is left of `usable` for the weights that began the request's answers."""
        demand, place = ticket.demand, self._queue.places.get(ticket)
        for standing in usable.needed(demand.role) if place is None or place.wait != "hold" else ():
            if standing.reasons:
                standing.worker.wanted.set()  # What is known of the worker may be seconds old.
        if lineup.expects(demand.role) or self._fleet.args.hold_for_workers:
            return "hold"
        if lineup is usable:
            return Failure(NO_WORKER, 503, lineup.shortage(demand.role))
        if demand.has_output or ticket.resumes is not None:
            return Failure(REJECTED, 503, "A worker has failed, and no other has the weights that began this answer.")
        return "hold"

    def _lease_at(self, demand: Demand, endpoint: Endpoint) -> Lease:
        candidate = Candidate(endpoint, self._fleet.standing(endpoint.worker), ())
        return self._lease(demand, None, Claim(candidate, None, demand.prompt(), self._books), False)

    def _lease(self, demand: Demand, prefill: Claim | None, main: Claim, has_waited: bool) -> Lease:
        updates = self._fleet.ledger.updates
        if prefill is None:
            lease = Lease(None, main, b"", self._rooms.edits_alone(demand.info, main.endpoint), has_waited, updates)
        else:
            to_prefill, to_decode = self._rooms.edits(demand.info, prefill.endpoint, main.endpoint)
            lease = Lease(prefill, main, to_prefill, to_decode, has_waited, updates)
        capacity = self._plains if prefill is None else self._decoders
        if capacity.is_in_use:
            capacity.sent(main, demand)
        return lease


def _queued_behind_decode(lineup: Lineup) -> int:
    """A prompt that waits for decode's memory really waits for prefill, if most requests that have that memory do."""
    decodes = [each.report for each in lineup.workers("decode") if each.report is not None]
    if sum([each.waiting_for_partner - each.running for each in decodes]) <= 0:
        return 0
    return sum([each.report.waiting_for_partner for each in lineup.workers("prefill") if each.report is not None])
