"""Finding prefill workers that compute nothing while requests wait for them."""

from ..fleet.fleet import Fleet
from ..fleet.worker import Worker
from ..http.tasks import TaskSet
from .scheduler import Scheduler
from .ticket import Ticket

GIVE_WAY_SECS = 5.0


class DryWorkers:
    """The scheduler takes what it has sent for work. But a prompt may wait for decode's memory, or for its media.

    Replies cannot show that, so while requests wait, a worker that has gone quiet is asked for its loads. If the
    queue has let it run dry, the queue gives way: for some seconds, and for as long as that worker waits for decode.
    """

    def __init__(self, fleet: Fleet, scheduler: Scheduler[Ticket]) -> None:
        self._fleet, self._scheduler = fleet, scheduler
        self._asked: set[Worker] = set()
        self._dry: dict[Worker, float] = {}  # The queue gives way for each of these until this time at least.
        self._tasks = TaskSet()

    def sweep(self, now: float) -> None:
        scheduler = self._scheduler
        self._dry = {worker: until for worker, until in self._dry.items() if now < until or _waits_for_decode(worker)}
        scheduler.give_way(bool(self._dry))
        for worker in self._fleet.lineup.workers("prefill") if scheduler.waiting else ():
            if worker.report is not None and worker.engine.silence.heard_at < now and worker not in self._asked:
                self._asked.add(worker)
                self._tasks.spawn(self._ask(worker))

    async def _ask(self, worker: Worker) -> None:
        await self._fleet.fetch_report(worker)
        self._asked.remove(worker)
        if (report := worker.report) is not None and report.is_idling:
            for endpoint in worker.endpoints:
                if self._scheduler.ran_dry(endpoint.target, report.idle_at):
                    self._dry[worker] = report.at + GIVE_WAY_SECS

    async def close(self) -> None:
        await self._tasks.cancel()


def _waits_for_decode(worker: Worker) -> bool:
    report = worker.report
    return bool(worker.load) and report is not None and report.waiting_for_partner > report.waiting
