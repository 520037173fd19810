"""Keeping an outlier out for a time. This module does no I/O."""

from collections import Counter
from collections.abc import Callable
from typing import Final

from ...args import RouterArgs
from ..reasons import Reason

CLOSED: Final = 0
OPEN: Final = 1
HALF_OPEN: Final = 2

_LONGEST: Final = 5  # The time out grows with each ejection, up to this many times the first.


class Breaker:
    """Keeps a suspected worker out for a time that grows with each relapse, and then gives it a trial.

    While the breaker is open, and while as many requests are on trial as must succeed, the worker has `reason`.
    """

    def __init__(self, args: RouterArgs, mark: Callable[[Reason, str | None], None]) -> None:
        self.state = CLOSED
        self.reason = Reason.FAILING
        self.transitions: Counter[tuple[int, int]] = Counter()  # This counts the changes of `circuit_state`.
        self._counted_state = CLOSED
        self._args = args
        self._mark = mark
        self._why = ""
        self._ejections = 0
        self._open_until = self._closed_at = 0.0
        self._on_trial = 0
        self._successes = 0

    @property
    def circuit_state(self) -> int:
        """Users know the breaker as the thing that failures open, so a silent worker's counts as closed."""
        return self.state if self.reason is Reason.FAILING else CLOSED

    @property
    def _trial_size(self) -> int:
        # A request that goes to a silent worker may hang, so only one is risked.
        return 1 if self.reason is Reason.SILENT else self._args.cb_success_threshold

    def open(self, reason: Reason, why: str, now: float) -> None:
        if self.state == CLOSED and now - self._closed_at > self._args.cb_window_duration_secs:
            self._ejections = 0
        if reason is not self.reason:
            self._mark(self.reason, None)
        self.reason, self._why = reason, why
        self._ejections += 1
        self._open_until = now + self._args.cb_timeout_duration_secs * min(self._ejections, _LONGEST)
        self._enter(OPEN)

    def sweep(self, now: float) -> None:
        if self.state == OPEN and now >= self._open_until:
            self._enter(HALF_OPEN)

    def close(self, now: float) -> None:
        if self.state != CLOSED:
            self._closed_at = now
            self._enter(CLOSED)

    def count_trial(self, step: int) -> None:
        self._on_trial += step
        self._update()

    def succeed(self, now: float) -> None:
        """A request that was sent on trial, or for lack of other workers, has been served."""
        if self.state == OPEN:
            self._enter(HALF_OPEN)
        elif self.state == HALF_OPEN:
            self._successes += 1
            if self._successes >= self._trial_size:
                self.close(now)

    def _enter(self, state: int) -> None:
        self.state, self._successes = state, 0
        if self.circuit_state != self._counted_state:
            self.transitions[self._counted_state, self.circuit_state] += 1
            self._counted_state = self.circuit_state
        self._update()

    def _update(self) -> None:
        is_out = self.state == OPEN or (self.state == HALF_OPEN and self._on_trial >= self._trial_size)
        self._mark(self.reason, self._why if is_out else None)
