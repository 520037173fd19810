"""Runs a scenario against a router and reads off what it cost."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from perf.process import Process, wait_for
from perf.rig.fleet import FLOOR, Router
from perf.rig.processes import CLIENT_CORE, WORKERS_CORE, RigError, compiled, cpu_seconds, pinned, resident_mib
from perf.rig.scenarios import SCENARIOS, Scenario
from perf.streaming import RequestFailed, call

HURRIED_STEP_US = 200  # Streams that are not being timed get a token this often.


class BadAnswers(RigError):
    """The router failed requests, or left something out of its answers."""


@dataclass(frozen=True)
class Measurement:
    cpu_us: float  # CPU is counted per request, or per token if the answers are streams.
    per_second: float
    latency_p50_us: float
    latency_p99_us: float
    delay_p50_us: float  # A delay runs from a worker's write of a chat event to the client's read.
    delay_p99_us: float
    router_busy: float  # The router used this share of its core.
    load_busy: float  # The workers and the client used this share of their busiest core.


@dataclass(frozen=True)
class Memory:
    idle_mib: float
    open_mib: float
    streams: int

    @property
    def kib_per_stream(self) -> float:
        return (self.open_mib - self.idle_mib) * 1024 / self.streams


class Load:
    """A scenario aimed at a router. One answer is parsed and checked; all later ones must equal it in size."""

    def __init__(self, router: Router, scenario: Scenario) -> None:
        self.router, self.scenario = router, scenario
        router.workers.set_step(HURRIED_STEP_US)
        router.workers.set_answers(scenario.answer if scenario.joins else b"", scenario.answer)
        try:
            answer = call(router.port, scenario.path, scenario.body, scenario.key)
        except RequestFailed as error:
            raise BadAnswers(f"status {error.status}" if error.status else f"broken answer ({error})") from error
        unmerged = replace(scenario, prompt_logprobs=False, joins=False)
        if not scenario.is_whole(answer):
            if not unmerged.is_whole(answer):
                raise BadAnswers("incomplete answer")
            if router.name != FLOOR:
                raise BadAnswers("prefill's part is missing")
        self._answer_bytes = len(answer)

    def client(self, seconds: float, requests: int = sys.maxsize) -> AbstractContextManager[Process]:
        return start_client(self.router.port, self.scenario, self._answer_bytes, seconds, requests)

    def measure(self, seconds: float, requests: int = sys.maxsize, warm_up_seconds: float = 0.15) -> Measurement:
        router, workers = self.router, self.router.workers
        if warm_up_seconds:
            workers.set_step(HURRIED_STEP_US)
            with self.client(warm_up_seconds) as client:
                outcome(client)
        workers.set_step(self.scenario.step_us if self.scenario.streamed else 0)
        router_before, workers_before = cpu_seconds(router.process), cpu_seconds(workers.process)
        with self.client(seconds, requests) as client:
            run = outcome(client)
        router_cpu = cpu_seconds(router.process) - router_before
        load_cpu = [cpu_seconds(workers.process) - workers_before, run["cpu_seconds"]]
        operations = run["requests"] * (self.scenario.events - 1 if self.scenario.streamed else 1)
        return Measurement(
            cpu_us=router_cpu * 1e6 / operations,
            per_second=operations / run["seconds"],
            router_busy=router_cpu / run["seconds"],
            load_busy=(sum(load_cpu) if CLIENT_CORE == WORKERS_CORE else max(load_cpu)) / run["seconds"],
            **{key: run[key] for key in ("latency_p50_us", "latency_p99_us", "delay_p50_us", "delay_p99_us")},
        )


@contextmanager
def start_client(
    port: int,
    scenario: Scenario,
    answer_bytes: int,
    seconds: float,
    requests: int = sys.maxsize,
    core: int = CLIENT_CORE,
) -> Iterator[Process]:
    """Start the client program. Pass it to `outcome` to wait for its result."""
    command = [compiled("client"), port, scenario.connections, seconds, requests, int(scenario.reconnect)]
    with pinned(
        core, [*command, answer_bytes, scenario.events], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as client:
        assert client.stdin
        with client.stdin:
            client.stdin.write(scenario.request)
        yield client


def outcome(client: Process) -> dict[str, float]:
    assert client.stdout
    report = client.stdout.read()
    if client.wait():
        raise BadAnswers("the client could not connect")
    run: dict[str, float] = json.loads(report)
    if run["errors"]:
        raise BadAnswers(f"{run['errors']} of {run['errors'] + run['requests']} answers failed")
    return run


def hold_streams(router: Router, streams: int) -> Memory:
    """Measure the peak memory of a fresh router while `streams` are opened at once, held and ended."""
    load = Load(router, replace(SCENARIOS["tokens"], connections=streams))
    idle = resident_mib(router.process)
    router.workers.set_step(0)
    with load.client(0) as client:
        wait_for(lambda: client.poll() is not None or router.workers.streams() == streams, 50)
        opened = router.workers.streams()
        router.workers.set_step(max(HURRIED_STEP_US, streams * 10))
        outcome(client)
    if opened != streams:
        raise BadAnswers(f"only {opened} of {streams} streams were open at once")
    return Memory(idle, resident_mib(router.process, peak=True), streams)
