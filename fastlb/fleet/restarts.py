"""Prefill workers that restart, and that decode workers may take for the process before."""

import asyncio
from collections import OrderedDict
from time import monotonic

from .ledger import Process
from .reasons import Reason
from .worker import Worker

# Decode workers keep a dead prefill worker's transfer ports until it has missed two heartbeats, 5 s apart.
FORGETTING_SECS = 12.0
_MAX_REMEMBERED = 4096


class Restarts:
    """Remembers when each prefill process was last alive. That outlives the removal of a worker."""

    def __init__(self) -> None:
        self._last_alive: OrderedDict[tuple[str, int | None], tuple[Process, float]] = OrderedDict()
        self._successors: set[tuple[str, int | None]] = set()

    def note_alive(self, worker: Worker) -> None:
        """No decode worker knows a prefill worker that has never served."""
        if worker.role == "prefill" and worker.process is not None and worker.pool.outputs:
            address = worker.url, worker.bootstrap.port
            self._last_alive[address] = worker.process, monotonic()
            self._last_alive.move_to_end(address)
            if len(self._last_alive) > _MAX_REMEMBERED:
                self._successors.discard(self._last_alive.popitem(last=False)[0])

    def note_begun(self, worker: Worker) -> None:
        """Keep a new process out until the time in which decode workers forget the old one has passed."""
        address, process = (worker.url, worker.bootstrap.port), worker.process
        earlier, alive_at = self._last_alive.get(address, (None, 0.0))
        if earlier is not None and process is not None and earlier.serial != process.serial:
            self._successors.add(address)
            if (left := alive_at + FORGETTING_SECS - monotonic()) > 0:
                worker.mark(Reason.RESTARTED, "it restarted, and decode workers may still hold its old ports")
                asyncio.get_running_loop().call_later(left, _lift, worker, process)
        if address in self._successors:
            worker.bootstrap.note_predecessor()


def _lift(worker: Worker, process: Process) -> None:
    if worker.process is process:
        worker.mark(Reason.RESTARTED, None)
