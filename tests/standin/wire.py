"""HTTP/1.1 as uvicorn serves it, on h11."""

import asyncio
import functools
import json
import socket
import struct
from http import HTTPStatus
from urllib.parse import parse_qsl, unquote

import h11


def dumps(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


class Call:
    """One request that an engine got, and the means to answer it."""

    def __init__(self, connection, request, body):
        self.connection = connection
        self.method = request.method.decode()
        self.target = request.target.decode()
        path, _, query = self.target.partition("?")
        self.path, self.query = unquote(path), dict(parse_qsl(query))
        self.header_list = [(name.decode(), value.decode("latin-1")) for name, value in request.headers]
        self.headers = dict(self.header_list)
        self.body = body
        self.time = asyncio.get_running_loop().time()
        self.fault = None
        self.status = None
        self.sent = 0  # body bytes
        self.answered = False  # whether the whole reply was written
        self.closed = False  # whether the connection ended before that

    def __repr__(self):
        return f"<{self.method} {self.target} {self.body[:200]!r}>"

    @functools.cached_property
    def json(self):
        return json.loads(self.body)

    async def reply(self, content=b"", status=200, content_type="application/json", headers=()):
        """Answer with bytes as they are, a string as text, or anything else as JSON."""
        if isinstance(content, str):
            content, content_type = content.encode(), "text/plain; charset=utf-8"
        elif not isinstance(content, bytes):
            content = dumps(content)
        self._start(status, [("content-length", str(len(content))), ("content-type", content_type), *headers])
        await self.write(b"" if self.method == "HEAD" else content)
        self.end()

    def start_stream(self, content_type="text/event-stream; charset=utf-8"):
        if self.status is None:
            self._start(200, [("content-type", content_type)])

    def _start(self, status, headers):
        self.status = status
        headers = [("date", "Thu, 01 Jan 2026 00:00:00 GMT"), ("server", "uvicorn"), *headers]
        self.connection.send(h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=headers))

    async def write(self, data):
        await self.fault.on_write(self, data)
        self.sent += len(data)
        self.connection.send(h11.Data(data))
        await self.connection.writable.wait()

    def end(self):
        self.connection.send(h11.EndOfMessage())
        self.answered = True


class Connection(asyncio.Protocol):
    def __init__(self, engine):
        self.engine = engine
        self.http = h11.Connection(h11.SERVER, max_incomplete_event_size=1 << 17)
        self.writable = asyncio.Event()
        self.writable.set()
        self.stale = False  # closed by us, though the peer cannot know yet
        self.call = self.task = self.idle_timer = None

    def connection_made(self, transport):
        self.transport = transport
        self.engine.connections.add(self)
        if not self.engine.alive:
            self.reset()

    def connection_lost(self, error):
        self.engine.connections.discard(self)
        self._stop_idle_timer()
        if self.call:
            self.call.closed = not self.call.answered
        if self.task and self.engine.alive and self.engine.notice_secs and self.call.status is None:
            self.engine.lingering.add(self.task)
            asyncio.get_running_loop().call_later(self.engine.notice_secs, self.task.cancel)
        elif self.task:
            self.task.cancel()

    def pause_writing(self):
        self.writable.clear()

    def resume_writing(self):
        self.writable.set()

    def data_received(self, data):
        self._stop_idle_timer()
        if self.stale:
            return self.reset()
        self.http.receive_data(data)
        try:
            self._read()
        except h11.RemoteProtocolError as error:
            self.engine.cluster.violations.append(f"bad HTTP: {error}")
            self.reset()

    def _read(self):
        while (event := self.http.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
            if isinstance(event, h11.Request):
                self._stop_idle_timer()  # The request may have arrived before the last one's handler returned.
                self.request, self.pieces = event, []
            elif isinstance(event, h11.Data):
                self.pieces.append(event.data)
            elif isinstance(event, h11.EndOfMessage):
                self.call = Call(self, self.request, b"".join(self.pieces))
                self.engine.calls.append(self.call)
                self.task = asyncio.create_task(self._serve(self.call))

    async def _serve(self, call):
        try:
            await self.engine.serve(call)
        except Exception as error:
            self.engine.cluster.violations.append(f"{call} raised {error!r}")
            self.reset()
            raise
        self.task = None
        if self.http.our_state is not h11.DONE:
            return self.transport.close()
        self.http.start_next_cycle()
        self.idle_timer = asyncio.get_running_loop().call_later(self.engine.keep_alive, self.transport.close)
        self._read()

    def _stop_idle_timer(self):
        if self.idle_timer:
            self.idle_timer.cancel()

    def send(self, event):
        self.send_raw(self.http.send(event))

    def send_raw(self, data):
        if data and not self.transport.is_closing():
            self.transport.write(data)

    def reset(self):
        if not self.transport.is_closing():
            linger = struct.pack("ii", 1, 0)
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.transport.abort()
