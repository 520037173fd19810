"""Where requests come in. All that follows from a head is worked out once, for every request that repeats it."""

import secrets
import time
from collections.abc import Callable
from typing import Final
from urllib.parse import parse_qsl

from ..args import RouterArgs
from ..classes import CLASSES, DEFAULT_CLASS
from ..http.client import Body, ClientConnection, Handler
from ..http.errors import HttpError
from ..http.fetch import JSON, bearer
from ..http.request import Head
from ..protocol import routes
from ..protocol.dialects import DIALECTS
from ..protocol.faults import with_code
from ..protocol.splice import encode
from ..telemetry.access import AccessLog
from ..telemetry.counters import Cause, Counters, Phase
from ..telemetry.lines import text_of
from ..telemetry.timeline import Timeline, Trace
from .access import Guard, bearer_token, presents
from .tenants import Tenant, Tenants, class_named

_ID_HEADERS = ("x-request-id", "x-correlation-id", "x-trace-id", "request-id")
_MAX_ID: Final = 200
_MAX_LOGGED_PATH = 200
_MOST_ROUTINGS: Final = 256
_CLASS_HEADER: Final = b"x-smg-priority"
_TRACE_HEADERS: Final = (b"traceparent", b"tracestate")
# SGLang 0.5.23 reads the routing key under its first name, and 1.0.1 under the second.
_FOR_THE_ENGINE: Final = (b"x-smg-routing-key", b"x-sgl-routing-key", b"x-custom-labels")
_FORWARDED: Final = frozenset(
    (b"content-type", b"accept", b"baggage", b"x-correlation-id", *_TRACE_HEADERS, *_FOR_THE_ENGINE)
)
_FORWARDED_PREFIX = b"x-sglext-"
_NOWHERE = routes.Route("other", (), "open", "", "sglang")
_now: Final = time.monotonic  # Compiled code calls this without looking it up in its module.

BeginTrace = Callable[[str, str, bytes, dict[bytes, bytes]], Trace]  # It takes the method, route, id and headers.
_RoutingKey = tuple[object, ...]
Serve = Callable[["RouteHandler", ClientConnection, Body, bytes], None]


class HandlerFactory:
    """Makes a handler for each new head, and holds what all handlers share."""

    def __init__(
        self,
        args: RouterArgs,
        counters: Counters,
        access_log: AccessLog,
        tenants: Tenants,
        relay: Serve,
        control: Serve,
        probe_with_client_key: Callable[[bytes], object],
        begin_trace: BeginTrace | None = None,
    ) -> None:
        self.args, self.counters, self.access_log = args, counters, access_log
        self.relay, self.control, self.probe_with_client_key = relay, control, probe_with_client_key
        self.begin_trace = begin_trace
        self.tenants = tenants
        self.id_headers = [name.strip().lower().encode() for name in args.request_id_headers or _ID_HEADERS]
        self._id_prefix = secrets.token_hex(8).encode()
        self._last_id = 10**15  # From here on every id has 32 digits.
        self.configure()

    def configure(self) -> None:
        """Follow the router's options, which may have changed."""
        self.guard = Guard(self.args)
        self._routings: dict[_RoutingKey, _Routing] = {}

    def new_id(self) -> bytes:
        self._last_id += 1
        return b"%b%d" % (self._id_prefix, self._last_id)

    def handler_for(self, head: Head, client: ClientConnection) -> "RouteHandler":
        headers = head.headers
        authorization, api_key, tenant = headers.get(b"authorization"), headers.get(b"x-api-key"), None
        if self.tenants.are_on:
            tenant = self.tenants.with_key(bearer_token(authorization or b""), api_key or b"")
        credentials = (authorization, api_key) if tenant is None else None  # All tenants may call the same routes.
        key: _RoutingKey = (head.method, head.target, head.names, credentials, headers.get(b"origin"))
        routing = self._routings.get(key)
        if routing is None:
            routing = _Routing(self, head, client, tenant is not None)
            # Whether an admin call is allowed depends on the caller's address too, and on more of the headers.
            if routing.denial is None and routing.route.access in ("open", "normal") and head.method != "OPTIONS":
                if len(self._routings) >= _MOST_ROUTINGS:
                    self._routings.clear()
                self._routings[key] = routing
        if routing.has_client_key:  # Workers that want a key are read with this one, on whatever route it comes.
            self.probe_with_client_key(routing.authorization)
        return RouteHandler(self, head, routing, tenant)


class _Routing:
    """What follows from a head's request line, header names and credentials: the route, and who may call it.

    All heads that agree in those share one routing, so it must read no other header's value.
    """

    def __init__(self, factory: HandlerFactory, head: Head, client: ClientConnection, has_tenant_key: bool) -> None:
        args = factory.args
        self.reply_headers = factory.guard.cors_headers(head)
        self._find_route(factory.guard, head, client, has_tenant_key)
        name = args.tenant_header_name.encode()
        is_named = args.trust_tenant_header and name in head.headers and not has_tenant_key and self.denial is None
        self.tenant_header = name if is_named else b""
        self.has_class = _CLASS_HEADER in head.headers and self.route.handler in routes.RELAYED and self.denial is None
        self.dialect = DIALECTS[self.route.dialect]
        self.is_anthropic = self.route.dialect == "messages"  # That SDK reads a request's id under another name.
        self.served_by = self.route.handler
        self.needs_body = self.route.access != "open"  # Otherwise callers with no key could fill the buffer.
        self.counters = factory.counters.route(self.method_label, self.route.path)
        model = dict(parse_qsl(head.query.decode("latin-1"))).get("model")
        self.is_poll = self.route.methods == ("GET",) and self.route.handler not in routes.RELAYED
        self.model = encode(model) if model else b""  # As JSON, this stands in for a `model` that the body lacks.
        self.serve = factory.relay if self.route.handler in routes.RELAYED else factory.control
        path = head.target.partition(b"?")[0][:_MAX_LOGGED_PATH]  # The query is left out, since it may hold anything.
        self.logged = factory.access_log.describe(head.method, text_of(path))

        self.target = head.target
        if self.route.handler == "named_worker":
            self.target = b"/" + b"".join(head.target.split(b"/", 3)[3:])
        elif not self.params:  # Workers get the path as the table spells it.
            self.target = self.route.path.encode() + (b"?" + head.query if head.query else b"")
        self.request_line = b"%b %b HTTP/1.1\r\n" % (head.method.encode(), self.target)
        self.id_names = [name for name in factory.id_headers if name in head.headers]
        self.forwarded_names = [name for name in head.names if name in _FORWARDED or name.startswith(_FORWARDED_PREFIX)]
        self.relayed_names = self.forwarded_names
        if factory.begin_trace is not None:  # Each leg then names its own span as the parent.
            self.relayed_names = [name for name in self.forwarded_names if name not in _TRACE_HEADERS]
        self.authorization, self.has_client_key = b"", False
        if args.needs_key:  # Any header of a tenant may hold its key, which no worker must see.
            self.authorization = bearer(args.api_key) if args.api_key else b""
        elif (given := head.headers.get(b"authorization")) and not presents(head, args.admin_api_key):
            self.authorization, self.has_client_key = b"authorization: %b\r\n" % given, self.denial is None

    def _find_route(self, guard: Guard, head: Head, client: ClientConnection, has_tenant_key: bool) -> None:
        found, self.params = routes.find(head.path)
        self.denial: HttpError | None = None
        self.method_label = head.method
        for self.route in found:
            # HEAD is served only where GET changes nothing.
            if head.method in self.route.methods or (head.method == "HEAD" and self.route.methods == ("GET",)):
                self.denial = guard.denial(self.route, head, client, has_tenant_key)
                return
        self.method_label = "other"
        if found:
            allowed = ", ".join(method for route in found for method in route.methods)
            self.denial = HttpError(405, f"This route takes {allowed}.", b"allow: %b\r\n" % allowed.encode())
        else:
            self.route, self.denial = _NOWHERE, HttpError(404, "No such route.")


class RouteHandler(Handler):
    """All that follows from one head: its routing, its tenant, its id, and the headers for the workers and the client.

    A connection keeps its handler for as long as its heads differ only in their length, so nothing here may depend on
    a body. Every request that a handler counts is ended once, by `account_for`.
    """

    def __init__(self, factory: HandlerFactory, head: Head, routing: _Routing, tenant: Tenant | None) -> None:
        self.head, self._factory, self._routing = head, factory, routing
        self.route, self.params, self.target = routing.route, routing.params, routing.target
        self.dialect, self.served_by, self.needs_body = routing.dialect, routing.served_by, routing.needs_body
        self.denial, self.authorization = routing.denial, routing.authorization
        self.reply_headers, self._counters, self.model = routing.reply_headers, routing.counters, routing.model
        headers = head.headers
        self.routing_key = headers.get(b"x-smg-routing-key") or None
        self.upstream_head = routing.request_line + _lines(headers, routing.relayed_names)
        self._id = b""
        for name in routing.id_names:
            self._id = self._id or headers[name][:_MAX_ID]
        tenants, class_ = factory.tenants, DEFAULT_CLASS
        self.tenant, self.has_tenants = tenant or tenants.nobody, tenants.are_on
        try:
            if routing.tenant_header:
                self.tenant = tenants.in_header(headers[routing.tenant_header])
            if routing.has_class:
                class_ = class_named(headers[_CLASS_HEADER])
        except HttpError as error:
            self.denial = error
        self.share = self.tenant.shares[max(class_, self.tenant.max_class)]
        self.budget = self.tenant.budget if self.has_tenants else None

    @property
    def forwarded(self) -> bytes:
        """The client's header lines that a control request passes on."""
        return _lines(self.head.headers, self._routing.forwarded_names)

    def serve(self, client: ClientConnection, body: Body) -> None:
        if self.denial is not None:
            self.refuse(client, self.denial)
            return
        self._counters.count()
        self._routing.serve(self, client, body, self._id or self._factory.new_id())

    def refuse(self, client: ClientConnection, error: HttpError) -> None:
        self._counters.count()
        id = self._id or self._factory.new_id()
        if b"access-control-allow-methods" in self.reply_headers:  # This is a preflight from a listed origin.
            client.respond(200, self.headers_for(id), b"")
            self.account_for(id, 200, _now(), "completed", "control")
        else:
            self.reject(client, id, error)

    def reject(self, client: ClientConnection, id: bytes, error: HttpError) -> None:
        """Answer a request that goes no further."""
        client.respond(error.status, JSON + error.headers + self.headers_for(id), self.error_body(error))
        self.account_for(id, error.status, _now(), "rejected", "request")

    def error_body(self, error: HttpError) -> bytes:
        body = self.dialect.error_body(error.status, error.message)
        return with_code(body, error.code) if error.code else body

    def headers_for(self, id: bytes) -> bytes:
        headers = b"%bx-request-id: %b\r\n" % (self.reply_headers, id)
        return b"%brequest-id: %b\r\n" % (headers, id) if self._routing.is_anthropic else headers

    @property
    def is_logged(self) -> bool:
        return self._factory.access_log.enabled

    def begin(self, id: bytes, streamed: bool, counters: Counters) -> Timeline:
        """Count a generation request that has been read, in the counters of its model."""
        factory, head, route = self._factory, self.head, self._counters
        if counters is not factory.counters:
            route = counters.route(self._routing.method_label, self.route.path)
        route.count_generation(streamed)
        begin_trace = factory.begin_trace
        trace = None if begin_trace is None else begin_trace(head.method, self.route.path, id, head.headers)
        timeline = Timeline(id, counters, route, trace)
        if self.share.class_ != DEFAULT_CLASS:
            timeline.has_class(CLASSES[self.share.class_])
        return timeline

    def account_for(
        self,
        id: bytes,
        status: int,
        started: float,
        cause: Cause,
        phase: Phase,
        workers: str = "",
        timeline: Timeline | None = None,
    ) -> None:
        """Count and log the end of a request."""
        factory, seconds = self._factory, _now() - started
        if timeline is None:
            factory.counters.count_ending(self._counters, status, seconds, cause, phase)
        else:
            timeline.counters.count_ending(timeline.route, status, seconds, cause, phase)
        if timeline is not None and timeline.trace is not None:
            timeline.trace.end(status, cause, phase, timeline)
        log = factory.access_log
        if log.enabled and (log.shows_polls or not (self._routing.is_poll and status == 200)):
            logged_id = log.spell(text_of(id)) if self._id else id.decode()
            who = self.tenant.logged if self.has_tenants else ""
            log.write(self._routing.logged, logged_id, status, seconds, cause, phase, workers, timeline, who)


def _lines(headers: dict[bytes, bytes], names: list[bytes]) -> bytes:
    return b"".join([b"%b: %b\r\n" % (name, headers[name]) for name in names])
