"""Keeping a prefill worker out after a quick restart."""

import asyncio
from time import monotonic

from .ledger import Process
from .state import Reason
from .worker import Worker

# Decode workers keep a dead prefill worker's transfer ports until it has missed two heartbeats, 5 s apart.
FORGETTING_SECS = 12.0


class Restarts:
    """Remembers when each prefill process was last alive. The record outlives the removal of a worker."""

    def __init__(self) -> None:
        self._last_alive: dict[tuple[str, int | None], tuple[Process, float]] = {}

    def note_alive(self, worker: Worker) -> None:
        """No decode worker knows a prefill worker that has never served."""
        if worker.role == "prefill" and worker.process is not None and worker.pool.outputs:
            key = worker.url, worker.bootstrap_port
            self._last_alive.pop(key, None)
            self._last_alive[key] = worker.process, monotonic()
            while monotonic() - self._last_alive[oldest := next(iter(self._last_alive))][1] > FORGETTING_SECS + 1:
                del self._last_alive[oldest]

    def delay(self, worker: Worker) -> None:
        """Call this when a new process answers."""
        process, alive_at = self._last_alive.get((worker.url, worker.bootstrap_port), (None, 0.0))
        left = alive_at + FORGETTING_SECS - monotonic()
        if process is not None and worker.process is not None and process.serial != worker.process.serial and left > 0:
            worker.mark(Reason.RESTARTED, "it restarted, and decode workers have not yet forgotten its old ports")
            asyncio.get_running_loop().call_later(left, self._lift, worker, worker.process)

    def _lift(self, worker: Worker, process: Process) -> None:
        if worker.process is process or (worker.url, worker.bootstrap_port) not in self._last_alive:
            worker.mark(Reason.RESTARTED, None)
