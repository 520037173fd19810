"""An OTLP receiver, built on the protocol's official stubs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Status


@dataclass
class Span:
    service: str
    name: str
    trace: str
    id: str
    parent: str
    start: float
    end: float
    failed: bool
    attributes: dict


def _plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.received = [], b""

    @classmethod
    @contextmanager
    def run(cls):
        self, server = cls(), grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, server)
        self.endpoint = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield self
        finally:
            server.stop(None).wait()

    def Export(self, request, context):
        self.received += request.SerializeToString()
        self.spans += [
            Span(
                _plain(source.resource.attributes)["service.name"],
                span.name,
                *(each.hex() for each in (span.trace_id, span.span_id, span.parent_span_id)),
                span.start_time_unix_nano / 1e9,
                span.end_time_unix_nano / 1e9,
                span.status.code == Status.STATUS_CODE_ERROR,
                _plain(span.attributes),
            )
            for source in request.resource_spans
            for scope in source.scope_spans
            for span in scope.spans
        ]
        return trace_service_pb2.ExportTraceServiceResponse()

    def request(self, id):
        """The span of the request with this id, once it has come. A request's span ends after its children."""
        return next((span for span in self.spans if span.attributes.get("fastlb.request_id") == id), None)

    def children(self, parent):
        return sorted((span for span in self.spans if span.parent == parent.id), key=lambda span: span.start)
