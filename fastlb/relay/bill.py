"""What a request costs its tenant."""

from time import monotonic
from typing import Final

from ..dispatch.lease import Lease
from ..dispatch.shares import OUTPUT_WORK
from ..dispatch.ticket import Demand
from ..front.tenants import Tenant
from ..telemetry.timeline import Timeline
from .sample import Sample

_KEPT: Final = 0.99
_now: Final = monotonic  # Compiled code calls this without looking it up in its module.


class Speed:
    """The tokens that one answer gets in a second, as a moving average."""

    def __init__(self) -> None:
        self._tokens, self._seconds = 3.0, 0.1

    def learn(self, tokens: float, seconds: float) -> None:
        self._tokens, self._seconds = _KEPT * self._tokens + tokens, _KEPT * self._seconds + seconds

    def tokens_in(self, seconds: float) -> float:
        return seconds * self._tokens / self._seconds


class Bill:
    """Charges a tenant an estimate when its request comes, and the difference when that ends.

    The tokens of an answer                         are
    that a worker has counted                       those counts
    that no worker had, or that one failed          none
    that was cut, or came without counts            estimated, from the prompt's bytes and the time that it ran
    that a worker generates in the background       estimated, from its limit and the tenant's other answers
    """

    def __init__(self, tenant: Tenant, demand: Demand, speed: Speed, generates: bool) -> None:
        """Raises HttpError if the tenant is past a limit."""
        self.tenant: Final = tenant
        self.namespace: Final = tenant.namespace
        self._demand, self._speed, self._counters = demand, speed, tenant.counters
        now, self._generates, self._is_background = _now(), generates, demand.info.needs.is_background
        self._likely = demand.likely_output() if tenant.has_token_limit or self._is_background else 0
        self._reserved = demand.estimate() + self._likely
        tenant.begin(self._reserved, now)
        self._counters.count_start()
        demand.share.open(now)
        demand.compete()

    def settle(self, samples: list[Sample], has_failed: bool, timeline: Timeline) -> None:
        """A prompt counts once, however many samples it has."""
        now, demand = _now(), self._demand
        prompt = cached = output = 0
        for sample in samples:
            if (lease := sample.lease) is None:
                continue
            totals, is_streamed = lease.main.totals, demand.info.stream and timeline.first_token > 0
            since = max(lease.since, timeline.started + timeline.first_token) if is_streamed else lease.since
            if totals.prompt or totals.output:
                output += totals.output
                if totals.output > demand.answers and len(samples) == 1:
                    self._speed.learn(totals.output / demand.answers, now - since)
            elif has_failed and not sample.has_output:
                continue
            elif self._is_background and lease.prefill is None:
                output += self._likely
            elif is_streamed or (self._generates and not demand.info.stream and _was_decoding(lease)):
                output += (int(self._speed.tokens_in(now - since)) + 1) * demand.answers + lease.main.carried
            if not prompt:
                first = totals if lease.prefill is None or not lease.prefill.counts.prompt else lease.prefill.counts
                prompt, cached = first.prompt or demand.estimate(), max(first.cached, totals.cached, 0)
        self.tenant.end(prompt + output - self._reserved, now)
        demand.share.close(max(prompt - cached, 0) + OUTPUT_WORK * output - demand.charged, now)
        self._counters.count_end(prompt, cached, output)
        timeline.used(prompt, cached, output)


def _was_decoding(lease: Lease) -> bool:
    """A plain worker does not say when it has computed the prompt."""
    return lease.prefill is None or lease.prefill.has_output or lease.main.has_output
