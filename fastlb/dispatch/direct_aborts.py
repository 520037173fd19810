"""Aborts that were sent straight to the engines, and so cannot reach what waits in the router."""

import asyncio
from collections import Counter
from time import monotonic

from ..fleet.fleet import Fleet
from ..fleet.worker import Worker
from ..formats.gossip import AbortsHeard
from .gossip import Gossip
from .lease import Lease
from .matcher import Matcher
from .queue import FOR_WORKERS, Queue
from .ticket import Demand, Ticket

HEARING_SECS = 3.0  # Every engine tells of an abort within this time, unless one of its steps takes longer.
_STILL_SECS = 0.05  # After aborts have emptied a worker, the queue waits this long for those of the other workers.
# An abort_all races with other events, so a few requests may escape it: one that finishes in the same moment, and one
# that has just left the queue. Each such request must be outweighed by this many that were aborted.
_PER_FINISHED, _PER_STRAGGLER = 10, 4
_STRAGGLER_SECS = 0.5


class Hearing:
    """What becomes of the generation that ran when the first of some aborts was heard. It does no I/O."""

    def __init__(self, leases: dict[Lease, Ticket], waiting: list[Ticket], paired: bool, now: float) -> None:
        self.ends_at = now + HEARING_SECS
        self.waiting = waiting
        self.aborted: set[Demand] = set()
        self.has_emptied = False  # Some worker has aborted all that it had.
        self.is_refuted = False  # Some worker has finished too much to have been told to abort it all.
        self._running = {
            lease: [claim.worker for claim in lease.claims if claim.active]
            for lease in leases
            if (lease.prefill is not None) == paired
        }
        recent = now - _STRAGGLER_SECS
        self.stragglers = {lease: leases[lease] for lease in self._running if lease.has_waited and lease.since > recent}
        self._left = Counter(worker for workers in self._running.values() for worker in workers)
        self._aborts, self._finishes = Counter[Worker](), Counter[Worker]()

    def end(self, lease: Lease, aborted: Demand | None, finished: bool) -> bool:
        """Returns whether this abort has emptied a worker."""
        self.stragglers.pop(lease, None)
        workers, empties = self._running.pop(lease, []), False
        if aborted is not None and workers:
            self.aborted.add(aborted)
        for worker in workers:
            self._left[worker] -= 1
            self._aborts[worker] += aborted is not None
            self._finishes[worker] += finished
            if self._finishes[worker] * _PER_FINISHED > self._aborts[worker] + self._left[worker]:
                self.is_refuted = True
            elif aborted is not None and not self._left[worker]:
                empties = self.has_emptied = True
        return empties

    @property
    def is_complete(self) -> bool:
        """Whether every worker that had work has aborted all of it."""
        left = len(self._running)
        return not self.is_refuted and left == len(self.stragglers) and left * _PER_STRAGGLER <= len(self.aborted)


class DirectAborts:
    """Gives waiting requests the fate that they would have had on the engines. A trainer ends a rollout in this way.

    An abort opens a hearing. If every worker that had work aborts all of it, two requests at least, that proves an
    `abort_all`, and those that wait are aborted too. If only some worker is emptied, they are all sent, so that the
    next abort finds them. Each replica has a hearing of its own requests, and the proof needs them all.

    Sending them in the first case too would make a trainer that aborts only once wait for them to generate in full.
    """

    def __init__(
        self,
        fleet: Fleet,
        queue: Queue[Ticket],
        matcher: Matcher,
        leases: dict[Lease, Ticket],
        gossip: Gossip,
    ) -> None:
        self.hearing: Hearing | None = None
        self._fleet, self._queue, self._matcher, self._leases, self._gossip = fleet, queue, matcher, leases, gossip
        self._reports: dict[str, int] = {}  # Each of these replicas has had all its requests aborted, this many.
        self._has_reported = False
        gossip.listen(AbortsHeard, self._hear_replica)

    def hear(self, ticket: Ticket, lease: Lease) -> None:
        """The lease's workers have ended it for an abort that this router did not ask for. It is not yet released."""
        now = monotonic()
        if (lease.prefill is None) == self._fleet.lineup.paired or any(
            claim.worker.was_told_to_abort(now) for claim in lease.claims
        ):
            return
        if self.hearing is None and (self._waiting() or self._gossip.audience):
            self._open(now)
            self._gossip.give_notice(AbortsHeard(None))
        if self.hearing is not None:
            if self.hearing.end(lease, ticket.demand, finished=False):
                self._matcher.stand_still(_STILL_SECS)
            self._judge(self.hearing)

    def released(self, lease: Lease, served: bool) -> None:
        if self.hearing is not None:
            self.hearing.end(lease, None, finished=served)
            self._judge(self.hearing)

    def sweep(self, now: float) -> None:
        if self.hearing is not None and now > self.hearing.ends_at:
            self._close(self.hearing, is_proven=False)

    def _hear_replica(self, replica: str, notice: AbortsHeard) -> None:
        requests, now = notice.requests, monotonic()
        if any(worker.was_told_to_abort(now) for worker in self._fleet.workers.values()):
            return  # The replica may have heard a call that this router relayed, so it gets no proof from here.
        if self.hearing is None and requests is None:
            self._open(now)
            self._matcher.stand_still(_STILL_SECS)
        if self.hearing is not None:
            if requests is not None:
                self._reports[replica] = requests
            self._judge(self.hearing)

    def _waiting(self) -> list[Ticket]:
        return [ticket for ticket, place in self._queue.places.items() if place.wait in FOR_WORKERS]

    def _open(self, now: float) -> None:
        self.hearing = Hearing(self._leases, self._waiting(), self._fleet.lineup.paired, now)
        self._reports, self._has_reported = {}, False

    def _judge(self, hearing: Hearing) -> None:
        if hearing.is_refuted:
            self._close(hearing, is_proven=False)
        elif hearing.is_complete:
            if not self._has_reported:
                self._has_reported = True
                self._gossip.give_notice(AbortsHeard(len(hearing.aborted)))
            if self._gossip.audience <= self._reports.keys():
                self._close(hearing, is_proven=len(hearing.aborted) + sum(self._reports.values()) >= 2)

    def _close(self, hearing: Hearing, is_proven: bool) -> None:
        self.hearing = None
        if is_proven:  # An abort can end the caller's own request, which is in the middle of an event.
            # A tenant can make engines abort all its requests, by a rid's prefix. That must not end another's.
            tenants = {demand.share.tenant for demand in hearing.aborted} or {""}
            tickets = [*hearing.waiting, *hearing.stragglers.values()]
            asyncio.get_running_loop().call_soon(_abort, [each for each in tickets if each.share.tenant in tenants])
        elif hearing.has_emptied:
            self._matcher.send_all()


def _abort(tickets: list[Ticket]) -> None:
    for ticket in tickets:
        ticket.abort(True)
