"""Asking one worker whether it is ready and healthy."""

import asyncio
from collections import Counter
from contextlib import suppress
from time import monotonic

from ..args import RouterArgs
from ..policies import Role
from .gate import Gate
from .state import Reason
from .worker import Worker

# An engine that is starting or draining refuses a health probe at once. A paused one holds it for 20 s, or passes it.
_AT_ONCE_SECS = 0.5
_HELD_SECS = 25


class HealthCheck:
    """Sets the reasons that come from probes. It sends none under --disable-health-check.

    A failed probe is only a suspicion, so nothing here ends a running request. Probes are skipped, and their results
    dropped, while the router itself keeps the worker from generating.
    """

    def __init__(self, worker: Worker, args: RouterArgs, gate: Gate, verdicts: Counter[tuple[Role, bool]]) -> None:
        self._worker, self._args, self._gate, self._verdicts = worker, args, gate, verdicts
        self._has_ready = True  # SGLang has /ready since 0.5.20.
        self._outputs = 0
        self._asking: asyncio.Task[None] | None = None

    @property
    def _is_excused(self) -> bool:
        worker = self._worker
        return self._gate.idle or bool(worker.suspended) or Reason.SWITCHING in worker.reasons

    async def check_readiness(self, is_new: bool) -> None:
        """Raises OSError."""
        worker, closings = self._worker, self._gate.closings
        if self._args.disable_health_check or (self._is_excused and not is_new):
            return
        status = (await worker.ask(b"/ready")).status if self._has_ready or is_new else 404
        self._has_ready = status != 404
        if self._gate.closings != closings and not is_new:
            return
        if status == 503:
            if Reason.NOT_READY not in worker.reasons:
                worker.mark(Reason.PAUSED, "it says that it is not ready, as when it is paused")
            await self._ask_why(wait=is_new)
        elif status == 404:
            # A probe of an idle engine generates, which would crash it if its memory were released.
            is_busy, self._outputs = worker.load and worker.pool.outputs != self._outputs, worker.pool.outputs
            if is_new or is_busy or Reason.NOT_READY in worker.reasons:
                await self._ask_why(wait=is_new)
        else:
            self.stop()
            worker.mark(Reason.PAUSED, None)
            worker.mark(Reason.NOT_READY, None)

    async def _ask_why(self, wait: bool) -> None:
        """Keep one probe under way. That also clears the unready mark which an engine keeps after a failed probe."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._tell_starting_from_paused())
        if wait:
            await asyncio.wait([self._asking], timeout=_AT_ONCE_SECS)

    async def _tell_starting_from_paused(self) -> None:
        asked_at = monotonic()
        status = await self._probe(_HELD_SECS)
        if status == 503 and monotonic() - asked_at < _HELD_SECS / 5:
            self._worker.mark(Reason.NOT_READY, "it says that it is not ready: it is starting or draining")
            self._worker.mark(Reason.PAUSED, None)
        elif status == 200 and not self._has_ready:
            self._worker.mark(Reason.NOT_READY, None)
        elif status == 200 and Reason.NOT_READY in self._worker.reasons:
            self._worker.mark(Reason.PAUSED, "it says that it is not ready, as when it is paused")
            self._worker.mark(Reason.NOT_READY, None)

    async def run(self) -> None:
        """Probe the worker whenever it has produced nothing for an interval."""
        worker, args, gate = self._worker, self._args, self._gate
        streak = 0  # This many results in a row have contradicted the worker's state.
        while not args.disable_health_check:
            outputs = worker.pool.outputs
            await asyncio.sleep(args.health_check_interval_secs)
            if worker.process is None or self._is_excused or Reason.PAUSED in worker.reasons:
                continue
            closings = gate.closings
            good = worker.pool.outputs != outputs or await self._probe(args.health_check_timeout_secs) == 200
            good = good or worker.pool.outputs != outputs
            if gate.closings != closings or self._is_excused or Reason.PAUSED in worker.reasons:
                continue
            self._verdicts[worker.role, good] += 1
            streak = 0 if good == (Reason.UNHEALTHY not in worker.reasons) else streak + 1
            if streak >= (args.health_success_threshold if good else args.health_failure_threshold):
                streak = 0
                worker.mark(Reason.UNHEALTHY, None if good else "it fails its health checks")

    async def _probe(self, timeout: float) -> int | None:
        with suppress(OSError):
            return (await self._worker.call("GET", self._args.health_check_endpoint.encode(), timeout=timeout)).status
        return None

    def stop(self) -> None:
        if self._asking is not None:
            self._asking.cancel()
