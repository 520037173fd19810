"""Finding prefill workers that compute nothing while requests are held for them."""

from ..fleet.registry import Fleet
from ..fleet.worker import Worker
from ..http.tasks import TaskSet
from ..policies.scheduler import Scheduler


class DryWorkers:
    """The scheduler takes what it has sent for work. But a prompt may wait for decode's memory, or for its media.

    Replies cannot show that, so while requests are held, a worker that has gone quiet is asked for its loads.
    """

    def __init__(self, fleet: Fleet, scheduler: Scheduler | None) -> None:
        self._fleet, self._scheduler = fleet, scheduler
        self._asked: set[Worker] = set()
        self._tasks = TaskSet()

    def sweep(self, now: float) -> None:
        if self._scheduler is not None and self._scheduler.held:
            for worker in self._fleet.lineup.workers("prefill"):
                if worker.report is not None and worker.silence.heard_at < now and worker not in self._asked:
                    self._asked.add(worker)
                    self._tasks.spawn(self._ask(worker, self._scheduler))

    async def _ask(self, worker: Worker, scheduler: Scheduler) -> None:
        await self._fleet.fetch_report(worker)
        self._asked.remove(worker)
        if (report := worker.report) is not None and report.is_idling:
            for endpoint in worker.endpoints:
                scheduler.ran_dry(endpoint.target, report.earlier_at)

    async def close(self) -> None:
        await self._tasks.cancel()
