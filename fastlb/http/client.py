"""One connection from a client: reads its requests, one at a time, and frames the answers."""

import asyncio
import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Final, Protocol, cast

from .body import Body as Body
from .body import Upload, as_utf8
from .chunks import LAST_CHUNK, ChunkDecoder, chunk
from .errors import FramingError, HttpError, ProtocolError
from .limits import Budget, Limits
from .outbox import COPY_LIMIT, Outbox
from .request import NO_HEAD, Head, HeadReader, recognise
from .response import MAX_HEAD
from .template import Template

_PHRASES: Final = {status.value: status.phrase for status in HTTPStatus}
_STATUS_LINES: Final = [f"HTTP/1.1 {status} {_PHRASES.get(status, '')}\r\n".encode() for status in range(1000)]
_SMALL_BODY: Final = 4096  # A route that needs no body still accepts this many bytes.
_SLOWEST_UPLOAD: Final = 1024  # A body must arrive with at least this many bytes a second.
_IDLE_SECS: Final = 620  # Clients should close first, and Google Cloud's load balancer keeps a connection for 600 s.
_LINGER_SECS: Final = 5
_LINES_PER_TURN: Final = 4096  # A body of tiny chunks gives the loop a turn after this many lines of framing.
_BRACE: Final = 123  # Nearly every body starts with this byte, and then needs no look at its encoding.
_IDLE: Final = 0
_HEAD: Final = 1
_BODY: Final = 2
_PUT_OFF: Final = 3  # The rest of a read, which is in `_unread`, waits for the next turn of the loop.
_BUSY: Final = 4
_CLOSING: Final = 5
_SERVING: Final = (_BODY, _PUT_OFF, _BUSY)


class Handler(Protocol):
    """Answers the requests that share one head."""

    denial: HttpError | None  # If this is set, the request is refused without waiting for its body.
    needs_body: bool  # If this is false, the connection waits only for a small body.
    budget: Budget | None  # If this is set, the bodies count against it too.

    def serve(self, client: "ClientConnection", body: Body) -> None: ...
    def refuse(self, client: "ClientConnection", error: HttpError) -> None: ...


class Listener(Protocol):
    """Answers the current request, and hears what happens to its client meanwhile."""

    def client_left(self) -> None: ...
    def client_pressure_changed(self) -> None: ...


class Owner(Protocol):
    """Keeps track of which connections are open, and of what has been logged about them."""

    def connection_opened(self, connection: "ClientConnection") -> None: ...
    def connection_closed(self, connection: "ClientConnection") -> None: ...
    def warn_once(self, message: str) -> None: ...


HandlerFor = Callable[[Head, "ClientConnection"], Handler]


class ClientConnection(asyncio.Protocol):
    """Reads the requests of one client, hands each to its handler, and frames the answers.

    Only one request is served at a time, and pipelined bytes wait until its answer has ended. The handler must end each
    answer once: with `respond`, with a last call of `stream`, or with `cut`. If the client leaves first, the attached
    listener is told once, and is then detached. A body counts against the server's limits from its arrival until
    `release_body`, the end of the answer or the loss of the connection.
    """

    transport: asyncio.Transport

    def __init__(self, limits: Limits, outbox: Outbox, handler_for: HandlerFor, owner: Owner) -> None:
        self.full = False  # While this is set, the client reads more slowly than the router writes.
        self.head = NO_HEAD
        self.knows_length = False  # The head of the present stream has a Content-Length.
        self._is_lent = False
        self._last_event = b""  # The event that `cut_after` was given waits here while the socket is lent.
        self._limits = limits
        self._outbox = outbox
        self._handler_for = handler_for
        self._owner = owner
        self._listener: Listener | None = None
        self._handler: Handler | None = None
        self._template: Template | None = None  # A head that matches this has the same handler.
        self._budget: Budget | None = None
        self._state = _IDLE
        self._deadline = limits.now + limits.timeout
        self._reader: HeadReader | None = None
        self._chunks: ChunkDecoder | None = None
        self._upload: Upload | None = None
        self._body_left = self._most_lines = 0
        self._charged = 0  # This many bytes of the current body count against the server's limit.
        self._unread = b""  # Pipelined requests wait here until the current one is answered.
        self._keep_alive = False
        self._unsent = 0
        self._unsent_since = 0.0
        self._waits_for_room = False  # The next request is put off until the client has read the last answer.
        self._progress: asyncio.Event | None = None  # The event exists only once someone has waited for it.

    # Reading

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._owner.connection_opened(self)

    def data_received(self, data: bytes) -> None:
        state = self._state
        try:
            if state == _IDLE:
                at, length = (0, 0) if self._template is None else self._template.match(data)
                if at:
                    self._begin_body(data, at, length)
                elif (head := recognise(data)) is not None:
                    self._begin(head, data, head.size)
                else:
                    self._read_head(data)
            elif state == _BODY:
                self._read_body(data, 0)
            elif state == _HEAD:
                self._read_head(data)
            elif state != _CLOSING:
                self._unread += data
                if len(self._unread) > MAX_HEAD:
                    self.transport.pause_reading()
        except HttpError as error:
            if isinstance(error, ProtocolError):
                self._owner.warn_once(error.message)
            self._refuse(error)
        except FramingError as error:
            self._refuse(HttpError(400, f"Malformed request: {error}."))

    def _read_head(self, data: bytes) -> None:
        if self._reader is None:
            if not data.lstrip(b"\r\n"):  # Some clients end a body with a spare line break.
                return
            self._reader, self._handler, self._state = HeadReader(), None, _HEAD
            self._deadline = self._limits.now + self._limits.timeout
        end = self._reader.feed(data)
        if end is not None:
            self._begin(self._reader.head, data, end)

    def _begin(self, head: Head, data: bytes, at: int) -> None:
        self.head, self._reader, self._template = head, None, head.template
        self._handler = handler = self._handler_for(head, self)
        self._budget = handler.budget
        self._begin_body(data, at, head.length)

    def _begin_body(self, data: bytes, at: int, length: int) -> None:
        head, limits, handler = self.head, self._limits, self._handler
        assert handler is not None
        end = at + length
        if end <= len(data) and not head.chunked:
            self._charge(length)
            is_plain = not length or data[at] == _BRACE or handler.denial is not None
            self._serve(handler, data[at:end] if is_plain else as_utf8(data[at:end], head.coding), data[end:])
            return
        if handler.denial is not None:
            raise handler.denial
        limits.check_size(length)
        self._state, self._body_left, self._deadline = _BODY, length, limits.now + limits.timeout
        self._chunks = ChunkDecoder() if head.chunked else None
        self._upload, self._most_lines = Upload(length, head.coding), _LINES_PER_TURN
        if head.expects_continue:
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._read_body(data, at)

    def _read_body(self, data: bytes, at: int) -> None:
        payload: bytes | memoryview
        if self._chunks is None:
            payload = memoryview(data)[at : at + self._body_left]
            at += len(payload)
            self._body_left -= len(payload)
            done = not self._body_left
        else:
            payload, at = self._chunks.feed(data, at, self._most_lines)
            done = self._chunks.done
        upload = self._upload
        assert self._handler is not None and upload is not None
        self._charge(len(payload))
        upload.add(payload)
        if upload.size > _SMALL_BODY and not self._handler.needs_body:
            raise HttpError(413, f"This route takes no body over {_SMALL_BODY} bytes.")
        if done:
            self._upload = None
            self._serve(self._handler, upload.body(), data[at:])
            return
        earned = self._deadline + len(payload) / _SLOWEST_UPLOAD
        self._deadline = min(earned, self._limits.now + self._limits.timeout)
        if at < len(data):  # The decoder has had its share of this turn.
            self._state, self._unread = _PUT_OFF, data[at:]
            self.transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._read_on)

    def _read_on(self) -> None:
        if self._state == _PUT_OFF and not self.transport.is_closing():
            self._state, rest, self._unread = _BODY, self._unread, b""
            self._most_lines += _LINES_PER_TURN
            self.transport.resume_reading()
            self.data_received(rest)

    def _charge(self, size: int, is_body: bool = True) -> None:
        self._charged += size
        if self._budget is not None:
            self._budget.add(size)
        self._limits.charge(size, self._charged if is_body else 0)
        if self._budget is not None and size:
            self._limits.check_budget(self._budget, self._charged)

    def _serve(self, handler: Handler, body: Body, rest: bytes) -> None:
        self._state, self._unread, self._keep_alive = _BUSY, rest, self.head.keep_alive
        handler.serve(self, body)

    def _refuse(self, error: HttpError) -> None:
        """Answer a request that was not read to its end, which leaves the connection unusable."""
        self._state, self._keep_alive, self._reader, self._upload = _CLOSING, False, None, None
        if self._handler is None:
            self.head = NO_HEAD
            self._handler = self._handler_for(self.head, self)
        self._handler.refuse(self, error.with_traceback(None))

    def charge_copy(self, size: int) -> None:
        """Count a copy that the handler keeps of part of the body. Raises HttpError if the server has no room."""
        self._charge(size, is_body=False)

    def release_body(self) -> None:
        """Stop counting the current request's body, which the handler no longer keeps."""
        self._limits.release(self._charged)
        if self._budget is not None:
            self._budget.add(-self._charged)
        self._charged = 0

    def forget_handler(self) -> None:
        """The next request gets a new handler, even if it repeats the last head."""
        self._template = None

    # Writing

    def attach(self, listener: Listener) -> None:
        """Tell `listener` what happens to the client, until the current answer ends."""
        self._listener = listener

    @property
    def attached(self) -> bool:
        return self._listener is not None

    def write(self, framed: bytes) -> None:
        self._outbox.write(self.transport, framed)

    def flush(self) -> None:
        """Give the transport all that has been written."""
        self._outbox.flush()

    def respond(self, status: int, headers: bytes, body: bytes) -> None:
        if not self._keep_alive or self._limits.draining or self.head.http10:
            headers += self._connection_header()
        length = len(body)
        if self.head.method == "HEAD":
            body = b""
        if length < COPY_LIMIT:
            self.write(b"%b%bcontent-length: %d\r\n\r\n%b" % (_STATUS_LINES[status], headers, length, body))
        else:
            head = b"%b%bcontent-length: %d\r\n\r\n" % (_STATUS_LINES[status], headers, length)
            self._outbox.write_pieces(self.transport, (head, body))
        self._finish()

    def stream_head(self, headers: bytes, length: int = 0) -> bytes:
        """Return the head that the first call of `stream` must be given. A `length` of 0 is unknown."""
        self.knows_length = length > 0
        if length:
            headers += b"content-length: %d\r\n" % length
        elif self.head.http10:
            self._keep_alive = False
        else:
            headers += b"transfer-encoding: chunked\r\n"
        return b"%b%b%b\r\n" % (_STATUS_LINES[200], headers, self._connection_header())

    def stream(self, head: bytes, payload: bytes, last: bool) -> None:
        if self.head.http10 or self.knows_length:
            self.write(head + payload)
        elif len(payload) < COPY_LIMIT:
            self.write(head + (chunk(payload) + LAST_CHUNK if last else chunk(payload)))
        else:
            ending = b"\r\n" + LAST_CHUNK if last else b"\r\n"
            self._outbox.write_pieces(self.transport, (b"%b%x\r\n" % (head, len(payload)), payload, ending))
        if last:
            self._finish()

    def cut(self) -> None:
        """End a stream so that it cannot pass for complete."""
        self._listener = None
        if self.head.http10 and not self.transport.is_closing():  # In HTTP/1.0 a plain close ends a whole stream.
            with suppress(OSError):
                reset = struct.pack("ii", 1, 0)
                self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
        self.close()

    def close(self) -> None:
        self._state, self._deadline = _CLOSING, self._limits.now + self._limits.timeout
        self.flush()
        self.transport.close()
        self._report_progress()

    def _connection_header(self) -> bytes:
        if self._limits.draining or not self._keep_alive:
            self._keep_alive = False
            return b"connection: close\r\n"
        return b"connection: keep-alive\r\n" if self.head.http10 else b""

    def _finish(self) -> None:
        self._listener = None
        self.release_body()
        self._report_progress()
        if not self._keep_alive:
            if self._state == _CLOSING or self._unread:
                self._linger()
            else:
                self.close()
        elif self._unread or self.full:
            asyncio.get_running_loop().call_soon(self._next_request)
        else:
            self._state, self._deadline = _IDLE, self._limits.now + _IDLE_SECS

    def _next_request(self) -> None:
        if self.full:  # A client that does not read its answers gets no more of them.
            self._waits_for_room = True
        elif not self.transport.is_closing():
            unread, self._unread = self._unread, b""
            self._state, self._deadline = _IDLE, self._limits.now + _IDLE_SECS
            self._report_progress()
            self.data_received(unread)
            if len(self._unread) <= MAX_HEAD and not self.transport.is_closing():
                self.transport.resume_reading()

    def _linger(self) -> None:
        """Read on for a while: closing on unread bytes sends a reset, which can destroy the answer."""
        self._state, self._deadline = _CLOSING, self._limits.now + _LINGER_SECS
        self.flush()
        if not self.transport.is_closing():
            self.transport.resume_reading()
            if self.transport.can_write_eof():
                self.transport.write_eof()

    def pause_writing(self) -> None:
        self.full = True
        if self._listener is not None:
            self._listener.client_pressure_changed()

    def resume_writing(self) -> None:
        self.full = False
        self._unsent = 0
        self._report_progress()
        if self._waits_for_room:
            self._waits_for_room = False
            asyncio.get_running_loop().call_soon(self._next_request)
        if self._listener is not None:
            self._listener.client_pressure_changed()

    # Lending

    def lend(self) -> None:
        """Someone else writes the stream until `take_back`. Meanwhile only `cut_after` may be given output."""
        self._is_lent = True

    def take_back(self, unsent: bytes) -> None:
        self._is_lent = False
        if unsent:
            self.write(unsent)
        if self._last_event:
            self.cut_after(self._last_event)

    def cut_after(self, event: bytes) -> None:
        """Send one more event, which says what went wrong, and cut the stream."""
        if self._is_lent:
            self._listener, self._last_event = None, event
        else:
            self.stream(b"", event, last=False)
            self.cut()

    # Ending

    @property
    def busy(self) -> bool:
        """Whether a request is being received or answered, or the end of an answer is still unsent."""
        self.flush()
        return self._state in _SERVING or self.transport.get_write_buffer_size() > 0

    async def progress(self) -> None:
        """Wait until a busy connection may have stopped being busy."""
        unsent = self.transport.get_write_buffer_size()
        if unsent and self._state not in _SERVING and not self.transport.is_closing():
            # With these limits the transport pauses writing now, and resumes once its buffer is empty.
            self.transport.set_write_buffer_limits(unsent - 1, 0)
        if self._progress is None:
            self._progress = asyncio.Event()
        self._progress.clear()
        await self._progress.wait()

    def _report_progress(self) -> None:
        if self._progress is not None:
            self._progress.set()

    def sweep(self, now: float, stall_secs: float) -> int:
        """Enforce the time limits. Returns how many bytes wait for the client to read them."""
        if self._is_lent:  # The stream comes back as soon as its client is slow or gone.
            return 0
        if (unsent := self.transport.get_write_buffer_size()) != self._unsent:
            self._unsent, self._unsent_since = unsent, now
        elif unsent:
            if now - self._unsent_since > stall_secs:
                self.transport.abort()
        elif len(self._unread) > MAX_HEAD and not self.transport.is_closing() and self._has_hung_up():
            self.transport.abort()
        elif self._state != _BUSY and now > self._deadline:
            if self._state in (_HEAD, _BODY, _PUT_OFF):
                self._refuse(HttpError(408, "The request stalled: see --client-timeout-secs."))
            else:
                self.transport.abort()
        return unsent

    def _has_hung_up(self) -> bool:
        """Ask the socket itself, because no EOF arrives while reading is paused."""
        poll = select.poll()
        poll.register(self.transport.get_extra_info("socket").fileno(), getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poll.poll(0))

    def eof_received(self) -> None:
        self.flush()
        self._tell_listener()  # This cannot be left to connection_lost, which waits for unsent bytes.

    def connection_lost(self, error: Exception | None) -> None:
        self._state, self._keep_alive, self._handler, self.full = _CLOSING, False, None, False
        self._tell_listener()
        self.release_body()
        self._report_progress()
        self._owner.connection_closed(self)

    def _tell_listener(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.client_left()
