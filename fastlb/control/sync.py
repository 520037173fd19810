"""One weight sync, from its first call to its last: who took what, and who may serve afterwards."""

import asyncio
from collections.abc import Iterable

from ..fleet.registry import Fleet
from ..fleet.worker import OUT_OF_STEP, Worker
from .fanout import Outcome

# How the engine says that a refused update did change its weights.
_CHANGED_ANYWAY = ("partially updated", "were updated", "not flushed")


class Sync:
    def __init__(self, fleet: Fleet, named: Worker | None, explicit: bool) -> None:
        self.named = named  # None for the whole fleet
        self.explicit = explicit  # the client sent the begin call, and will send the end
        self.bracketed: dict[Worker, bool] = {}  # those that were sent a begin call, and whether they have one
        self.watchdog: asyncio.TimerHandle | None = None
        self.touched: set[Worker] = set()  # whose weights may have changed
        self._fleet = fleet
        self._whole: dict[Worker, int] | None = None  # that took every batch so far, and in which life
        self._owed: set[str] = set()  # tensors of batches that nobody took
        fleet.gate.close(self, "a weight update has not finished")

    def record(self, outcomes: list[Outcome], tensors: Iterable[str]) -> bool:
        """Returns whether any worker took this batch."""
        self.touched.update(outcome.worker for outcome in outcomes if _may_have_changed(outcome))
        took = {outcome.worker: outcome.worker.life for outcome in outcomes if outcome.ok}
        if not took:  # the trainer may send it again
            self._owed.update(tensors)
            return False
        self._owed.difference_update(tensors)
        self._whole = took if self._whole is None else dict(self._whole.items() & took.items())
        return True

    def spoil(self, workers: Iterable[Worker]) -> None:
        for worker in workers:
            (self._whole or {}).pop(worker, None)

    def finish(self, from_disk: bool = False) -> None:
        """The last batch is in."""
        fleet = self._fleet
        whole = [worker for worker, life in (self._whole or {}).items() if worker.life == life and not self._owed]
        if not whole:
            self.abandon("it took only part of a weight update")
            return
        named = self.named
        if named is None:
            fleet.weights += 1
        elif named.weights == OUT_OF_STEP or (from_disk and named.weights < fleet.weights):
            pass  # it catches up with the others
        else:  # workers that are updated one by one get the same calls, so equal counts mean equal weights
            named.weights += 1
            fleet.weights = max(fleet.weights, named.weights)
            if named.weights < fleet.weights:
                whole = []
        for worker in fleet.workers.values():
            if worker in whole:
                fleet.forget(worker)
                fleet.readmit(worker)
            elif worker.weights != fleet.weights:
                worker.weights = worker.weights if named else OUT_OF_STEP
                fleet.fence(worker, "it missed a weight update that other workers took")
        self._release()

    def abandon(self, why: str) -> None:
        for worker in self.touched:
            worker.weights = OUT_OF_STEP
            self._fleet.fence(worker, why)
        self._release()

    def _release(self) -> None:
        if self.watchdog is not None:
            self.watchdog.cancel()
        self._fleet.gate.open(self)


def _may_have_changed(outcome: Outcome) -> bool:
    if outcome.ok or outcome.reply.status >= 500:
        return not outcome.unsent
    return any(words in outcome.why for words in _CHANGED_ANYWAY)
