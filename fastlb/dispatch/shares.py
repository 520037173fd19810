"""Fair shares: how much work each tenant has had. docs/tenants.md explains the rule. This module does no I/O."""

from typing import Final

from ..protocol.counts import Counts

OUTPUT_WORK: Final = 4  # An output token takes at least as long as this many uncached tokens of a prompt.
_SLACK: Final = 4  # A tenant that is fewer requests ahead than this still counts as asking for little.
_IDLE_SECS: Final = 10.0
_KEPT: Final = 0.9  # Each reply leaves this much of the means.


class Clock:
    """Of the tenants that keep one class busy, the one with the least work has had this much."""

    def __init__(self) -> None:
        self.served = 0.0
        self._of_model: dict[str, Clock] = {}

    def of_model(self, model: str) -> "Clock":
        return self._of_model.setdefault(model, Clock())

    def advance(self, served: float) -> None:
        self.served = max(self.served, served)


class Share:
    """One tenant's requests of one class. Of those that wait, the share with the least `served` goes first.

    A request is charged an estimate when it gets its workers, and the difference once its tokens are known. `served`
    only grows while the share has requests, which the queue relies on, so a refund is taken off the next charges.

    Among several models each has shares of its own, which also charge their `whole`. Admission goes by that.
    """

    def __init__(self, tenant: str, class_: int, clock: Clock, whole: "Share | None" = None) -> None:
        self.tenant: Final = tenant  # This is empty for callers who are no tenant.
        self.class_: Final = class_
        self.served = 0.0  # It has had this much work, divided by its weight.
        self.mean_output = 0.0
        self.has_learned = False
        self.miss_rate = 1.0  # This share of its prompts' tokens was not cached.
        self._clock, self._whole = clock, whole
        self._of_model: dict[str, Share] = {}
        self._weight: float = 1.0 if whole is None else whole._weight
        self._refund = 0
        self._open = 0
        self._closed_at = 0.0

    def weigh(self, weight: float) -> None:
        self._weight = weight
        for share in self._of_model.values():
            share.weigh(weight)

    def of_model(self, model: str) -> "Share":
        if (share := self._of_model.get(model)) is None:
            share = self._of_model[model] = Share(self.tenant, self.class_, self._clock.of_model(model), self)
        return share

    def work_of(self, tokens: int, answers: int) -> int:
        """The likely work of a prompt and its answers."""
        return int(tokens * self.miss_rate + OUTPUT_WORK * self.mean_output * answers) + 1

    def learn(self, prompt: Counts, output: int) -> None:
        if prompt.prompt:
            self.miss_rate = _KEPT * self.miss_rate + (1 - _KEPT) * (1 - min(max(prompt.cached, 0) / prompt.prompt, 1))
            self.mean_output = _KEPT * self.mean_output + (1 - _KEPT) * output if self.has_learned else float(output)
            self.has_learned = True

    def open(self, now: float) -> None:
        """A request has come. Idleness earns no credit, and it ends any debt."""
        if not self._open:  # It has no place in a queue, so `served` may fall.
            self.served, self._refund = 0.0 if now - self._closed_at > _IDLE_SECS else self._net, 0
        self.served = max(self.served, self._clock.served)
        self._open += 1
        if self._whole is not None:
            self._whole.open(now)

    def is_light(self, waiting: int, work: int) -> bool:
        """Whether it asks for less than its share, with `waiting` requests of this work each."""
        return (self.served - self._clock.served) * self._weight / work + waiting < _SLACK

    def charge(self, work: int, sets_clock: bool) -> None:
        if sets_clock:
            self._clock.advance(self._net)
        self._add(work)
        if self._whole is not None:
            self._whole.charge(work, sets_clock)

    def close(self, difference: int, now: float) -> None:
        """A request has ended, and was this much more work than it was charged."""
        self._open, self._closed_at = self._open - 1, now
        self._add(difference)
        if self._whole is not None:
            self._whole.close(difference, now)

    @property
    def _net(self) -> float:
        return self.served - self._refund / self._weight

    def _add(self, work: int) -> None:
        due = work - self._refund
        self._refund = max(-due, 0)
        self.served += max(due, 0) / self._weight
