"""Endpoints that one worker answers: any, the one that holds a session, or the one that is named."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count
from urllib.parse import quote

import msgspec

from ..dispatch.dispatcher import Dispatcher
from ..dispatch.placement import needs_plain_worker
from ..fleet.fleet import Fleet
from ..fleet.worker import Endpoint, Worker
from ..http.errors import HttpError
from ..http.fetch import Reply
from ..protocol import routes
from ..protocol.splice import encode, extended
from .fanout import QUICK_SECS, as_one, fan_out, fan_out_together, members, outcome_of
from .info import read_info, redacted
from .membership import worker_named
from .request import AdminRequest
from .roles import Roles
from .suspension import Suspensions
from .weights import UPDATE_PATHS, Weights

_TRIES = 3
_LIST_SECS = 2  # Once one worker has listed its models, the others get this much longer.


class _Session(msgspec.Struct):
    session_id: str | None = None


def _session_in(request: AdminRequest, is_new: bool) -> tuple[str | None, str | None, object]:
    """A session's name as the client gives it and as workers know it, and the body for them if it must change."""
    given, tenant = request.read(_Session).session_id, request.handler.tenant
    if not tenant.name or (given is None and not is_new):
        return given, given, None
    own = tenant.namespace.new_name() if given is None else tenant.namespace.own(given)
    return given, own, msgspec.Raw(extended(request.document(), b',"session_id":' + encode(own)))


class OneWorker:
    def __init__(
        self, fleet: Fleet, weights: Weights, suspensions: Suspensions, roles: Roles, dispatcher: Dispatcher
    ) -> None:
        self._fleet, self._weights, self._roles, self._dispatcher = fleet, weights, roles, dispatcher
        self._suspending = {
            "/pause_generation": suspensions.pause,
            "/continue_generation": suspensions.unpause,
            "/release_memory_occupation": suspensions.release_memory,
            "/resume_memory_occupation": suspensions.resume_memory,
        }
        self._next = count().__next__

    async def any_worker(self, request: AdminRequest) -> Reply:
        return await self._first_answer(request.forward if request.handler.route.access == "admin" else request.ask)

    async def models(self, request: AdminRequest) -> Reply:
        """Workers differ in their adapters, so the list is the union of theirs, and any of them may know a name."""
        workers = [worker for worker in self._fleet.workers.values() if self._fleet.standing(worker).grade]
        outcomes = await fan_out_together(workers, request.ask, lambda each, _: None if each.error else _LIST_SECS)
        replies = list({each.reply.body: each.reply for each in outcomes if each.reply.status == 200}.values())
        if not replies:
            refusal = next((each.reply for each in outcomes if each.reply.status < 500), None)
            return refusal or await self.any_worker(request)
        if request.params or len(replies) == 1:
            return replies[0]
        cards: dict[object, object] = {}
        for card in (card for reply in replies for card in reply.fields().get("data") or ()):
            cards.setdefault(card.get("id"), card)
        return Reply.of(replies[0].fields() | {"data": list(cards.values())})

    async def model_info(self, request: AdminRequest) -> Reply:
        reply = await self._first_answer(lambda worker: read_info(request, worker, b"model_info"), rotate=False)
        if reply.status >= 500:
            raise HttpError(502, f"The worker gives {reply.status} for /model_info.")
        return reply

    async def _first_answer(self, call: Callable[[Worker], Awaitable[Reply]], rotate: bool = True) -> Reply:
        workers = [worker for worker in self._fleet.workers.values() if worker.is_up]
        if not workers:
            raise HttpError(503, "No worker is up.")
        first = self._next() % len(workers) if rotate else 0
        workers = sorted(workers[first:] + workers[:first], key=lambda each: -self._fleet.standing(each).grade)
        for worker in workers[:_TRIES]:
            outcome = await outcome_of(worker, call(worker))
            if outcome.reply.status < 500:
                break
        if outcome.error is not None:
            raise HttpError(503, f"No worker answers: {outcome.why}.")
        return outcome.reply

    async def open_session(self, request: AdminRequest) -> Reply:
        await self._read_with_key_of(request)
        given, own, document = _session_in(request, is_new=True)
        endpoint = self._holder(own, "A session")
        reply = await _answer(endpoint.worker, request.forward(endpoint.worker, document=document))
        if reply.status != 200 or not isinstance(name := reply.json(), str):
            return reply
        self._fleet.sessions.settle(name, endpoint)
        return reply if given in (None, name) else Reply.of(given)

    async def close_session(self, request: AdminRequest) -> Reply:
        """A session that was never opened is one of the radix cache, and any worker may hold part of it."""
        _, name, document = _session_in(request, is_new=False)
        if name is None or (endpoint := self._fleet.sessions.home_of(name)) is None:
            workers = members(self._fleet)
            outcomes = await fan_out(workers, lambda each: request.forward(each, None, document, timeout=QUICK_SECS))
            return as_one([outcome for outcome in outcomes if not outcome.unsent] or outcomes)
        reply = await _answer(endpoint.worker, request.forward(endpoint.worker, document=document))
        if reply.status == 200:
            self._fleet.sessions.settle(name, None)
        return reply

    async def stored_response(self, request: AdminRequest) -> Reply:
        await self._read_with_key_of(request)
        handler, given = request.handler, request.params["id"]
        name = handler.tenant.namespace.own(given)
        if self._fleet.sessions.home_of(name) is None and (
            search := self._fleet.sessions.seek(name, handler.authorization)
        ):
            await asyncio.wait([search])
        worker = self._holder(name, "A stored response").worker
        if not handler.tenant.name:
            return await _answer(worker, request.forward(worker))
        if "/" in name:  # A proxy in front of the worker could resolve the path to another route.
            raise HttpError(404, "No such response.")
        path = handler.route.path.replace("{id}", quote(name)).encode()
        reply = await _answer(worker, request.forward(worker, b"?".join(filter(None, (path, handler.head.query)))))
        if name == given:
            return reply
        return Reply(reply.status, handler.tenant.namespace.restored(reply.body), reply.headers)

    async def _read_with_key_of(self, request: AdminRequest) -> None:
        """Where only clients have the workers' key, no worker is on offer while it is read with this client's."""
        key = request.handler.authorization
        await self._dispatcher.changes.until(lambda: not self._fleet.probe_with_client_key(key))

    def _holder(self, name: str | None, what: str) -> Endpoint:
        """The endpoint that holds `name` or, for an unknown name, the next plain one."""
        lineup = self._fleet.lineup
        if name and (endpoint := self._fleet.sessions.home_of(name)):
            return endpoint
        if plain := lineup.alone["regular"]:
            return lineup.candidates[plain[self._next() % len(plain)]].endpoint
        if self._fleet.is_disaggregated and not lineup.workers("regular"):
            raise needs_plain_worker(what)
        raise HttpError(503, lineup.shortage("regular"))

    async def named_worker(self, request: AdminRequest) -> Reply:
        worker, path = worker_named(request.registry, request.params["id"]), "/" + request.params["path"]
        found, _ = routes.find(path)
        if found and request.handler.head.method in found[0].methods:
            if found[0].path in UPDATE_PATHS:
                return await self._weights.update_one(request, worker, found[0].path)
            if found[0].path in self._suspending:
                return await self._suspending[found[0].path](request, worker)
            if found[0].handler == "switch_role":
                await self._roles.refuse_harm(request, worker)
        reply = await _answer(worker, request.forward(worker, access=found[0].access if found else "admin"))
        if reply.status == 200 and path.rstrip("/").endswith("server_info"):
            return Reply.of(redacted(self._fleet.args, worker, reply))
        if reply.status == 200 and path == "/flush_cache":
            worker.lose_cache()
            self._dispatcher.gossip.cache_flushed(worker)
        if found and found[0].handler in ("switch_role", "update_version", "load_adapter", "unload_adapter"):
            await self._fleet.look_at(worker)
            self._fleet.amend(worker)  # This writes down the role that the reading has found.
        return reply

    async def named_only(self, request: AdminRequest) -> Reply:
        path = request.handler.route.path
        raise HttpError(400, f"{path} is about one worker: call /workers/{{id}}{path}, with an id from /workers.")

    async def websocket(self, request: AdminRequest) -> Reply:
        raise HttpError(501, "The router does not relay WebSocket routes: connect to a plain worker directly.")


async def _answer(worker: Worker, call: Awaitable[Reply]) -> Reply:
    outcome = await outcome_of(worker, call)
    if outcome.error is not None:
        raise HttpError(outcome.reply.status, f"The worker failed: {outcome.why}.")
    return outcome.reply
