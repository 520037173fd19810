"""What a worker's /v1/loads says about its queues and its progress."""

from dataclasses import dataclass
from typing import Any

LOADS = b"/v1/loads?include=core,disagg,queues"
PROGRESS = ("decode_moments", "total_prefill_steps", "total_prefill_uncached_tokens")


@dataclass(frozen=True)
class Report:
    """One reading, summed over the ranks. A scheduler renews it between steps, so it may be as old as one step."""

    waiting: int  # These requests wait for the worker's own compute or memory.
    waiting_for_partner: int
    has_queue: bool  # Some request waits for either, for its transfer to end or for its grammar.
    progress: object  # This changes with every step.
    times: tuple[object, ...]  # Each scheduler last renewed its part at this time.
    has_stepped: bool  # The worker has taken a step since the reading before.
    is_idling: bool  # It has taken none, though its schedulers have run.
    at: float
    earlier_at: float  # The reading before came at this time.

    @classmethod
    def of(cls, fields: dict[str, Any], earlier: "Report | None", now: float) -> "Report | None":
        ranks = [rank for rank in fields.get("loads") or () if isinstance(rank, dict)]
        if not ranks:
            return None

        def total(section: str, *names: str) -> int:
            parts = [rank.get(section) if section else rank for rank in ranks]
            values = [part.get(name) for part in parts if isinstance(part, dict) for name in names]
            return sum(int(value) for value in values if isinstance(value, int | float))

        queued = total("", "num_waiting_reqs")
        for_partner = total("disaggregation", "prefill_bootstrap_queue_reqs", "decode_transfer_queue_reqs")
        others = total("disaggregation", "prefill_inflight_queue_reqs", "decode_prealloc_queue_reqs")
        has_queue = bool(queued or for_partner or others or total("queues", "grammar"))
        progress = [
            [rank.get(key) for key in (PROGRESS if PROGRESS[0] in rank else ["num_used_tokens"])] for rank in ranks
        ]
        times = tuple(rank.get("timestamp") for rank in ranks)
        has_stepped = earlier is not None and progress != earlier.progress
        has_run = earlier is not None and all(new != old for new, old in zip(times, earlier.times, strict=False))
        waiting = max(queued - for_partner, 0)
        is_idling, earlier_at = has_run and not has_stepped, now if earlier is None else earlier.at
        return cls(waiting, for_partner, has_queue, progress, times, has_stepped, is_idling, now, earlier_at)
