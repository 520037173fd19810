"""The figures of one run. Their names are the keys of the JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from perf.streaming import Stream

FIRST, BETWEEN, WHOLE = "to first token", "between tokens", "whole request"
PERCENTILES = (50, 90, 95, 99)
_BUSY = 0.8
_FEW = 0.01
_NOISE_MS = 10  # An idle machine's timers may be this late.


@dataclass
class Tally:
    """What a run has seen so far. Times are in seconds."""

    streams: list[Stream] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    lags: list[float] = field(default_factory=list)  # The event loop was this late, at even intervals.
    waited: int = 0  # This many requests were due while all connections were in use.


@dataclass(frozen=True)
class Result:
    succeeded: int
    failed: dict[str, int]
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    seconds: float
    requests_per_second: float
    tokens_per_second: float
    milliseconds: dict[str, dict[str, float]]
    client_busy: float
    client_lag_ms: float  # This is the 99th percentile.
    waited_for_connection: int

    @classmethod
    def of(cls, tally: Tally, seconds: float, cpu_seconds: float) -> "Result":
        streams = tally.streams
        times = {name: [time for stream in streams for time in times_of(stream, name)] for name in (FIRST, BETWEEN)}
        times[WHOLE] = [stream.ended - stream.began for stream in streams]
        tokens = sum(stream.tokens for stream in streams)
        return cls(
            succeeded=len(streams),
            failed=dict(tally.failures.most_common()),
            input_tokens=sum(stream.input_tokens for stream in streams),
            cached_tokens=sum(stream.cached_tokens for stream in streams),
            output_tokens=tokens,
            seconds=seconds,
            requests_per_second=len(streams) / seconds,
            tokens_per_second=tokens / seconds,
            milliseconds={name: _spread(values) for name, values in times.items() if values},
            client_busy=cpu_seconds / seconds,
            client_lag_ms=_spread(tally.lags or [0])["p99"],
            waited_for_connection=tally.waited,
        )

    @property
    def failures(self) -> int:
        return sum(self.failed.values())

    @property
    def sent(self) -> int:
        return self.succeeded + self.failures

    def client_limit(self, times: Sequence[str]) -> str | None:
        """Say how the load generator, and not the fleet, may have made all these times as long as they are."""
        if self.client_busy > _BUSY:
            return f"it was {self.client_busy:.0%} busy. Run several at once, and add up their rates"
        if self.waited_for_connection > _FEW * self.sent:
            waited = self.waited_for_connection
            return f"{waited:,} requests waited for one of its connections. Raise --concurrency, or `ulimit -n`"
        longest = max((self.milliseconds[name]["p99"] for name in times if name in self.milliseconds), default=None)
        # A request takes up to four passes of the loop to connect, be sent and be read.
        if longest and self.client_lag_ms > max(_NOISE_MS, longest / 4):
            return f"it ran up to {self.client_lag_ms:,.0f} ms late. Give it a core of its own"
        return None


def times_of(stream: Stream, name: str) -> Iterable[float]:
    arrivals = stream.arrivals
    if name == FIRST:
        return [arrivals[0] - stream.began] if arrivals else []
    return map(float.__sub__, arrivals[1:], arrivals)


def _spread(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    quantiles = {f"p{percent}": ordered[len(ordered) * percent // 100] for percent in PERCENTILES}
    spread = {"mean": fmean(ordered), **quantiles, "max": ordered[-1]}
    return {name: value * 1000 for name, value in spread.items()}
