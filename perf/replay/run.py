"""One replay: a router process between the trace's clients and the simulated fleet."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from statistics import fmean

from perf.peers import free_ports, listen_flags
from perf.process import RouterError, router_process
from perf.streaming import RequestFailed, fetch

from .fleet import MODEL, Clock, Fleet
from .model import Prefill, PrefillModel
from .trace import Request, prompt_text

PROBE_SECONDS = 10
ANSWER_SECONDS = 600
LAST_ARRIVALS_SECONDS = 1
MAX_LAG_SHARE = 0.1


@dataclass(frozen=True)
class Result:
    """The outcome of one replay. Times are in seconds of the trace."""

    hit_rate: float
    ttfts: list[float]  # Each runs from arrival at the prefill worker to the end of prefill. The list is sorted.
    lag: float  # On average, clients waited this much longer, for the router, the sockets and a busy machine.
    failed: int

    @classmethod
    def of(cls, prefills: Sequence[Prefill], lag: float = 0, failed: int = 0) -> "Result":
        hit_rate = sum(prefill.cached for prefill in prefills) / sum(prefill.tokens for prefill in prefills)
        return cls(hit_rate, sorted(prefill.done - prefill.arrived for prefill in prefills), lag, failed)

    @property
    def mean(self) -> float:
        return fmean(self.ttfts)

    @property
    def p99(self) -> float:
        return self.ttfts[len(self.ttfts) * 99 // 100]

    @property
    def fell_behind(self) -> bool:
        return self.lag > MAX_LAG_SHARE * self.mean


async def replay(
    command: Sequence[str], requests: Sequence[Request], models: Sequence[PrefillModel], speedup: float, settle: float
) -> Result:
    """Start `command` with sglang-router's flags, wait `settle` seconds after its first answer, and play the trace."""
    clock = Clock(speedup)
    fleet = Fleet(requests, models, clock)
    async with AsyncExitStack() as stack:
        workers = await fleet.listen(stack)
        port, metrics_port = free_ports(2)  # The workers must have their ports first, or one could take these.
        flags = [*workers, *listen_flags(port, metrics_port), "--log-level", "error"]
        flags += ["--worker-startup-check-interval", "1"]
        router = stack.enter_context(router_process("the router", [*command, *flags]))
        # The wait has a thread of its own, because the simulated workers answer in this loop.
        await asyncio.to_thread(router.wait_until, lambda: asyncio.run(_generate(port, b"probe", b"hi", PROBE_SECONDS)))
        await asyncio.sleep(settle)
        answered: dict[int, float] = {}

        async def send(number: int) -> None:
            if await _generate(port, b"replay-%d" % number, prompt_text(requests[number])):
                answered[number] = clock.now()

        clock.restart()
        async with asyncio.TaskGroup() as clients:
            for number, request in enumerate(requests):
                await clock.until(request.at)
                clients.create_task(send(number))
            await asyncio.sleep(LAST_ARRIVALS_SECONDS)
            end = clock.now()
            fleet.hurry()  # An overloaded fleet would take minutes to drain.
    served = {number: fleet.prefills[number] for number in answered if number in fleet.prefills}
    if not served:
        raise RouterError("no request was both prefilled and answered; the router must pass `rid` on to the workers")
    lags = [answered[n] - requests[n].at - (p.done - p.arrived) for n, p in served.items() if p.done < end]
    return Result.of(list(served.values()), fmean(lags or [0]), len(requests) - len(served))


async def _generate(port: int, rid: bytes, text: bytes, timeout: float = ANSWER_SECONDS) -> bool:
    """The request asks for one unstreamed token, so a router's count of requests in flight is the prefill queue."""
    body = b'{"rid":"%b","model":"%b","sampling_params":{"max_new_tokens":1},"text":"%b"}' % (rid, MODEL.encode(), text)
    try:
        await fetch(port, "/generate", body, timeout)
    except RequestFailed:
        return False
    return True
