"""Making Prometheus' metric families from rows of labels and values."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from .counters import Histogram

Rows = Iterable[tuple[Sequence[object], float]]


def _family(kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, help: str, by: str, rows: Rows) -> Metric:
    family = kind(name, help, labels=by.split())
    for labels, value in rows:
        family.add_metric([str(label) for label in labels], value)
    return family


def counter(name: str, help: str, by: str, rows: Rows) -> Metric:
    totals: Counter[Sequence[object]] = Counter()
    for labels, value in rows:
        totals[labels] += int(value)
    return _family(CounterMetricFamily, name, help, by, totals.items())


def gauge(name: str, help: str, by: str, rows: Rows) -> Metric:
    return _family(GaugeMetricFamily, name, help, by, rows)


def histogram(name: str, help: str, by: str, rows: Iterable[tuple[Sequence[str], Histogram]]) -> Metric:
    """Rows with the same labels are added up."""
    family, parts = HistogramMetricFamily(name, help, labels=by.split()), defaultdict(list)
    for labels, each in rows:
        parts[labels].append(each)
    for labels, histograms in parts.items():
        bounds = [*map(str, histograms[0].bounds), "+Inf"]
        counts = accumulate(map(sum, zip(*(each.counts for each in histograms), strict=True)))
        family.add_metric(labels, list(zip(bounds, counts, strict=True)), sum(each.total for each in histograms))
    return family
