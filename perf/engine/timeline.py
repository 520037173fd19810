"""Simulated time. The engines and their clients act only through a timeline, and so need no I/O."""

import asyncio
import math
import time
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count

Action = Callable[[], object]

_TIMER_GRAIN = 0.001  # The loop rounds its timers to this many seconds, and would spin on a shorter one.


class Timeline:
    """A timeline runs actions in order of time, and actions of the same time in the order in which they were planned.

    While an action runs, `now` is the time for which it was planned. This class waits for nothing, so a whole replay
    takes only as long as its arithmetic.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._plans: list[tuple[float, int, Action]] = []
        self._order = count()

    def at(self, moment: float, action: Action) -> None:
        heappush(self._plans, (max(moment, self.now), next(self._order), action))

    def happen(self, action: Action) -> None:
        """Every event from outside must come in this way."""
        action()

    @property
    def next_at(self) -> float:
        return self._plans[0][0] if self._plans else math.inf

    def run(self, until: float = math.inf) -> None:
        while self._plans and self._plans[0][0] <= until:
            self.now, _, action = heappop(self._plans)
            action()


class LiveTimeline(Timeline):
    """This timeline follows the wall's clock, `speedup` times as fast.

    On a busy machine its actions run late, but each still sees its planned time. So a late step of a simulated worker
    delays its answer, and does not slow the worker.
    """

    def __init__(self, speedup: float) -> None:
        super().__init__()
        self._speedup = speedup
        self._zero = time.perf_counter()
        self._timer: asyncio.TimerHandle | None = None

    def wall(self) -> float:
        """Return the simulated time that the wall's clock has reached."""
        return (time.perf_counter() - self._zero) * self._speedup

    def happen(self, action: Action = lambda: None) -> None:
        """Run all that is due, and then `action`."""
        now = self.wall()
        self.at(now, action)
        self.run(now)
        if self._timer:
            self._timer.cancel()
        if self._plans:
            delay = (self._plans[0][0] - self.wall()) / self._speedup
            self._timer = asyncio.get_running_loop().call_later(max(delay, _TIMER_GRAIN), self.happen)
