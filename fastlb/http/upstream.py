"""Connections to one worker, and the requests that travel on them."""

import asyncio
import errno
from collections import deque
from collections.abc import Awaitable, Callable
from io import BytesIO
from time import monotonic
from typing import Final, cast

from .errors import ConnectError, FramingError, StaleError
from .outbox import Pieces, running_outbox
from .pipe import Pipe
from .response import Response
from .transcript import Transcript

Message = bytes | Pieces
Connect = Callable[[Callable[[], asyncio.Protocol]], Awaitable[object]]

CONNECT_SECS: Final = 5
_IDLE_SECS: Final = 3  # SGLang closes idle connections after 5.
_STALE_SECS: Final = 2  # A stale socket shows within a round trip. A later loss means that the worker had the request.
_MAX_WHOLE: Final = 2 * 2**20  # A larger body comes in parts, if its transfer takes them.
_MIN_PART: Final = 200_000  # One full read makes a part.
_OUR_LIMITS: Final = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


def is_our_limit(error: BaseException) -> bool:
    """Whether a connection could not be made because this process lacks a socket, which says nothing of the peer."""
    return getattr(error.__cause__, "errno", None) in _OUR_LIMITS


class Transfer:
    """One request to a worker. It ends once: with on_response, on_stream's last call, on_failure, or cancel.

    Until then it either waits for a connection or has one.
    """

    def __init__(self, message: Message, streams: bool) -> None:
        self.message = message
        self.streams = streams  # A stream of events comes to on_stream as it arrives, and not to on_response whole.
        self.connection: WorkerConnection | None = None
        self.connecting: asyncio.Task[None] | None = None

    def on_response(self, response: Response, body: bytes) -> None:
        raise NotImplementedError

    def takes_parts(self) -> bool:
        """Whether a large 200 may come to on_part, so that on_response gets only the rest."""
        return False

    def on_part(self, response: Response, part: bytes) -> None:
        raise NotImplementedError

    def on_stream(self, response: Response, payload: bytes, piped: bytes) -> None:
        """In the last call, `piped` holds the last two reads that went through a pipe."""
        raise NotImplementedError

    def on_failure(self, error: Exception) -> None:
        raise NotImplementedError

    def wait_for(self, connecting: "asyncio.Task[None] | None") -> None:
        self.connecting = connecting

    def travel_on(self, connection: "WorkerConnection | None") -> None:
        self.connection = connection

    def forget_message(self) -> None:
        self.message = b""

    def cancel(self, drain: bool = False) -> None:
        """Close the connection, which aborts the request; or, with `drain`, let its answer pass unread."""
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.abandon(drain)
        elif self.connecting is not None:
            if not drain:  # With `drain` the new connection joins the pool, which could otherwise stay empty.
                self.connecting.cancel()
            self.connecting = None


class WorkerConnection(asyncio.Protocol):
    """One connection to a worker, which carries one transfer at a time.

    The transfer hears nothing of the reads that its pipe takes, if it has one. The first other read ends the pipe.
    """

    transport: asyncio.Transport

    def __init__(self, pool: "Pool") -> None:
        self.transfer: Transfer | None = None
        self.since = 0.0  # The connection last became idle, was reused or was abandoned at this time.
        self._pool = pool
        self._outbox = running_outbox()
        self._pipe: Pipe | None = None
        # The pipe's last two reads are kept, because a stream's error event is followed by one more.
        self._last_piped = self._earlier_piped = b""
        self._response: Response | None = None
        self._body: BytesIO | None = None  # It grows read by read, since one join at the end would hold the loop.
        self._paused = False
        self._recall: Callable[[], None] | None = None  # This is set while someone else reads the socket.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._pool.opened(self)

    def send(self, transfer: Transfer, reused_at: float = 0.0) -> None:
        self.transfer, self._response, self.since = transfer, Response(), reused_at
        transfer.travel_on(self)
        message = _under(self._pool.path, transfer.message) if self._pool.path else transfer.message
        if isinstance(message, bytes):
            self._outbox.write(self.transport, message)
        else:
            self._outbox.write_pieces(self.transport, message)

    def pipe_to(self, pipe: Pipe | None) -> None:
        self._pipe = pipe

    @property
    def transcript(self) -> Transcript | None:
        return None if self._pipe is None else self._pipe.transcript

    def end_pipe(self) -> bool:
        """Let the transfer hear the next read. Returns whether any read could bypass it until now, or still can."""
        was_piped, self._pipe = self._pipe is not None, None
        if self._recall is not None:
            self._recall()
        return was_piped or self._recall is not None

    @property
    def pool(self) -> "Pool":
        return self._pool

    @property
    def has_collected(self) -> bool:
        """Whether it has read bytes that the transfer has yet to get."""
        return self._body is not None

    @property
    def is_lent(self) -> bool:
        return self._recall is not None

    @property
    def is_paused(self) -> bool:
        """Whether nobody reads it."""
        return self._paused and self._recall is None

    @property
    def can_be_lent(self) -> bool:
        return self._pipe is not None and self._pipe.only_forwards and not self._paused

    def lend(self, recall: Callable[[], None]) -> None:
        """Read nothing until `take_back`, since someone else does. `abandon` calls `recall`."""
        self.pause(True)
        self._recall = recall

    def take_back(self, earlier_piped: bytes, last_piped: bytes) -> None:
        self._recall = None
        if last_piped:
            self._earlier_piped, self._last_piped = earlier_piped or self._last_piped, last_piped
        self.pause(False)

    def data_received(self, data: bytes) -> None:
        pipe = self._pipe
        if pipe is not None:
            if pipe.takes(data):
                self._pool.hear()
                self._earlier_piped, self._last_piped = self._last_piped, data
                return
            self._pipe = None
        response, transfer = self._response, self.transfer
        if response is None:
            self.transport.abort()
            return
        try:
            payload = response.feed(data)
        except FramingError as error:
            self.fail(error)
            return
        if response.done:
            self._complete(response, payload)
        elif payload and transfer is not None:
            if response.delimiter and transfer.streams:
                transfer.on_stream(response, payload, b"")
            else:
                self._collect(transfer, response, payload)

    def _collect(self, transfer: Transfer, response: Response, payload: bytes) -> None:
        body = self._body = self._body or BytesIO()
        body.write(payload)
        is_due = body.tell() > max(_MAX_WHOLE - response.left, _MIN_PART)
        if is_due and response.status == 200 and transfer.takes_parts():
            self._body = None
            transfer.on_part(response, body.getvalue())

    def _complete(self, response: Response, payload: bytes) -> None:
        transfer, pool = self.transfer, self._pool
        self.transfer = self._response = None
        if response.keep_alive and pool.reusing and not self.transport.get_write_buffer_size():
            if self._paused:
                self.pause(False)
            self.rest()
        else:
            self.transport.abort()
        if self._body is not None:
            self._body.write(payload)
            payload, self._body = self._body.getvalue(), None
        if transfer is not None:
            transfer.travel_on(None)
            if response.delimiter and transfer.streams:
                transfer.on_stream(response, payload, self.take_piped())
            else:
                transfer.on_response(response, payload)

    def take_piped(self) -> bytes:
        """The last two reads that went through a pipe."""
        piped, self._earlier_piped, self._last_piped = self._earlier_piped + self._last_piped, b"", b""
        return piped

    def rest(self) -> None:
        self.since = self._pool.now
        self._pool.keep(self)

    def pause(self, paused: bool) -> None:
        if paused != self._paused and self._recall is None and not self.transport.is_closing():
            self._paused = paused
            (self.transport.pause_reading if paused else self.transport.resume_reading)()

    def abandon(self, drain: bool) -> None:
        self.transfer = self._pipe = None
        self.since = self._pool.now
        if self._recall is not None:
            self._recall()
        if not drain:
            self._response = None
            self.transport.abort()

    def fail(self, error: Exception) -> None:
        transfer = self.transfer
        self.abandon(drain=False)
        if transfer is not None:
            transfer.travel_on(None)
            transfer.on_failure(error)

    def connection_lost(self, error: Exception | None) -> None:
        pool, transfer, response = self._pool, self.transfer, self._response
        pool.closed(self)
        if transfer is None or response is None:
            return
        if response.untouched and pool.now - self.since < _STALE_SECS:
            self.fail(StaleError("it had closed the connection"))
        elif error is not None:
            self.fail(error)
        else:
            try:
                response.feed_eof()
            except FramingError as cut:
                self.fail(cut)
            else:
                self._complete(response, b"")


class Pool:
    """The connections to one worker. A transfer takes the idle one that was used last, or else opens a new one.

    If the worker's URL ends in a `path`, as behind an ingress, that goes in front of every request's own path.
    """

    def __init__(
        self, connect: Connect, reusing: bool = True, connect_secs: float = CONNECT_SECS, path: str = ""
    ) -> None:
        self.reusing = reusing
        self.path = path.encode()
        self._connect_secs = connect_secs
        self.connections: set[WorkerConnection] = set()
        self.outputs = 0  # This grows whenever the worker is heard to produce output.
        self.now = monotonic()  # This is the time of the last sweep.
        self._idle: deque[WorkerConnection] = deque()
        # Each connection that is being opened has a task, a transfer that waits for it, and a deadline.
        self._connecting: dict[WorkerConnection, tuple[asyncio.Task[None], Transfer, float]] = {}
        self._epoch = 0
        self._connect = connect

    def hear(self) -> None:
        self.outputs += 1

    def opened(self, connection: WorkerConnection) -> None:
        self.connections.add(connection)

    def closed(self, connection: WorkerConnection) -> None:
        self.connections.discard(connection)

    def keep(self, connection: WorkerConnection) -> None:
        self._idle.append(connection)

    def distrust_new_connections(self) -> None:
        """Another process may have taken the worker's place, so what is still connecting must not be sent."""
        self._epoch += 1

    def send(self, transfer: Transfer) -> None:
        idle = self._idle
        while idle:
            connection = idle.pop()
            if not connection.transport.is_closing():
                connection.send(transfer, self.now)
                return
        self.send_fresh(transfer)

    def send_fresh(self, transfer: Transfer) -> None:
        connection = WorkerConnection(self)
        task = asyncio.get_running_loop().create_task(self._connect_and_send(connection, transfer, self._epoch))
        self._connecting[connection] = task, transfer, monotonic() + self._connect_secs
        transfer.wait_for(task)

    async def _connect_and_send(self, connection: WorkerConnection, transfer: Transfer, epoch: int) -> None:
        try:
            await self._connect(lambda: connection)
            if connection.transport.is_closing():
                raise ConnectionResetError("it closed the connection at once")
        except (OSError, UnicodeError) as error:
            _not_connected(transfer, error)
        else:
            self._connected(connection, transfer, current=epoch == self._epoch)
        finally:
            self._connecting.pop(connection, None)

    def _connected(self, connection: WorkerConnection, transfer: Transfer, current: bool) -> None:
        wanted = transfer.connecting is not None
        transfer.wait_for(None)
        if current and wanted:
            connection.send(transfer)
        elif current and self.reusing:
            connection.rest()
        else:
            connection.transport.abort()
            if wanted:
                transfer.on_failure(ConnectError("it may have restarted"))

    def sweep(self, now: float) -> None:
        self.now = now
        for connection, (task, transfer, deadline) in tuple(self._connecting.items()):
            if now > deadline:
                del self._connecting[connection]
                if task.cancel():
                    _not_connected(transfer, TimeoutError())
        while self._idle and now - self._idle[0].since > _IDLE_SECS:
            self._idle.popleft().transport.abort()
        if len(self.connections) > len(self._idle):
            for connection in tuple(self.connections):
                if connection.transfer is None and connection.since and now - connection.since > _IDLE_SECS:
                    connection.transport.abort()

    def fail_all(self, error: Exception) -> None:
        self._idle.clear()
        for connection in tuple(self.connections):
            connection.fail(error)

    def close(self, error: Exception) -> None:
        self.reusing = False
        self.fail_all(error)


def _under(path: bytes, message: Message) -> Message:
    """Put `path` in front of the request's target, which follows the first space."""
    parts = (message,) if isinstance(message, bytes) else message
    return bytes(parts[0]).replace(b" ", b" " + path, 1), *parts[1:]


def _not_connected(transfer: Transfer, error: Exception) -> None:
    if transfer.connecting is not None:
        transfer.wait_for(None)
        failure = ConnectError(f"cannot connect: {str(error) or 'timed out'}")
        failure.__cause__ = error
        transfer.on_failure(failure)
