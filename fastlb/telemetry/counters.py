"""What is counted while requests run: plain numbers, which cost a twentieth of prometheus_client's."""

from collections import Counter
from collections.abc import Sequence
from typing import Final, Literal

from .lines import quoted

BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 30, 45, 60, 90, 120, 180, 240)
# Limits on these two times are set closely, so they have finer buckets.
_TO_FIRST_TOKEN = (*BUCKETS, 0.15, 0.35, 0.75, 1.5, 2, 3.5, 7.5)
_BETWEEN_TOKENS = (0.002, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 5)
Wait = Literal[
    "queue",  # The request waits for admission.
    "hold",  # The gate is closed, or the workers that the ticket needs are expected back.
    "turn",  # The prefill workers are busy, or one of them is computing the same prefix for another request.
    "memory",  # The workers thrash, and no cache has room for another conversation.
    "capacity",  # The workers that decode are full, and the request is bulk or the router has tenants.
    "backoff",  # The ticket's last attempt has failed.
]
WAITS: Final[tuple[Wait, ...]] = ("queue", "hold", "turn", "memory", "capacity", "backoff")

Cause = Literal[
    "completed", "refused", "worker_failed", "client_left", "aborted", "rejected", "timeout", "shutdown", "stream_lost"
]
Phase = Literal[
    "request", "queue", "hold", "turn", "memory", "capacity", "backoff",
    "prefill", "decode", "stream", "control", "done",
]  # fmt: skip
ENDED_BY: dict[Cause, str] = {
    "completed": "worker",
    "refused": "worker",
    "worker_failed": "worker",
    "client_left": "client",
    "aborted": "client",
    "rejected": "router",
    "timeout": "router",
    "shutdown": "router",
    "stream_lost": "router",
}


def _bounds_of(buckets: Sequence[float]) -> list[float]:
    return sorted({float(bound) for bound in buckets} - {float("inf")})


class Histogram:
    def __init__(self, bounds: list[float]) -> None:
        self.bounds: Final = bounds
        self.counts: Final = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        bounds, low, high = self.bounds, 0, len(self.bounds)
        while low < high:  # Compiled, this search costs a fraction of a call to `bisect`.
            middle = (low + high) >> 1
            if bounds[middle] < value:
                low = middle + 1
            else:
                high = middle
        self.counts[low] += 1
        self.total += value


class RouteCounters:
    """What is counted for one method and path. Each request's duration is in one of the two histograms."""

    def __init__(self, bounds: list[float]) -> None:
        self.requests = 0
        self.responses: Counter[tuple[int, Cause]] = Counter()  # This has all but the generation that completed.
        self.whole = self.streamed = 0  # These generation requests were read, and asked for workers.
        self.served = Histogram(bounds)  # This has the generation requests that completed.
        self.others = Histogram(bounds)
        self.errors: Counter[int] = Counter()  # This counts by status those that asked for workers and failed.
        self.retries: Counter[str] = Counter()  # These two count by the role of the worker that failed.
        self.exhausted: Counter[str] = Counter()

    def count(self) -> None:
        self.requests += 1

    def count_error(self, status: int) -> None:
        self.errors[status] += 1

    def count_generation(self, streamed: bool) -> None:
        if streamed:
            self.streamed += 1
        else:
            self.whole += 1


class TenantCounters:
    """What is counted for one configured tenant, or for all the rest."""

    def __init__(self) -> None:
        self.requests = self.active = 0
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.over_requests = self.over_tokens = 0  # These requests were refused at one of its two limits.

    def count_refusal(self, is_for_tokens: bool) -> None:
        self.over_tokens += is_for_tokens
        self.over_requests += not is_for_tokens

    def count_start(self) -> None:
        self.requests += 1
        self.active += 1

    def count_end(self, prompt: int, cached: int, output: int) -> None:
        self.active -= 1
        self.prompt_tokens += prompt
        self.cached_tokens += cached
        self.output_tokens += output


class Counters:
    """The router's counters. Where it has several models, each has counters of its own for its generation."""

    def __init__(self, buckets: Sequence[float] | None, model: str = "") -> None:
        self.model: Final = model
        self.logged: Final = f" model={quoted(model)}" if model else ""
        self.models: dict[str, Counters] = {}
        self._buckets, self._bounds = buckets, _bounds_of(buckets or BUCKETS)
        self.routes: dict[tuple[str, str], RouteCounters] = {}
        self.tenants: dict[str, TenantCounters] = {}
        self.completed = 0  # These ended with a 200. Every other ending is in `endings`.
        self.endings: Counter[tuple[int, Cause, Phase]] = Counter()
        self.retries: Counter[str] = Counter()
        self.resumes = 0
        self.prompt_tokens = 0  # Workers have reported prompts of this many tokens, and had so many of them cached.
        self.cached_tokens = 0
        self.output_tokens = 0
        self.first_token = Histogram(_bounds_of(buckets or _TO_FIRST_TOKEN))
        self.between_tokens = Histogram(_bounds_of(_BETWEEN_TOKENS))
        self.queue_wait: dict[str, Histogram] = {wait: Histogram(self._bounds) for wait in WAITS}

    def count_ending(self, route: RouteCounters, status: int, seconds: float, cause: Cause, phase: Phase) -> None:
        if phase == "done" and status == 200:
            self.completed += 1
            route.served.observe(seconds)
            return
        self.endings[status, cause, phase] += 1
        route.responses[status, cause] += 1
        route.others.observe(seconds)

    def count_tokens(self, prompt: int, cached: int, output: int) -> None:
        self.output_tokens += output
        self.prompt_tokens += prompt
        self.cached_tokens += cached

    def count_resume(self) -> None:
        self.resumes += 1

    def count_retry(self, cause: str) -> None:
        self.retries[cause] += 1

    def route(self, method: str, path: str) -> RouteCounters:
        """Both must come from the route table: a client's text would make labels without bound."""
        if (method, path) not in self.routes:
            self.routes[method, path] = RouteCounters(self._bounds)
        return self.routes[method, path]

    def keep_tenants(self, names: list[str]) -> None:
        self.tenants = {name: self.tenants.get(name) or TenantCounters() for name in names}

    def of_model(self, model: str) -> "Counters":
        return self.models.setdefault(model, Counters(self._buckets, model)) if model else self
