"""The Prometheus endpoint. Names that start with smg_ mean what they mean in sglang-router."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from ..dispatch.dispatcher import Dispatcher
from ..dispatch.dispatchers import Dispatchers
from ..fleet.fleet import Fleet
from ..fleet.registry import Registry
from ..front.admission import Admission
from ..http.client import Body, ClientConnection
from ..http.errors import HttpError
from ..http.fetch import TEXT
from ..http.limits import Budget
from ..telemetry.counters import Cause, Phase
from ..telemetry.families import Rows, counter, gauge, histogram
from ..telemetry.stderr import LINES
from .fleet_metrics import FleetMetrics

EXPOSITION = b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n"
# A stream that was kept alive in the queue has had its 200.
_NOT_ADMITTED: list[tuple[int, Cause, Phase]] = [
    (429, "rejected", "queue"),
    (429, "timeout", "queue"),
    (200, "timeout", "queue"),
]
_COMPLETED: tuple[int, Cause] = (200, "completed")
Gauges = Mapping[str, tuple[str, Callable[[], float]]]


class Metrics(Collector):
    """Reads the counters and the fleet whenever it is scraped. It is also the handler of the metrics port."""

    denial: HttpError | None = None
    needs_body = False
    budget: Budget | None = None

    def __init__(self, registry: Registry, dispatchers: Dispatchers, admission: Admission, gauges: Gauges) -> None:
        self._counters, self._admission, self._gauges = dispatchers.base.counters, admission, gauges
        self._has_models, self._named = registry.args.enable_igw, registry.models
        self._fleets: dict[str, FleetMetrics] = {}
        registry.watch(lambda fleet: self._add(fleet, dispatchers.of[fleet.name]))
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def _add(self, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._fleets[fleet.name] = FleetMetrics(fleet, dispatcher)

    def serve(self, client: ClientConnection, body: Body) -> None:
        if client.head.path in ("/metrics", "/"):
            client.respond(200, EXPOSITION, generate_latest(self._registry))
        else:
            self.refuse(client, HttpError(404, "The metrics are at /metrics."))

    def refuse(self, client: ClientConnection, error: HttpError) -> None:
        client.respond(error.status, TEXT, error.message.encode())

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        yield from self._models()
        yield from self._tenants()
        yield counter("fastlb_log_lines_dropped", "Log lines that found no room", "", [((), LINES["dropped"])])
        for name, (help, read) in self._gauges.items():
            yield gauge(name, help, "", [((), read())])

    def _models(self) -> Iterable[Metric]:
        """Where the router has several models, each of their series has the label `model`."""
        families: dict[str, Metric] = {}
        queued = Counter(request.model for request in self._admission.queue.places)
        for name in ("", *sorted(self._named)):
            fleet = self._fleets[name]
            for family in fleet.collect(queued[name]):
                for sample in family.samples if self._has_models else ():
                    sample.labels.setdefault("model", fleet.model if name else "")
                if families.setdefault(family.name, family) is not family:
                    families[family.name].samples.extend(family.samples)
        return families.values()

    def _requests(self) -> Iterator[Metric]:
        every = [self._counters, *self._counters.models.values()]
        routes = [each for counters in every for each in counters.routes.items()]
        requests = [(labels, route.requests) for labels, route in routes]
        yield counter("smg_http_requests", "Requests received", "method path", requests)
        durations = [(labels, each) for labels, route in routes for each in (route.served, route.others)]
        yield histogram("smg_http_request_duration_seconds", "Time until a request's end", "method path", durations)
        responses = [
            ((path, status, cause if status >= 400 else ""), count)
            for (_, path), route in routes
            for (status, cause), count in (route.responses + Counter({_COMPLETED: sum(route.served.counts)})).items()
        ]
        yield counter("smg_http_responses", "Answers", "path status_code error_code", responses)
        rejected = sum(counters.endings[ending] for counters in every for ending in _NOT_ADMITTED)
        results = [(("allowed",), self._admission.admitted), (("rejected",), rejected)]
        yield counter("smg_http_rate_limit", "Decisions of admission", "result", results)

    def _tenants(self) -> Iterator[Metric]:
        if not (tenants := self._counters.tenants.items()):
            return

        def rows(field: str, *more: str) -> Rows:
            return [((name, *more), getattr(each, field)) for name, each in tenants]

        yield counter("fastlb_tenant_requests", "Requests within the tenant's limits", "tenant", rows("requests"))
        yield gauge("fastlb_tenant_requests_active", "Those that are in the router", "tenant", rows("active"))
        refusals = [*rows("over_requests", "requests"), *rows("over_tokens", "tokens")]
        yield counter("fastlb_tenant_refusals", "Requests past a limit of the tenant", "tenant limit", refusals)
        for kind in ("prompt", "cached", "output"):
            help = f"The {kind} tokens of the tenant's requests that have ended"
            yield counter(f"fastlb_tenant_{kind}_tokens", help, "tenant", rows(f"{kind}_tokens"))
