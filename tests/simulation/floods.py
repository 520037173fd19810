"""Chats beside a flood that would fill the fleet for ten minutes, and two busy tenants, in virtual time."""

import argparse
import os
from multiprocessing import get_context
from random import Random
from statistics import quantiles

from .world import take_over

take_over()

from fastlb.dispatch.shares import OUTPUT_WORK  # noqa: E402
from perf.engine.spec import Spec  # noqa: E402

from .checks import problems_in  # noqa: E402
from .run import Run  # noqa: E402
from .scenario import Ask, Prompts, Scenario  # noqa: E402

OUTPUT_TOKENS, CHAT_TOKENS = 300, 1000
# Each flood has the mean size of its prompts, and the engines have these limits. The name says which of them binds.
FLOODS = {
    "slots": (300, {"slots": 64}),
    "few-slots": (300, {"slots": 8}),
    "equal-answers": (300, {"slots": 64}),
    "memory": (1000, {"cache_tokens": 150_000, "decode_tokens": 150_000}),
    "prefill": (3000, {}),
    "documents": (4000, {"slots": 64}),
}
BULK = {"x-smg-priority": "bulk"}
TENANTS = {"trust_tenant_header": True, "tenants": {"three": {"weight": 3}}}


def tenant(name):
    return {"x-smg-tenant-id": name}


def fleet_of(name, workers):
    """A name is one of FLOODS; add `+pairs` or `+replicas`."""
    kind, *extras = name.split("+")
    spec = Spec(event_seconds=4, context_seconds=2e-8, **FLOODS[kind][1])
    roles = ["prefill"] * workers + ["decode"] * workers if "pairs" in extras else ["plain"] * workers
    return kind, [(role, spec) for role in roles], 1 + ("replicas" in extras)


def flood(kind, spec, workers, seconds, prompts, headers):
    """The requests all come in the first second. Under `documents`, each 16 share all but the end of their prompts."""
    tokens, asks = FLOODS[kind][0], []
    at_once = min(spec.slots, spec.cache_tokens / (tokens + 512))
    prefill = spec.compute_seconds(0, tokens // 8 if kind == "documents" else tokens)
    count = int(workers * seconds / max(prefill, OUTPUT_TOKENS * spec.output_token_seconds / at_once))
    for number in range(count):
        if kind == "documents" and number % 16 == 0:
            document = prompts.blocks(tokens)
        output = OUTPUT_TOKENS if kind == "equal-answers" else prompts.answer_size(OUTPUT_TOKENS)
        prefix, own = (document, 100) if kind == "documents" else ((), prompts.size(tokens, 0.4))
        asks.append(Ask(prompts.request(number / count, prefix, own, output), True, False, headers=headers))
    return asks


def chats(spec, workers, seconds, prompts, rng, headers):
    """They come at random, and take about a twentieth of the slots."""
    count = int(seconds * workers * min(spec.slots, 64) / 20 / 3)
    times = sorted(rng.uniform(0, seconds) for _ in range(count))
    return [
        Ask(prompts.request(at, (), prompts.size(CHAT_TOKENS, 0.4), 150), True, True, headers=headers) for at in times
    ]


# Each run has the headers of its chats, those of each of its floods, and the routers' options.
RUNS = {
    "no flood": ({}, [], {}),
    "bulk": ({}, [BULK], {}),
    "tenant": (tenant("chat"), [tenant("one")], TENANTS),
    "no classes": (None, [{}], {}),
    "bulk alone": (None, [BULK], {}),
    "tenant alone": (None, [tenant("one")], TENANTS),
    "weights": (None, [tenant("three"), tenant("one")], TENANTS),
}


def play(job):
    name, run_name, options = job
    (kind, workers, replicas), (of_chats, of_floods, flags) = fleet_of(name, options.workers), RUNS[run_name]
    sizes, asks = (workers[0][1], options.workers, options.seconds / max(len(of_floods), 1)), []
    for number, headers in enumerate(of_floods):
        asks += flood(kind, *sizes, Prompts(Random(options.seed + number), 10**8 * (number + 1)), headers)
    if of_chats is not None:
        asks += chats(*sizes, Prompts(Random(options.seed)), Random(options.seed), of_chats)
    run = Run(Scenario(options.seed, name, "", "", replicas, workers, asks), flags | {"request_timeout_secs": 4000})
    return figure_of(run, run_name), list(problems_in(run))[:2]


def figure_of(run, run_name):
    records = run.records
    if RUNS[run_name][0] is not None:
        return quantiles([each.first_token_seconds for each in records if each.ask.streams], n=20)[-1]
    if run_name != "weights":
        return max(each.ended_at for each in records) - run.zero
    own = [[each for each in records if each.ask.headers == headers] for headers in RUNS[run_name][1]]
    both_busy = max(each.legs[0][1] for each in own[0])
    three, one = (sum(work_of(each) for each in theirs if each.ended_at < both_busy) for theirs in own)
    return three / one


def work_of(record):
    return record.ask.request.tokens - record.cached + OUTPUT_WORK * record.ask.request.output_tokens


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation.floods", description=__doc__)
    names = [kind + extra for kind in FLOODS for extra in ("", "+pairs")]
    parser.add_argument("names", nargs="*", default=names, metavar="NAME", help=fleet_of.__doc__)
    parser.add_argument("--workers", type=int, default=2, help="of each role (default: %(default)s)")
    parser.add_argument(
        "--seconds", type=int, default=600, help="for which the flood fills them (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0)
    options, failed = parser.parse_args(), False
    print(f"{'':22}{'p95 of the first token of chats, s':>39}{'finish over no classes':>26}{'work':>9}")
    print(f"{'':22}" + "".join(f"{run:>13}" for run in RUNS if run != "no classes"))
    with get_context("fork").Pool(len(os.sched_getaffinity(0)), maxtasksperchild=1) as pool:
        results = pool.imap(play, [(name, run, options) for name in options.names for run in RUNS])
        for name in options.names:
            runs = {run: next(results) for run in RUNS}
            problems, unclassed = [each for _, found in runs.values() for each in found], runs.pop("no classes")[0]
            figures = [figure / unclassed if "alone" in run else figure for run, (figure, _) in runs.items()]
            print(f"{name:22}" + "".join(f"{figure:13.2f}" for figure in figures), *problems, flush=True)
            failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
