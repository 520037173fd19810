"""Runs each request that the router sends to the bridge, and writes its answer."""

from collections.abc import Awaitable, Callable

import orjson

from ..http.client import Body, ClientConnection
from ..http.errors import HttpError
from ..http.fetch import EVENT_STREAM, JSON, Reply
from ..http.limits import Budget
from ..http.tasks import RequestTask, TaskSet
from ..protocol import routes
from ..protocol.bodies import BadRequestError
from ..protocol.dialects import DIALECTS
from ..protocol.events import DONE_EVENT
from .scheduler import LostError

# An endpoint returns None if it has streamed its answer.
Endpoint = Callable[["BridgeRequest"], Awaitable[Reply | None]]


class BridgeRequest(RequestTask):
    """One HTTP request from the router to the bridge, and its answer.

    A stream's head waits for the first events, so that an early failure keeps its status. A later failure becomes the
    stream's last event. If the scheduler is lost, the connection is cut, as it would be by an HTTP worker's death.
    """

    def __init__(self, client: ClientConnection, body: Body, endpoint: Endpoint) -> None:
        found, self.path_params = routes.find(client.head.path)
        super().__init__(client, found[0].path if found else client.head.path)
        self.query = client.head.query
        self._body, self._endpoint = body, endpoint
        self._dialect = DIALECTS[found[0].dialect if found else "sglang"]
        self._streaming = False

    def take_body(self) -> Body:
        """Hand the body over, so that a long generation does not keep it in memory."""
        body, self._body = self._body, b""
        return body

    async def send(self, events: list[object]) -> None:
        """Stream these events, and wait until the router is ready for more."""
        if events:
            self._write(b"".join([b"data: %b\n\n" % orjson.dumps(event) for event in events]), last=False)
        await self.writable()

    async def answer(self) -> None:
        try:
            reply = await self._endpoint(self)
        except BadRequestError as error:
            raise HttpError(400, str(error)) from None
        except LostError:
            self.client.cut()
            return
        if reply is None:
            self._write(DONE_EVENT, last=True)
        else:
            self._respond(reply)

    def fail(self, error: HttpError) -> None:
        if self._streaming:
            self._write(self._dialect.error_event(error.status, error.message) + DONE_EVENT, last=True)
        else:
            self._respond(Reply(error.status, self._dialect.error_body(error.status, error.message), JSON))

    def _respond(self, reply: Reply) -> None:
        if not self.left:
            self.client.respond(reply.status, reply.headers, reply.body)

    def _write(self, payload: bytes, last: bool) -> None:
        if not self.left:
            head = b"" if self._streaming else self.client.stream_head(EVENT_STREAM)
            self._streaming = True
            self.client.stream(head, payload, last)


class BridgeHandler:
    """Starts a BridgeRequest for every request on one link, until that link has lost its scheduler."""

    denial: HttpError | None = None
    needs_body = True
    budget: Budget | None = None

    def __init__(self, endpoint: Endpoint, is_lost: Callable[[], bool]) -> None:
        self._endpoint, self._is_lost = endpoint, is_lost
        self._tasks = TaskSet()

    def serve(self, client: ClientConnection, body: Body) -> None:
        if self._is_lost():  # The router took a pooled connection of a lost link, and will send again on a new one.
            client.transport.abort()
        else:
            BridgeRequest(client, body, self._endpoint).start(self._tasks)

    def refuse(self, client: ClientConnection, error: HttpError) -> None:
        BridgeRequest(client, b"", self._endpoint).fail(error)

    async def close(self) -> None:
        await self._tasks.cancel()
