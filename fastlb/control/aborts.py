"""Ending running requests, or waiting for them to end."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

import orjson

from ..dispatch.dispatcher import Dispatcher
from ..fleet.fleet import Fleet
from ..fleet.reasons import Reason
from ..fleet.worker import Worker
from ..formats.gossip import AbortAsked
from ..front.tenants import Tenants
from ..http.errors import HttpError
from ..http.fetch import Reply
from ..http.tasks import TaskSet
from ..protocol.bodies import AbortBody
from ..relay.aborts import ANYWHERE
from ..relay.relay import Relay
from ..state import State
from .fanout import QUICK_SECS, Outcome, failure_of, fan_out, outcome_of
from .request import AdminRequest

# Decode keeps the KV of a broken transfer until prefill says that it writes no more, or else for 30 s.
_LINGER_SECS = 35
_ABORT = b"/abort_request"


class Aborts:
    """Each `named` is the one worker that a call is for, or None for the fleet."""

    def __init__(
        self, fleet: Fleet, dispatcher: Dispatcher, relay: Relay, state: State, tenants: Tenants, tasks: TaskSet
    ) -> None:
        self._tenants = tenants
        self._fleet, self._dispatcher, self._relay, self._state, self._tasks = fleet, dispatcher, relay, state, tasks
        dispatcher.gossip.listen(AbortAsked, self._hear_replica)

    async def abort(self, request: AdminRequest) -> Reply:
        asked, outcomes = request.read(AbortBody), list[Outcome]()
        await self.check_caller(request)
        tenant = request.handler.tenant.name
        if asked.abort_all and not tenant:
            self._relay.abort_all(self._relay.live)
            try:  # The replicas must end what waits there before the engines make room for it.
                await self._state.pass_on_abort(AbortAsked(None))
            finally:
                outcomes = await self.tell_all(request, self._fleet.running)
        elif asked.rid or asked.abort_all:
            rid = None if asked.abort_all else asked.rid
            is_found, calls = self._abort_some(
                AbortAsked(rid, False, tenant), lambda each, name: _abort(request, each, {"rid": name})
            )
            outcomes = [outcome for each in await asyncio.gather(*calls) for outcome in each]
            try:  # Requests at two replicas may have the same rid.
                await self._state.pass_on_abort(AbortAsked(rid, is_found, tenant))
            except HttpError:
                if asked.abort_all or not is_found:
                    raise
        failure = failure_of([outcome for outcome in outcomes if not outcome.unsent])  # The dead run nothing.
        if failure and tenant:  # A tenant is not told the workers' addresses.
            raise HttpError(failure.status, "A worker has not taken the abort.")
        return failure or Reply()

    def _hear_replica(self, replica: str, asked: AbortAsked) -> None:
        """That replica has checked the caller. For an abort_all it also tells the workers."""

        async def tell(worker: Worker, rid: str) -> Reply:
            body, key = orjson.dumps({"rid": rid}), worker.client_key
            return await worker.call("POST", _ABORT, body, access="optional", authorization=key, timeout=QUICK_SECS)

        if asked.rid is None and not asked.tenant:
            self._relay.abort_all(self._relay.live)
        else:
            self._abort_some(asked, tell)

    def _abort_some(
        self, asked: AbortAsked, tell: Callable[[Worker, str], Awaitable[Reply]]
    ) -> tuple[bool, list[asyncio.Task[list[Outcome]]]]:
        """Returns whether a request here has this rid, and the calls so far. That for one prompt may come later."""
        calls: list[asyncio.Task[list[Outcome]]] = []

        def send(url: str, name: str) -> None:
            workers = [worker for worker in self._fleet.running if worker.url == url and worker.load]
            calls.append(self._tasks.spawn(fan_out(workers, lambda worker: tell(worker, name))))

        if asked.tenant:
            return self._relay.abort_own(self._tenants.named(asked.tenant), asked.rid, send), calls
        rid, may_be_made_up = asked.rid or "", not asked.is_known
        busy = {worker.url for worker in self._fleet.running if worker.load and may_be_made_up}
        is_found = self._relay.abort(rid, send, busy)
        if may_be_made_up and not is_found and self._state.has_replicas:
            self._relay.sent_aborts.note(ANYWHERE, rid)
        return is_found, calls

    async def check_caller(self, request: AdminRequest) -> None:
        """Where only the workers have keys, ask one of them before the router ends anything itself."""
        args = self._fleet.args
        keyed = [worker for worker in self._fleet.known if (worker.needs_auth or worker.info.keyed) and worker.is_up]
        if keyed and not (args.admin_api_key or args.worker_admin_api_key):
            outcome = await outcome_of(keyed[0], _abort(request, keyed[0], {"rid": ""}))
            if outcome.reply.status in (401, 403):
                raise HttpError(outcome.reply.status, f"{keyed[0].url}: {outcome.why}")

    async def tell_all(self, request: AdminRequest, workers: list[Worker]) -> list[Outcome]:
        return await fan_out(workers, lambda worker: _abort(request, worker, {"abort_all": True}))

    async def abort_running(self, request: AdminRequest, named: Worker | None) -> None:
        await self.check_caller(request)
        self._relay.abort_all(self._relay.running(named.url if named else None))
        await self.tell_all(request, [named] if named else self._fleet.running)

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


async def _abort(request: AdminRequest, worker: Worker, document: object) -> Reply:
    return await request.forward(worker, _ABORT, document, method="POST", timeout=QUICK_SECS)
