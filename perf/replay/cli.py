"""Replay traces through routers, against simulated prefill workers, and compare time to first token."""

import argparse
import math
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import uvloop

from perf import peers
from perf.process import RouterError

from .model import PrefillModel, speed_for
from .run import Result, replay
from .trace import Request, TraceError, agent_sessions, overlay, read_trace

ROUTERS = ("fastlb", "smg", "sglang-router")


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def count(text: str) -> int:
    positive(text)
    return int(text)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m perf.replay", description=__doc__)
    add = parser.add_argument
    add(
        "traces", nargs="+", metavar="TRACE", help="a Mooncake trace (.jsonl or .jsonl.xz), or `agents` to generate one"
    )
    add(
        "--router",
        action="append",
        metavar="NAME[=COMMAND]",
        help=f"one of {', '.join(ROUTERS)} (default: all), or a command that takes sglang-router's flags, such as "
        "'rr=fastlb --policy round_robin'; repeatable",
    )
    add("--workers", type=count, default=8, help="prefill workers (default: %(default)s)")
    add("--cache-tokens", type=count, default=1_000_000, help="each worker's cache (default: %(default)s)")
    add("--load", type=positive, default=0.8, help="share of time busy if caches were pooled (default: %(default)s)")
    add("--copies", type=count, default=1, help="overlay shifted copies of the trace, for a larger fleet")
    add("--seconds", type=positive, default=math.inf, help="replay only the start of the trace")
    add("--speedup", type=positive, default=10, help="trace seconds per real second (default: %(default)s)")
    add("--settle", type=positive, default=2, help="seconds for a router to find all workers (default: %(default)s)")
    add("--plot", type=Path, metavar="FILE", help="draw the distributions in this .png or .svg")
    options = parser.parse_args(argv)
    for router in options.router or ():
        if router not in ROUTERS and not router.partition("=")[2].strip():
            parser.error(f"--router {router}: give NAME=COMMAND, or one of {', '.join(ROUTERS)}")
    if options.plot and (options.plot.suffix.lower() not in (".png", ".svg") or not options.plot.parent.is_dir()):
        parser.error(f"--plot {options.plot}: name a .png or .svg file in a folder that exists")
    return options


def command(router: str, speedup: float) -> list[str]:
    """A known router runs with its defaults, but for its timers, which follow trace time as whole seconds allow."""
    program, *flags = shlex.split(router.split("=", 1)[-1])
    if program not in ROUTERS:
        return [program, *flags]
    words = [sys.executable, "-m", "fastlb"] if program == "fastlb" else peers.command(program)
    words += ["--eviction-interval-secs", str(math.ceil(60 / speedup))]
    if program == "smg":
        words += ["--load-monitor-interval", str(math.ceil(10 / speedup)), "--disable-tokenizer-autoload"]
    return words + flags


def load_trace(trace: str, options: argparse.Namespace) -> list[Request]:
    whole = agent_sessions() if trace == "agents" else read_trace(Path(trace))
    requests = [request for request in whole if request.at <= options.seconds]
    if not requests[-1].at:
        raise TraceError(f"--seconds {options.seconds:g} leaves only the first moment of {trace}")
    return overlay(requests, options.copies)


def play(words: list[str], requests: list[Request], speed: float, options: argparse.Namespace) -> Result:
    models = [PrefillModel(speed, options.cache_tokens) for _ in range(options.workers)]
    return uvloop.run(replay(words, requests, models, options.speedup, options.settle))


def compare(trace: str, requests: list[Request], options: argparse.Namespace) -> dict[str, Result]:
    """All routers run at once, each with a fleet and a process of its own."""
    speed = speed_for(options.load, requests, options.workers, options.cache_tokens)
    commands = {router.partition("=")[0]: command(router, options.speedup) for router in options.router or ROUTERS}
    print(f"{trace}: {len(requests):,} requests in {requests[-1].at:,.0f} s, {options.workers} x {speed:,.0f} tokens/s")
    print(f"{'router':<16}{'hit rate':>9}{'mean s':>9}{'p99 s':>9}{'lag s':>8}{'failed':>8}", flush=True)
    with ProcessPoolExecutor(len(commands), get_context("spawn")) as pool:
        runs = {name: pool.submit(play, words, requests, speed, options) for name, words in commands.items()}
    results = {name: run.result() for name, run in runs.items()}
    for name, result in results.items():
        print(
            f"{name:<16}{result.hit_rate:>9.1%}{result.mean:>9.2f}{result.p99:>9.2f}{result.lag:>8.2f}{result.failed:>8}"
            + ("  fell behind: lower --speedup" if result.fell_behind else "")
        )
    return results


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    try:
        traces = {trace: load_trace(trace, options) for trace in options.traces}
        results = {Path(trace).name: compare(trace, requests, options) for trace, requests in traces.items()}
    except (TraceError, RouterError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if options.plot:
        from .plot import plot  # The import waits until here because matplotlib is optional.

        plot(results, f"{options.workers} simulated prefill workers at load {options.load:g}", options.plot)
    return int(any(result.failed or result.fell_behind for routers in results.values() for result in routers.values()))
