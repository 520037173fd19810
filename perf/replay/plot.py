"""A panel for each workload, and a curve for each router."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .result import Result


def plot(results: Mapping[str, Mapping[str, Result]], title: str, path: Path) -> None:
    figure = Figure(figsize=(1 + 4 * len(results), 4.2), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for panel, (name, routers) in zip(panels, results.items(), strict=True):
        (_draw_progress if name == "rollout" else _draw_waits)(panel, routers)
        panel.set(title=name, ylim=(0, 1.4), yticks=[0, 0.25, 0.5, 0.75, 1])
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(alpha=0.3)
        panel.legend(fontsize="small", loc="upper right")
    figure.savefig(path, dpi=110)


def _draw_waits(panel: Axes, routers: Mapping[str, Result]) -> None:
    for router, result in routers.items():
        slower = [1 - rank / len(result.ttfts) for rank in range(len(result.ttfts))]
        panel.plot(result.ttfts, slower, label=f"{router}: mean {result.mean:.2f} s, p99 {result.p99:.1f} s")
    panel.set(xlabel="time to first token (s)", ylabel="requests that waited longer", xscale="log")
    panel.set_xlim(left=min(result.mean for result in routers.values()) / 30)


def _draw_progress(panel: Axes, routers: Mapping[str, Result]) -> None:
    for router, result in routers.items():
        done = [rank / len(result.answered) for rank in range(1, len(result.answered) + 1)]
        panel.plot(result.answered, done, label=f"{router}: {result.finish:,.0f} s, {result.hit_rate:.0%} cached")
    panel.set(xlabel="simulated time (s)", ylabel="turns that have begun their answer")
