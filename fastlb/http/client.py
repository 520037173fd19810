"""One connection from a client: reads its requests, one at a time, and frames the answers."""

import asyncio
import select
import socket
import struct
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Final, Protocol, cast

from .chunks import LAST_CHUNK, ChunkDecoder, chunk
from .errors import FramingError, HttpError
from .request import Head, HeadReader
from .response import MAX_HEAD

if TYPE_CHECKING:
    from .server import Server

Body = bytes | bytearray

_PHRASES: Final = {status.value: status.phrase for status in HTTPStatus}
_STATUS_LINES: Final = [f"HTTP/1.1 {status} {_PHRASES.get(status, '')}\r\n".encode() for status in range(1000)]
COPY_LIMIT: Final = 16 * 1024  # below this, joining is cheaper than a gathered write
_TOKEN_BODY: Final = 4096
_SLOWEST_UPLOAD: Final = 1024  # bytes per second
_IDLE_SECS: Final = 600  # longer than clients keep their pools, so that they close first
_LINGER_SECS: Final = 5
_IDLE: Final = 0
_HEAD: Final = 1
_BODY: Final = 2
_BUSY: Final = 3
_CLOSING: Final = 4


class Handler(Protocol):
    """Answers the requests that share one head."""

    denial: HttpError | None  # if set, the body is not worth reading
    needs_body: bool  # if not, only a token one is waited for

    def serve(self, client: "ClientConnection", body: Body) -> None: ...
    def refuse(self, client: "ClientConnection", error: HttpError) -> None: ...


class Listener(Protocol):
    """Whoever is answering the current request."""

    def client_left(self) -> None: ...
    def client_pressure_changed(self) -> None: ...


class ClientConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, server: "Server") -> None:
        self.listener: Listener | None = None
        self.full = False  # the client reads slower than we write
        self.head = Head()
        self._server = server
        self._handler: Handler | None = None
        self._state = _IDLE
        self._deadline = server.now + server.timeout
        self._reader: HeadReader | None = None
        self._chunks: ChunkDecoder | None = None
        self._body = bytearray()
        self._body_left = 0
        self._charged = 0  # our share of the server's buffered bytes
        self._backlog = b""  # pipelined bytes
        self._keep_alive = False
        self._unsent = 0
        self._unsent_since = 0.0

    # Reading

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)

    def data_received(self, data: bytes) -> None:
        state = self._state
        try:
            if state == _IDLE:
                at, length = (0, 0) if self.head.template is None else self.head.template.match(data)
                if at:
                    self._begin_body(data, at, length)
                else:
                    self._read_head(data)
            elif state == _BODY:
                self._read_body(data, 0)
            elif state == _HEAD:
                self._read_head(data)
            elif state == _BUSY:
                self._backlog += data
                if len(self._backlog) > MAX_HEAD:
                    self.transport.pause_reading()
        except HttpError as error:
            self._refuse(error)
        except FramingError as error:
            self._refuse(HttpError(400, f"Malformed request: {error}."))

    def _read_head(self, data: bytes) -> None:
        if self._reader is None:
            if not data.lstrip(b"\r\n"):  # some clients end a body with a spare line break
                return
            self._reader, self._handler, self._state = HeadReader(), None, _HEAD
            self._deadline = self._server.now + self._server.timeout
        end = self._reader.feed(data)
        if end is not None:
            self.head, self._reader = self._reader.head, None
            self._handler = self._server.handler_for(self.head, self)
            self._begin_body(data, end, self.head.length)

    def _begin_body(self, data: bytes, at: int, length: int) -> None:
        head, server, handler = self.head, self._server, self._handler
        assert handler is not None
        end = at + length
        if end <= len(data) and not head.chunked:
            self._charge(length)
            self._serve(handler, data[at:end], data[end:])
            return
        if handler.denial is not None:
            raise handler.denial
        server.check_size(length)
        self._state, self._body_left, self._deadline = _BODY, length, server.now + server.timeout
        self._chunks = ChunkDecoder() if head.chunked else None
        if head.expects_continue:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._read_body(data, at)

    def _read_body(self, data: bytes, at: int) -> None:
        payload: bytes | memoryview
        if self._chunks is None:
            payload = memoryview(data)[at : at + self._body_left]
            at += len(payload)
            self._body_left -= len(payload)
            done = not self._body_left
        else:
            payload, at = self._chunks.feed(data, at)
            done = self._chunks.done
        assert self._handler is not None
        self._charge(len(payload))
        self._body += payload
        if len(self._body) > _TOKEN_BODY and not self._handler.needs_body:
            raise HttpError(413, f"This route takes no body over {_TOKEN_BODY} bytes.")
        if done:
            body, self._body = self._body, bytearray()
            self._serve(self._handler, body, data[at:])
        else:
            earned = self._deadline + len(payload) / _SLOWEST_UPLOAD
            self._deadline = min(earned, self._server.now + self._server.timeout)

    def _charge(self, size: int) -> None:
        server = self._server
        self._charged += size
        server.buffered += size
        if self._charged > server.max_body or server.buffered > server.max_buffered:
            server.check_size(self._charged)
            if size:
                raise server.out_of_buffer()

    def _serve(self, handler: Handler, body: Body, rest: bytes) -> None:
        self._state, self._backlog, self._keep_alive = _BUSY, rest, self.head.keep_alive
        handler.serve(self, body)

    def _refuse(self, error: HttpError) -> None:
        """Answer a request that was not read to its end, which leaves the connection unusable."""
        self._state, self._keep_alive, self._reader, self._body = _CLOSING, False, None, bytearray()
        if self._handler is None:
            self.head = Head()
            self._handler = self._server.handler_for(self.head, self)
        self._handler.refuse(self, error.with_traceback(None))

    def release_body(self) -> None:
        """The current request's body is no longer kept."""
        self._server.buffered -= self._charged
        self._charged = 0

    # Writing

    def respond(self, status: int, headers: bytes, body: bytes) -> None:
        if not self._keep_alive or self._server.draining or self.head.http10:
            headers += self._connection_header()
        length = len(body)
        if self.head.method == "HEAD":
            body = b""
        transport = self.transport
        if transport.is_closing():
            pass
        elif length < COPY_LIMIT:
            transport.write(b"%b%bcontent-length: %d\r\n\r\n%b" % (_STATUS_LINES[status], headers, length, body))
        else:
            transport.writelines((b"%b%bcontent-length: %d\r\n\r\n" % (_STATUS_LINES[status], headers, length), body))
        self._finish()

    def stream_head(self, headers: bytes) -> bytes:
        """What to write before a stream's first bytes."""
        if self.head.http10:
            self._keep_alive = False
        else:
            headers += b"transfer-encoding: chunked\r\n"
        return b"%b%b%b\r\n" % (_STATUS_LINES[200], headers, self._connection_header())

    def stream(self, head: bytes, payload: bytes, last: bool) -> None:
        if not self.head.http10:
            payload = chunk(payload) + LAST_CHUNK if last else chunk(payload)
        if not self.transport.is_closing():
            self.transport.write(head + payload)
        if last:
            self._finish()

    def cut(self) -> None:
        """End a stream so that it cannot pass for complete."""
        self.listener = None
        if self.head.http10 and not self.transport.is_closing():  # a plain close is how its streams end
            with suppress(OSError):
                reset = struct.pack("ii", 1, 0)
                self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
        self.close()

    def close(self) -> None:
        self._state, self._deadline = _CLOSING, self._server.now + self._server.timeout
        self.transport.close()

    def _connection_header(self) -> bytes:
        if self._server.draining or not self._keep_alive:
            self._keep_alive = False
            return b"connection: close\r\n"
        return b"connection: keep-alive\r\n" if self.head.http10 else b""

    def _finish(self) -> None:
        server = self._server
        self.listener = None
        server.buffered -= self._charged
        self._charged = 0
        if not self._keep_alive:
            if self._state == _CLOSING or self._backlog:
                self._linger()
            else:
                self.close()
        elif self._backlog or self.full:
            server.loop.call_soon(self._next_request)
        else:
            self._state, self._deadline = _IDLE, server.now + _IDLE_SECS

    def _next_request(self) -> None:
        if self.full:  # a client that does not read its answers gets no more of them
            self._server.loop.call_later(0.01, self._next_request)
        elif not self.transport.is_closing():
            backlog, self._backlog = self._backlog, b""
            self._state, self._deadline = _IDLE, self._server.now + _IDLE_SECS
            self.data_received(backlog)
            if len(self._backlog) <= MAX_HEAD and not self.transport.is_closing():
                self.transport.resume_reading()

    def _linger(self) -> None:
        """Read on for a while: closing on unread bytes sends a reset, which can destroy the answer."""
        self._state, self._deadline = _CLOSING, self._server.now + _LINGER_SECS
        if not self.transport.is_closing():
            self.transport.resume_reading()
            if self.transport.can_write_eof():
                self.transport.write_eof()

    def pause_writing(self) -> None:
        self.full = True
        if self.listener is not None:
            self.listener.client_pressure_changed()

    def resume_writing(self) -> None:
        self.full = False
        self._unsent = 0
        if self.listener is not None:
            self.listener.client_pressure_changed()

    # Ending

    @property
    def busy(self) -> bool:
        return self._state in (_BODY, _BUSY) or self.transport.get_write_buffer_size() > 0

    def sweep(self, now: float) -> None:
        """Enforce the time limits."""
        if (unsent := self.transport.get_write_buffer_size()) != self._unsent:
            self._unsent, self._unsent_since = unsent, now
        elif unsent:
            if now - self._unsent_since > self._server.timeout:
                self.transport.abort()
        elif len(self._backlog) > MAX_HEAD and not self.transport.is_closing() and self._has_hung_up():
            self.transport.abort()
        elif self._state != _BUSY and now > self._deadline:
            if self._state in (_HEAD, _BODY):
                self._refuse(HttpError(408, "The request stalled: see --client-timeout-secs."))
            else:
                self.transport.abort()

    def _has_hung_up(self) -> bool:
        """While reading is paused, no EOF arrives."""
        poll = select.poll()
        poll.register(self.transport.get_extra_info("socket").fileno(), getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poll.poll(0))

    def eof_received(self) -> None:
        self._tell_listener()  # now: connection_lost waits for unsent bytes

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        self._state, self._keep_alive, self._handler, self.full = _CLOSING, False, None, False
        self._tell_listener()
        self.release_body()
        if self._server.on_disconnect is not None:
            self._server.on_disconnect()

    def _tell_listener(self) -> None:
        listener, self.listener = self.listener, None
        if listener is not None:
            listener.client_left()
