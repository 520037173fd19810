"""Whether a rate held, and which to try next. This module does no I/O."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from perf.streaming import Stream

from .result import BETWEEN, FIRST, WHOLE, Result, times_of

FAILURES = "failures"
_FAILING_SHARE = 0.01
_PRECISION = 1.1
_IDLE = 0.25  # With fewer requests than this under way on average, a lower rate would do no better.

# It hears of each answer, or of None for a failure, and says whether to send no more.
Judge = Callable[[Stream | None], bool]


@dataclass(frozen=True)
class Step:
    rate: float
    missed: list[str]  # The rate held if this is empty.
    result: Result


@dataclass(frozen=True)
class Limits:
    milliseconds: dict[str, float]
    percentile: int

    def measured(self, result: Result, name: str) -> float | None:
        return result.milliseconds.get(name, {}).get(f"p{self.percentile}")

    def missed(self, result: Result) -> list[str]:
        missed = [name for name, most in self.milliseconds.items() if (self.measured(result, name) or 0) > most]
        is_failing = result.failures > _FAILING_SHARE * result.sent or FIRST not in result.milliseconds
        return missed + [FAILURES] * is_failing

    def judge(self, requests: int, output_tokens: int) -> Judge:
        """Stop a step of this size once it cannot hold, so that a fleet is overloaded no longer than it must be."""
        share = 1 - self.percentile / 100
        allowed = {FIRST: share * requests, BETWEEN: share * output_tokens, FAILURES: _FAILING_SHARE * requests}
        misses: Counter[str] = Counter()

        def is_lost(stream: Stream | None) -> bool:
            if stream is None:
                misses[FAILURES] += 1
            else:
                for name, most in self.milliseconds.items():
                    misses[name] += sum(seconds * 1000 > most for seconds in times_of(stream, name))
            return any(number > allowed[name] for name, number in misses.items())

        return is_lost


@dataclass
class Search:
    """It doubles the rate until that fails, or halves it until that holds, and then narrows the gap.

    One failure may be bad luck, so a search ends only on two.
    """

    limits: Limits
    first_rate: float
    max_rate: float
    steps: list[Step] = field(default_factory=list)

    def add(self, rate: float, result: Result) -> Step:
        self.steps.append(Step(rate, self.limits.missed(result), result))
        return self.steps[-1]

    @property
    def best(self) -> Step | None:
        return max((step for step in self.steps if not step.missed), key=lambda step: step.rate, default=None)

    @property
    def above(self) -> list[Step]:
        """These steps failed above the best one. The lowest is first."""
        held = self.best.rate if self.best else 0
        return sorted((step for step in self.steps if step.rate > held), key=lambda step: step.rate)

    @property
    def client_limit(self) -> str | None:
        """Say how the load generator may have set the ceiling. A step that held needs no excuse."""
        return self.above[0].result.client_limit(self.above[0].missed) if self.above else None

    def next_rate(self) -> float | None:
        best, above = self.best, self.above
        if not above:
            rate = min(2 * best.rate if best else self.first_rate, self.max_rate)
            return None if best and best.rate == rate else rate
        lowest = above[0]
        if best and lowest.rate > _PRECISION * best.rate:
            return float(f"{math.sqrt(best.rate * lowest.rate):.3g}")
        if not best and lowest.rate * lowest.result.milliseconds.get(WHOLE, {}).get("mean", 0) / 1000 > _IDLE:
            return lowest.rate / 2
        return lowest.rate if len(above) == 1 else None
