"""Replay workloads through routers, against simulated workers, and compare time to first token."""

import argparse
import math
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import uvloop

from fastlb.tuning import tuned
from perf import peers
from perf.engine.spec import Spec
from perf.options import picture, positive
from perf.process import RouterError

from .result import Result
from .run import Replay, Setup
from .trace import TraceError, read_trace
from .workloads import AGENT_ENGINE, Workload, agent_sessions, at_load, overlay, part_of, rl_burst, rollout

ROUTERS = ("fastlb", "smg", "sglang-router")


def part(text: str) -> slice:
    start, stop = (int(bound) if bound.strip() else None for bound in text.split(":"))
    return slice(start, stop)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m perf.replay", description=__doc__)
    add, count, amount = parser.add_argument, positive(int), positive(float)
    add(
        "workloads",
        nargs="+",
        metavar="WORKLOAD",
        help="a Mooncake trace (.jsonl or .jsonl.xz), `agents` for generated sessions, `burst` for one RL step, "
        "or `rollout` for agents that outgrow the caches",
    )
    add(
        "--router",
        action="append",
        metavar="NAME[=COMMAND]",
        help=f"one of {', '.join(ROUTERS)} (default: all), or a command that takes sglang-router's flags, such as "
        "'rr=fastlb --policy round_robin'; repeatable, and ratios are to the first",
    )
    add("--replicas", type=count, default=1, help="processes of each router, which get requests at random (default: 1)")
    add("--speedup", type=amount, default=10, help="simulated seconds per real second (default: %(default)s)")
    add("--settle", type=amount, default=2, help="seconds for a router to find all workers (default: %(default)s)")
    add("--plot", type=picture, metavar="FILE", help="draw the distributions in this .png or .svg")

    add = parser.add_argument_group("fleet").add_argument
    add("--workers", type=count, default=8, help="prefill workers; half as many decode (default: %(default)s)")
    add("--plain", action="store_true", help="that many plain workers, in place of pairs")
    add("--cache-tokens", type=count, help="each prefill cache (default: 1,000,000; for `rollout`, 900,000)")
    add("--decode-tokens", type=count, help="each decode's memory (default: 10,000,000; for `rollout`, 900,000)")
    add("--no-loads", action="store_true", help="workers answer /v1/loads with 404")

    add = parser.add_argument_group("traces and agents").add_argument
    add("--load", type=amount, default=0.85, help="share of time busy if caches were pooled (default: %(default)s)")
    add("--copies", type=count, default=1, help="overlay shifted copies of the workload, for a larger fleet")
    add("--part", type=part, default=slice(None), metavar="FROM:TO", help="play only these requests of a trace")
    add("--warm-up", type=count, default=0, metavar="N", help="the first N requests of that part only fill the caches")
    add("--users", type=count, default=30, help="agents' users for each prefill worker (default: %(default)s)")
    add("--turns", type=count, default=30, help="turns of each of those users, roughly (default: %(default)s)")

    add = parser.add_argument_group("rollout").add_argument
    add("--agents", type=count, default=64, help="for each prefill or plain worker (default: %(default)s)")

    add = parser.add_argument_group("burst").add_argument
    add("--prompts", type=count, default=512, help="(default: %(default)s)")
    add("--samples", type=count, default=8, help="requests for each prompt (default: %(default)s)")
    add("--prompt-tokens", type=count, default=2000, help="the mean length (default: %(default)s)")

    options = parser.parse_args(argv)
    for router in options.router or ():
        if router not in ROUTERS and not router.partition("=")[2].strip():
            parser.error(f"--router {router}: give NAME=COMMAND, or one of {', '.join(ROUTERS)}")
    return options


def command(router: str, speedup: float) -> list[str]:
    """A known router runs with its defaults, but its timers follow simulated time, as far as whole seconds allow."""
    program, *flags = shlex.split(router.split("=", 1)[-1])
    if program not in ROUTERS:
        return [program, *flags]
    words = [sys.executable, "-m", "fastlb"] if program == "fastlb" else peers.command(program)
    words += ["--eviction-interval-secs", str(math.ceil(60 / speedup))]
    if program == "fastlb":
        words += ["--memory-hold-secs", f"{500 / speedup:g}"]
    if program == "smg":
        words += ["--load-monitor-interval", str(math.ceil(10 / speedup)), "--disable-tokenizer-autoload"]
    return words + flags


def load_workload(name: str, spec: Spec, options: argparse.Namespace) -> Workload:
    if name == "burst":
        return rl_burst(options.prompts, options.samples, options.prompt_tokens)
    if name == "rollout":
        return rollout(options.agents * options.workers)
    if name == "agents":
        workload = agent_sessions(options.users * options.workers, options.turns)
    else:
        workload = part_of(read_trace(Path(name)), options.part, options.warm_up)
    return at_load(overlay(workload, options.copies), options.load, options.workers, spec)


def play(words: list[str], workload: Workload, setup: Setup) -> Result:
    with tuned():  # The replay holds as many sockets and large bodies as its router does.
        return uvloop.run(Replay(workload, setup).run(words))


def compare(name: str, workload: Workload, setup: Setup, routers: list[str]) -> dict[str, Result]:
    """All routers run at once, each with a fleet and a process of its own."""
    commands = {router.partition("=")[0]: command(router, setup.speedup) for router in routers}
    print(f"{name}: {len(workload.requests):,} requests in {workload.requests[-1].at:,.1f} s", flush=True)
    with ProcessPoolExecutor(len(commands), get_context("spawn")) as pool:
        runs = {router: pool.submit(play, words, workload, setup) for router, words in commands.items()}
    return {router: run.result() for router, run in runs.items()}


def print_table(results: dict[str, Result]) -> None:
    """Each time is in seconds, and is followed by its ratio to the first router's."""
    rows = {router: (result.mean, result.p99, result.worst, result.finish) for router, result in results.items()}
    firsts = next(iter(rows.values()))
    heads = "".join(f"{head:>16}" for head in ("mean", "p99", "worst", "finish"))
    print(f"{'router':<20}{'hit rate':>9}{heads}{'lag':>7}{'failed':>8}  kept up")
    for router, result in results.items():
        times = "".join(f"{time:>9.2f} ({time / first:.2f})" for time, first in zip(rows[router], firsts, strict=True))
        verdict = "yes" if result.kept_up else "NO: lower --speedup"
        print(f"{router:<20}{result.hit_rate:>9.1%}{times}{result.lag:>7.3f}{result.failed:>8}  {verdict}", flush=True)


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    sizes = {name: size for name in ("cache_tokens", "decode_tokens") if (size := getattr(options, name))}
    spec = replace(AGENT_ENGINE if "rollout" in options.workloads else Spec(), **sizes)
    setup = Setup(
        spec, options.workers, options.replicas, not options.no_loads, options.speedup, options.settle, options.plain
    )
    results = {}
    try:
        workloads = {Path(name).name: load_workload(name, spec, options) for name in options.workloads}
        for name, workload in workloads.items():
            results[name] = compare(name, workload, setup, options.router or list(ROUTERS))
            print_table(results[name])
    except (TraceError, RouterError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if options.plot:
        from .plot import plot  # The import waits until here because matplotlib is optional.

        load = "" if options.workloads == ["rollout"] else f" at load {options.load:g}"
        plot(
            results,
            f"{options.workers} simulated {'plain' if options.plain else 'prefill'} workers{load}",
            options.plot,
        )
    return int(any(result.failed or not result.kept_up for routers in results.values() for result in routers.values()))
