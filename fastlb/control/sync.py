"""One weight sync, from its first call to its last: who took what, and who may serve afterwards."""

import asyncio
from collections.abc import Iterable

from ..fleet.registry import Fleet
from ..fleet.worker import NO_LABEL, OUT_OF_STEP, Label, Worker
from .fanout import Outcome

# How the engine says that a refused update did change its weights.
_CHANGED_ANYWAY = ("partially updated", "were updated", "not flushed")
_MISSED = "it missed a weight update that other workers took"


class Sync:
    def __init__(self, fleet: Fleet, named: Worker | None, explicit: bool) -> None:
        self.named = named  # None for the whole fleet
        self.explicit = explicit  # the client sent the begin call, and will send the end
        self.bracketed: dict[Worker, bool] = {}  # those that were sent a begin call, and whether they have one
        self.watchdog: asyncio.TimerHandle | None = None
        self.touched: set[Worker] = set()  # whose weights may have changed
        self._fleet = fleet
        self._whole: dict[Worker, int] | None = None  # that took every batch so far, and in which life
        self._tensors: set[str] = set()
        self._label = NO_LABEL
        fleet.gate.close(self, "a weight update has not finished")

    def record(self, outcomes: list[Outcome], tensors: list[str], label: Label) -> bool:
        """Returns whether any worker took this batch."""
        changed = [outcome.worker for outcome in outcomes if _may_have_changed(outcome)]
        took = {outcome.worker: outcome.worker.life for outcome in outcomes if outcome.ok}
        self.touched.update(changed)
        self._fleet.trained.update(tensors if changed else ())
        if took:  # otherwise the trainer may send it again
            self._whole = took if self._whole is None else dict(self._whole.items() & took.items())
            self._tensors.update(tensors)
            self._label = Label(label.version or self._label.version, label.path or self._label.path)
        return bool(took)

    def spoil(self, workers: Iterable[Worker]) -> None:
        for worker in workers:
            (self._whole or {}).pop(worker, None)

    def finish(self, complete: bool) -> None:
        """The last batch is in, and with `complete` all before it."""
        fleet, named, from_disk = self._fleet, self.named, self._label.path is not None
        whole = [worker for worker, life in (self._whole or {}).items() if worker.life == life and complete]
        if named is None and not (from_disk or self._tensors >= fleet.trained):
            whole = [worker for worker in whole if not worker.fence]  # the others lack tensors that were not sent
        if not whole:
            self.abandon("it took only part of a weight update")
            return
        if named is None or not named.fence or (from_disk and all(each.fence for each in fleet.known)):
            self._lead(whole)
        else:
            self._follow(named)
        self._release()

    def _lead(self, whole: list[Worker]) -> None:
        """These workers now have the fleet's weights."""
        fleet = self._fleet
        fleet.weights += 1
        fleet.label = self._label
        if self._label.path is not None:
            fleet.trained.clear()
        for worker in fleet.workers.values():
            if worker in whole or worker.ahead.matches(self._label):
                fleet.forget(worker)
                fleet.readmit(worker)
            else:
                worker.weights = worker.weights if self.named else OUT_OF_STEP
                fleet.fence(worker, _MISSED)

    def _follow(self, worker: Worker) -> None:
        """A fenced worker took an update of its own."""
        fleet, label = self._fleet, self._label
        fleet.forget(worker)
        if label.path is not None:
            worker.weights = fleet.weights if label.matches(fleet.label) else OUT_OF_STEP
            worker.ahead = label
        elif worker.weights != OUT_OF_STEP:  # workers that are updated one by one get the same calls
            worker.weights += 1
        if worker.weights == fleet.weights:
            fleet.readmit(worker)
        elif worker.weights == OUT_OF_STEP:
            fleet.fence(worker, "its last update is not known to be the one that the other workers took")

    def abandon(self, why: str) -> None:
        for worker in self.touched:
            worker.weights = OUT_OF_STEP
            self._fleet.spoiled[worker.url] = worker.card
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
