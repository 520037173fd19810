"""Runs each request of the router as a task, and writes its answer."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import orjson

from ..http.client import Body, ClientConnection
from ..http.errors import HttpError
from ..http.fetch import EVENT_STREAM, JSON, Reply
from ..protocol import routes
from ..protocol.errors import error_body, error_event
from ..protocol.events import DONE_EVENT
from .scheduler import LostError

log = logging.getLogger("fastlb.grpc")


class Turn:
    """One request and its answer."""

    task: asyncio.Task[None]

    def __init__(self, client: ClientConnection, body: Body) -> None:
        found, self.params = routes.find(client.head.path)
        self.route = found[0].path if found else client.head.path
        self.query, self.body = client.head.query, body
        self._dialect: routes.Dialect = found[0].dialect if found else "native"
        self._client = client
        self._streaming = self._left = False
        self._writable = asyncio.Event()

    async def send(self, events: list[object]) -> None:
        """The head waits for the first events, so that an early failure keeps its status."""
        if events:
            self._write(b"".join([b"data: %b\n\n" % orjson.dumps(event) for event in events]), last=False)
        while self._client.full:
            self._writable.clear()
            await self._writable.wait()

    def end(self, reply: Reply | None) -> None:
        if reply is None:
            self._write(DONE_EVENT, last=True)
        elif not self._left:
            self._client.respond(reply.status, reply.headers, reply.body)

    def fail(self, status: int, message: str) -> None:
        if self._streaming:
            self._write(error_event(self._dialect, status, message) + DONE_EVENT, last=True)
        else:
            self.end(Reply(status, error_body(self._dialect, status, message), JSON))

    def cut(self) -> None:
        self._client.cut()

    def _write(self, payload: bytes, last: bool) -> None:
        if not self._left:
            head = b"" if self._streaming else self._client.stream_head(EVENT_STREAM)
            self._streaming = True
            self._client.stream(head, payload, last)

    def client_left(self) -> None:
        self._left = True
        self.task.cancel()

    def client_pressure_changed(self) -> None:
        self._writable.set()


class BridgeHandler:
    denial: HttpError | None = None
    needs_body = True

    def __init__(self, answer: Callable[[Turn], Awaitable[Reply | None]], is_lost: Callable[[], bool]) -> None:
        """`answer` returns None if it has streamed."""
        self._answer, self._is_lost = answer, is_lost
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self, client: ClientConnection, body: Body) -> None:
        if self._is_lost():  # a pooled connection of a lost link: the router sends again on a new one
            client.transport.abort()
            return
        client.listener = turn = Turn(client, body)
        turn.task = asyncio.create_task(self._run(turn))
        self._tasks.add(turn.task)
        turn.task.add_done_callback(self._tasks.discard)

    def refuse(self, client: ClientConnection, error: HttpError) -> None:
        Turn(client, b"").fail(error.status, error.message)

    async def _run(self, turn: Turn) -> None:
        try:
            turn.end(await self._answer(turn))
        except HttpError as error:
            turn.fail(error.status, error.message)
        except LostError:
            turn.cut()  # as an HTTP worker's death looks
        except Exception:
            log.exception("%s failed for a gRPC worker", turn.route)
            turn.fail(500, "The router failed; its log says why.")

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
