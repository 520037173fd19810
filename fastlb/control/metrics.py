"""The Prometheus endpoint. Names that start with smg_ mean what they mean in sglang-router."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from time import monotonic

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ..dispatch.dispatcher import Dispatcher
from ..fleet.fleet import Fleet
from ..fleet.health.breaker import CLOSED, HALF_OPEN, OPEN
from ..fleet.reasons import SUSPECTED, Reason
from ..front.admission import Admission
from ..http.client import Body, ClientConnection
from ..http.errors import HttpError
from ..http.fetch import TEXT
from ..http.limits import Budget
from ..roles import ROLE_NAMES, Role
from ..telemetry.counters import WAITS, Cause, Counters, Histogram, Phase, RouteCounters
from ..telemetry.stderr import LINES

EXPOSITION = b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n"
_UNWELL = {Reason.DOWN, Reason.UNFIT, Reason.NOT_READY, Reason.RECHECKING} | (SUSPECTED - {Reason.FAILING})
_STATES = {None: "serving"} | {reason: reason.name.lower() for reason in Reason}
_CIRCUIT_STATES = {CLOSED: "closed", OPEN: "open", HALF_OPEN: "half_open"}
_RESULTS = {True: "success", False: "failure"}
_ENDPOINTS = {
    "/generate": "generate",
    "/v1/chat/completions": "chat",
    **{f"/v1/{name}": name for name in ("completions", "responses", "messages", "embeddings", "classify", "rerank")},
}
_ERROR_TYPES = {400: "validation_error", 408: "timeout", 504: "timeout"}
# A stream that was kept alive in the queue has had its 200.
_NOT_ADMITTED: list[tuple[int, Cause, Phase]] = [
    (429, "rejected", "queue"),
    (429, "timeout", "queue"),
    (200, "timeout", "queue"),
]
_ROUTER_LABELS = "router_type backend_type connection_mode model endpoint"
Gauges = Mapping[str, tuple[str, Callable[[], float]]]
Rows = Iterable[tuple[Sequence[object], float]]


def _family(kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, help: str, by: str, rows: Rows) -> Metric:
    family = kind(name, help, labels=by.split())
    for labels, value in rows:
        family.add_metric([str(label) for label in labels], value)
    return family


def _counter(name: str, help: str, by: str, rows: Rows) -> Metric:
    totals: Counter[Sequence[object]] = Counter()
    for labels, value in rows:
        totals[labels] += int(value)
    return _family(CounterMetricFamily, name, help, by, totals.items())


def _gauge(name: str, help: str, by: str, rows: Rows) -> Metric:
    return _family(GaugeMetricFamily, name, help, by, rows)


def _histogram(name: str, help: str, by: str, rows: Iterable[tuple[Sequence[str], Histogram]]) -> Metric:
    """Rows with the same labels are added up."""
    family, parts = HistogramMetricFamily(name, help, labels=by.split()), defaultdict(list)
    for labels, histogram in rows:
        parts[labels].append(histogram)
    for labels, histograms in parts.items():
        bounds = [*map(str, histograms[0].bounds), "+Inf"]
        counts = accumulate(map(sum, zip(*(each.counts for each in histograms), strict=True)))
        family.add_metric(labels, list(zip(bounds, counts, strict=True)), sum(each.total for each in histograms))
    return family


def _first(reasons: Iterable[Reason]) -> Reason | None:
    return min(reasons, key=lambda reason: reason.value, default=None)


def _error_type(status: int) -> str:
    """An error that has the status 200 is a stream that broke."""
    return _ERROR_TYPES.get(status, "internal_error" if 400 <= status < 500 else "backend_error")


class Metrics(Collector):
    """Reads the counters and the fleet whenever it is scraped. It is also the handler of the metrics port."""

    denial: HttpError | None = None
    needs_body = False
    budget: Budget | None = None

    def __init__(
        self, counters: Counters, fleet: Fleet, dispatcher: Dispatcher, admission: Admission, gauges: Gauges
    ) -> None:
        self._admission = admission
        self._counters, self._fleet, self._dispatcher, self._gauges = counters, fleet, dispatcher, gauges
        self._mode, self._model = "http", "unknown"
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def serve(self, client: ClientConnection, body: Body) -> None:
        if client.head.path in ("/metrics", "/"):
            client.respond(200, EXPOSITION, generate_latest(self._registry))
        else:
            self.refuse(client, HttpError(404, "The metrics are at /metrics."))

    def refuse(self, client: ClientConnection, error: HttpError) -> None:
        client.respond(error.status, TEXT, error.message.encode())

    def collect(self) -> Iterator[Metric]:
        self._read_fleet_labels()
        yield from self._requests()
        yield from self._generation()
        yield from self._waits()
        yield from self._tenants()
        yield from self._workers()
        yield from self._roles()
        yield _counter("fastlb_log_lines_dropped", "Log lines that found no room", "", [((), LINES["dropped"])])
        for name, (help, read) in self._gauges.items():
            yield _gauge(name, help, "", [((), read())])

    def _read_fleet_labels(self) -> None:
        """The model is the fleet's, never the one that a client names. While no worker serves, the last one stays."""
        if serving := [worker for worker, each in self._fleet.lineup.standings.items() if not each.reasons]:
            self._mode = "grpc" if all(worker.address.scheme == "grpc" for worker in serving) else "http"
            self._model = serving[0].info.model or self._model

    def _requests(self) -> Iterator[Metric]:
        counters = self._counters
        routes = counters.routes.items()
        requests = [(labels, route.requests) for labels, route in routes]
        yield _counter("smg_http_requests", "Requests received", "method path", requests)
        durations = [(labels, each) for labels, route in routes for each in (route.served, route.others)]
        yield _histogram("smg_http_request_duration_seconds", "Time until a request's end", "method path", durations)
        endings = (counters.endings + Counter({(200, "completed", "done"): counters.completed})).items()
        responses = [((status, cause if status >= 400 else ""), count) for (status, cause, _), count in endings]
        yield _counter("smg_http_responses", "Answers", "status_code error_code", responses)
        yield _counter("fastlb_endings", "How requests ended", "cause phase", [(key[1:], n) for key, n in endings])

    def _generation(self) -> Iterator[Metric]:
        counters, is_paired = self._counters, self._fleet.args.pd_disaggregation
        fixed = (self._mode, "pd" if is_paired else "regular", self._mode, self._model)
        routes: list[tuple[tuple[str, ...], RouteCounters]] = [
            ((*fixed, _ENDPOINTS.get(path, "other")), route)
            for (_, path), route in counters.routes.items()
            if route.whole or route.streamed
        ]
        requests = [((*labels, "false"), route.whole) for labels, route in routes]
        requests += [((*labels, "true"), route.streamed) for labels, route in routes]
        yield _counter(
            "smg_router_requests", "Requests that asked for workers", f"{_ROUTER_LABELS} streaming", requests
        )
        durations = [(labels, route.served) for labels, route in routes]
        yield _histogram(
            "smg_router_request_duration_seconds", "Time of those that completed", _ROUTER_LABELS, durations
        )
        errors = [((*labels, _error_type(status)), n) for labels, route in routes for status, n in route.errors.items()]
        yield _counter("smg_router_request_errors", "Those that failed", f"{_ROUTER_LABELS} error_type", errors)

        by_role = [((role, labels[-1]), role, route) for labels, route in routes for role in self._possible_roles]
        retries = [(labels, route.retries[role]) for labels, role, route in by_role]
        yield _counter("smg_worker_retries", "Retries, by the role that failed", "worker_type endpoint", retries)
        exhausted = [(labels, route.exhausted[role]) for labels, role, route in by_role]
        yield _counter("smg_worker_retries_exhausted", "Failures with no try left", "worker_type endpoint", exhausted)
        yield _counter("fastlb_retries", "Retries", "cause", [((cause,), n) for cause, n in counters.retries.items()])

        first_token = [((), counters.first_token)]
        yield _histogram("fastlb_time_to_first_token_seconds", "Time until a stream's first event", "", first_token)
        yield _counter(
            "fastlb_prompt_tokens", "Tokens of prompts, as workers report", "", [((), counters.prompt_tokens)]
        )
        yield _counter("fastlb_cached_tokens", "Those of them that were cached", "", [((), counters.cached_tokens)])
        yield _counter("fastlb_output_tokens", "Tokens of answers", "", [((), counters.output_tokens)])

    def _waits(self) -> Iterator[Metric]:
        counters, admission = self._counters, self._admission
        places = [*admission.queue.places.values(), *self._dispatcher.queue.places.values()]
        waiting: Counter[str] = Counter(place.wait for place in places)
        yield _gauge(
            "fastlb_waiting",
            "Requests that wait for admission, and samples in the queue",
            "wait",
            [((wait,), waiting[wait]) for wait in WAITS],
        )
        waits = [((wait,), histogram) for wait, histogram in counters.queue_wait.items()]
        yield _histogram("fastlb_queue_wait_seconds", "Length of the waits in that queue", "wait", waits)
        rejected = sum(counters.endings[ending] for ending in _NOT_ADMITTED)
        results = [(("allowed",), admission.admitted), (("rejected",), rejected)]
        yield _counter("smg_http_rate_limit", "Decisions of admission", "result", results)

    def _tenants(self) -> Iterator[Metric]:
        if not (tenants := self._counters.tenants.items()):
            return

        def rows(field: str, *more: str) -> Rows:
            return [((name, *more), getattr(each, field)) for name, each in tenants]

        yield _counter("fastlb_tenant_requests", "Requests within the tenant's limits", "tenant", rows("requests"))
        yield _gauge("fastlb_tenant_requests_active", "Those that are in the router", "tenant", rows("active"))
        refusals = [*rows("over_requests", "requests"), *rows("over_tokens", "tokens")]
        yield _counter("fastlb_tenant_refusals", "Requests past a limit of the tenant", "tenant limit", refusals)
        for kind in ("prompt", "cached", "output"):
            help = f"The {kind} tokens of the tenant's requests that have ended"
            yield _counter(f"fastlb_tenant_{kind}_tokens", help, "tenant", rows(f"{kind}_tokens"))

    def _workers(self) -> Iterator[Metric]:
        standings = [((worker.url,), each) for worker, each in self._fleet.lineup.standings.items()]
        health = [(url, _UNWELL.isdisjoint(each.reasons)) for url, each in standings]
        yield _gauge("smg_worker_health", "1 if the worker is up and passes its health checks", "worker", health)
        fenced = [(url, each.is_fenced) for url, each in standings]
        yield _gauge("fastlb_worker_fenced", "1 if the worker's weights may not serve", "worker", fenced)
        out = [((*url, _STATES[reason]), 1) for url, each in standings for reason in each.reasons]
        yield _gauge("fastlb_worker_out", "1 for each reason for which the worker is out", "worker reason", out)
        loads = [(url, each.worker.load) for url, each in standings]
        yield _gauge("smg_worker_requests_active", "Requests in flight", "worker", loads)
        breakers = [(url, each.worker.breaker) for url, each in standings]
        states = [(url, breaker.circuit_state) for url, breaker in breakers]
        yield _gauge("smg_worker_cb_state", "Circuit breaker: 0 closed, 1 open, 2 half open", "worker", states)
        transitions = [
            ((*url, _CIRCUIT_STATES[old], _CIRCUIT_STATES[new]), count)
            for url, breaker in breakers
            for (old, new), count in {(CLOSED, OPEN): 0, **breaker.transitions}.items()
        ]
        yield _counter("smg_worker_cb_transitions", "Changes of that state", "worker from to", transitions)

    @property
    def _possible_roles(self) -> list[Role]:
        """Series with few labels are there from the start, since `rate` misses the step that creates one."""
        return list(ROLE_NAMES) if self._fleet.args.pd_disaggregation else ["regular"]

    def _roles(self) -> Iterator[Metric]:
        lineup, choosers, roles = self._fleet.lineup, self._dispatcher.matcher.choosers, self._possible_roles
        fixed, by = (self._mode, self._model), "worker_type connection_mode model"
        sizes = [((role, *fixed), len(lineup.workers(role))) for role in choosers]
        yield _gauge("smg_worker_pool_size", "Workers", by, sizes)
        choices = [((role, *fixed, chooser.name), chooser.choices) for role, chooser in choosers.items()]
        yield _counter("smg_worker_selection", "Choices of a worker", f"{by} policy", choices)
        counts = Counter((worker.role, _first(each.reasons)) for worker, each in lineup.standings.items())
        states = [((role, name), counts[role, reason]) for role in roles for reason, name in _STATES.items()]
        yield _gauge("fastlb_workers", "Workers that serve, or are out for a reason", "worker_type state", states)
        backlog = self._dispatcher.backlog.secs(monotonic())
        backlogs = [((role,), backlog.get(role, 0)) for role in roles]
        yield _gauge("fastlb_backlog_seconds", "Time that a role needs for the work that waits", "role", backlogs)
        holds = [
            ((role,), each.thrashing.is_holding)
            for role, each in self._dispatcher.matcher.memories.items()
            if role in roles
        ]
        yield _gauge("fastlb_memory_hold", "1 while cold turns wait for the role's memory", "role", holds)
        verdicts = self._fleet.health_checks
        checks = [((role, result), verdicts[role, good]) for role in roles for good, result in _RESULTS.items()]
        yield _counter("smg_worker_health_checks", "Verdicts of health checks", "worker_type result", checks)
