"""How busy one engine has lately been, for operators. Nothing is routed by it."""

from math import exp

from ..roles import Role
from .report import Report

_BUSY_SECS = 15.0  # These two figures forget at this pace.
_HITS_SECS = 60.0


class Meter:
    """A worker is as busy as the fullest thing that its role can run out of.

    Prefill   the share of the time that it computes
    Decode    the share of its KV memory, or of its slots, that is in use
    Plain     the highest of the three
    """

    def __init__(self) -> None:
        self._busy = self._weight = 0.0
        self._last: Report | None = None
        self._prompt = self._cached = 0.0

    def read(self, report: Report, role: Role) -> None:
        last, self._last = self._last, report
        if last is None or report.at <= last.at:
            return
        seconds, usage = report.at - last.at, report.usages[None]
        if report.prefill_secs is None or last.prefill_secs is None:  # Many such glances add up to a share.
            computing = float(role == "prefill" and (report.waiting > 0 or report.has_stepped))
        else:
            computing = max(report.prefill_secs - last.prefill_secs, 0) / seconds
        full = max(report.kv_use or 0, report.running / usage.slots if usage.slots else 0)
        now = computing if role == "prefill" else full if role == "decode" else max(computing, full)
        kept, hits_kept = exp(-seconds / _BUSY_SECS), exp(-seconds / _HITS_SECS)
        self._busy, self._weight = kept * self._busy + (1 - kept) * now, kept * self._weight + 1 - kept
        self._prompt, self._cached = hits_kept * self._prompt, hits_kept * self._cached

    def count_prompt(self, tokens: int, cached: int) -> None:
        self._prompt += tokens
        self._cached += cached

    @property
    def busy(self) -> float | None:
        """A long step is reported all at once at its end, so only the average is capped."""
        return min(self._busy / self._weight, 1) if self._weight else None

    @property
    def kv_use(self) -> float | None:
        return None if self._last is None else self._last.kv_use

    @property
    def hit_rate(self) -> float | None:
        return self._cached / self._prompt if self._prompt >= 1 else None
