"""Runs each control request as a task, in the endpoint that the route table names."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from ..dispatch.dispatchers import Dispatchers
from ..fleet.fleet import Fleet
from ..fleet.registry import Registry
from ..front.entry import RouteHandler
from ..front.tenants import Tenants
from ..http.client import Body, ClientConnection
from ..http.errors import HttpError, ShutdownError
from ..http.fetch import JSON, Reply
from ..http.tasks import RequestTask, TaskSet
from ..protocol.routes import RELAYED, Route, find
from ..relay.relay import Relay
from ..state import Change, State
from ..telemetry.counters import Cause
from .abort_request import AbortRequest
from .aborts import Aborts
from .all_workers import AdapterCalls, AllWorkers
from .groups import WeightGroups
from .info import Info
from .membership import Membership, worker_named
from .models import fleets_for, models
from .one_worker import OneWorker
from .request import AdminRequest
from .roles import Roles
from .status import Status
from .suspension import Suspensions
from .weights import UPDATE_PATHS, Weights

Method = Callable[[AdminRequest], Awaitable[Reply]]

# These handlers and paths change what the store keeps.
_CHANGES: dict[str, Change] = {
    **dict.fromkeys(("add_worker", "add_url", "register", "remove_worker", "remove_url"), "fleet"),
    **dict.fromkeys(("cordon_worker", "uncordon_worker", "load_adapter", "unload_adapter"), "fleet"),
    **dict.fromkeys(("switch_role", "readmit_worker"), "processes"),
    **dict.fromkeys(("unpause", "resume_memory", "destroy_group"), "undo"),
    **dict.fromkeys(("pause", "release_memory", "init_group", "update_version", *UPDATE_PATHS), "exclusive"),
}


class _ControlTask(RequestTask):
    """Answers and logs one control request. A change to the fleet is carried through even if the client leaves."""

    def __init__(
        self,
        handler: RouteHandler,
        client: ClientConnection,
        body: Body,
        id: bytes,
        control: "Control",
    ) -> None:
        super().__init__(client, handler.route.path, outlives_client=handler.route.access not in ("open", "normal"))
        self._handler, self._body, self._id, self._control = handler, body, id, control
        self._workers: dict[str, None] = {}
        self._started = monotonic()

    async def answer(self) -> None:
        reply = await self._control.answer(self._handler, self._id, self._body, self, self._workers)
        self._end(reply, "completed" if reply.status < 400 else "refused" if reply.status < 500 else "worker_failed")

    def fail(self, error: HttpError) -> None:
        reply = Reply(error.status, self._handler.error_body(error), JSON + error.headers)
        self._end(reply, "shutdown" if isinstance(error, ShutdownError) else "rejected")

    def _end(self, reply: Reply, cause: Cause) -> None:
        handler = self._handler
        may_name_workers = reply.status >= 500 or (reply.status >= 400 and b"failed_workers" in reply.body)
        if handler.tenant.name and handler.route.access != "open" and may_name_workers:
            error = HttpError(reply.status, "The workers have not all served this call.")
            reply = Reply(reply.status, handler.error_body(error), JSON)
        if self.left:
            reply, cause = Reply(499), "client_left"
        else:
            self.client.respond(reply.status, reply.headers + self._handler.headers_for(self._id), reply.body)
        workers = "".join(f" worker={url}" for url in self._workers)
        self._handler.account_for(self._id, reply.status, self._started, cause, "control", workers)


def _by_name(*methods: Method) -> dict[str, Method]:
    return {method.__name__: method for method in methods}


class Control:
    """Serves every route that is not generation. Most endpoints exist once for each model."""

    def __init__(self, registry: Registry, dispatchers: Dispatchers, relay: Relay, state: State, tenants: Tenants):
        self._registry, self._dispatchers, self._relay, self._state = registry, dispatchers, relay, state
        self._tasks = TaskSet()
        aborts = AbortRequest(registry, dispatchers.base.gossip, relay, state, tenants, self._tasks)
        info, members, every = Info(relay), Membership(registry), AllWorkers()
        self._methods = _by_name(
            *(info.liveness, info.readiness, info.ready, info.health_generate, info.server_info),
            *(info.loads, info.total_load, info.engine_loads, info.engine_metrics),
            *(members.list_workers, members.get_worker, members.add_worker, members.remove_worker),
            *(members.readmit_worker, members.list_urls, members.add_url, members.remove_url, members.register),
            *(members.cordon_worker, members.uncordon_worker, Status(registry, dispatchers, relay, state).status),
            *(every.every_worker, every.flush_cache, every.check_weights, aborts.abort),
            *([models] if registry.args.enable_igw else []),
        )
        self._of_model: dict[Fleet, dict[str, Method]] = {}
        self._weights: list[Weights] = []
        registry.watch(self._founded)

    def _founded(self, fleet: Fleet) -> None:
        registry, relay, dispatcher = self._registry, self._relay, self._dispatchers.of[fleet.name]
        aborts, groups, adapters = Aborts(fleet, dispatcher, relay), WeightGroups(registry, fleet), AdapterCalls(fleet)
        weights, pauses = Weights(fleet, aborts, groups, self._tasks), Suspensions(fleet, aborts, dispatcher, relay)
        roles = Roles(registry, fleet, dispatcher, self._state)
        one = OneWorker(fleet, weights, pauses, roles, dispatcher)
        self._weights.append(weights)
        self._of_model[fleet] = _by_name(
            *(one.any_worker, one.models, one.model_info, one.open_session, one.close_session),
            *(one.stored_response, one.named_worker, one.named_only, one.websocket),
            *(adapters.load_adapter, adapters.unload_adapter, roles.switch_role),
            *(pauses.pause, pauses.unpause, pauses.release_memory, pauses.resume_memory),
            *(weights.init_group, groups.destroy_group, weights.begin_update, weights.end_update),
            *(weights.update_weights, weights.update_version),
        )

    def serve(self, handler: RouteHandler, client: ClientConnection, body: Body, id: bytes) -> None:
        if _route_of(handler).handler not in RELAYED:
            _ControlTask(handler, client, body, id, self).start(self._tasks)
            return
        try:
            worker = worker_named(self._registry, handler.params["id"])
        except HttpError as error:
            handler.reject(client, id, error)
        else:
            self._relay.serve_named(handler, client, body, id, self._registry.all.of(worker).name, worker.url)

    async def answer(
        self, handler: RouteHandler, id: bytes, body: Body, task: RequestTask, workers: dict[str, None]
    ) -> Reply:
        registry, name = self._registry, handler.route.handler
        request = AdminRequest(handler, id, body, task, self._dispatchers, registry, workers)
        if name == "readmit_worker":
            return await self._keep(
                registry.all.of(worker_named(registry, handler.params["id"])), self._methods[name], request
            )
        if name in self._methods:
            return await self._keep(registry.fleet, self._methods[name], request)
        first, *others = fleets = fleets_for(request)
        if not others:
            return await self._keep(first, self._of_model[first][name], request)
        calls = [self._tasks.spawn(_reply_of(self._of_model[each][name], request)) for each in fleets]
        for call in asyncio.as_completed(calls):  # Only one model has a stored response, but any may have a session.
            if (reply := await call).status == 200 and name == "stored_response":
                return reply
        return min((call.result() for call in calls), key=lambda reply: reply.status)

    async def _keep(self, fleet: Fleet, method: Method, request: AdminRequest) -> Reply:
        route = _route_of(request.handler)
        if not (change := _CHANGES.get(route.handler) or _CHANGES.get(route.path)):
            return await method(request)
        async with self._state.keeping(fleet, change, request.is_forced):
            return await method(request)

    async def close(self) -> None:
        await self._tasks.cancel()
        for weights in self._weights:
            weights.close()


async def _reply_of(method: Method, request: AdminRequest) -> Reply:
    try:
        return await method(request)
    except HttpError as error:
        return Reply(error.status, request.handler.error_body(error), JSON)


def _route_of(handler: RouteHandler) -> Route:
    """For a call to a named worker, this is the route that the worker is to serve."""
    if handler.route.handler != "named_worker":
        return handler.route
    return next(iter(find("/" + handler.params["path"])[0]), handler.route)
