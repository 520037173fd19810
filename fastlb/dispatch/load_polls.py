"""Reading the loads of full workers often, for as long as requests wait for them."""

import asyncio
from collections.abc import Callable
from time import monotonic

from ..fleet.fleet import Fleet
from ..fleet.worker import Worker
from ..http.tasks import TaskSet
from .capacity import Capacity
from .queue import Queue
from .ticket import Ticket

_PERIOD_SECS = 0.05
_MOST_IN_A_PERIOD = 20
_SELDOM = 10  # The router sees for itself when its requests end, so a worker with no backlog is read this much less.


class LoadPolls:
    """A plain worker does not say when it has computed a prompt, and no worker says when others' requests end."""

    def __init__(self, fleet: Fleet, queue: Queue[Ticket], capacities: list[Capacity], wake: Callable[[], None]):
        self._fleet, self._queue, self._capacities, self._wake = fleet, queue, capacities, wake
        self._asked: set[Worker] = set()
        self._asked_at: dict[Worker, float] = {}
        self._tasks = TaskSet()
        self._is_running = False

    def start(self) -> None:
        if not self._is_running:
            self._is_running = True
            self._tasks.spawn(self._run())

    async def _run(self) -> None:
        while self._queue.count("capacity"):
            await asyncio.sleep(_PERIOD_SECS * max(map(self._poll, self._capacities)))
        self._is_running, self._asked_at = False, {}

    def _poll(self, capacity: Capacity) -> float:
        """Returns by how much the period must be stretched for so many workers."""
        gauges, now = capacity.gauges.values() if capacity.is_in_use else [], monotonic()
        workers = {gauge.endpoint.worker: None for gauge in gauges if gauge.endpoint.worker.report is not None}
        urgent = {gauge.endpoint.worker for gauge in gauges if gauge.has_backlog}
        capacity.set_stretch(max(len(workers) / _MOST_IN_A_PERIOD, 1.0))
        long_ago = now - _SELDOM * _PERIOD_SECS * capacity.stretch
        for worker in workers:
            if worker not in self._asked and (worker in urgent or self._asked_at.get(worker, long_ago) <= long_ago):
                self._asked.add(worker)
                self._asked_at[worker] = now
                self._tasks.spawn(self._ask(worker, capacity))
        return capacity.stretch

    async def _ask(self, worker: Worker, capacity: Capacity) -> None:
        await self._fleet.fetch_report(worker)
        self._asked.remove(worker)
        for endpoint in worker.endpoints:
            if (gauge := capacity.gauges.get(endpoint.target)) is not None:
                capacity.measure(gauge)
        self._wake()

    async def close(self) -> None:
        await self._tasks.cancel()
