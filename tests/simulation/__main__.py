"""Simulate whole fleets behind the real router, one for each seed, and check what must always hold."""

import argparse
import os
import sys
import time
import traceback
from collections import defaultdict
from multiprocessing import get_context
from statistics import fmean

from .world import take_over

take_over()

from .checks import WORST_FOR_A_KIND, WORST_FOR_A_SEED, figures_of, problems_in  # noqa: E402
from .run import FORWARDING, Run  # noqa: E402
from .scenario import draw  # noqa: E402

FIGURES = ("time to first token", "time to finish")
ENOUGH_SEEDS = 5  # The mean of fewer seeds says too little about a kind.


def seeds(text):
    first, dots, end = text.partition(":")
    return range(int(first), int(end) if dots else int(first) + 1)


def simulate(seed, shows_log=False):
    """Returns the scenario, its problems and, if it has no fault, its figures over those of plain forwarding."""
    scenario, ratios = draw(seed), None
    try:
        run = Run(scenario, {}, shows_log)
        problems = list(problems_in(run))
        if scenario.is_comparable:
            ours, theirs = figures_of(run), figures_of(Run(scenario, FORWARDING))
            ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
            problems += too_slow(ratios, WORST_FOR_A_SEED)
    except Exception:
        problems = [traceback.format_exc()]
    return seed, str(scenario), (scenario.fleet, scenario.traffic), problems, ratios


def too_slow(ratios, worst):
    pairs = zip(FIGURES, ratios, strict=True)
    return [f"the {figure} is {ratio:.2f} times that of forwarding" for figure, ratio in pairs if ratio > worst]


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seeds, metavar="SEED", help="a number, or FROM:TO for a range")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)), help="default: %(default)s")
    parser.add_argument("--log", action="store_true", help="print the routers' log, in simulated time")
    options = parser.parse_args()
    wanted, failed, kinds, began = (
        [seed for each in options.seeds for seed in each],
        0,
        defaultdict(list),
        time.perf_counter(),
    )
    with get_context("fork").Pool(options.processes, maxtasksperchild=20) as pool:
        results = (simulate(seed, True) for seed in wanted) if options.log else pool.imap(simulate, wanted)
        for seed, scenario, kind, problems, ratios in results:
            kinds[kind] += [ratios] if ratios else []
            if problems or len(wanted) == 1:
                print(f"seed {seed}: {scenario}", *problems[:3], sep="\n    ", flush=True)
            if problems:
                failed += 1
                print(f"    Replay it with: python -m tests.simulation {seed} --log")
    print(f"{'Over forwarding':<30}{'seeds':>6}{'first token':>14}{'worst':>7}{'finish':>9}{'worst':>7}")
    for kind, rows in sorted(kinds.items()):
        if rows:
            firsts, finishes = zip(*rows, strict=True)
            slow = too_slow([fmean(firsts), fmean(finishes)], WORST_FOR_A_KIND) if len(rows) >= ENOUGH_SEEDS else []
            failed += bool(slow)
            cells = (
                f"{len(rows):>6}{fmean(firsts):>14.3f}{max(firsts):>7.2f}{fmean(finishes):>9.3f}{max(finishes):>7.2f}"
            )
            print(f"{', '.join(kind):<30}{cells}", *slow)
    print(f"{len(wanted)} seeds in {time.perf_counter() - began:.0f} s: {failed} failures")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
