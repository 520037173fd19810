"""All that Prometheus is told. Names that start with smg_ mean what they mean in sglang-router."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from ..dispatch.dispatcher import Dispatcher
from ..dispatch.dispatchers import Dispatchers
from ..fleet.fleet import Fleet
from ..fleet.registry import Registry
from ..front.admission import Admission
from ..telemetry.counters import Cause, Phase
from ..telemetry.families import Family, Rows, counter, gauge, histogram
from ..telemetry.stderr import LINES
from .fleet_metrics import FleetMetrics
from .pacing import paced

EXPOSITION = b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n"
# A stream that was kept alive in the queue has had its 200.
_NOT_ADMITTED: list[tuple[int, Cause, Phase]] = [
    (429, "rejected", "queue"),
    (429, "timeout", "queue"),
    (200, "timeout", "queue"),
]
_COMPLETED: tuple[int, Cause] = (200, "completed")
Gauges = Mapping[str, tuple[str, Callable[[], float]]]


class Metrics:
    """Reads the counters and the fleet whenever it is scraped."""

    def __init__(self, registry: Registry, dispatchers: Dispatchers, admission: Admission, gauges: Gauges) -> None:
        self._counters, self._admission, self._gauges = dispatchers.base.counters, admission, gauges
        self._has_models, self._named = registry.args.enable_igw, registry.models
        self._fleets: dict[str, FleetMetrics] = {}
        registry.watch(lambda fleet: self._add(fleet, dispatchers.of[fleet.name]))
        self._of_the_process = CollectorRegistry()
        ProcessCollector(registry=self._of_the_process)

    def _add(self, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._fleets[fleet.name] = FleetMetrics(fleet, dispatcher)

    async def text(self) -> bytes:
        """A large fleet has many series, so streams go on between two families."""
        families: dict[str, Family] = {}
        async for family in paced(self._families()):
            if families.setdefault(family.name, family) is not family:
                families[family.name].samples.extend(family.samples)
        parts = [family.text() async for family in paced(families.values())]
        return "".join(parts).encode(errors="replace") + generate_latest(self._of_the_process)

    def _families(self) -> Iterator[Family]:
        yield from self._requests()
        yield from self._models()
        yield from self._tenants()
        yield counter("fastlb_log_lines_dropped", "Log lines that found no room", "", [((), LINES["dropped"])])
        for name, (help, read) in self._gauges.items():
            yield gauge(name, help, "", [((), read())])

    def _models(self) -> Iterator[Family]:
        """Where the router has several models, each of their series has the label `model`."""
        queued = Counter(request.model for request in self._admission.queue.places)
        for name in ("", *sorted(self._named)):
            fleet = self._fleets[name]
            for family in fleet.collect(queued[name]):
                yield family.with_label("model", fleet.model if name else "") if self._has_models else family

    def _requests(self) -> Iterator[Family]:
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

    def _tenants(self) -> Iterator[Family]:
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
