"""Making the fleet follow records that other routers wrote, and writing down what calls have done to it."""

import logging

from ..fleet.gate import MEMORY_TAGS, awaited_calls, lasting
from ..fleet.ledger import is_made_up
from ..fleet.reasons import Reason
from ..fleet.records import (
    Adapter,
    Added,
    Condition,
    Cordoned,
    Key,
    Pause,
    Removed,
    Switching,
    Tensors,
    Updating,
    Weights,
)
from ..fleet.registry import Fleet
from ..fleet.worker import Worker

log = logging.getLogger("fastlb.state")


class Mirror:
    """Stands between the fleet and its records, for whatever the fleet does not look up there itself.

    Following a record never calls a worker, since the router that wrote it has done so. It never lets a worker serve
    either: only a reading does, and that checks the record against the process that answers.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._records = fleet, fleet.records
        self._switching: set[Worker] = set()  # Other replicas are switching these.
        self._ledger_is_due = False
        self._restored_pause: Pause | None = None  # No worker has yet shown whether this still holds.

    # From the records to the fleet

    def start(self, others: set[str]) -> None:
        """Follow all records. The command line's workers are members by now, and none has been read."""
        for url in self._records.all(Removed).keys() & self._fleet.workers.keys():
            log.warning("%s is listed, but an admin has removed it: POST /workers adds it again", url)
        entries = sorted(self._records.entries(), key=lambda each: each[1].stamp)
        self.follow([key for key, entry in entries if entry.record is not None], others, just_now=False)
        self._restored_pause = self._records.get(Pause)
        if self._restored_pause is not None:
            log.warning("Requests are held until %s", awaited_calls(set(self._restored_pause.parts)))

    def follow(self, keys: list[Key], others: set[str], just_now: bool) -> None:
        for kind, name in keys:
            worker = self._fleet.workers.get(name)
            if kind is Added:
                self._follow_member(name, worker, just_now)
            elif kind is Removed and worker and self._records.get(Removed, name):
                self._fleet.remove(worker)
            elif kind is Cordoned and worker:
                worker.cordon(self._records.get(Cordoned, name) is not None)
            elif kind is Condition and worker:
                self._follow_condition(worker)
            elif kind is Adapter:
                self._follow_adapter(name, just_now)
            elif kind is Pause:
                self._follow_pause()
            elif kind is Weights:
                self._ledger_is_due = True
        self.follow_replicas(others)

    def follow_replicas(self, others: set[str]) -> None:
        """Keep out of the way of what the live replicas are doing."""
        fleet = self._fleet
        urls = [url for url, each in self._records.all(Switching).items() if each.replica in others]
        switching = {fleet.workers[url] for url in urls if url in fleet.workers}
        for worker in switching ^ self._switching:
            worker.mark(Reason.SWITCHING, "it is switching roles" if worker in switching else None)
            worker.recheck()
        self._switching = switching
        if others.isdisjoint(self._records.all(Updating)):
            self._follow_ledger()
            fleet.gate.open(self)
        elif self not in fleet.gate.reasons:
            fleet.gate.close(self, "another router is updating weights or pausing")

    def _follow_member(self, url: str, worker: Worker | None, just_now: bool) -> None:
        fleet, added = self._fleet, self._records.get(Added, url)
        if worker and (added is None or (just_now and added.role != worker.listed_role)):
            fleet.remove(worker)
            worker = None
        if added is None:
            return
        if worker is None:
            try:
                fleet.enrol(worker := fleet.create(url, added.role))
            except ValueError as error:
                log.warning("%s is in the state, but this router cannot use it: %s", url, error)
                return
        worker.give_key(added.api_key)
        worker.give_bootstrap(added.bootstrap_host, added.bootstrap_port)
        worker.wanted.set()

    def _follow_condition(self, worker: Worker) -> None:
        condition = self._records.get(Condition, worker.url)
        if condition is None or not worker.assume(condition, on_trust=True):
            worker.recheck()
        elif condition.role != worker.role:
            worker.take_role(condition.role)
            worker.recheck()
        else:
            worker.wanted.set()

    def _follow_adapter(self, name: str, just_now: bool) -> None:
        adapter = self._records.get(Adapter, name)
        for worker in self._fleet.known:
            if not just_now:  # The worker may have restarted since.
                worker.recheck()
            elif adapter is not None and not self._fleet.adapters.is_in_doubt(worker):
                worker.note_adapter(name, adapter.body)

    def _follow_pause(self) -> None:
        gate, pause = self._fleet.gate, self._records.get(Pause)
        parts = pause.parts if pause else frozenset()
        gate.suspend(parts)
        gate.resume(lasting(gate.suspended) - parts)
        for worker in self._fleet.known:
            worker.forget_release()
            self._fleet.recall_release(worker, on_trust=True)
            worker.wanted.set()

    def _follow_ledger(self) -> None:
        fleet = self._fleet
        if self._ledger_is_due and not fleet.ledger.is_syncing and (weights := self._records.get(Weights)):
            self._ledger_is_due, tensors = False, self._records.get(Tensors)
            fleet.ledger.restore(weights.ledger, tensors.names if tensors else (), fleet.workers)
            for worker in fleet.known:
                worker.wanted.set()

    def check_restored_pause(self) -> None:
        """A pause from before the router's start is over if every worker has restarted since."""
        pause, processes = self._restored_pause, [worker.process for worker in self._fleet.workers.values()]
        if pause is None or not processes or None in processes:
            return
        self._restored_pause, serials = None, {process.serial for process in processes if process}
        if (
            pause == self._records.get(Pause)
            and serials.isdisjoint(pause.serials)
            and not any(map(is_made_up, serials))
        ):
            log.info("Requests are no longer held, because every worker has restarted since the pause")
            self._records.delete("", Pause)
            self._follow_pause()

    # From the fleet to the records

    def note_processes(self) -> None:
        """Write down the pause, and each worker that calls have left otherwise than it started."""
        fleet, pause = self._fleet, self._records.get(Pause)
        if not (parts := lasting(fleet.gate.suspended)):
            self._records.delete("", Pause)
        elif pause is None or pause.parts != parts:
            workers = [each for each in fleet.known if each.released or MEMORY_TAGS.isdisjoint(parts)]
            self._records.put("", Pause(parts, frozenset(each.process.serial for each in workers if each.process)))
        for worker in fleet.workers.values():
            if (condition := worker.condition) is not None:
                is_changed = condition.suspended or condition.role_unknown or condition.role != worker.listed_role
                if is_changed or self._records.get(Condition, worker.url):
                    self._records.put(worker.url, condition)

    def note_ledger(self) -> None:
        if not self._ledger_is_due:
            self._records.put("", Tensors(frozenset(self._fleet.ledger.trained)))
            self._records.put("", Weights(self._fleet.ledger.save()))
