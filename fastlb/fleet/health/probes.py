"""Asking one worker whether it is ready and healthy."""

import asyncio
from collections import Counter
from contextlib import suppress
from time import monotonic

from ...args import RouterArgs
from ...roles import Role
from ..gate import Gate
from ..reasons import Reason
from ..worker import Worker
from . import outliers

# An engine that is starting or draining refuses a health probe at once. A paused one holds it for 20 s, or passes it.
_AT_ONCE_SECS = 0.5
_HELD_SECS = 25
_EXCUSES = (Reason.RELEASING, Reason.SUSPENDED, Reason.SWITCHING)
_FAILING_SECS = 5  # A probe that has had no answer for this long has begun to fail, whatever its time limit.


class Probes:
    """Sets the reasons that come from probes. It sends none under --disable-health-check.

    A failed probe is only a suspicion, so nothing here ends a running request. Probes are skipped, and their results
    dropped, while the router itself keeps the worker from generating.

    An engine says that it is not ready both when it is paused and once a probe has failed for 20 s. So only what it
    said before then tells a hang from a pause.
    """

    def __init__(self, worker: Worker, args: RouterArgs, gate: Gate, verdicts: Counter[tuple[Role, bool]]) -> None:
        self._worker, self._args, self._gate, self._verdicts = worker, args, gate, verdicts
        self._has_ready = True  # SGLang has /ready since 0.5.20.
        self._outputs = 0
        self._was_ready = False  # Its probes fail, and it said that it was ready when they began to.
        self._is_ready = False
        self._ready_at = 0.0  # It last said at this time that it was ready.
        self._asking: asyncio.Task[None] | None = None

    @property
    def _is_excused(self) -> bool:
        worker = self._worker
        return self._gate.idle or any(each in worker.reasons for each in _EXCUSES)

    @property
    def _stalled_while_ready(self) -> bool:
        """If such a worker turns unready, that is because it has failed a probe, perhaps another router's."""
        report = self._worker.report
        return report is not None and report.stalled_at < self._ready_at - _FAILING_SECS

    async def check_readiness(self, is_new: bool) -> None:
        """Raises OSError."""
        worker, closings = self._worker, self._gate.closings
        if self._args.disable_health_check or (self._is_excused and not is_new):
            return
        status = (await worker.ask(b"/ready")).status if self._has_ready or is_new else 404
        self._has_ready, self._is_ready = status != 404, status == 200
        worker.engine.silence.note_ready_route(self._has_ready)
        if is_new:
            self._was_ready = False
        if status == 200:
            self._ready_at = monotonic()
        elif status == 503 and self._stalled_while_ready:
            worker.needs_probe.set()
            return
        if (self._gate.closings != closings and not is_new) or (status == 503 and self._was_ready):
            return
        if status == 503:
            await self._ask_why(wait=is_new)  # A new process is more likely to be starting.
            if Reason.NOT_READY not in worker.reasons:
                worker.mark(Reason.PAUSED, "it says that it is not ready, as when it is paused")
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
        """Probe the worker if it has produced nothing for an interval, or for some seconds in which it had work."""
        worker, args = self._worker, self._args
        streak = 0  # This many results in a row have contradicted the worker's state.
        while not args.disable_health_check:
            outputs, is_out = worker.pool.outputs, Reason.HUNG in worker.reasons or Reason.UNHEALTHY in worker.reasons
            await self._wait_until_due(is_in_doubt=bool(streak) or is_out or self._was_ready)
            if (good := await self._check(outputs)) is None:
                continue
            self._verdicts[worker.role, good] += 1
            is_out = Reason.HUNG in worker.reasons or Reason.UNHEALTHY in worker.reasons
            streak = streak + 1 if good == is_out else 0
            if good and streak >= args.health_success_threshold:
                streak = 0
                worker.mark(Reason.HUNG, None)
                worker.mark(Reason.UNHEALTHY, None)
            elif (
                not good and streak >= args.health_failure_threshold and monotonic() >= worker.engine.silence.step_ends
            ):
                streak = 0
                if self._was_ready or self._stalled_while_ready:
                    worker.mark(Reason.HUNG, "it is hung: it fails its health checks, and was not paused")
                else:
                    worker.mark(Reason.UNHEALTHY, "it fails its health checks")

    async def _wait_until_due(self, is_in_doubt: bool) -> None:
        interval, soonest = self._args.health_check_interval_secs, outliers.SILENT_SECS / 10
        await asyncio.sleep(min(interval, soonest))
        self._worker.needs_probe.clear()
        if interval > soonest and not is_in_doubt:
            with suppress(TimeoutError):
                async with asyncio.timeout(interval - soonest):
                    await self._worker.needs_probe.wait()

    async def _check(self, outputs: int) -> bool | None:
        """Whether the worker has produced anything since it had this count, or does so now. None is no verdict."""
        worker, closings = self._worker, self._gate.closings
        if not self._may_probe:
            return None
        good = worker.pool.outputs != outputs or await self._passes_probe() or worker.pool.outputs != outputs
        if self._gate.closings != closings or not self._may_probe:
            return None
        if good:
            self._was_ready = False
            worker.engine.silence.pass_probe(monotonic())
        return good

    @property
    def _may_probe(self) -> bool:
        """On a decode worker whose memory is all reserved, a probe would wait in the queue like any other request."""
        worker, report = self._worker, self._worker.report
        is_full = worker.role == "decode" and report is not None and report.is_idling and report.waiting > 0
        return not (worker.process is None or self._is_excused or Reason.PAUSED in worker.reasons or is_full)

    async def _passes_probe(self) -> bool:
        probe = asyncio.create_task(self._probe(self._args.health_check_timeout_secs))
        try:
            await asyncio.wait([probe], timeout=_FAILING_SECS)
            if not (self._was_ready or (probe.done() and probe.result() == 200)):
                self._is_ready = False
                with suppress(OSError):
                    await self.check_readiness(is_new=False)
                self._was_ready = self._is_ready
            return await probe == 200
        finally:
            probe.cancel()

    async def _probe(self, timeout: float) -> int | None:
        with suppress(OSError):
            return (await self._worker.call("GET", self._args.health_check_endpoint.encode(), timeout=timeout)).status
        return None

    def stop(self) -> None:
        if self._asking is not None:
            self._asking.cancel()
