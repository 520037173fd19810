"""Judging a worker by how its legs end, compared with its peers."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from time import monotonic
from typing import Final

from ..args import RouterArgs
from .state import Reason

CLOSED: Final = 0
OPEN: Final = 1
HALF_OPEN: Final = 2

SHAKY: Final = 3  # A worker is shaky after this many setbacks in a row.
_SPAN: Final = 50  # A rate of failure is taken over this many legs.
_FEWEST_FOR_A_RATE: Final = 10  # Fewer failures than this say too little, unless they come in a row.
_WORSE: Final = 4  # A worker is blamed only if it fails this many times as often as some peer.
_LONGEST: Final = 5  # The time out grows with each ejection, up to this many times the first.


class Record:
    """How the latest legs of one worker ended.

    A setback is any leg that the worker did not serve: it failed, was busy or refused. A failure is a setback for which
    the worker has been blamed. Legs that the client or the router ended are not counted.
    """

    def __init__(self, args: RouterArgs, changed: Callable[[], None]) -> None:
        self.setbacks = 0  # These came in a row.
        self.failed_handshakes = 0  # Its pairs could not meet this often since it last served.
        self._served = 0
        self._failed = 0
        self._failures: deque[tuple[float, int]] = deque(maxlen=max(args.cb_failure_threshold, _SPAN))
        self._threshold, self._window = args.cb_failure_threshold, args.cb_window_duration_secs
        self._changed = changed

    def serve(self) -> None:
        self._served += 1
        if self.setbacks or self.failed_handshakes:
            self.failed_handshakes = 0
            self.excuse()

    def set_back(self) -> None:
        self.setbacks += 1
        if self.setbacks == SHAKY:
            self._changed()

    def fail_handshake(self) -> None:
        self.failed_handshakes += 1

    def meet(self) -> None:
        self.failed_handshakes = 0

    def excuse(self) -> None:
        was_shaky, self.setbacks = self.setbacks >= SHAKY, 0
        if was_shaky:
            self._changed()

    def fail(self) -> None:
        self._failed += 1
        self._failures.append((monotonic(), self._served))

    def forget_failures(self) -> None:
        self._served = self._failed = 0
        self._failures.clear()

    def _recent(self) -> list[int]:
        """For each failure in the window, latest first: how many legs were served after it."""
        oldest = monotonic() - self._window
        return [self._served - served for when, served in reversed(self._failures) if when >= oldest]

    def _in_span(self) -> int:
        return sum(1 for later, served in enumerate(self._recent()) if later + served < _SPAN)

    @property
    def rate(self) -> float:
        return self._in_span() / max(min(self._served + self._failed, _SPAN), 1)

    def verdict(self, peers: "list[Record]") -> str | None:
        """Why the worker should be taken out, if it fails often and one of `peers` does much better."""
        threshold, in_a_row, count = self._threshold, self._recent().count(0), self._in_span()
        if in_a_row >= threshold:
            rate, why = 1.0, f"it failed {in_a_row} requests in a row"
        elif count >= max(threshold, _FEWEST_FOR_A_RATE):
            rate, why = self.rate, f"it failed {self.rate:.0%} of its latest requests"
        else:
            return None
        return why if any(peer.setbacks < SHAKY and peer.rate * _WORSE < rate for peer in peers) else None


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
        self._closed_at = 0.0
        self._on_trial = 0
        self._successes = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def circuit_state(self) -> int:
        """Users know the breaker as the thing that failures open, so a silent worker's counts as closed."""
        return self.state if self.reason is Reason.FAILING else CLOSED

    @property
    def _trial_size(self) -> int:
        # A request that goes to a silent worker may hang, so only one is risked.
        return 1 if self.reason is Reason.SILENT else self._args.cb_success_threshold

    def open(self, reason: Reason, why: str) -> None:
        if self.state == CLOSED and monotonic() - self._closed_at > self._args.cb_window_duration_secs:
            self._ejections = 0
        if reason is not self.reason:
            self._mark(self.reason, None)
        self.reason, self._why = reason, why
        self._ejections += 1
        self._enter(OPEN)
        wait = self._args.cb_timeout_duration_secs * min(self._ejections, _LONGEST)
        self._timer = asyncio.get_running_loop().call_later(wait, self._enter, HALF_OPEN)

    def close(self) -> None:
        if self.state != CLOSED:
            self._closed_at = monotonic()
            self._enter(CLOSED)

    def count_trial(self, step: int) -> None:
        self._on_trial += step
        self._update()

    def succeeded(self, last_resort: bool) -> None:
        if self.state == HALF_OPEN:
            self._successes += 1
            if self._successes >= self._trial_size:
                self.close()
        elif last_resort:  # With other workers to choose from, this success would only be an old request ending.
            self._enter(HALF_OPEN)

    def _enter(self, state: int) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.state, self._successes = state, 0
        if self.circuit_state != self._counted_state:
            self.transitions[self._counted_state, self.circuit_state] += 1
            self._counted_state = self.circuit_state
        self._update()

    def _update(self) -> None:
        is_out = self.state == OPEN or (self.state == HALF_OPEN and self._on_trial >= self._trial_size)
        self._mark(self.reason, self._why if is_out else None)
