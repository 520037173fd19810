"""The fleets of several models, for a call that concerns them all."""

from .fleet import Fleet
from .lineup import Standing
from .worker import Worker


class Fleets:
    """Reads as one fleet does, as far as its members go."""

    def __init__(self, fleets: list[Fleet]) -> None:
        self.each = fleets
        self.args = fleets[0].args

    @property
    def workers(self) -> dict[str, Worker]:
        return {url: worker for fleet in self.each for url, worker in fleet.workers.items()}

    @property
    def known(self) -> list[Worker]:
        return [worker for fleet in self.each for worker in fleet.known]

    @property
    def running(self) -> list[Worker]:
        return [worker for fleet in self.each for worker in fleet.running]

    @property
    def leaving(self) -> list[Worker]:
        return [worker for fleet in self.each for worker in fleet.leaving]

    @property
    def standings(self) -> dict[Worker, Standing]:
        return {worker: standing for fleet in self.each for worker, standing in fleet.lineup.standings.items()}

    @property
    def is_ready(self) -> bool:
        return any(fleet.is_ready for fleet in self.each)

    @property
    def is_read(self) -> bool:
        return all(fleet.is_read for fleet in self.each)

    def of(self, worker: Worker) -> Fleet:
        """The first fleet stands in for that of a worker that is gone."""
        own = (each for each in self.each if each.workers.get(worker.url) is worker or worker in each.leaving)
        return next(own, self.each[0])
