"""Rollouts and chats that outgrow the caches, with the hold for memory and without it, in virtual time."""

import argparse
import os
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from random import Random
from statistics import fmean, quantiles

from .world import take_over

take_over()

from perf.replay.trace import read_trace  # noqa: E402
from perf.replay.workloads import AGENT_ENGINE, Workload, at_load, part_of, rl_burst, rollout  # noqa: E402

from .checks import problems_in  # noqa: E402
from .run import Run  # noqa: E402
from .scenario import Scenario, asks_of  # noqa: E402

# Each has the options of `rollout`, and those of the fleet.
ROLLOUTS = {
    "64": {"agents": 64},
    "128": {"agents": 128},
    "pairs-32": {"agents": 32, "pairs": True},
    "small-decode": {"agents": 32, "pairs": True, "decode_tokens": 120_000},
    "keyed": {"agents": 64, "policy": "consistent_hashing"},
    "manual": {"agents": 64, "policy": "manual"},
    "lpm": {"agents": 64, "lpm": True},
    "slow-tools": {"agents": 64, "tool_secs": 20},
    "groups": {"agents": 64, "group": 8},
    "replicas": {"agents": 64, "replicas": 2},
    "16": {"agents": 16},
    "32": {"agents": 32},
    "one-turn": {"agents": 320, "turns": (1, 1), "first_tokens": 20_000},
    "one-long-turn": {"agents": 160, "turns": (1, 1), "output_tokens": 12_000},
    "long-turns": {"agents": 64, "turns": (3, 8), "output_tokens": 5000},
}


def chats(workers, load, pause, seed):
    """Chats of 2 to 10 turns begin at random for 15 minutes, as often as gives prefill this load with no cache."""
    every = rollout(4000, (2, 10), 12_000, tool_secs=pause, seed=seed).requests
    seconds = fmean(AGENT_ENGINE.compute_seconds(0, each.tokens) for each in every) * len(every) / 4000
    rng, count = Random(seed), int(900 * workers * load / seconds)
    starts = [rng.uniform(0, 900) for _ in range(count)]
    return [each._replace(at=starts[each.session]) for each in every if each.session < count]


def scenario_of(name, workers, seed, trace):
    """A name is one of ROLLOUTS, `burst`, `chats:LOAD:PAUSE:CACHE` or `trace:LOAD`; add `+pairs` or `+replicas`."""
    name, *extras = name.split("+")
    kind, *numbers = name.split(":")
    given = ROLLOUTS.get(kind, {}) | dict.fromkeys(extras, 2)
    pairs, policy, replicas = (given.pop(each, None) for each in ("pairs", "policy", "replicas"))
    spec = replace(AGENT_ENGINE, longest_prefix_first=given.pop("lpm", False))
    spec = replace(spec, decode_tokens=given.pop("decode_tokens", spec.decode_tokens))
    prefills = workers // 2 if pairs else workers
    if kind == "chats":
        asks, spec = (
            asks_of(chats(prefills, *map(float, numbers[:2]), seed), streams=True),
            replace(spec, cache_tokens=int(numbers[2])),
        )
    elif kind == "trace":
        played = part_of(read_trace(trace), slice(6000, 6000 + 700 * prefills), 0)
        asks = asks_of(at_load(played, float(numbers[0]), prefills, spec).requests, streams=True)
    elif kind == "burst":
        asks = asks_of(rl_burst(64 * workers, 8, 2000, seed).requests)
    else:
        made: Workload = rollout(given.pop("agents") * workers, seed=seed, **given)
        asks = asks_of(made.requests, is_keyed=bool(policy))
    roles = ["prefill"] * prefills + ["decode"] * (workers - prefills) if pairs else ["plain"] * workers
    scenario = Scenario(seed, name, "", "", replicas or 1, [(role, spec) for role in roles], asks)
    return scenario, {"policy": policy or "cache_aware", "request_timeout_secs": 14_400}


def play(job):
    name, hold_secs, options = job
    scenario, flags = scenario_of(name, options.workers, options.seed, options.trace)
    run = Run(scenario, flags | {"memory_hold_secs": hold_secs}, options.log, horizon=40_000)
    waits = [record.first_token_seconds for record in run.records]
    hits = sum(record.cached for record in run.records) / sum(record.ask.request.tokens for record in run.records)
    finish = max(record.ended_at for record in run.records) - run.zero
    return finish, fmean(waits), quantiles(waits, n=100)[-1], max(waits), hits, list(problems_in(run))[:3]


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation.rollouts", description=__doc__)
    parser.add_argument("names", nargs="*", default=[*ROLLOUTS, "burst"], metavar="NAME", help=scenario_of.__doc__)
    parser.add_argument("--workers", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trace", type=Path, help="Mooncake's conversation trace")
    parser.add_argument("--holds", type=float, nargs="+", default=[500, 0], help="values of --memory-hold-secs")
    parser.add_argument("--log", action="store_true", help="print the routers' log, in simulated time")
    options = parser.parse_args()
    jobs, failed = [(name, secs, options) for name in options.names for secs in options.holds], False
    print(f"{'':24}{'hold':>5}{'finish':>15}{'first token':>15}{'p99':>15}{'worst':>15}{'hits':>6}")
    with get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        results = pool.imap(play, jobs)
        for name in options.names:
            runs = [next(results) for _ in options.holds]
            for secs, (*times, hits, problems) in zip(options.holds, runs, strict=True):
                cells = "".join(f"{own:8.2f} ({own / last:.2f})" for own, last in zip(times, runs[-1], strict=False))
                print(f"{name:24}{secs:5.0f}{cells}{hits:6.0%}", *problems, flush=True)
                failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
