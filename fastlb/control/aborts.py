"""Ending running requests, or waiting for them to end."""

import asyncio
from time import monotonic

from ..dispatch.dispatcher import Dispatcher
from ..fleet.fleet import Fleet
from ..fleet.fleets import Fleets
from ..fleet.reasons import Reason
from ..fleet.worker import Worker
from ..http.errors import HttpError
from ..http.fetch import Reply
from ..relay.relay import Relay
from .fanout import QUICK_SECS, Outcome, fan_out, outcome_of
from .request import AdminRequest

# Decode keeps the KV of a broken transfer until prefill says that it writes no more, or else for 30 s.
_LINGER_SECS = 35
ABORT = b"/abort_request"


class Aborts:
    """Each `named` is the one worker that a call is for, or None for the fleet."""

    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, relay: Relay) -> None:
        self._fleet, self._dispatcher, self._relay = fleet, dispatcher, relay

    async def abort_running(self, request: AdminRequest, named: Worker | None) -> None:
        await check_caller(self._fleet, request)
        self._relay.abort_all(self._relay.running(self._fleet.name, named.url if named else None))
        await tell_all(request, [named] if named else self._fleet.running)

    def is_paused(self, worker: Worker) -> bool:
        return self._fleet.gate.has_paused(worker.suspended) or Reason.PAUSED in worker.reasons

    async def drain(self, named: Worker | None) -> None:
        """With new requests held: wait until nothing runs, except what is paused or hung, and so would never end."""
        fleet, limit = self._fleet, self._fleet.args.hold_timeout_secs

        def busy() -> list[Worker]:
            workers = [named] if named else fleet.running
            return [each for each in workers if each.load and not (self.is_paused(each) or Reason.HUNG in each.reasons)]

        def is_settled() -> bool:
            if busy() or any(Reason.RECHECKING in each.reasons for each in fleet.workers.values()):
                return False
            return named is not None or not (fleet.gate.is_only_draining and self._dispatcher.has_waiting_samples())

        try:
            with fleet.gate.step(draining=True):
                await asyncio.sleep(0)  # The samples that the gate held until now go first.
                async with asyncio.timeout(limit):
                    await self._dispatcher.changes.until(is_settled)
        except TimeoutError:
            if workers := busy():
                raise HttpError(
                    503,
                    f"Nothing was changed: requests still ran on {', '.join(each.url for each in workers)} after"
                    f" --hold-timeout-secs ({limit:g} s). Abort them or pause generation first, or try again later.",
                ) from None

    async def outwait_broken_transfers(self, request: AdminRequest, named: Worker | None) -> None:
        """A decode worker that still holds such KV would take an update, fail to flush its cache, and be fenced."""
        since, target = monotonic() - _LINGER_SECS, b"/flush_cache?timeout=%d" % _LINGER_SECS
        workers = [
            each
            for each in ([named] if named else self._fleet.known)
            if each.role == "decode" and each.is_up and not each.load
            if each.engine.dropped_at is not None and each.engine.dropped_at > since
        ]
        limit = min(_LINGER_SECS + QUICK_SECS, max(self._fleet.args.hold_timeout_secs, 1))
        with self._fleet.gate.step():
            await fan_out(workers, lambda each: request.forward(each, target, {}, method="POST", timeout=limit))


async def check_caller(fleet: Fleet | Fleets, request: AdminRequest) -> None:
    """Where only the workers have keys, ask one of them before the router ends anything itself."""
    keyed = [worker for worker in fleet.known if (worker.needs_auth or worker.info.keyed) and worker.is_up]
    is_checked = fleet.args.admin_api_key or (request.handler.tenant.name and fleet.args.needs_key)
    if keyed and not (is_checked or fleet.args.worker_admin_api_key):
        outcome = await outcome_of(keyed[0], send_abort(request, keyed[0], {"rid": ""}))
        if outcome.reply.status in (401, 403):
            raise HttpError(outcome.reply.status, f"A worker refuses this caller: {outcome.why}")


async def tell_all(request: AdminRequest, workers: list[Worker]) -> list[Outcome]:
    return await fan_out(workers, lambda worker: send_abort(request, worker, {"abort_all": True}))


async def send_abort(request: AdminRequest, worker: Worker, document: object) -> Reply:
    return await request.forward(worker, ABORT, document, method="POST", timeout=QUICK_SECS)
