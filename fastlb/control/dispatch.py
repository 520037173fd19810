"""Runs each control request as a task, in the endpoint that the route table names."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import cast

from ..fleet.registry import Fleet
from ..http.client import Body, ClientConnection
from ..http.errors import HttpError
from ..http.fetch import JSON, Reply
from ..protocol.errors import error_body
from ..protocol.routes import RELAYED, ROUTES, find
from ..relay.entry import Entry
from ..relay.relay import STOPPING, Relay
from ..telemetry.counters import Cause
from .ask import Ask
from .broadcast import Broadcast
from .info import Info
from .lifecycle import Lifecycle
from .membership import Membership, worker_named
from .roles import Roles
from .single import Single
from .weights import Weights

log = logging.getLogger("fastlb.control")

Endpoint = Callable[[Ask], Awaitable[Reply]]


class _Running:
    def __init__(self, ask: Ask, task: asyncio.Task[None]) -> None:
        self._ask, self._task = ask, task

    def client_left(self) -> None:
        self._ask.left = True
        if self._ask.entry.route.access in ("open", "normal"):  # a change to the fleet is carried through
            self._task.get_loop().call_soon(self._task.cancel)  # once it has started, so that it is logged

    def client_pressure_changed(self) -> None:
        """Nothing is streamed."""


class Control:
    def __init__(self, fleet: Fleet, relay: Relay) -> None:
        self._fleet, self._relay = fleet, relay
        lifecycle = Lifecycle(fleet, relay)
        self._weights = weights = Weights(fleet, lifecycle)
        parts = [Info(fleet, relay), Membership(fleet), Roles(fleet), Single(fleet, weights), Broadcast(fleet)]
        self._endpoints = {
            way: _endpoint(way, *parts, lifecycle, weights) for way in {route.way for route in ROUTES} - {*RELAYED}
        }
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self, entry: Entry, client: ClientConnection, body: Body, id: bytes) -> None:
        if entry.route.way == "named_worker" and any(
            route.way in RELAYED for route in find("/" + entry.params["path"])[0]
        ):
            try:
                worker = worker_named(self._fleet, entry.params["id"])
            except HttpError as error:
                entry.reject(client, id, error)
            else:
                self._relay.serve_named(entry, client, body, id, worker)
            return
        ask = Ask(entry, id, body)
        task = asyncio.create_task(self._run(ask, client))
        client.listener = _Running(ask, task)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run(self, ask: Ask, client: ClientConnection) -> None:
        entry, started = ask.entry, monotonic()
        cause: Cause = "completed"
        try:
            reply = await self._endpoints[entry.route.way](ask)
            if reply.status >= 400:
                cause = "refused" if reply.status < 500 else "worker_failed"
        except HttpError as error:
            reply, cause = _error(entry, error.status, error.message), "rejected"
        except asyncio.CancelledError:
            reply, cause = _error(entry, 503, STOPPING), "shutdown"
        except Exception:
            log.exception("%s failed", entry.route.path)
            reply, cause = _error(entry, 500, "The router failed; its log says why."), "rejected"
        if ask.left:
            reply, cause = Reply(499), "client_left"
        else:
            client.respond(reply.status, reply.headers + entry.headers_for(ask.id), reply.body)
        entry.record(ask.id, reply.status, started, cause, "control", "".join(f" worker={url}" for url in ask.workers))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._weights.close()


def _endpoint(name: str, *parts: object) -> Endpoint:
    [found] = (getattr(part, name) for part in parts if hasattr(part, name))
    return cast(Endpoint, found)


def _error(entry: Entry, status: int, message: str) -> Reply:
    return Reply(status, error_body(entry.route.dialect, status, message), JSON)
