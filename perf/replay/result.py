"""The figures of one replay."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from perf.engine.rank import Job

from .clients import Clients

MAX_LAG_SHARE = 0.05


@dataclass(frozen=True)
class Result:
    """The outcome of one replay, without its warm-up. Times are simulated seconds."""

    hit_rate: float
    ttfts: list[float]  # Each runs from when a request was due to when its client had a token. The list is sorted.
    finish: float  # The last first token came this long after the first request was due.
    lag: float  # On average, the router, the sockets and a busy machine added this much to a request.
    failed: int
    answered: list[float]  # Each request had its first token this long after the start. The list is sorted.

    @classmethod
    def of(cls, clients: Clients, served: Mapping[int, Job], lag: float = 0) -> "Result":
        """`served` has the job of each request that was answered in full."""
        jobs = {number: served[number] for number in clients.measured if number in served}
        return cls(
            hit_rate=sum(job.cached for job in jobs.values()) / sum(job.request.tokens for job in jobs.values()),
            ttfts=sorted(clients.answered_at[number] - clients.sent_at[number] for number in jobs),
            finish=max(clients.answered_at.values()) - clients.sent_at[clients.measured.start],
            lag=lag,
            failed=len(clients.measured) - len(jobs),
            answered=sorted(clients.answered_at[number] - clients.sent_at[clients.measured.start] for number in jobs),
        )

    @property
    def mean(self) -> float:
        return fmean(self.ttfts)

    @property
    def p99(self) -> float:
        return self.ttfts[len(self.ttfts) * 99 // 100]

    @property
    def worst(self) -> float:
        return self.ttfts[-1]

    @property
    def kept_up(self) -> bool:
        return self.lag <= MAX_LAG_SHARE * self.mean
