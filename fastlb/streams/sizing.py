"""How many stream processes `auto` wants, and may have."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_BUSY = 0.5  # A process that uses this share of a core gets help.
_CALM = 0.25  # While all processes together use less than this share of a core, no stream is lent.
_FEWEST_STREAMS = 32  # With fewer streams than this, a busy router is busy with something else.


def wanted(running: int, router_load: float, their_load: float, streams: Callable[[], int]) -> int:
    """How many processes should take new streams. A load is in cores, and `streams` counts those that could be lent."""
    if not running:
        return int(router_load > _BUSY and streams() >= _FEWEST_STREAMS)
    return 0 if router_load + their_load < _CALM else max(running, math.ceil(their_load / _BUSY))


def spare_cores(root: Path = Path("/")) -> int:
    """The whole cores that the affinity and the quota leave beside the router's own."""
    return max(int(min([len(os.sched_getaffinity(0)), *_quotas(root)])) - 1, 0)


def _quotas(root: Path) -> list[float]:
    """The CPU limits of this process's control group and of those above it, in either version of cgroups."""
    quotas, groups = [], []
    with suppress(OSError):
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for _, controllers, path in groups:
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            with suppress(OSError, ValueError):  # A group with no limit has no such file, or says "max" or -1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas += [quota / period] if quota > 0 else []
    return quotas
