"""Where requests come in. All that follows from a head is worked out once, for every request that repeats it."""

import re
import secrets
from collections.abc import Callable
from itertools import count
from time import monotonic

import orjson

from ..args import RouterArgs
from ..fleet.worker import bearer
from ..http.client import Body, ClientConnection
from ..http.errors import HttpError
from ..http.fetch import JSON
from ..http.request import Head
from ..protocol import routes
from ..protocol.errors import error_body
from ..telemetry.access import AccessLog
from ..telemetry.counters import Cause, Counters, Phase
from .access import Guard, presents

_ID_HEADERS = ("x-request-id", "x-correlation-id", "x-trace-id", "request-id")
_MAX_ID = 200
_MAX_LOGGED_PATH = 200
_FORWARDED = frozenset((b"content-type", b"accept", b"traceparent", b"tracestate", b"baggage", b"x-sgl-routing-key"))
_PLAIN_TEXT = re.compile(rb"[\w./:@+-]+")
_NOWHERE = routes.Route("other", (), "open", "", "native")

Serve = Callable[["Entry", ClientConnection, Body, bytes], None]


class Door:
    """What all entries share."""

    def __init__(
        self,
        args: RouterArgs,
        counters: Counters,
        access_log: AccessLog,
        relay: Serve,
        control: Serve,
        lend_key: Callable[[bytes], object],
    ) -> None:
        self.args, self.counters, self.access_log = args, counters, access_log
        self.relay, self.control, self.lend_key = relay, control, lend_key
        self.guard = Guard(args)
        self.id_headers = [name.strip().lower().encode() for name in args.request_id_headers or _ID_HEADERS]
        self.id_format = secrets.token_hex(8).encode() + b"%x"
        self.next_id = count(2**60).__next__

    def entry_for(self, head: Head, client: ClientConnection) -> "Entry":
        return Entry(self, head, client)


class Entry:
    def __init__(self, door: Door, head: Head, client: ClientConnection) -> None:
        self.head, self._door = head, door
        headers = head.headers
        self.reply_headers = door.guard.cors_headers(head)
        self._find_route(client)
        self.needs_body = self.route.access != "open"  # or callers with no key could fill the buffer
        self.routing_key = headers.get(b"x-smg-routing-key") or None
        self._id = next(filter(None, map(headers.get, door.id_headers)), b"")[:_MAX_ID]
        self._counters = door.counters.route(self._method_label, self.route.path)
        self._logged = ""
        self._serve = door.relay if self.route.way in routes.RELAYED else door.control

        self.target = head.target
        if self.route.way == "named_worker":
            self.target = b"/" + b"".join(head.target.split(b"/", 3)[3:])
        elif not self.params:  # as the table spells it
            self.target = self.route.path.encode() + (b"?" + head.query if head.query else b"")
        self.forwarded = b"".join(
            [b"%b: %b\r\n" % line for line in headers.items() if line[0] in _FORWARDED or line[0][:9] == b"x-sglext-"]
        )
        self.authorization = b""
        if door.args.api_key:
            self.authorization = bearer(door.args.api_key)
        elif (given := headers.get(b"authorization")) and not presents(head, door.args.admin_api_key):
            self.authorization = b"authorization: %b\r\n" % given
            if self.denial is None:  # generation lends it again, and waits for the result
                door.lend_key(self.authorization)
        start = b"%b %b HTTP/1.1\r\n" % (head.method.encode(), self.target)
        self.upstream_head = start + self.forwarded + self.authorization

    def _find_route(self, client: ClientConnection) -> None:
        head = self.head
        found, self.params = routes.find(head.path)
        self.denial: HttpError | None = None
        self._method_label = head.method
        for self.route in found:
            # HEAD only where GET changes nothing.
            if head.method in self.route.methods or (head.method == "HEAD" and self.route.methods == ("GET",)):
                self.denial = self._door.guard.denial(self.route.access, head, client)
                return
        self._method_label = "other"
        if found:
            allowed = ", ".join(method for route in found for method in route.methods)
            self.denial = HttpError(405, f"This route takes {allowed}.", b"allow: %b\r\n" % allowed.encode())
        else:
            self.route, self.denial = _NOWHERE, HttpError(404, "No such route.")

    def serve(self, client: ClientConnection, body: Body) -> None:
        if self.denial is not None:
            self.refuse(client, self.denial)
            return
        self._counters.requests += 1
        door = self._door
        self._serve(self, client, body, self._id or door.id_format % door.next_id())

    def refuse(self, client: ClientConnection, error: HttpError) -> None:
        self._counters.requests += 1
        id = self._id or self._door.id_format % self._door.next_id()
        if b"access-control-allow-methods" in self.reply_headers:  # a preflight from a listed origin
            client.respond(200, self.headers_for(id), b"")
            self.record(id, 200, monotonic(), "completed", "control")
        else:
            self.reject(client, id, error)

    def reject(self, client: ClientConnection, id: bytes, error: HttpError) -> None:
        """Answer a request that goes no further."""
        body = error_body(self.route.dialect, error.status, error.message)
        client.respond(error.status, JSON + error.headers + self.headers_for(id), body)
        self.record(id, error.status, monotonic(), "rejected", "request")

    def headers_for(self, id: bytes) -> bytes:
        return b"%bx-request-id: %b\r\n" % (self.reply_headers, id)

    def record(self, id: bytes, status: int, started: float, cause: Cause, phase: Phase, workers: str = "") -> None:
        """Count and log the end of a request."""
        door, seconds = self._door, monotonic() - started
        self._counters.duration.observe(seconds)
        if phase == "done" and status == 200:
            door.counters.completed += 1
        else:
            door.counters.endings[status, cause, phase] += 1
        if door.access_log.enabled:
            if not self._logged:  # without the query, which may hold anything
                path = self.head.target.partition(b"?")[0][:_MAX_LOGGED_PATH]
                self._logged = f"{self.head.method or '-'} {_quoted(path)}"
            logged_id = _quoted(id) if self._id else id.decode()
            door.access_log.write(self._logged, logged_id, status, seconds, cause, phase, workers)


def _quoted(text: bytes) -> str:
    """A client's text, such that it can pass for neither another field nor another line."""
    if _PLAIN_TEXT.fullmatch(text):
        return text.decode()
    return orjson.dumps(text.decode("ascii", "backslashreplace")).decode().replace("=", "\\u003d")
