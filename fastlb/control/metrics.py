"""The Prometheus endpoint. Names that start with smg_ mean what they mean in sglang-router."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ..dispatch.dispatcher import Dispatcher
from ..fleet.registry import Fleet
from ..fleet.state import SUSPECTED, Reason
from ..http.client import Body, ClientConnection
from ..http.errors import HttpError
from ..http.fetch import TEXT
from ..telemetry.counters import Counters, Histogram
from ..telemetry.stderr import LINES

EXPOSITION = b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n"
_UNWELL = {Reason.DOWN, Reason.UNFIT, Reason.NOT_READY, Reason.RECHECKING} | (SUSPECTED - {Reason.FAILING})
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
    family = HistogramMetricFamily(name, help, labels=by.split())
    for labels, histogram in rows:
        bounds = [*map(str, histogram.bounds), "+Inf"]
        family.add_metric(labels, list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.total)
    return family


class Metrics(Collector):
    """Reads the counters and the fleet whenever it is scraped. It is also the handler of the metrics port."""

    denial: HttpError | None = None
    needs_body = False

    def __init__(self, counters: Counters, fleet: Fleet, dispatcher: Dispatcher, gauges: Gauges) -> None:
        self._counters, self._fleet, self._dispatcher, self._gauges = counters, fleet, dispatcher, gauges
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
        yield from self._requests()
        yield from self._workers()
        yield _counter("fastlb_log_lines_dropped", "Log lines that found no room", "", [((), LINES["dropped"])])
        for name, (help, read) in self._gauges.items():
            yield _gauge(name, help, "", [((), read())])

    def _requests(self) -> Iterator[Metric]:
        counters = self._counters
        routes = counters.routes.items()
        requests = [(labels, route.requests) for labels, route in routes]
        yield _counter("smg_http_requests", "Requests received", "method path", requests)
        durations = [(labels, route.duration) for labels, route in routes]
        yield _histogram("smg_http_request_duration_seconds", "Time until a request's end", "method path", durations)
        endings = (counters.endings + Counter({(200, "completed", "done"): counters.completed})).items()
        responses = [((status, cause if status >= 400 else ""), count) for (status, cause, _), count in endings]
        yield _counter("smg_http_responses", "Answers", "status_code error_code", responses)
        yield _counter("fastlb_endings", "How requests ended", "cause phase", [(key[1:], n) for key, n in endings])
        yield _counter("fastlb_retries", "Retries", "cause", [((cause,), n) for cause, n in counters.retries.items()])
        first_token, queue_wait = [((), counters.first_token)], [((), counters.queue_wait)]
        yield _histogram("fastlb_time_to_first_token_seconds", "Time until a stream's first event", "", first_token)
        yield _histogram("fastlb_queue_wait_seconds", "Wait of the requests that were queued", "", queue_wait)

    def _workers(self) -> Iterator[Metric]:
        workers = [((url,), worker) for url, worker in self._fleet.workers.items()]
        health = [(url, _UNWELL.isdisjoint(self._fleet.standing(worker).reasons)) for url, worker in workers]
        yield _gauge("smg_worker_health", "1 if the worker is up and passes its health checks", "worker", health)
        yield _gauge("smg_worker_requests_active", "Requests in flight", "worker", [(u, w.load) for u, w in workers])
        breakers = [(url, worker.breaker.circuit_state) for url, worker in workers]
        yield _gauge("smg_worker_cb_state", "Circuit breaker: 0 closed, 1 open, 2 half open", "worker", breakers)
        fenced = [(url, self._fleet.standing(worker).is_fenced) for url, worker in workers]
        yield _gauge("fastlb_worker_fenced", "1 if the worker's weights may not serve", "worker", fenced)
        choosers = self._dispatcher.choice.choosers
        sizes = [((role,), len(self._fleet.lineup.workers(role))) for role in choosers]
        yield _gauge("smg_worker_pool_size", "Workers", "worker_type", sizes)
        choices = [((role, chooser.name), chooser.choices) for role, chooser in choosers.items()]
        yield _counter("smg_worker_selection", "Choices of a worker", "worker_type policy", choices)
