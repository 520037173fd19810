"""Connections to one worker, and the requests that travel on them."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Final, cast

from .chunks import SIZE_LINES, are_whole_chunks
from .errors import ConnectError, FramingError, StaleError
from .response import Response

Message = bytes | tuple[bytes | bytearray | memoryview, ...]
Connect = Callable[[Callable[[], asyncio.Protocol]], Awaitable[object]]

CONNECT_SECS: Final = 5
_MAX_RECENT: Final = 4096
_NOTHING: Final = (b"", b"")
_IDLE_SECS: Final = 3  # SGLang closes idle connections after 5
_STALE_SECS: Final = 2  # a stale socket shows within a round trip; a later loss means that the worker had the request


class Transfer:
    """One request to a worker. It ends with on_response, on_stream's last call, on_failure, or cancel."""

    __slots__ = ("connecting", "connection", "message", "streams")

    message: Message
    streams: bool  # whether a stream of events should come to on_stream, rather than whole
    connection: "WorkerConnection | None"
    connecting: "asyncio.Task[None] | None"

    def on_response(self, response: Response, body: bytes) -> None:
        raise NotImplementedError

    def on_stream(self, response: Response, payload: bytes) -> None:
        raise NotImplementedError

    def on_failure(self, error: Exception) -> None:
        raise NotImplementedError

    def cancel(self, drain: bool = False) -> None:
        """Close the connection, which aborts the request; or, with `drain`, let its answer pass unread."""
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.abandon(drain)
        elif self.connecting is not None:
            if not drain:  # or its socket goes to the pool, which would otherwise stay empty
                self.connecting.cancel()
            self.connecting = None


class WorkerConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, pool: "Pool") -> None:
        # While set, reads that hold nothing but whole events go here as they are, framing and all.
        self.pipe: Callable[[bytes], None] | None = None
        self.recent = _NOTHING  # a stream's last two reads, if small: an error event is followed by one more
        self.transfer: Transfer | None = None
        self.since = 0.0  # when it last became idle, was reused or was abandoned
        self._pool = pool
        self._response: Response | None = None
        self._pieces: list[bytes] = []
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._pool.connections.add(self)

    def send(self, transfer: Transfer) -> None:
        self.transfer, self._response = transfer, Response()
        transfer.connection = self
        message = transfer.message
        if isinstance(message, bytes):
            self.transport.write(message)
        else:
            self.transport.writelines(message)

    def data_received(self, data: bytes) -> None:
        pipe = self.pipe
        if pipe is not None:
            if data.endswith(b"\n\n\r\n") and (
                data.startswith(SIZE_LINES.get(len(data), ())) or are_whole_chunks(data)
            ):
                self._pool.heard = True
                self.recent = self.recent[1], data if len(data) < _MAX_RECENT else b""
                try:  # noqa: SIM105
                    pipe(data)
                except RuntimeError:  # the client's transport has closed, and is about to say so
                    pass
                return
            self.pipe = None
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
                self._pool.heard = True
                self.recent = self.recent[1], payload if len(payload) < _MAX_RECENT else b""
                transfer.on_stream(response, payload)
            else:
                self._pieces.append(payload)

    def _complete(self, response: Response, payload: bytes) -> None:
        transfer, pool = self.transfer, self._pool
        self.transfer = self._response = None
        if response.keep_alive and pool.reusing and not self.transport.get_write_buffer_size():
            if self._paused:
                self.pause(False)
            self.since = pool.now
            pool.idle.append(self)
        else:
            self.transport.abort()
        if self._pieces:
            payload = b"".join((*self._pieces, payload))
            self._pieces.clear()
        if response.status == 200:
            pool.heard = True
        if transfer is not None:
            transfer.connection = None
            if response.delimiter and transfer.streams:
                response.ending, self.recent = b"".join((*self.recent, payload)), _NOTHING
                transfer.on_stream(response, payload)
            else:
                transfer.on_response(response, payload)

    def pause(self, paused: bool) -> None:
        if paused != self._paused and not self.transport.is_closing():
            self._paused = paused
            (self.transport.pause_reading if paused else self.transport.resume_reading)()

    def abandon(self, drain: bool) -> None:
        self.transfer = self.pipe = None
        self.since = self._pool.now
        if not drain:
            self._response = None
            self.transport.abort()

    def fail(self, error: Exception) -> None:
        transfer = self.transfer
        self.abandon(drain=False)
        if transfer is not None:
            transfer.connection = None
            transfer.on_failure(error)

    def connection_lost(self, error: Exception | None) -> None:
        pool, transfer, response = self._pool, self.transfer, self._response
        pool.connections.discard(self)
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
    def __init__(self, connect: Connect, reusing: bool = True) -> None:
        self.reusing = reusing
        self.connections: set[WorkerConnection] = set()
        self.idle: deque[WorkerConnection] = deque()
        self.epoch = 0  # raised when another process may have taken the worker's place
        self.heard = False  # set whenever the worker produces output
        self.now = monotonic()  # as of the last sweep
        self._connect = connect

    def send(self, transfer: Transfer) -> None:
        transfer.connecting = None
        idle = self.idle
        while idle:
            connection = idle.pop()
            if not connection.transport.is_closing():
                connection.since = self.now
                connection.send(transfer)
                return
        self.send_fresh(transfer)

    def send_fresh(self, transfer: Transfer) -> None:
        transfer.connection = None
        transfer.connecting = asyncio.create_task(self._connect_and_send(transfer, self.epoch))

    async def _connect_and_send(self, transfer: Transfer, epoch: int) -> None:
        connection = WorkerConnection(self)
        try:
            async with asyncio.timeout(CONNECT_SECS):
                await self._connect(lambda: connection)
            if connection.transport.is_closing():
                raise ConnectionResetError("it closed the connection at once")
        except (OSError, UnicodeError) as error:
            if transfer.connecting is not None:
                transfer.connecting = None
                failure = ConnectError(f"cannot connect: {str(error) or 'timed out'}")
                failure.__cause__ = error
                transfer.on_failure(failure)
        else:
            self._connected(connection, transfer, current=epoch == self.epoch)

    def _connected(self, connection: WorkerConnection, transfer: Transfer, current: bool) -> None:
        wanted, transfer.connecting = transfer.connecting is not None, None
        if current and wanted:
            connection.send(transfer)
        elif current and self.reusing:
            connection.since = self.now
            self.idle.append(connection)
        else:
            connection.transport.abort()
            if wanted:
                transfer.on_failure(StaleError("it may have restarted"))

    def sweep(self, now: float) -> None:
        self.now = now
        while self.idle and now - self.idle[0].since > _IDLE_SECS:
            self.idle.popleft().transport.abort()
        if len(self.connections) > len(self.idle):
            for connection in tuple(self.connections):
                if connection.transfer is None and connection.since and now - connection.since > _IDLE_SECS:
                    connection.transport.abort()

    def fail_all(self, error: Exception) -> None:
        self.idle.clear()
        for connection in tuple(self.connections):
            connection.fail(error)
