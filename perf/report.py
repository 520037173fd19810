"""The comparison's results, and their Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from perf.rig.fleet import RUST_PEERS
from perf.rig.measure import Measurement, Memory
from perf.rig.paths import EVERY_SCENARIO

FOLDER = Path(__file__).with_name("results")
# The cheaper Rust peer should take at least this many times fastlb's CPU. On any other path, it should take no less.
TARGETS = {
    **{"chat_small": 6, "chat_sdk": 5.5, "latency": 2.7, "new_connection": 2.2},
    **{"chat_256k": 5, "ids_32k": 15, "logprob": 8, "tokens": 1.4, "tls_tokens": 1.4},
    **{"rl": 4, "answer_1mb": 2, "answer_50mb": 3},
}
BUSY = 0.9  # A core counts as saturated when it is at least this busy.


@dataclass
class Results:
    """All figures of one comparison. A string in place of a figure says why the router's answers were not whole."""

    method: str
    runs: dict[str, dict[str, Measurement | str]] = field(default_factory=dict)  # The keys are scenario, then router.
    memory: dict[str, Memory | str] = field(default_factory=dict)
    direct_delay_us: float = 0  # A token that passes no router has this delay.

    def cpu_us(self, scenario: str) -> dict[str, float]:
        return {router: run.cpu_us for router, run in self.runs[scenario].items() if isinstance(run, Measurement)}

    def advantage(self, scenario: str) -> float | None:
        """Return how many times less CPU fastlb took than the cheaper Rust peer."""
        cpu = self.cpu_us(scenario)
        rust = [cpu[peer] for peer in RUST_PEERS if peer in cpu]
        return min(rust) / cpu["fastlb"] if rust and "fastlb" in cpu else None

    def fastlb_failed(self) -> bool:
        rows: list[Mapping[str, object]] = [*self.runs.values(), self.memory]
        return any(isinstance(row.get("fastlb"), str) for row in rows)


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table, padded so that it also reads well in a terminal."""
    lines = [head, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    padded = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def markdown(results: Results) -> str:
    parts = ["# Router overhead", results.method]
    if results.runs:
        parts += [*_cpu(results), *_throughput(results)]
    parts += [*_latency(results), *_memory(results)]
    failures = [
        f"- {router}, {scenario}: {run}"
        for scenario, row in results.runs.items()
        for router, run in row.items()
        if isinstance(run, str)
    ]
    failures += [f"- {router}, memory: {held}" for router, held in results.memory.items() if isinstance(held, str)]
    parts += ["## Answers", "\n".join(failures) or "Every answer was whole."]
    return "\n\n".join(parts) + "\n"


def _cpu(results: Results) -> list[str]:
    routers = list(next(iter(results.runs.values())))
    rows = []
    for scenario in results.runs:
        cpu, advantage, target = results.cpu_us(scenario), results.advantage(scenario), TARGETS.get(scenario, 1)
        row = [scenario, EVERY_SCENARIO[scenario].unit, *(figure(cpu[r]) if r in cpu else "failed" for r in routers)]
        row.append(f"{advantage:.2f}" if advantage else "")
        row.append(f"{target:g} {verdict(advantage >= target)}" if advantage else "")
        rows.append(row)
    return [
        "## CPU, in microseconds",
        table(["scenario", "per", *routers, "ratio", "target"], rows),
        "The ratio is the cheaper Rust peer's CPU over fastlb's.",
    ]


def _throughput(results: Results) -> list[str]:
    def cell(run: Measurement | str) -> str:
        if isinstance(run, str):
            return "failed"
        saturated = run.router_busy >= BUSY and run.router_busy >= run.load_busy
        return f"{run.per_second:,.0f}{'' if saturated else '*'} ({run.router_busy:.0%}, {run.load_busy:.0%})"

    routers = list(next(iter(results.runs.values())))
    rows = [[scenario, *map(cell, row.values())] for scenario, row in results.runs.items()]
    return [
        "## Requests or tokens per second, on one core",
        table(["scenario", *routers], rows),
        "In brackets: how busy the router's core was, and the load's. A star means that the load did not saturate "
        f"the router (it was under {BUSY:.0%} busy, or less busy than the load), so it can carry more.",
    ]


def _latency(results: Results) -> list[str]:
    columns: dict[str, dict[str, str]] = {}
    for router, run in results.runs.get("latency", {}).items():
        times = (run.latency_p50_us, run.latency_p99_us) if isinstance(run, Measurement) else ()
        columns.setdefault("request p50 / p99", {})[router] = " / ".join(map(figure, times)) or "failed"
    for router, run in results.runs.get("token_latency", {}).items():
        times = (run.delay_p50_us, run.delay_p99_us) if isinstance(run, Measurement) else ()
        columns.setdefault("token p50 / p99", {})[router] = " / ".join(map(figure, times)) or "failed"
        added = figure(times[0] - results.direct_delay_us) if times else "failed"
        columns.setdefault("added per token", {})[router] = added
    if not columns:
        return []
    rows = [[router, *(column[router] for column in columns.values())] for router in next(iter(columns.values()))]
    return [
        "## Latency on one connection, in microseconds",
        table(["router", *columns], rows),
        "A token's time runs from the worker's write to the client's read. "
        "What a router adds is its median less the median with no router.",
    ]


def _memory(results: Results) -> list[str]:
    rows = [
        [router, *["failed"] * 4]
        if isinstance(held, str)
        else [router, f"{held.streams:,}", *map(figure, (held.idle_mib, held.open_mib, held.kib_per_stream))]
        for router, held in results.memory.items()
    ]
    head = ["router", "streams", "idle MiB", "peak MiB", "KiB per stream"]
    return ["## Resident memory", table(head, rows)] if rows else []
