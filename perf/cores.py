"""What a token costs the router's first process and all of its processes, with and without stream processes.

The router gets the first --cores cores, and the stand-in workers and clients share the rest. Each stream gets 50 tokens
a second. The first process's cost sets the ceiling on any machine, and two cores can measure it. To reach that
ceiling, raise --streams on a machine with many cores until the tokens come late.
"""

import argparse
import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from perf import peers
from perf.options import positive
from perf.process import Process, RouterError, free_port, router_process
from perf.report import figure, table
from perf.rig.fleet import Workers, start_workers, worker_flags
from perf.rig.measure import HURRIED_STEP_US, outcome, start_client
from perf.rig.processes import CORES, Disturbance, RigError, cpu_seconds, hardware
from perf.rig.scenarios import chat
from perf.streaming import RequestFailed, call

STEP_US = 20_000
STREAMS_PER_PROGRAM = 2000  # One program of workers, or of clients, keeps up with this many streams.


@dataclass(frozen=True)
class Cost:
    """CPU is in microseconds for each token, and includes the work on the requests."""

    first_us: float
    all_us: float
    tokens_per_second: float
    delay_p99_ms: float


def measure(processes: str, cores: int, streams: int, tokens: int) -> Cost:
    programs = math.ceil(streams / STREAMS_PER_PROGRAM)
    scenario = chat("", math.ceil(streams / programs), tokens=tokens, streamed=True)
    spare = cycle(CORES[cores:] or CORES)
    with ExitStack() as stack:
        fleet = [stack.enter_context(start_workers(1, core=next(spare))) for _ in range(programs)]
        for workers in fleet:
            workers.set_step(HURRIED_STEP_US)
        router, port = stack.enter_context(_router(processes, cores, fleet))
        answer = call(port, scenario.path, scenario.body)
        if not scenario.is_whole(answer):
            raise RigError("the first answer is not whole")
        for workers in fleet:
            workers.set_step(STEP_US)
        first, others, began = cpu_seconds(router), _children_seconds(router), time.monotonic()
        # With no time to ask again, each connection asks once.
        clients = [stack.enter_context(start_client(port, scenario, len(answer), 0, core=next(spare))) for _ in fleet]
        runs = [outcome(client) for client in clients]
        seconds = time.monotonic() - began
        first, others = cpu_seconds(router) - first, _children_seconds(router) - others
    count = sum(run["requests"] for run in runs) * tokens
    delay = max(run["delay_p99_us"] for run in runs) / 1000
    return Cost(first * 1e6 / count, (first + others) * 1e6 / count, count / seconds, delay)


@contextmanager
def _router(processes: str, cores: int, fleet: list[Workers]) -> Iterator[tuple[Process, int]]:
    port, metrics_port = free_port(), free_port()
    command = ["taskset", "-c", ",".join(map(str, CORES[:cores])), sys.executable, "-m", "fastlb"]
    command += ["--stream-processes", processes, *peers.listen_flags(port, metrics_port)]
    ports = [each.prefill_ports[0] for each in fleet] + [each.decode_ports[0] for each in fleet]
    command += worker_flags([f"http://127.0.0.1:{each}" for each in ports], "pairs")

    def serves() -> bool:
        try:
            return bool(call(port, "/readiness"))
        except RequestFailed:
            return False

    with router_process("fastlb", command) as router:
        router.wait_until(serves)
        yield router.process, port


def _children_seconds(parent: Process) -> float:
    children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
    return sum(int(Path(f"/proc/{child}/schedstat").read_text().split()[0]) for child in children) / 1e9


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m perf.cores", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--cores", type=positive(int), default=max(len(CORES) // 2, 1), help=f"for the router {default}")
    add("--processes", nargs="+", help="values of --stream-processes to compare with 0 (default: a core each)")
    add("--streams", type=positive(int), default=1000, help=f"at once {default}")
    add("--tokens", type=positive(int), default=500, help=f"in each stream {default}")
    add("--rounds", type=positive(int), default=3, help=f"of which each row shows the median {default}")
    options = parser.parse_args(argv)
    runs: dict[str, list[Cost]] = {each: [] for each in ["0", *(options.processes or [str(max(options.cores - 1, 1))])]}
    disturbance = Disturbance()
    try:
        for _ in range(options.rounds):
            for processes, costs in runs.items():
                costs.append(measure(processes, options.cores, options.streams, options.tokens))
    except (RigError, RouterError, RequestFailed) as error:
        sys.exit(str(error))
    medians = {name: sorted(costs, key=lambda cost: cost.all_us)[len(costs) // 2] for name, costs in runs.items()}
    alone, rows = medians["0"].all_us, []
    for name, cost in medians.items():
        shares = [f"{each:.2f} ({each / alone:.3f})" for each in (cost.first_us, cost.all_us)]
        rows.append([name, *shares, figure(cost.tokens_per_second), figure(cost.delay_p99_ms)])
    print(f"{hardware()}. {options.streams:,} streams of {options.tokens} tokens.{disturbance.warning()}\n")
    print(
        table(["--stream-processes", "first process, µs a token", "all processes", "tokens/s", "delay p99, ms"], rows)
    )


if __name__ == "__main__":
    main()
