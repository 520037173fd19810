"""Whether the workers that decode have room for a request. docs/tenants.md explains the rule. It does no I/O."""

from math import inf
from time import monotonic
from typing import Final

from ..fleet.lineup import Lineup, Targets
from ..policies import Prompt, Target
from .chooser import Chooser
from .gauges import FULL, TIGHT, Gauge, Group
from .lease import Claim
from .queue import RANKS, STARVED, Line, Queue
from .ticket import Demand, Ticket

_LATELY_SECS: Final = 120.0
_MOST_NARROWINGS: Final = 64


class Rivalry:
    """Which ranks have lately had requests. A request leaves some room if any rank before its own has."""

    def __init__(self) -> None:
        self.first_rank = RANKS
        self._seen_at = [-inf] * RANKS
        self.now = monotonic()  # The last sweep was at this time, which saves each request a look at the clock.

    def note(self, rank: int) -> None:
        if rank != STARVED:
            self._seen_at[rank] = self.now
            self.first_rank = min(self.first_rank, rank)

    def mark_for(self, rank: int) -> int:
        return TIGHT if rank > self.first_rank else FULL

    def sweep(self, now: float) -> None:
        ranks = [rank for rank, seen_at in enumerate(self._seen_at) if now - seen_at < _LATELY_SECS]
        self.now, self.first_rank = now, min(ranks, default=RANKS)

    def passes_a_flood(self, queue: Queue[Ticket]) -> bool:
        """Whether nearly all that wait come after the first rank."""
        return self.first_rank < RANKS and 8 * sum(queue.of_rank[: self.first_rank + 1]) < sum(queue.of_rank[:RANKS])


class Capacity:
    """Keeps requests in the router while one role's workers are full, since only here can they be put in order.

    `line_for` and `due` work as the scheduler's do. While it is not in use, it measures only at the sweep.
    """

    def __init__(self, chooser: Chooser, queue: Queue[Ticket], rivalry: Rivalry) -> None:
        self.gauges: dict[Target, Gauge] = {}
        self.is_in_use = False  # Requests that may wait for it have come lately, or are being steered by it.
        self.stretch = 1.0
        self._chooser, self._queue, self._rivalry = chooser, queue, rivalry
        self._on_offer: Targets = ()
        self._counted: set[Gauge] = set()  # A shaky worker is left out, since one that fails fast always has room.
        self._spare = [0, 0, 0]  # These have that much room together.
        self._everyone = Group([])
        self._groups: dict[Targets, Group] = {}
        self._with_room: dict[tuple[int, int], tuple[Targets, Targets]] = {}
        self._due: Ticket | None = None
        self._used_at = self._still_until = -inf

    def offer(self, lineup: Lineup) -> None:
        earlier, self._on_offer = self.gauges, lineup.alone[self._chooser.role]
        self.gauges = {each: earlier.get(each) or Gauge(lineup.candidates[each].endpoint) for each in self._on_offer}
        self._counted = {gauge for gauge in self.gauges.values() if gauge.endpoint.worker not in lineup.shaky}
        self._spare = [sum([gauge.spare[mark] for gauge in self._counted]) for mark in range(3)]
        for gauge in self.gauges.values():
            self.measure(gauge)

    def sweep(self, now: float) -> None:
        self.is_in_use = now - self._used_at < _LATELY_SECS or self._queue.count("capacity") > 0
        for gauge in self.gauges.values():
            gauge.sweep()
            self.measure(gauge)

    def set_stretch(self, stretch: float) -> None:
        self.stretch = stretch

    def measure(self, gauge: Gauge) -> None:
        spare = gauge.spare
        before = spare[0], spare[1], spare[2]
        gauge.measure(self.stretch)
        is_counted = gauge in self._counted
        for mark, earlier in enumerate(before):
            self._spare[mark] += (spare[mark] - earlier) * is_counted
            if (spare[mark] > 0) != (earlier > 0):
                self._with_room.clear()

    def sent(self, claim: Claim, demand: Demand) -> None:
        if (gauge := self.gauges.get(claim.endpoint.target)) is not None:
            tokens = demand.estimate()
            gauge.note_sent(tokens, int(tokens * demand.share.miss_rate), demand.answers)
            self.measure(gauge)

    def released(self, claim: Claim) -> None:
        if (gauge := self.gauges.get(claim.endpoint.target)) is not None:
            self.measure(gauge)

    # The test for room

    def line_for(self, ticket: Ticket, prompt: Prompt, lineup: Lineup, pending: int) -> Line | None:
        """None means that the ticket may go on. `pending` others have done so, and still wait for prefill."""
        targets = lineup.alone[self._chooser.role]
        if self._chooser.goes_by_key and prompt.routing_key and _has_one_cohort(lineup, targets):
            targets = (self._chooser.policy.choose(targets, prompt),)
        return self.line_among(ticket, targets, pending)

    def line_among(self, ticket: Ticket, targets: Targets, pending: int) -> Line | None:
        self.is_in_use, self._used_at = True, self._rivalry.now
        group = self._everyone if targets is self._on_offer else self._group_of(targets)
        is_first, self._due = ticket is self._due or not self._queue.has(group), None
        if not (is_first and self._has_room(group, ticket.rank, pending)):
            return group
        ticket.pass_capacity()
        return None

    def _group_of(self, targets: Targets) -> Group:
        gauges, group = [self.gauges[each] for each in targets if each in self.gauges], self._groups.get(targets)
        if group is None or (group.gauges != gauges and not self._queue.has(group)):
            group = self._groups[targets] = Group(gauges)
        return group

    def _has_room(self, group: Group, rank: int, pending: int) -> bool:
        if rank == STARVED or not self._counted:
            return True
        mark = self._rivalry.mark_for(rank)
        if self._spare[mark] <= pending:
            return False
        counted = [gauge for gauge in group.gauges if gauge in self._counted]
        return not counted or any(gauge.spare[mark] > 0 for gauge in counted)

    def due(self, pending: int) -> Ticket | None:
        """The first in order among those who wait for a group that has room for them."""
        if not self._queue.count("capacity") or monotonic() < self._still_until:
            return None
        self._groups = {targets: group for targets, group in self._groups.items() if self._queue.has(group)}
        lines: list[Line] = []
        for group in [self._everyone, *self._groups.values()]:
            if (first := self._queue.first([group])) is not None and self._has_room(group, first.rank, pending):
                lines.append(group)
        self._due = self._queue.first(lines)
        return self._due

    def stand_still(self, seconds: float) -> None:
        self._still_until = monotonic() + seconds

    def with_room(self, targets: Targets, mark: int) -> Targets:
        """Those targets that are under this mark, or else all. Policies need the same object for the same targets."""
        known = self._with_room.get((id(targets), mark))
        if known is None:
            if len(self._with_room) > _MOST_NARROWINGS:
                self._with_room.clear()
            kept = tuple([each for each in targets if each not in self.gauges or self.gauges[each].spare[mark] > 0])
            known = self._with_room[id(targets), mark] = targets, kept if 0 < len(kept) < len(targets) else targets
        if known[1] is not targets:
            self.is_in_use = True  # Otherwise, until the next sweep, a whole burst would go to the last one with room.
        return known[1]


def _has_one_cohort(lineup: Lineup, targets: Targets) -> bool:
    """Otherwise a key picks its decode worker only among the partners of its prefill worker."""
    return targets is lineup.alone["regular"] or lineup.candidates[lineup.prefill[0]].partners is targets
