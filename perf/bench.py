"""Compares fastlb with other prefill/decode routers, and writes a table and a chart.

Every router runs on the same single core, in front of two prefill and two decode stand-ins, which answer at once
and share the other cores with the client. The Rust routers can use many cores; here they get one, as fastlb does.
In each round the routers take turns at each scenario, and a figure is the median of the rounds. CPU is the user and
system time of the router's process, divided by requests or, for streams, by tokens.

One answer per run is parsed and checked in full. Every other must be a complete 200 with the same number of bytes
and events. A router that fails this has no figure. Memory is measured once, while each router is fresh.

routers, all on cache_aware and logging to a file at level info, which are fastlb's defaults:
  fastlb
  sglang-router, smg, mini-lb
                   the peers, installed under .peers/ on first use; the last runs only if it is named
  relay            the floor: a C program that copies bytes to one worker, and reads neither HTTP nor TLS

In rl the peers pass n = 8 on to the workers. The stand-ins accept that; SGLang 1.0.1 refuses it under PD.
Needs Linux, a C compiler and two idle cores. All traffic stays on loopback.
"""

import argparse
import dataclasses
import json
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import get_args

from tqdm import tqdm

from perf import chart, report
from perf.options import names_from, positive
from perf.process import RouterError
from perf.report import Results
from perf.rig.fleet import FLOOR, ROUTERS, RUST_PEERS, Router, start_router, start_workers
from perf.rig.measure import BadAnswers, Load, Measurement, hold_streams
from perf.rig.paths import EVERY_SCENARIO
from perf.rig.processes import Disturbance, RigError, hardware
from perf.rig.scenarios import SCENARIOS, Fleet

MEMORY = "memory"
OPEN_STREAMS = 1000
USUAL = [*SCENARIOS, "plain", "tls_clients", "tls_workers", "tools_image", "answer_1mb", MEMORY]


def run(routers: Sequence[str], only: Sequence[str], rounds: int, seconds: float) -> Results:
    results = Results(f"{hardware()}. Median of {rounds} x {seconds:g} s.")
    disturbance = Disturbance()
    for fleet in get_args(Fleet):
        scenarios = [name for name, each in EVERY_SCENARIO.items() if name in only and each.fleet == fleet]
        holds_streams = fleet == "pairs" and MEMORY in only
        if not (scenarios or holds_streams):
            continue
        with ExitStack() as stack:
            workers = stack.enter_context(start_workers(fleet=fleet))
            running = [stack.enter_context(start_router(name, workers)) for name in routers]
            for router in running if holds_streams else ():
                try:
                    results.memory[router.name] = hold_streams(router, OPEN_STREAMS)
                except BadAnswers as error:
                    results.memory[router.name] = str(error)
            results.runs |= _take_turns(running, scenarios, rounds, seconds)
            if "token_latency" in scenarios:
                direct = Router("direct", workers.process, workers.decode_ports[0], workers)
                runs = [Load(direct, SCENARIOS["token_latency"]).measure(seconds) for _ in range(rounds)]
                results.direct_delay_us = _median(runs).delay_p50_us
    results.method += disturbance.warning()
    return results


def _take_turns(
    routers: list[Router], scenarios: list[str], rounds: int, seconds: float
) -> dict[str, dict[str, Measurement | str]]:
    taken: dict[tuple[str, str], list[Measurement]] = {}
    failed: dict[tuple[str, str], str] = {}
    progress = tqdm(list(product(range(rounds), scenarios, routers)), unit="run", disable=None, leave=False)
    for _, scenario, router in progress:
        key = scenario, router.name
        progress.set_postfix_str(" ".join(key))
        try:
            if key not in failed:
                taken.setdefault(key, []).append(Load(router, EVERY_SCENARIO[scenario]).measure(seconds))
        except BadAnswers as error:
            failed[key] = str(error)
    return {s: {r.name: failed.get((s, r.name)) or _median(taken[s, r.name]) for r in routers} for s in scenarios}


def _median(runs: list[Measurement]) -> Measurement:
    return Measurement(*map(statistics.median, zip(*map(dataclasses.astuple, runs), strict=True)))


def main(argv: Sequence[str] | None = None) -> None:
    listing = [f"  {name:<16} {scenario.about}" for name, scenario in EVERY_SCENARIO.items()]
    listing.append(f"  {MEMORY:<16} {OPEN_STREAMS:,} streams open at once")
    parser = argparse.ArgumentParser(
        prog="python -m perf.bench",
        description=__doc__,
        epilog="\n".join(["scenarios:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    everything = [*EVERY_SCENARIO, MEMORY]
    parser.add_argument("--only", type=names_from(everything), default=USUAL, help="scenarios, with commas")
    parser.add_argument("--all", dest="only", action="store_const", const=everything, help="run every scenario")
    compared = ["fastlb", *RUST_PEERS, FLOOR]
    parser.add_argument("--routers", type=names_from(ROUTERS), default=compared, help="routers, with commas")
    parser.add_argument("--rounds", type=positive(int), default=5, help="default: %(default)s")
    parser.add_argument("--seconds", type=positive(float), default=1, help="of each run (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=report.FOLDER, help="folder for bench.md, .json and .png")
    options = parser.parse_args(argv)
    try:
        results = run(options.routers, options.only, options.rounds, options.seconds)
    except (RigError, RouterError) as error:
        sys.exit(str(error))
    print(text := report.markdown(results))
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "bench.md").write_text(text)
    (options.out / "bench.json").write_text(json.dumps(dataclasses.asdict(results), indent=1))
    chart.draw(results, options.out / "bench.png")
    print(f"Written to {options.out}", file=sys.stderr)
    if results.fastlb_failed():
        sys.exit("fastlb gave answers that were not whole")


if __name__ == "__main__":
    main()
