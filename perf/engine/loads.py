"""What an engine's /v1/loads says."""

from typing import Any

from .engine import Engine
from .rank import Rank, Stage
from .scheduler import Scheduler


def loads_of(engine: Engine) -> list[dict[str, Any]]:
    """A scheduler renews its snapshot between steps, so a busy or a hung one shows an old time and old counts."""
    loads: list[dict[str, Any]] = []
    for scheduler in engine.schedulers:
        scheduler.decode()
        time = scheduler.busy_since if scheduler.is_busy else engine.timeline.now
        for rank, counts in zip(
            scheduler.ranks, scheduler.counts if scheduler.is_busy else scheduler.count(), strict=True
        ):
            loads.append({"timestamp": time, "dp_rank": len(loads), **_load_of(scheduler, rank, counts)})
    return loads


def _load_of(scheduler: Scheduler, rank: Rank, counts: dict[Stage, int]) -> dict[str, Any]:
    pool, queues = rank.pool, rank.queues
    to_compute = [job.request for job in (*queues["bootstrap"], *queues["waiting"]) if job not in rank.holders]
    to_hold = [*to_compute, *(job.request for job in (*queues["prealloc"], *queues["retracted"]))]
    waits: tuple[Stage, ...] = ("bootstrap", "waiting", "prealloc", "transfer", "retracted")
    return {
        "num_running_reqs": counts["running"],
        "num_waiting_reqs": sum(counts[stage] for stage in waits),
        "num_waiting_uncached_tokens": sum(request.tokens - pool.match(request) for request in to_compute),
        "num_used_tokens": int(pool.used),
        "num_total_tokens": int(pool.used) + sum(request.tokens for request in to_hold),
        "max_total_num_tokens": pool.capacity,
        "max_running_requests": rank.slots,
        "token_usage": pool.used / pool.capacity,
        "gen_throughput": 0.0,
        "cache_hit_rate": 0.0,
        "utilization": 0.0,
        "total_prefill_steps": scheduler.prefill_steps,
        "total_prefill_uncached_tokens": rank.prefill_tokens,
        "decode_moments": [float(int(scheduler.decode_steps))],
        "disaggregation": {
            "prefill_bootstrap_queue_reqs": counts["bootstrap"],
            "prefill_inflight_queue_reqs": counts["sending"],
            "decode_prealloc_queue_reqs": counts["prealloc"],
            "decode_transfer_queue_reqs": counts["transfer"],
            "decode_retracted_queue_reqs": counts["retracted"],
        },
    }
