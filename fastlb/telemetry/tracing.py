"""OpenTelemetry traces. Spans hold nothing from a body or from a worker's message, and no header but the request id."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .lines import text_of
from .timeline import Timeline

_LAST_SPANS_SECS = 2  # A stop waits this long for the collector to take what is left.
_W3C = TraceContextTextMapPropagator()  # SGLang finds its parent in these headers, whatever OTEL_PROPAGATORS says.
_FAULTS = ("worker_failed", "timeout", "shutdown", "stream_lost")  # After its first event, a stream's status is 200.


class RequestTrace:
    """The span of one request, with a child for each wait and each leg. A leg's headers make it the engine's parent."""

    def __init__(self, tracer: Tracer, method: str, route: str, id: bytes, headers: dict[bytes, bytes]) -> None:
        given = {name: text_of(headers[name.encode()]) for name in _W3C.fields if name.encode() in headers}
        attributes = {"http.request.method": method, "http.route": route, "fastlb.request_id": text_of(id)}
        # An empty context keeps out the current span of a program that embeds the router.
        self._span = tracer.start_span(f"{method} {route}", _W3C.extract(given, Context()), SpanKind.SERVER, attributes)
        self._start_child = partial(tracer.start_span, context=set_span_in_context(self._span, Context()))
        self._legs: dict[object, Span] = {}

    def waited(self, wait: str, seconds: float) -> None:
        began = time.time_ns() - int(seconds * 1e9)
        self._start_child("queue", attributes={"fastlb.wait": wait}, start_time=began).end()

    def begin_leg(self, leg: object, role: str, url: str, rank: int | None, tries: int) -> bytes:
        """Returns the header lines for the worker."""
        span = self._legs[leg] = self._start_child(role, kind=SpanKind.CLIENT)
        span.set_attributes({"fastlb.worker": url, "fastlb.try": tries})
        if rank is not None:
            span.set_attribute("fastlb.rank", rank)
        headers: dict[str, str] = {}
        _W3C.inject(headers, set_span_in_context(span))
        return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()

    def end_leg(self, leg: object, error: str | None) -> None:
        """Only the first call for a leg counts."""
        if (span := self._legs.pop(leg, None)) is not None:
            _end(span, error)

    def end(self, status: int, cause: str, phase: str, timeline: Timeline) -> None:
        span = self._span
        span.set_attributes({"http.response.status_code": status, "fastlb.cause": cause, "fastlb.phase": phase})
        span.set_attributes({"fastlb.tries": timeline.tries, "fastlb.queued_ms": int(timeline.queued * 1000)})
        if timeline.first_token:
            span.set_attribute("fastlb.ttft_ms", int(timeline.first_token * 1000))
        _end(span, cause if status >= 500 or cause in _FAULTS else None)


def _end(span: Span, error: str | None) -> None:
    if error is not None:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end()


def _variable(name: str) -> str:
    return (
        os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    ).strip()


def _exporter(endpoint: str, is_given: bool) -> OTLPSpanExporter:
    """A flag wins over the variables, and those over the flag's default. Raises ValueError."""
    if not is_given and _variable("PROTOCOL").lower() not in ("", "grpc"):
        raise ValueError(
            f"fastlb sends traces only by gRPC, but OTEL_EXPORTER_OTLP_PROTOCOL is {_variable('PROTOCOL')!r}:"
            " give --otlp-traces-endpoint the collector's gRPC port"
        )
    if not is_given and _variable("ENDPOINT"):
        return OTLPSpanExporter()
    # A bare HOST:PORT is plaintext, as for the engines, unless a variable asks for TLS or has a key to protect.
    leaves_it_open = _variable("INSECURE") or _variable("CERTIFICATE") or (is_given and _variable("HEADERS"))
    return OTLPSpanExporter(endpoint.strip(), insecure=None if leaves_it_open else True)


@asynccontextmanager
async def traces_to(endpoint: str, is_given: bool) -> AsyncIterator[Callable[..., RequestTrace]]:
    """Gives the function that begins a request's trace. A thread exports spans, and drops them if it falls behind."""
    # The provider is not made the global one, which belongs to a program that embeds the router.
    resource = Resource.create({SERVICE_NAME: os.environ.get("OTEL_SERVICE_NAME") or "fastlb"})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = _exporter(endpoint, is_given)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    try:
        yield partial(RequestTrace, provider.get_tracer("fastlb"))
    finally:
        flushing = threading.Thread(target=provider.shutdown, name="fastlb-traces", daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _LAST_SPANS_SECS)
        if flushing.is_alive():
            exporter.shutdown()
