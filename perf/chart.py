"""The comparison as a picture: one panel of CPU bars for each scenario."""

import math
import textwrap
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from perf.report import TARGETS, Results, figure
from perf.rig.paths import EVERY_SCENARIO

COLOURS = {"fastlb": "#0b6bcb", "relay": "#d5d8dc"}
PEER_COLOUR = "#80868d"
LABELS = {"relay": "bare relay (floor)"}


def draw(results: Results, path: Path) -> None:
    scenarios = [name for name in results.runs if name in TARGETS] or list(results.runs)
    columns = min(4, len(scenarios)) or 1
    rows = math.ceil(len(scenarios) / columns)
    picture = Figure(figsize=(max(7.0, 4.2 * columns), 2.3 * rows + 0.8), layout="constrained")
    picture.suptitle("Router CPU in microseconds, on one core (less is better)", fontweight="bold")
    picture.supxlabel(textwrap.fill(results.method, 50 + 40 * columns), fontsize=8, color="#555555")
    for index, scenario in enumerate(scenarios):
        _panel(picture.add_subplot(rows, columns, index + 1), results, scenario)
    picture.savefig(path, dpi=130)


def _panel(axes: Axes, results: Results, scenario: str) -> None:
    routers, cpu = list(results.runs[scenario]), results.cpu_us(scenario)
    bars = axes.barh(
        [LABELS.get(router, router) for router in routers],
        [cpu.get(router, 0) for router in routers],
        color=[COLOURS.get(router, PEER_COLOUR) for router in routers],
    )
    labels = [figure(cpu[router]) if router in cpu else "answers not whole" for router in routers]
    longest = 1.25 * max(cpu.values(), default=1)
    if advantage := results.advantage(scenario):
        longest = max(longest, 3 * cpu["fastlb"])  # The label of fastlb's bar is longer, and needs room.
        comparison = f"{advantage:.1f} times less" if advantage >= 1 else f"{1 / advantage:.1f} times more"
        labels[routers.index("fastlb")] += f"  ({comparison} than Rust)"
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    about = textwrap.fill(EVERY_SCENARIO[scenario].about, 44)
    axes.set_title(f"{scenario}, per {EVERY_SCENARIO[scenario].unit}\n{about}", loc="left", fontsize=9)
    axes.set_xlim(0, longest)
    axes.invert_yaxis()
    axes.set_xticks([])
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
