"""Load-tests any running router or SGLang server with streamed requests.

    python -m perf.load http://127.0.0.1:30000 --requests 1000 --concurrency 64
    python -m perf.load http://127.0.0.1:30000 --workload chat --ttft-ms 1000 --itl-ms 100 --plot curve.png

The first reports throughput, time to first token, time between tokens and the time of whole requests. Without --rate,
--concurrency requests run at all times. With it they arrive at random (Poisson) moments, and time spent waiting for
one of the --concurrency connections counts as part of the request.

The second searches for the highest rate at which both times keep their limits and at most 1% of requests fail.

workloads:
  single   unrelated prompts
  chat     conversations, in which each turn repeats all before it, with made-up answers of the right length
  agents   coding agents, which share a system prompt and whose contexts grow to 200,000 tokens
  FILE     a Mooncake trace (.jsonl or .jsonl.xz), from its start, with its own bursts

A user of a chat or an agent sends a turn every 24 s on average, so a higher rate has more users. Each one's
conversation so far is sent first, and is not measured.

Prompts are random common words, a token each. Requests set ignore_eos, so each answer has the length that was asked
for. A request fails unless it is a 200 that holds no error and ends in [DONE]; only those that succeed are timed.
Where one event holds several tokens, the time between tokens counts it once.
"""

import argparse
import math
import os
from collections.abc import Sequence
from pathlib import Path

from perf.options import at_least, picture, positive

from .bodies import PATHS
from .result import PERCENTILES

_GENERATED = ("single", "chat", "agents")
# Each kind of workload takes only these of the options that describe one, with these defaults.
_SHAPES: dict[str, dict[str, object]] = {
    "single": {"input_words": 256, "output_tokens": 64, "spread": 0},
    "chat": {"input_words": 256, "output_tokens": 256, "spread": 0.8, "turns": 5},
    "agents": {},
    "trace": {"warm_up": 0},
}
_RUN: dict[str, object] = {"requests": 200, "concurrency": 32, "rate": None}
_SEARCH: dict[str, object] = {
    **{"requests": 20, "concurrency": 10_000, "rate": 1, "max_rate": math.inf},
    **{"itl_ms": None, "percentile": 99, "seconds": 60, "plot": None},
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(argv)

    def settle(defaults: dict[str, object], others: Sequence[dict[str, object]], refusal: str) -> None:
        for name in (name for other in others for name in other):
            if name not in defaults and getattr(options, name) is not None:
                parser.error(f"--{name.replace('_', '-')} {refusal}")
        vars(options).update({name: value for name, value in defaults.items() if getattr(options, name) is None})

    kind = options.workload if options.workload in _GENERATED else "trace"
    if kind == "trace" and not Path(options.workload).exists():
        parser.error(f"--workload {options.workload} is neither a file nor one of {', '.join(_GENERATED)}")
    settle(_SHAPES[kind], list(_SHAPES.values()), f"does not apply to --workload {options.workload}")
    settle(_SEARCH if options.ttft_ms else _RUN, [_SEARCH], "is for a search, which needs --ttft-ms")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m perf.load", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, default = parser.add_argument, "(default: %(default)s)"
    add("url", help="of the router, such as http://127.0.0.1:30000")
    add("--api", choices=PATHS, default="chat", help=default)
    add("--requests", type=positive(int), help="(default: 200); in a search, the least for each rate (default: 20)")
    add("--concurrency", type=positive(int), help="most requests at once (default: 32; in a search, 10,000)")
    add("--rate", type=positive(float), help="requests per second (default: as answered; a search starts at 1)")
    add("--model", help="(default: the first in /v1/models)")
    add("--api-key", default=os.environ.get("FASTLB_API_KEY"), help="(default: $FASTLB_API_KEY)")
    add("--timeout", type=positive(float), default=600, help=f"seconds for each request {default}")
    add("--seed", type=int, help="repeats prompts and arrivals (default: new ones, which no worker has cached)")
    add("--json", action="store_true", help="print the result as JSON")

    add = parser.add_argument_group("workload").add_argument
    add("--workload", default="single", metavar="NAME|FILE", help=default)
    add("--input-words", type=positive(int), help="that a single prompt or a chat's turn adds (default: 256)")
    add("--output-tokens", type=positive(int), help="of each of their answers (default: 64; in a chat, 256)")
    add("--spread", type=at_least(0.0), help="lognormal sigma of those two lengths (default: 0; in a chat, 0.8)")
    add("--turns", type=at_least(1.0), help="of the mean chat (default: 5)")
    add("--warm-up", type=at_least(0), metavar="N", help="a trace's first N requests only fill the caches (default: 0)")
    add("--scale", type=positive(float), default=1, help=f"multiplies all lengths, to fit a context {default}")
    add("--shared-words", type=at_least(0), default=0, help=f"put before every prompt, and not scaled {default}")

    add = parser.add_argument_group("search for the highest rate").add_argument
    add("--ttft-ms", type=positive(float), help="limit on the time to first token; starts a search")
    add("--itl-ms", type=positive(float), help="limit on the time between tokens (default: none)")
    add("--percentile", type=int, choices=PERCENTILES, help="that must keep the limits (default: 99)")
    add("--seconds", type=positive(float), help="for which each rate is sent (default: 60)")
    add("--max-rate", type=positive(float), help="try no higher rate than this (default: none)")
    add("--plot", type=picture, metavar="FILE", help="draw the times against the rate in this .png or .svg")
    return parser
