"""One replay: a router process between the trace's clients and the simulated fleet."""

import asyncio
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from statistics import fmean
from typing import IO

from perf.peers import free_ports, listen_flags

from .fleet import CONTENT_LENGTH, MODEL, Clock, Fleet
from .model import Prefill, PrefillModel
from .trace import Request, prompt_text

START_SECONDS = 60
ANSWER_SECONDS = 600
LAST_ARRIVALS_SECONDS = 1
MAX_LAG_SHARE = 0.1


class RouterError(RuntimeError):
    """The router did not start."""


@dataclass(frozen=True)
class Result:
    """Times are in seconds of the trace."""

    hit_rate: float
    ttfts: list[float]  # sorted; from arrival at the prefill worker to the end of prefill
    lag: float  # what clients waited beyond that, on average: the router, the sockets and a busy machine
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
    port, metrics_port = free_ports(2)
    async with AsyncExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        flags = [*await fleet.listen(stack), *listen_flags(port, metrics_port), "--log-level", "error"]
        flags += ["--worker-startup-check-interval", "1"]
        try:
            router = subprocess.Popen([*command, *flags], stdout=log, stderr=log, start_new_session=True)
        except OSError as error:
            raise RouterError(f"cannot start {command[0]}: {error.strerror}") from error
        stack.callback(_stop, router)
        await _wait_until_serving(port, router, log)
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
            fleet.hurry()  # an overloaded fleet would take minutes to drain
    served = {number: fleet.prefills[number] for number in answered if number in fleet.prefills}
    if not served:
        raise RouterError("no request was both prefilled and answered; the router must pass `rid` on to the workers")
    lags = [answered[n] - requests[n].at - (p.done - p.arrived) for n, p in served.items() if p.done < end]
    return Result.of(list(served.values()), fmean(lags or [0]), len(requests) - len(served))


async def _generate(port: int, rid: bytes, text: bytes) -> bool:
    """Not streamed, and one token long, so that a router's count of requests in flight is the prefill queue."""
    body = b'{"rid":"%b","model":"%b","sampling_params":{"max_new_tokens":1},"text":"%b"}' % (rid, MODEL.encode(), text)
    head = b"POST /generate HTTP/1.1\r\nhost: replay\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    with suppress(OSError, asyncio.IncompleteReadError):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                writer.write(head % len(body) + body)
                answer = await reader.readuntil(b"\r\n\r\n")
                length = CONTENT_LENGTH.search(answer)
                await (reader.readexactly(int(length[1])) if length else reader.readuntil(b"0\r\n\r\n"))
                return answer.split()[1] == b"200"
        finally:
            writer.close()
    return False


async def _wait_until_serving(port: int, router: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(START_SECONDS):
            while router.poll() is None:
                if await _generate(port, b"probe", b"hi"):
                    return
                await asyncio.sleep(0.1)
    log.seek(0)
    raise RouterError(f"the router did not serve:\n{log.read()[-2000:].decode(errors='replace')}")


def _stop(router: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(router.pid, signal.SIGKILL)
    router.wait()
