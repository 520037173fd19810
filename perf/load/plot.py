"""A search as a picture: a panel for each limit, with that time against the rate."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from .search import Search
from .text import headline

_HELD, _MISSED, _GUIDE = "#0b6bcb", "#c9372c", "#80868d"


def plot(search: Search, title: str, path: Path) -> None:
    names = search.limits.milliseconds
    figure = Figure(figsize=(max(9, 5.5 * len(names)), 4.6), layout="constrained")
    figure.suptitle(headline(search), fontweight="bold", wrap=True)
    figure.supxlabel(title, fontsize="small", color="#555555")
    for panel, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        _draw(panel, search, name)
    figure.savefig(path, dpi=110)


def _draw(panel: Axes, search: Search, name: str) -> None:
    limits, limit = search.limits, search.limits.milliseconds[name]
    steps = sorted((step for step in search.steps if name in step.result.milliseconds), key=lambda step: step.rate)
    rates, times = [step.rate for step in steps], [step.result.milliseconds[name] for step in steps]
    judged = [spread[f"p{limits.percentile}"] for spread in times]
    medians = [spread["p50"] for spread in times]
    panel.plot(rates, judged, color=_HELD, label=f"p{limits.percentile}")
    if limits.percentile != 50:
        panel.plot(rates, medians, color=_HELD, alpha=0.35, label="p50")
    for label, has_missed, marker, colour in ("held", False, "o", _HELD), ("did not hold", True, "X", _MISSED):
        points = [
            (step.rate, time) for step, time in zip(steps, judged, strict=True) if bool(step.missed) == has_missed
        ]
        if points:
            panel.plot(*zip(*points, strict=True), marker, color=colour, markersize=7, label=label)
    panel.axhline(limit, color=_MISSED, linestyle="--", linewidth=1, label=f"limit: {limit:,g} ms")
    if search.best:
        panel.axvline(search.best.rate, color=_GUIDE, linestyle=":")
    panel.set(title=f"Time {name}", xlabel="requests per second", ylabel="milliseconds", yscale="log")
    panel.set_xlim(0, 1.05 * max(step.rate for step in search.steps))
    low, high = min(each for each in [limit, *medians] if each > 0) / 2, max([limit, *judged]) * 2
    panel.set_ylim(low, high)
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    panel.yaxis.set_major_formatter("{x:,g}")
    panel.yaxis.set_minor_formatter(NullFormatter())
    panel.grid(alpha=0.3)
    panel.legend(fontsize="small")
