"""Shows how fastlb's memory and cost grow, and writes the tables.

The rig and the checks of each answer are those of perf.bench: the router has one core, the stand-in workers and the
client have the others. Each test starts a fresh router with default settings.

tests:
  streams  peak resident memory with 5,000 streams open at once
  soak     resident memory after each tenth of a million 1 KB chats, no two alike
  workers  CPU per 1 KB chat with 2 to 1,024 workers, half of them prefill, median of 3; the idle cost of watching
           them, and the time from the start to the first answer
  models   CPU per 1 KB chat with --enable-igw and 50 plain workers, which serve one model or 50; medians of 5 in turn
  resume   CPU per streamed token without and with --resume-streams, medians of 5 in turn; and the memory of 1,000
           chats of 4,000 tokens with it
  bodies   CPU per request for chats and token ids of 10 KB to 100 MB, one at a time
  stall    the longest delay of a stream's tokens (1,000 a second) while the largest allowed body passes;
           with two cores the rig itself adds to that delay, and --router relay shows how much
  stalls   the longest turn of fastlb's loop, in CPU time, and its peak memory, for huge bodies, merges, joins and
           scrapes, and for clients and a log that nobody reads; it has workers of its own, and ignores --router
  burst    how long 500 new connections wait for their first answer while 1,000 streams run at 200 tokens a second

Needs Linux, a C compiler, two idle cores and, for stall, about 6 GB of memory. All traffic stays on loopback.
"""

import argparse
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import uvloop
from tqdm import tqdm

from fastlb.args import RouterArgs
from perf import stalls as stall_cases
from perf.options import names_from, positive
from perf.process import RouterError, wait_for
from perf.report import FOLDER, figure, table, verdict
from perf.rig.fleet import ROUTERS, Router, start_router, start_workers
from perf.rig.measure import BadAnswers, Load, hold_streams, outcome
from perf.rig.processes import Disturbance, RigError, cpu_seconds, hardware, resident_mib
from perf.rig.scenarios import SCENARIOS, Scenario, chat, ids, of_size
from perf.streaming import call

TARGET_STREAMS, TARGET_MIB = 5000, 150
BURST_STREAMS = 1000
FLEET_SIZES = (2, 16, 64, 256, 1024)
MODELS = 50
BODY_SIZES = (10**4, 10**5, 10**6, 10**7, 10**8)
SHAPES = ("chat", "ids")


@contextmanager
def fresh(name: str, pairs: int = 2) -> Iterator[Router]:
    with start_workers(pairs) as workers, start_router(name, workers) as router:
        yield router


def streams(options: argparse.Namespace) -> str:
    with fresh(options.router) as router:
        held = hold_streams(router, options.streams)
    row = [f"{held.streams:,}", *map(figure, (held.idle_mib, held.open_mib, held.kib_per_stream))]
    row.append(f"{TARGET_MIB} {verdict(held.open_mib < TARGET_MIB)}" if held.streams == TARGET_STREAMS else "")
    return table(["open streams", "idle MiB", "peak MiB", "KiB per stream", "target MiB"], [row])


def soak(options: argparse.Namespace) -> str:
    tenth, rows = max(options.requests // 10, 1), []
    with fresh(options.router) as router:
        load = Load(router, SCENARIOS["chat_small"])
        for part in tqdm(range(1, 11), "soak", disable=None, leave=False):
            run = load.measure(float("inf"), tenth, warm_up_seconds=0)
            rows.append([f"{part * tenth:,}", f"{resident_mib(router.process):.1f}", figure(run.cpu_us)])
    return table(["requests", "resident MiB", "CPU µs per request"], rows)


def workers(options: argparse.Namespace) -> str:
    rows = []
    for size in FLEET_SIZES:
        began = time.monotonic()
        with fresh(options.router, size // 2) as router:
            start_secs, load = time.monotonic() - began, Load(router, SCENARIOS["chat_small"])
            before = cpu_seconds(router.process)
            time.sleep(idle_secs := 5 * options.seconds)
            idle = (cpu_seconds(router.process) - before) / idle_secs
            runs = [load.measure(options.seconds, warm_up_seconds=options.seconds).cpu_us for _ in range(3)]
        rows.append([f"{size:,}", figure(statistics.median(runs)), f"{idle:.1%}", f"{start_secs:.2f}"])
    return table(["workers", "CPU µs per request", "idle share of a core", "seconds until all serve"], rows)


def models(options: argparse.Namespace) -> str:
    """Each request names one of 1,000 aliases, which the models share out."""
    small = SCENARIOS["chat_small"]
    named = replace(small, body=small.body.replace(b'"rig"', b'"key-###"'), fleet="plain")
    with ExitStack() as stack:
        workers, loads = stack.enter_context(start_workers(MODELS // 2, "plain")), {}
        for count in (1, MODELS):
            aliases = [f"--model-alias=key-{each:03}=m{each % count}" for each in range(1000)]
            flags = ["--enable-igw", "--model-alias=key-###=m0", *aliases]
            router = stack.enter_context(start_router("fastlb", workers, flags))
            for number, port in enumerate(workers.prefill_ports + workers.decode_ports):
                call(router.port, f"/add_worker?url=http://127.0.0.1:{port}&model_id=m{number % count}", b"{}")
            loads[count] = Load(router, named)
        rounds = [[load.measure(options.seconds).cpu_us for load in loads.values()] for _ in range(5)]
    rows = [
        [str(count), *map(figure, (statistics.median(runs), min(runs), max(runs)))]
        for count, runs in zip(loads, zip(*rounds, strict=True), strict=True)
    ]
    return table(["models", "CPU µs per request", "least", "most"], rows)


def resume(options: argparse.Namespace) -> str:
    def steady_chat(streams: int, tokens: int) -> Scenario:
        made = chat("", streams, tokens=tokens, streamed=True, step_us=100)
        return replace(made, body=made.body[:-1] + b',"user":"steady"}')

    streams, tokens = min(options.streams, BURST_STREAMS), min(options.streams, 4000)
    generate = ids("", min(streams, 256), 256, tokens=min(tokens, 300), streamed=True, step_us=100)
    shapes, rows = {"/generate": generate, "chat": steady_chat(generate.connections, generate.tokens)}, []
    with start_workers() as workers, ExitStack() as stack:
        routers = [stack.enter_context(start_router("fastlb", workers, flags)) for flags in ([], ["--resume-streams"])]
        for name, scenario in shapes.items():
            rounds = [[Load(each, scenario).measure(options.seconds).cpu_us for each in routers] for _ in range(5)]
            ratios = sorted(on / off for off, on in rounds)
            medians = [figure(statistics.median(runs)) for runs in zip(*rounds, strict=True)]
            rows.append([name, *medians, f"{ratios[2]:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"])
        idle = resident_mib(routers[1].process)
        Load(routers[1], steady_chat(streams, tokens)).measure(0, warm_up_seconds=0)
        grown = resident_mib(routers[1].process, peak=True) - idle
    cpu = table(["CPU µs per token", "without", "with", "ratio"], rows)
    return f"{cpu}\n\n{streams:,} chats of {tokens:,} tokens add {figure(grown)} MiB at their peak."


def bodies(options: argparse.Namespace) -> str:
    rows = []
    with fresh(options.router) as router:
        for size in (size for size in BODY_SIZES if size <= options.largest):
            costs = [Load(router, of_size(shape, size)).measure(options.seconds).cpu_us for shape in SHAPES]
            rows.append([f"{size / 1e6:g}", *(figure(v) for cost in costs for v in (cost, cost * 1e6 / size))])
    return table(["body MB", *(f"{shape} {unit}" for shape in SHAPES for unit in ("CPU µs", "µs per MB"))], rows)


def stall(options: argparse.Namespace) -> str:
    def delay_ms(meanwhile: Scenario | None) -> float:
        large = Load(router, meanwhile) if meanwhile else None
        stream = Load(router, SCENARIOS["token_latency"])
        router.workers.set_step(stream.scenario.step_us)
        with stream.client(float("inf")) as listener:
            time.sleep(0.1 if large else options.seconds)
            if large:
                with large.client(0) as sender:
                    outcome(sender)
            listener.terminate()
            run = outcome(listener)
        # A stall between two streams holds up no token, but makes the next answer late.
        return max(run["delay_max_us"], run["first_byte_max_us"]) / 1000

    with fresh(options.router) as router:
        rows = [["nothing", figure(delay_ms(None)), ""]]
        for shape in SHAPES:
            delay = delay_ms(of_size(shape, options.largest))
            peak = resident_mib(router.process, peak=True)
            rows.append([f"{shape}, {options.largest / 2**20:,.0f} MiB", figure(delay), figure(peak)])
    return table(["meanwhile", "longest delay, ms", "peak MiB so far"], rows)


def stalls(options: argparse.Namespace) -> str:
    return uvloop.run(stall_cases.report(min(options.largest / stall_cases.FULL_SIZE, 1)))


def burst(options: argparse.Namespace) -> str:
    running = min(options.streams, BURST_STREAMS)
    with fresh(options.router) as router, ExitStack() as stack:
        load = Load(router, replace(SCENARIOS["tokens"], connections=running))
        router.workers.set_step(0)
        stack.enter_context(load.client(float("inf")))
        if not wait_for(lambda: router.workers.streams() == running):
            raise BadAnswers("the streams did not open")
        router.workers.set_step(5000)
        waiting, waits = [], []
        for _ in range(running // 2):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", router.port), 60))
            connection.sendall(b"GET /health HTTP/1.1\r\nhost: rig\r\n\r\n")
            waiting.append((connection, time.monotonic()))
        for connection, since in waiting:
            if not connection.recv(4096).startswith(b"HTTP/1.1 200"):
                raise BadAnswers("a new connection got no answer")
            waits.append((time.monotonic() - since) * 1000)
    row = [f"{running:,}", f"{len(waits):,}", figure(statistics.median(waits)), figure(max(waits))]
    return table(["streams", "new connections", "median wait, ms", "longest wait, ms"], [row])


TESTS: dict[str, Callable[[argparse.Namespace], str]] = {
    test.__name__: test for test in (streams, soak, workers, models, resume, bodies, stall, stalls, burst)
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m perf.scale", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--only", type=names_from(list(TESTS)), default=list(TESTS), help="tests, with commas")
    add("--router", choices=ROUTERS, default="fastlb", help=f"see perf.bench {default}")
    add("--streams", type=positive(int), default=TARGET_STREAMS, help=f"to open {default}")
    add("--requests", type=positive(int), default=1_000_000, help=f"of the soak {default}")
    add("--largest", type=positive(int), default=RouterArgs().max_payload_size, help=f"body, in bytes {default}")
    add("--seconds", type=positive(float), default=1, help=f"of each timed run {default}")
    add("--out", type=Path, default=FOLDER, help="folder for scale.md")
    options = parser.parse_args(argv)
    parts, failed = [f"# How {options.router} scales\n\n{hardware()}.\n"], []
    print(parts[0], flush=True)
    for name in options.only:
        disturbance = Disturbance()
        try:
            result = f"{TESTS[name](options)}\n\n{disturbance.warning().strip()}".strip()
        except BadAnswers as error:
            result = f"Failed: {error}."
            failed.append(name)
        except (RigError, RouterError) as error:
            sys.exit(str(error))
        parts.append(f"## {name}\n\n{result}\n")
        print(parts[-1], flush=True)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "scale.md").write_text("\n".join(parts))
    if failed:
        sys.exit(f"answers were not whole in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
