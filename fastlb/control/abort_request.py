"""/abort_request, which reaches the requests of every model, at every replica."""

import asyncio
from collections.abc import Awaitable, Callable

import orjson

from ..dispatch.gossip import Gossip
from ..fleet.registry import Registry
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
from .aborts import ABORT, check_caller, send_abort, tell_all
from .fanout import QUICK_SECS, Outcome, failure_of, fan_out
from .request import AdminRequest


class AbortRequest:
    def __init__(
        self, registry: Registry, gossip: Gossip, relay: Relay, state: State, tenants: Tenants, tasks: TaskSet
    ) -> None:
        self._registry, self._relay, self._state, self._tenants, self._tasks = registry, relay, state, tenants, tasks
        gossip.listen(AbortAsked, self._hear_replica)

    async def abort(self, request: AdminRequest) -> Reply:
        asked, outcomes = request.read(AbortBody), list[Outcome]()
        fleets, model = request.fleets, request.model
        await check_caller(fleets, request)
        tenant = request.handler.tenant.name
        if asked.abort_all and not tenant:
            self._relay.abort_all(self._relay.of_model(model))
            try:  # The replicas must end what waits there before the engines make room for it.
                await self._state.pass_on_abort(AbortAsked(None, model=model))
            finally:
                outcomes = await tell_all(request, fleets.running)
        elif asked.rid or asked.abort_all:
            rid = None if asked.abort_all else asked.rid
            is_found, calls = self._abort_some(
                AbortAsked(rid, False, tenant, model), lambda each, name: send_abort(request, each, {"rid": name})
            )
            outcomes = [outcome for each in await asyncio.gather(*calls) for outcome in each]
            try:  # Requests at two replicas may have the same rid.
                await self._state.pass_on_abort(AbortAsked(rid, is_found, tenant, model))
            except HttpError:
                if asked.abort_all or not is_found:
                    raise
        return failure_of([outcome for outcome in outcomes if not outcome.unsent]) or Reply()  # The dead run nothing.

    def _hear_replica(self, replica: str, asked: AbortAsked) -> None:
        """That replica has checked the caller. For an abort_all it also tells the workers."""

        async def tell(worker: Worker, rid: str) -> Reply:
            body, key = orjson.dumps({"rid": rid}), worker.client_key
            return await worker.call("POST", ABORT, body, access="optional", authorization=key, timeout=QUICK_SECS)

        if asked.rid is None and not asked.tenant:
            self._relay.abort_all(self._relay.of_model(asked.model))
        else:
            self._abort_some(asked, tell)

    def _abort_some(
        self, asked: AbortAsked, tell: Callable[[Worker, str], Awaitable[Reply]]
    ) -> tuple[bool, list[asyncio.Task[list[Outcome]]]]:
        """Returns whether a request here has this rid, and the calls so far. That for one prompt may come later."""
        calls: list[asyncio.Task[list[Outcome]]] = []

        def send(url: str, name: str) -> None:
            workers = [worker for worker in self._registry.all.running if worker.url == url and worker.load]
            calls.append(self._tasks.spawn(fan_out(workers, lambda worker: tell(worker, name))))

        if asked.tenant:
            return self._relay.abort_own(self._tenants.named(asked.tenant), asked.rid, asked.model, send), calls
        rid, may_be_made_up = asked.rid or "", not asked.is_known
        busy = {worker.url for worker in self._registry.all.running if worker.load and may_be_made_up}
        is_found = self._relay.abort(rid, send, busy)
        if may_be_made_up and not is_found and self._state.has_replicas:
            self._relay.sent_aborts.note(ANYWHERE, rid)
        return is_found, calls
