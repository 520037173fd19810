"""The distribution of time to first token: a panel for each trace, a curve for each router."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .result import Result


def plot(results: Mapping[str, Mapping[str, Result]], title: str, path: Path) -> None:
    figure = Figure(figsize=(1 + 4 * len(results), 4.2), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    panels[0].set_ylabel("requests that waited longer")
    for panel, (trace, routers) in zip(panels, results.items(), strict=True):
        for router, result in routers.items():
            slower = [1 - rank / len(result.ttfts) for rank in range(len(result.ttfts))]
            panel.plot(result.ttfts, slower, label=f"{router}: mean {result.mean:.2f} s, p99 {result.p99:.1f} s")
        panel.set(title=trace, xlabel="time to first token (s)", xscale="log", ylim=(0, 1.4))
        panel.set_xlim(left=min(result.mean for result in routers.values()) / 30)
        panel.set_yticks([0, 0.25, 0.5, 0.75, 1])
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(alpha=0.3)
        panel.legend(fontsize="small", loc="upper right")
    figure.savefig(path, dpi=110)
