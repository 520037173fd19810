"""What a worker's /v1/loads says about its queues and its progress."""

from dataclasses import dataclass, replace
from math import inf
from typing import Any

LOADS = b"/v1/loads?include=core,disagg,queues"
PROGRESS = ("decode_moments", "total_prefill_steps", "total_prefill_uncached_tokens")


@dataclass(frozen=True)
class Report:
    """One reading, summed over the ranks. A scheduler renews its part between steps, and often while it idles."""

    at: float
    waiting: int  # These requests wait for the worker's own compute or memory.
    waiting_for_partner: int
    has_queue: bool  # Some request waits for either, for its transfer to end or for its grammar.
    progress: object  # This changes with every step.
    renewed_at: float | None  # The oldest part is from this time, by the worker's clock.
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

        def numbers(section: str, *names: str) -> list[float]:
            parts = [rank.get(section) if section else rank for rank in ranks]
            values = [part.get(name) for part in parts if isinstance(part, dict) for name in names]
            return [value for value in values if isinstance(value, int | float) and abs(value) < 2**63]

        queued = int(sum(numbers("", "num_waiting_reqs")))
        for_partner = int(sum(numbers("disaggregation", "prefill_bootstrap_queue_reqs", "decode_transfer_queue_reqs")))
        others = numbers("disaggregation", "prefill_inflight_queue_reqs", "decode_prealloc_queue_reqs")
        has_queue = any([queued, for_partner, *others, *numbers("queues", "grammar")])
        counters = PROGRESS if PROGRESS[0] in ranks[0] else ("num_used_tokens",)
        progress = [rank.get(name) for rank in ranks for name in counters]
        renewed_at = min(numbers("", "timestamp"), default=None)
        report = cls(now, max(queued - for_partner, 0), for_partner, has_queue, progress, renewed_at)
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
