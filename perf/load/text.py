"""A run and a search, in words."""

import math

from perf.report import figure, table

from .result import FIRST, WHOLE, Result
from .search import FAILURES, Limits, Search, Step

_MOST_CAUSES = 10


def of_run(result: Result) -> str:
    lines = [
        f"{result.succeeded:,} requests succeeded and {result.failures:,} failed in {result.seconds:.1f} s: "
        f"{figure(result.requests_per_second)} requests/s, {figure(result.tokens_per_second)} output tokens/s",
        *_sizes(result),
    ]
    if rows := [[name, *map(figure, spread.values())] for name, spread in result.milliseconds.items()]:
        lines += ["", table(["milliseconds", *result.milliseconds[WHOLE]], rows)]
    lines += _causes(result)
    if limit := result.client_limit([FIRST]):
        lines.append(f"The load generator may have been the limit: {limit}.")
    return "\n".join(lines)


def of_step(step: Step, limits: Limits) -> str:
    times = ", ".join(f"{_time(step, limits, name)} ms {name}" for name in limits.milliseconds)
    return f"{step.rate:g} requests/s {_outcome(step)}: p{limits.percentile} {times}, {step.result.failures:,} failed"


def of_search(search: Search, step_seconds: float) -> str:
    limits, best = search.limits, search.best
    head = ["requests/s", *(f"p{limits.percentile} ms {name}" for name in limits.milliseconds), "sent", "failed", ""]
    rows = [
        [
            f"{step.rate:g}",
            *(_time(step, limits, name) for name in limits.milliseconds),
            *(f"{step.result.sent:,}", f"{step.result.failures:,}", _outcome(step)),
        ]
        for step in sorted(search.steps, key=lambda step: step.rate)
    ]
    lines = [table(head, rows), "", headline(search)]
    if best:
        tokens = best.rate * best.result.output_tokens / best.result.succeeded
        lines += [f"That is {figure(tokens)} output tokens/s.", *_sizes(best.result)]
    if search.above:
        lines += _causes(search.above[0].result)
    if search.client_limit:
        lines.append(f"At {search.above[0].rate:g} requests/s {search.client_limit}.")
    if best and step_seconds < (enough := _enough_seconds(best, limits)):
        lines.append(f"Steps of {step_seconds:g} s can hide a queue that grows. Confirm with --seconds {enough}.")
    return "\n".join(lines)


def headline(search: Search) -> str:
    found = f"The highest rate that held is {search.best.rate:g} requests/s" if search.best else "No rate held"
    if search.client_limit:
        return f"{found}, but the load generator may have been the limit."
    if search.next_rate():
        return f"{found}, but the search was interrupted."
    return f"{found}." if search.above else f"{found}, and --max-rate allows no more."


def _enough_seconds(best: Step, limits: Limits) -> int:
    """A tenth too many requests must have time to exceed the limit, and the batch must have time to fill."""
    return math.ceil(max(10 * limits.milliseconds[FIRST], 3 * best.result.milliseconds[WHOLE]["mean"]) / 1000)


def _time(step: Step, limits: Limits, name: str) -> str:
    return "-" if (time := limits.measured(step.result, name)) is None else figure(time)


def _outcome(step: Step) -> str:
    misses = ("too many failed" if name == FAILURES else f"slow {name}" for name in step.missed)
    return ", ".join(misses) or "held"


def _sizes(result: Result) -> list[str]:
    if not result.input_tokens:
        return []
    cached = f" ({result.cached_tokens / result.input_tokens:.0%} cached)" if result.cached_tokens else ""
    sizes = (tokens / result.succeeded for tokens in (result.input_tokens, result.output_tokens))
    return ["The mean request had {:,.0f} tokens in{cached} and {:,.0f} out.".format(*sizes, cached=cached)]


def _causes(result: Result) -> list[str]:
    return [f"{number:,} failed: {cause}" for cause, number in list(result.failed.items())[:_MOST_CAUSES]]
