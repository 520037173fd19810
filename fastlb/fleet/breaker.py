"""A worker's circuit breaker."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic

from ..args import RouterArgs

CLOSED, OPEN, HALF_OPEN = range(3)


class Breaker:
    def __init__(self, args: RouterArgs, changed: Callable[[], None]) -> None:
        self.state = CLOSED
        self.wary = False  # whether it has failed lately, so that a success is worth reporting
        self._args = args
        self._changed = changed
        self._failures: deque[float] = deque(maxlen=args.cb_failure_threshold)
        self._successes = 0
        self._timer: asyncio.TimerHandle | None = None

    def succeeded(self, last_resort: bool) -> None:
        self._failures.clear()
        self._successes += 1
        if self.state == OPEN:  # with others to choose from, this is only an old request ending
            if last_resort:
                self._enter(HALF_OPEN)
        elif self.state == CLOSED or self._successes >= self._args.cb_success_threshold:
            self.reset()

    def failed(self) -> None:
        if self._args.disable_circuit_breaker or self.state == OPEN:
            return
        now, failures = monotonic(), self._failures
        failures.append(now)
        self.wary = True
        in_a_row = len(failures) == failures.maxlen and now - failures[0] <= self._args.cb_window_duration_secs
        if in_a_row or self.state == HALF_OPEN:
            self._enter(OPEN)
            wait = self._args.cb_timeout_duration_secs
            self._timer = asyncio.get_running_loop().call_later(wait, self._enter, HALF_OPEN)

    def reset(self) -> None:
        self._failures.clear()
        self.wary = False
        if self.state != CLOSED:
            self._enter(CLOSED)

    def _enter(self, state: int) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.state, self._successes = state, 0
        self._changed()
