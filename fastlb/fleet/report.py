"""What a worker's /v1/loads says about its queues and its progress."""

from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

LOADS = b"/v1/loads?include=core,disagg,queues"
PROGRESS = ("decode_moments", "total_prefill_steps", "total_prefill_uncached_tokens")


_FULL = 0.95


@dataclass(frozen=True)
class Usage:
    """The memory and the slots of one rank, or of several together. Waiting requests count, and 0 is no known limit."""

    tokens: int = 0
    requests: int = 0
    capacity: int = 0
    slots: int = 0
    load: int = 0  # This router had this many requests there at the reading.
    uncomputed: int = 0  # The prompts that wait for prefill have this many tokens.
    renewed_at: float = 0  # The scheduler wrote these figures at this time, by its own clock, if it says so.

    @classmethod
    def of(cls, ranks: list[dict[str, Any]]) -> "Usage":
        def total(*names: str) -> int:
            return int(sum(_numbers(ranks, "", *names)))

        tokens, requests = (
            total("num_total_tokens") or total("num_used_tokens"),
            total("num_running_reqs", "num_waiting_reqs"),
        )
        uncomputed = tokens - total("num_used_tokens")
        if _numbers(ranks, "", "num_waiting_uncached_tokens"):
            uncomputed = total("num_waiting_uncached_tokens")
        limits = total("max_total_num_tokens"), total("max_running_requests")
        return cls(tokens, requests, *limits, 0, uncomputed, max(_numbers(ranks, "", "timestamp"), default=0))

    def tokens_at(self, load: int) -> float:
        """The requests that have come or gone since the reading are taken to be as large as those that it saw."""
        return self.tokens * (1 + (load - self.load) / max(self.requests, self.load, 1))

    def is_full(self, load: int) -> bool:
        return 0 < _FULL * self.capacity < self.tokens_at(load) or 0 < self.slots <= self.requests + load - self.load


@dataclass(frozen=True)
class Report:
    """One reading, summed over the ranks. A scheduler renews its part between steps, and often while it idles."""

    at: float
    waiting: int  # These requests wait for the worker's own compute or memory.
    waiting_for_partner: int
    has_queue: bool  # Some request waits for either, for its transfer to end or for its grammar.
    progress: object  # This changes with every step.
    renewed_at: float | None  # The oldest part is from this time, by the worker's clock.
    usages: dict[int | None, Usage]  # The key is a rank, or None for all together.
    running: int
    kv_use: float | None = None  # Running requests hold this share of its KV memory.
    prefill_secs: float | None = None  # Its mean rank has computed prompts for this long in all.
    has_stepped: bool = False  # The worker has taken a step since the reading before.
    idle_at: float = 0.0  # It has taken none, though its schedulers still ran at this time. Otherwise this is 0.
    has_idled: bool = False  # Its schedulers have been seen to renew their parts while idle.
    stalled_at: float = inf  # One of them has not renewed its part since the reading at this time.

    @classmethod
    def of(cls, fields: dict[str, Any], earlier: "Report | None", now: float) -> "Report | None":
        loads = fields.get("loads")
        ranks = [rank for rank in loads if isinstance(rank, dict)] if isinstance(loads, list) else []
        if not ranks:
            return None

        numbers = partial(_numbers, ranks)
        queued = int(sum(numbers("", "num_waiting_reqs")))
        for_partner = int(sum(numbers("disaggregation", "prefill_bootstrap_queue_reqs", "decode_transfer_queue_reqs")))
        others = numbers("disaggregation", "prefill_inflight_queue_reqs", "decode_prealloc_queue_reqs")
        has_queue = any([queued, for_partner, *others, *numbers("queues", "grammar")])
        counters = PROGRESS if PROGRESS[0] in ranks[0] else ("num_used_tokens",)
        progress = [rank.get(name) for rank in ranks for name in counters]
        renewed_at = min(numbers("", "timestamp"), default=None)
        usages: dict[int | None, Usage] = {at: Usage.of([rank]) for at, rank in enumerate(ranks)}
        usages[None], running = Usage.of(ranks), int(sum(numbers("", "num_running_reqs")))
        capacity, busy = usages[None].capacity, numbers("", "total_prefill_busy_us")
        kv_use = sum(numbers("", "num_used_tokens")) / capacity if capacity else None
        figures = running, kv_use, sum(busy) / len(busy) / 1e6 if busy else None
        report = cls(now, max(queued - for_partner, 0), for_partner, has_queue, progress, renewed_at, usages, *figures)
        return report if earlier is None else replace(report, has_idled=earlier.has_idled)._after(earlier)

    def _after(self, earlier: "Report") -> "Report":
        if self.progress != earlier.progress:
            return replace(self, has_stepped=True)
        if self.renewed_at is None or earlier.renewed_at is None:  # With no clock, only its queues can show it.
            only_waits = all(each.waiting_for_partner and not each.waiting for each in (earlier, self))
            return replace(self, idle_at=earlier.at if only_waits else 0.0)
        if self.renewed_at <= earlier.renewed_at:
            return replace(self, stalled_at=min(earlier.stalled_at, earlier.at) if self.has_idled else inf)
        return replace(self, idle_at=min(earlier.at + self.renewed_at - earlier.renewed_at, self.at), has_idled=True)

    @property
    def is_idling(self) -> bool:
        return bool(self.idle_at)


def _numbers(ranks: list[dict[str, Any]], section: str, *names: str) -> list[float]:
    parts = [rank.get(section) if section else rank for rank in ranks]
    values = [part.get(name) for part in parts if isinstance(part, dict) for name in names]
    return [value for value in values if isinstance(value, int | float) and abs(value) < 2**63]
