"""Runs each control request as a task, in the endpoint that the route table names."""

from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic

from ..dispatch.dispatcher import Dispatcher
from ..fleet.registry import Registry
from ..front.entry import RouteHandler
from ..front.tenants import Tenants
from ..http.client import Body, ClientConnection
from ..http.errors import HttpError, ShutdownError
from ..http.fetch import JSON, Reply
from ..http.tasks import RequestTask, TaskSet
from ..protocol.routes import RELAYED, find
from ..relay.relay import Relay
from ..state import Change, State
from ..telemetry.counters import Cause
from .aborts import Aborts
from .all_workers import AllWorkers
from .groups import WeightGroups
from .info import Info
from .membership import Membership, worker_named
from .one_worker import OneWorker
from .request import AdminRequest
from .roles import Roles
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
        method: Method,
    ) -> None:
        super().__init__(client, handler.route.path, outlives_client=handler.route.access not in ("open", "normal"))
        self._handler, self._body, self._id, self._method = handler, body, id, method
        self._workers: dict[str, None] = {}
        self._started = monotonic()

    async def answer(self) -> None:
        reply = await self._method(AdminRequest(self._handler, self._id, self._body, self, self._workers))
        self._end(reply, "completed" if reply.status < 400 else "refused" if reply.status < 500 else "worker_failed")

    def fail(self, error: HttpError) -> None:
        body = self._handler.dialect.error_body(error.status, error.message)
        self._end(Reply(error.status, body, JSON), "shutdown" if isinstance(error, ShutdownError) else "rejected")

    def _end(self, reply: Reply, cause: Cause) -> None:
        if self.left:
            reply, cause = Reply(499), "client_left"
        else:
            self.client.respond(reply.status, reply.headers + self._handler.headers_for(self._id), reply.body)
        workers = "".join(f" worker={url}" for url in self._workers)
        self._handler.account_for(self._id, reply.status, self._started, cause, "control", workers)


class Control:
    """Serves every route that is not generation."""

    def __init__(
        self, registry: Registry, dispatcher: Dispatcher, relay: Relay, state: State, tenants: Tenants
    ) -> None:
        fleet = registry.fleet
        self._fleet, self._relay, self._state = fleet, relay, state
        self._tasks = TaskSet()
        aborts, groups = Aborts(fleet, dispatcher, relay, state, tenants, self._tasks), WeightGroups(registry)
        self._weights = weights = Weights(fleet, aborts, groups, self._tasks)
        pauses, roles = Suspensions(fleet, aborts, dispatcher, relay), Roles(registry, dispatcher, state)
        info, members, every = Info(fleet, relay), Membership(registry), AllWorkers(fleet, dispatcher.gossip)
        one = OneWorker(fleet, weights, pauses, roles, dispatcher)
        methods: list[Method] = [
            *(info.liveness, info.readiness, info.ready, info.health_generate, info.server_info),
            *(info.loads, info.total_load, info.engine_loads, info.engine_metrics),
            *(members.list_workers, members.get_worker, members.add_worker, members.remove_worker),
            *(members.readmit_worker, members.list_urls, members.add_url, members.remove_url, members.register),
            *(members.cordon_worker, members.uncordon_worker),
            *(one.any_worker, one.models, one.model_info, one.open_session, one.close_session),
            *(one.stored_response, one.named_worker, one.named_only, one.websocket),
            *(every.every_worker, every.flush_cache, every.check_weights),
            *(every.load_adapter, every.unload_adapter, aborts.abort, roles.switch_role),
            *(pauses.pause, pauses.unpause, pauses.release_memory, pauses.resume_memory),
            *(weights.init_group, groups.destroy_group, weights.begin_update, weights.end_update),
            *(weights.update_weights, weights.update_version),
        ]
        self._methods = {method.__name__: method for method in methods}

    def serve(self, handler: RouteHandler, client: ClientConnection, body: Body, id: bytes) -> None:
        route, method = handler.route, self._methods[handler.route.handler]
        if route.handler == "named_worker":
            route = next(iter(find("/" + handler.params["path"])[0]), route)
        if route.handler not in RELAYED:
            if change := _CHANGES.get(route.handler) or _CHANGES.get(route.path):
                method = partial(self._keep, change, method)
            _ControlTask(handler, client, body, id, method).start(self._tasks)
            return
        try:
            worker = worker_named(self._fleet, handler.params["id"])
        except HttpError as error:
            handler.reject(client, id, error)
        else:
            self._relay.serve_named(handler, client, body, id, worker.url)

    async def _keep(self, change: Change, method: Method, request: AdminRequest) -> Reply:
        async with self._state.keeping(change, request.is_forced):
            return await method(request)

    async def close(self) -> None:
        await self._tasks.cancel()
        self._weights.close()
