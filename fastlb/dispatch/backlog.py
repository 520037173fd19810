"""How long each role needs for the requests that wait, which tells an autoscaler whether to add workers."""

from collections import deque

from ..fleet.fleet import Fleet
from ..roles import Role
from .chooser import Chooser
from .scheduler import Scheduler
from .ticket import Ticket

_WINDOW_SECS = 30


class Backlog:
    """The scheduler knows the work and the speed of prefill workers.

    For any other role, or before a speed is known, the backlog is the number of requests that the engines report as
    waiting, over the rate at which this router's requests have left those workers lately.
    """

    def __init__(self, fleet: Fleet, choosers: dict[Role, Chooser], scheduler: Scheduler[Ticket], now: float) -> None:
        self._fleet, self._choosers, self._scheduler = fleet, choosers, scheduler
        self._past = deque([(now, self._left())], maxlen=_WINDOW_SECS)

    def sweep(self, now: float) -> None:
        if now - self._past[-1][0] >= 1:
            self._past.append((now, self._left()))

    def _left(self) -> dict[Role, int]:
        return {role: chooser.finishes for role, chooser in self._choosers.items()}

    def secs(self, now: float) -> dict[Role, float]:
        since, earlier = self._past[0]
        backlog: dict[Role, float] = {}
        for role, left in self._left().items():
            if workers := self._fleet.lineup.workers(role):
                waiting = sum(worker.waiting for worker in workers if worker.is_up)
                backlog[role] = waiting * (now - since) / max(left - earlier[role], 1)
        if (secs := self._scheduler.backlog_secs()) is not None:
            backlog["prefill"] = secs
        return backlog
