"""The metrics of one model. Names that start with smg_ mean what they mean in sglang-router."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from time import monotonic

from ..dispatch.dispatcher import Dispatcher
from ..dispatch.failures import RETRIED
from ..fleet.fleet import Fleet
from ..fleet.health.breaker import CLOSED, HALF_OPEN, OPEN
from ..fleet.reasons import SUSPECTED, Reason
from ..roles import ROLE_NAMES, Role
from ..telemetry.counters import WAITS, RouteCounters
from ..telemetry.families import Family, counter, gauge, histogram

_UNWELL = {Reason.DOWN, Reason.UNFIT, Reason.NOT_READY, Reason.RECHECKING} | (SUSPECTED - {Reason.FAILING})
_STATES = ["serving", *(reason.name.lower() for reason in Reason)]
_CIRCUIT_STATES = {CLOSED: "closed", OPEN: "open", HALF_OPEN: "half_open"}
_RESULTS = {True: "success", False: "failure"}
_ENDPOINTS = {
    "/generate": "generate",
    "/v1/chat/completions": "chat",
    **{f"/v1/{name}": name for name in ("completions", "responses", "messages", "embeddings", "classify", "rerank")},
}
_METERS = {
    "busy": "Share of the worker's capacity that has lately been in use",
    "kv_use": "Share of its KV memory that running requests hold",
    "hit_rate": "Share of its latest prompt tokens that were cached",
}
_ROUTER_LABELS = "router_type backend_type connection_mode model endpoint"
# `rate` misses the step that creates a series, so these are there from the start.
_USUAL_ENDPOINTS = ("generate", "chat", "completions", "responses", "messages")
_ERROR_TYPES = ("validation_error", "timeout", "internal_error", "backend_error")
_USUAL_ENDINGS = {
    "worker_failed": "prefill decode stream backoff",
    "refused": "prefill decode stream",
    "rejected": "request queue hold backoff",
    "timeout": "queue hold turn prefill decode stream",
    "client_left": "prefill decode stream",
    "aborted": "prefill decode stream",
    "stream_lost": "stream",
}


def _error_type(status: int) -> str:
    """The status is that of the error, even if that came inside a 200."""
    if status in (408, 504):
        return "timeout"
    return "internal_error" if status == 429 else "validation_error" if 400 <= status < 500 else "backend_error"


class FleetMetrics:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._counters, self._fleet, self._dispatcher = dispatcher.counters, fleet, dispatcher
        self._mode, self.model = "http", fleet.name or "unknown"

    def collect(self, queued: int) -> Iterator[Family]:
        """`queued` of its requests wait for admission."""
        self._read_fleet_labels()
        fleet, counters = self._fleet, self._counters
        endings = [(key[1:], count) for key, count in counters.endings.items()]
        usual = [((cause, phase), 0) for cause, phases in _USUAL_ENDINGS.items() for phase in phases.split()]
        rows = [(("completed", "done"), counters.completed), *usual, *endings]
        yield counter("fastlb_endings", "How requests ended", "cause phase", rows)
        yield from self._generation()
        yield from self._waits(queued)
        yield from self._workers()
        yield from self._roles()
        if fleet.name:
            yield gauge("fastlb_model_ready", "1 if the model can be served", "", [((), fleet.is_ready)])
        yield gauge(
            "fastlb_weight_updates", "Weight updates that the fleet has taken", "", [((), fleet.ledger.updates)]
        )

    def _read_fleet_labels(self) -> None:
        """The model is the fleet's, never the one that a client names. While no worker serves, the last one stays."""
        if serving := [worker for worker, each in self._fleet.lineup.standings.items() if not each.reasons]:
            self._mode = "grpc" if all(worker.address.scheme == "grpc" for worker in serving) else "http"
            self.model = self._fleet.name or serving[0].info.model or self.model

    def _generation(self) -> Iterator[Family]:
        counters, is_paired = self._counters, self._fleet.is_disaggregated
        fixed = (self._mode, "pd" if is_paired else "regular", self._mode, self.model)
        routes: list[tuple[tuple[str, ...], RouteCounters]] = [
            ((*fixed, _ENDPOINTS.get(path, "other")), route)
            for (_, path), route in counters.routes.items()
            if route.whole or route.streamed
        ]
        usual = [(*fixed, name) for name in _USUAL_ENDPOINTS] + [labels for labels, _ in routes]
        requests = [((*labels, streaming), 0) for labels in usual for streaming in ("false", "true")]
        requests += [((*labels, "false"), route.whole) for labels, route in routes]
        requests += [((*labels, "true"), route.streamed) for labels, route in routes]
        yield counter("smg_router_requests", "Requests that asked for workers", f"{_ROUTER_LABELS} streaming", requests)
        durations = [(labels, route.served) for labels, route in routes]
        yield histogram(
            "smg_router_request_duration_seconds", "Time of those that completed", _ROUTER_LABELS, durations
        )
        errors = [((*labels, kind), 0) for labels in usual for kind in _ERROR_TYPES]
        errors += [
            ((*labels, _error_type(status)), n) for labels, route in routes for status, n in route.errors.items()
        ]
        yield counter("smg_router_request_errors", "Those that failed", f"{_ROUTER_LABELS} error_type", errors)

        by_role = [((role, labels[-1]), role, route) for labels, route in routes for role in self._possible_roles]
        retries = [(labels, route.retries[role]) for labels, role, route in by_role]
        yield counter("smg_worker_retries", "Retries, by the role that failed", "worker_type endpoint", retries)
        exhausted = [(labels, route.exhausted[role]) for labels, role, route in by_role]
        yield counter("smg_worker_retries_exhausted", "Failures with no try left", "worker_type endpoint", exhausted)
        yield counter("fastlb_retries", "Retries", "cause", [((each,), counters.retries[each]) for each in RETRIED])
        yield counter("fastlb_resumes", "Streams that were sent on to another worker", "", [((), counters.resumes)])

        first_token = [((), counters.first_token)]
        yield histogram("fastlb_time_to_first_token_seconds", "Time until a stream's first event", "", first_token)
        between = [((), counters.between_tokens)]
        yield histogram("fastlb_time_between_tokens_seconds", "Each answer's mean time between tokens", "", between)
        yield counter(
            "fastlb_prompt_tokens", "Tokens of prompts, as workers report", "", [((), counters.prompt_tokens)]
        )
        yield counter("fastlb_cached_tokens", "Those of them that were cached", "", [((), counters.cached_tokens)])
        yield counter("fastlb_output_tokens", "Tokens of answers", "", [((), counters.output_tokens)])

    def _waits(self, queued: int) -> Iterator[Family]:
        queue = self._dispatcher.queue
        waiting = [((wait,), queued if wait == "queue" else queue.count(wait)) for wait in WAITS]
        yield gauge("fastlb_waiting", "Requests that wait for admission, and samples in the queue", "wait", waiting)
        yield gauge("fastlb_requests_held", "Requests held by a pause or an update", "", [((), queue.count("hold"))])
        waits = [((wait,), each) for wait, each in self._counters.queue_wait.items()]
        waits = [row for row in waits if not self._fleet.name or any(row[1].counts)]  # Models would multiply the rest.
        yield histogram("fastlb_queue_wait_seconds", "Length of the waits in that queue", "wait", waits)

    def _workers(self) -> Iterator[Family]:
        standings = [((worker.url,), each) for worker, each in self._fleet.lineup.standings.items()]
        health = [(url, _UNWELL.isdisjoint(each.reasons)) for url, each in standings]
        yield gauge("smg_worker_health", "1 if the worker is up and passes its health checks", "worker", health)
        fenced = [(url, each.is_fenced) for url, each in standings]
        yield gauge("fastlb_worker_fenced", "1 if the worker's weights may not serve", "worker", fenced)
        out = [((*url, reason.name.lower()), 1) for url, each in standings for reason in each.reasons]
        yield gauge("fastlb_worker_out", "1 for each reason for which the worker is out", "worker reason", out)
        versions = [(url, each, self._fleet.weight_version(each.worker) or "") for url, each in standings]
        since = [((*url, each.worker.role, each.lasting_state, version), each.since) for url, each, version in versions]
        by = "worker worker_type state weight_version"
        yield gauge("fastlb_worker_since_seconds", "Unix time at which the worker came into its state", by, since)
        for name, help in _METERS.items():
            figures = [(url, getattr(each.worker.engine.meter, name)) for url, each in standings if each.worker.is_up]
            yield gauge(f"fastlb_worker_{name}", help, "worker", [row for row in figures if row[1] is not None])
        loads = [(url, each.worker.load) for url, each in standings]
        yield gauge("smg_worker_requests_active", "Requests in flight", "worker", loads)
        breakers = [(url, each.worker.breaker) for url, each in standings]
        states = [(url, breaker.circuit_state) for url, breaker in breakers]
        yield gauge("smg_worker_cb_state", "Circuit breaker: 0 closed, 1 open, 2 half open", "worker", states)
        transitions = [
            ((*url, _CIRCUIT_STATES[old], _CIRCUIT_STATES[new]), count)
            for url, breaker in breakers
            for (old, new), count in {(CLOSED, OPEN): 0, **breaker.transitions}.items()
        ]
        yield counter("smg_worker_cb_transitions", "Changes of that state", "worker from to", transitions)

    @property
    def _possible_roles(self) -> list[Role]:
        """Series with few labels are there from the start, since `rate` misses the step that creates one."""
        return list(ROLE_NAMES) if self._fleet.is_disaggregated else ["regular"]

    def _roles(self) -> Iterator[Family]:
        lineup, choosers, roles = self._fleet.lineup, self._dispatcher.matcher.choosers, self._possible_roles
        fixed, by = (self._mode, self.model), "worker_type connection_mode model"
        sizes = [((role, *fixed), len(lineup.workers(role))) for role in choosers]
        yield gauge("smg_worker_pool_size", "Workers", by, sizes)
        choices = [((role, *fixed, chooser.name), chooser.choices) for role, chooser in choosers.items()]
        yield counter("smg_worker_selection", "Choices of a worker", f"{by} policy", choices)
        counts = Counter((worker.role, each.state) for worker, each in lineup.standings.items())
        states = [((role, name), counts[role, name]) for role in roles for name in _STATES]
        yield gauge("fastlb_workers", "Workers that serve, or are out for a reason", "worker_type state", states)
        serving = [worker for worker, each in lineup.standings.items() if not each.reasons]
        shares = {role: [each.engine.meter.busy for each in serving if each.role == role] for role in roles}
        known = {role: [each for each in shares[role] if each is not None] for role in roles}
        busy = [((role,), fmean(known[role])) for role in roles if known[role]]
        yield gauge("fastlb_busy", "Mean of fastlb_worker_busy over the role's workers that serve", "role", busy)
        backlog = self._dispatcher.backlog.secs(monotonic())
        backlogs = [((role,), backlog.get(role, 0)) for role in roles]
        yield gauge("fastlb_backlog_seconds", "Time that a role needs for the work that waits", "role", backlogs)
        holds = [
            ((role,), each.thrashing.is_holding)
            for role, each in self._dispatcher.matcher.memories.items()
            if role in roles
        ]
        yield gauge("fastlb_memory_hold", "1 while cold turns wait for the role's memory", "role", holds)
        verdicts = self._fleet.health_checks
        checks = [((role, result), verdicts[role, good]) for role in roles for good, result in _RESULTS.items()]
        yield counter("smg_worker_health_checks", "Verdicts of health checks", "worker_type result", checks)
