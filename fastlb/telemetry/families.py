"""Writing Prometheus' text from rows of labels and values. prometheus_client would take ten times as long."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from .counters import Histogram

Rows = Iterable[tuple[Sequence[object], float]]
_Sample = tuple[str, tuple[str, ...], tuple[object, ...], float]  # A name, its labels, their values and a number.


class Family(NamedTuple):
    name: str
    kind: str
    help: str
    samples: list[_Sample]

    def with_label(self, label: str, value: str) -> "Family":
        if self.samples and label in self.samples[0][1]:
            return self
        labelled = [(name, (*by, label), (*values, value), number) for name, by, values, number in self.samples]
        return self._replace(samples=labelled)

    def text(self) -> str:
        lines = [f"{_series(name, by, values)} {float(number)!r}\n" for name, by, values, number in self.samples]
        return f"# HELP {self.name} {self.help}\n# TYPE {self.name} {self.kind}\n{''.join(lines)}"


@lru_cache(maxsize=2**16)
def _series(name: str, by: tuple[str, ...], values: tuple[object, ...]) -> str:
    escaped = [str(each).replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"") for each in values]
    labels = ",".join([f'{label}="{value}"' for label, value in sorted(zip(by, escaped, strict=True))])
    return f"{name}{{{labels}}}" if by else name


def _family(name: str, kind: str, help: str, by: str, rows: Rows) -> Family:
    labels = tuple(by.split())
    return Family(name, kind, help, [(name, labels, tuple(values), number) for values, number in rows])


def counter(name: str, help: str, by: str, rows: Rows) -> Family:
    """Rows with the same labels are added up."""
    totals: Counter[Sequence[object]] = Counter()
    for labels, value in rows:
        totals[labels] += int(value)
    return _family(f"{name}_total", "counter", help, by, totals.items())


def gauge(name: str, help: str, by: str, rows: Rows) -> Family:
    return _family(name, "gauge", help, by, rows)


def histogram(name: str, help: str, by: str, rows: Iterable[tuple[tuple[str, ...], Histogram]]) -> Family:
    """Rows with the same labels are added up."""
    samples: list[_Sample] = []
    labels, parts = tuple(by.split()), defaultdict(list)
    for values, each in rows:
        parts[values].append(each)
    for values, histograms in parts.items():
        counts = list(accumulate(map(sum, zip(*(each.counts for each in histograms), strict=True))))
        for bound, count in zip([*histograms[0].bounds, "+Inf"], counts, strict=True):
            samples.append((f"{name}_bucket", (*labels, "le"), (*values, str(bound)), count))
        samples.append((f"{name}_count", labels, values, counts[-1]))
        samples.append((f"{name}_sum", labels, values, sum(each.total for each in histograms)))
    return Family(name, "histogram", help, samples)
