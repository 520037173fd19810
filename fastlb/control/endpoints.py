"""Runs each control request as a task, in the endpoint that the route table names."""

from collections.abc import Awaitable, Callable
from time import monotonic

from ..dispatch.dispatcher import Dispatcher
from ..fleet.registry import Fleet
from ..http.client import Body, ClientConnection
from ..http.errors import HttpError, ShutdownError
from ..http.fetch import JSON, Reply
from ..http.tasks import RequestTask, TaskSet
from ..protocol.routes import RELAYED, find
from ..relay.entry import RouteHandler
from ..relay.relay import Relay
from ..telemetry.counters import Cause
from .aborts import Aborts
from .broadcast import Broadcast
from .groups import WeightGroups
from .info import Info
from .membership import Membership, worker_named
from .request import AdminRequest
from .roles import Roles
from .single import Single
from .suspension import Suspensions
from .weights import Weights


class _ControlTask(RequestTask):
    """Answers and records one control request. A change to the fleet is carried through even if the client leaves."""

    def __init__(
        self,
        handler: RouteHandler,
        client: ClientConnection,
        body: Body,
        id: bytes,
        method: Callable[[AdminRequest], Awaitable[Reply]],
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
        self._handler.record(self._id, reply.status, self._started, cause, "control", workers)


class Control:
    """Serves every route that is not generation."""

    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, relay: Relay) -> None:
        self._fleet, self._relay = fleet, relay
        self._tasks = TaskSet()
        aborts, groups = Aborts(fleet, dispatcher, relay, self._tasks), WeightGroups(fleet)
        self._weights = weights = Weights(fleet, aborts, groups, self._tasks)
        pauses, roles = Suspensions(fleet, aborts, dispatcher, relay), Roles(fleet, dispatcher)
        info, members, broadcast = Info(fleet, relay), Membership(fleet), Broadcast(fleet)
        single = Single(fleet, weights, pauses)
        methods: list[Callable[[AdminRequest], Awaitable[Reply]]] = [
            *(info.liveness, info.readiness, info.ready, info.health_generate, info.server_info),
            *(info.loads, info.total_load, info.engine_loads, info.engine_metrics),
            *(members.list_workers, members.get_worker, members.add_worker, members.remove_worker),
            *(members.readmit_worker, members.list_urls, members.add_url, members.remove_url, members.register),
            *(single.any_worker, single.model_info, single.open_session, single.close_session),
            *(single.stored_response, single.named_worker, single.named_only, single.websocket),
            *(broadcast.every_worker, broadcast.flush_cache, broadcast.check_weights),
            *(broadcast.load_adapter, broadcast.unload_adapter, aborts.abort, roles.switch_role),
            *(pauses.pause, pauses.unpause, pauses.release_memory, pauses.resume_memory),
            *(weights.init_group, groups.destroy_group, weights.begin_update, weights.end_update),
            *(weights.update_weights, weights.update_version),
        ]
        self._methods = {method.__name__: method for method in methods}

    def serve(self, handler: RouteHandler, client: ClientConnection, body: Body, id: bytes) -> None:
        name = handler.route.handler
        if name != "named_worker" or not any(each.handler in RELAYED for each in find("/" + handler.params["path"])[0]):
            _ControlTask(handler, client, body, id, self._methods[name]).start(self._tasks)
            return
        try:
            worker = worker_named(self._fleet, handler.params["id"])
        except HttpError as error:
            handler.reject(client, id, error)
        else:
            self._relay.serve_named(handler, client, body, id, worker.url)

    async def close(self) -> None:
        await self._tasks.cancel()
        self._weights.close()
