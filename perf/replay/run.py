"""One replay: router processes between the workload's clients and the simulated fleet."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from random import Random
from statistics import fmean

from perf.engine.server import MODEL
from perf.engine.spec import Spec
from perf.engine.timeline import LiveTimeline
from perf.peers import listen_flags
from perf.process import RouterError, free_port, router_process
from perf.streaming import Connection, RequestFailed, fetch

from .clients import Clients
from .fleet import Fleet
from .result import Result
from .trace import prompt_text
from .workloads import Workload

PROBE_SECONDS = 10
ANSWER_SECONDS = 600


@dataclass(frozen=True)
class Setup:
    """Everything about a replay but its router and its workload."""

    spec: Spec
    workers: int
    replicas: int
    reports_loads: bool
    speedup: float
    settle: float  # After its first answer, a router gets this many seconds to find all workers.
    is_plain: bool = False


class Replay:
    """A replay starts replicas of one router in front of one fleet, and sends each request to one of them at random.

    A router may hold a request on purpose, so its way in says nothing about whether the machine kept up. Lag is
    therefore how late the request was sent, plus how long the end of its answer took to come back.
    """

    def __init__(self, workload: Workload, setup: Setup) -> None:
        self._setup = setup
        self._timeline = LiveTimeline(setup.speedup)
        self._clients = Clients(workload, self._timeline, self._send)
        self._fleet = Fleet(
            self._clients.requests, setup.workers, setup.spec, self._timeline, setup.reports_loads, setup.is_plain
        )
        self._ports: list[int] = []
        self._rng = Random(0)
        self._tasks = asyncio.TaskGroup()
        self._all_sent = asyncio.Event()
        self._lags: dict[int, float] = {}  # Only requests that were served have one.

    async def run(self, command: Sequence[str]) -> Result:
        """Run `command` with sglang-router's flags, and play the workload through it."""
        async with AsyncExitStack() as stack:
            flags = [*await self._fleet.listen(stack), "--log-level", "error", "--worker-startup-check-interval", "1"]
            for _ in range(self._setup.replicas):
                port, metrics_port = free_port(), free_port()
                words = [*command, *flags, *listen_flags(port, metrics_port)]
                router = stack.enter_context(router_process("the router", words))
                # The wait has a thread of its own, because the simulated workers answer in this loop.
                await asyncio.to_thread(router.wait_until, partial(_serves, port))
                self._ports.append(port)
            await asyncio.sleep(self._setup.settle)
            async with self._tasks:
                self._timeline.happen(self._clients.start)
                await self._all_sent.wait()
        lags = [self._lags[number] for number in self._clients.measured if number in self._lags]
        if not lags:
            raise RouterError("no request was both prefilled and answered; the router must pass `rid` on to workers")
        return Result.of(self._clients, {number: self._fleet.jobs[number] for number in self._lags}, fmean(lags))

    def _send(self, number: int) -> None:
        self._tasks.create_task(self._request(number))
        if len(self._clients.sent_at) == len(self._clients.requests):
            self._all_sent.set()

    async def _request(self, number: int) -> None:
        timeline, request = self._timeline, self._clients.requests[number]
        lateness = timeline.wall() - self._clients.sent_at[number]
        body = _body(b"replay-%d" % number, prompt_text(request), request.output_tokens, stream=True)
        url = f"127.0.0.1:{self._rng.choice(self._ports)}"
        with Connection(url, None, ANSWER_SECONDS) as client, suppress(RequestFailed):
            await client.stream("/generate", body, 0, partial(self._answered, number))
            if number in self._fleet.ended_at:
                self._lags[number] = lateness + timeline.wall() - self._fleet.ended_at[number]
        self._answered(number)
        timeline.happen(partial(self._clients.ended, number))

    def _answered(self, number: int) -> None:
        if number not in self._clients.answered_at:
            self._timeline.happen(partial(self._clients.answered, number))


def _serves(port: int) -> bool:
    try:
        asyncio.run(fetch(port, "/generate", _body(b"probe", b"hi", 1, stream=False), PROBE_SECONDS))
    except RequestFailed:
        return False
    return True


def _body(rid: bytes, text: bytes, output_tokens: int, stream: bool) -> bytes:
    fields = b'"rid":"%b","model":"%b","stream":%b' % (rid, MODEL.encode(), b"true" if stream else b"false")
    return b'{%b,"sampling_params":{"max_new_tokens":%d},"text":"%b"}' % (fields, output_tokens, text)
