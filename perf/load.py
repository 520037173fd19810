"""Load-tests any running router or SGLang server with streamed requests.

    python -m perf.load http://127.0.0.1:30000 --requests 1000 --concurrency 64

Reports throughput, time to first token, time between tokens and the time of whole requests. Prompts are random
common words (about a token each), so they share no prefix beyond --shared-words. Requests set ignore_eos, so each
answer has --output-tokens tokens. A request fails unless it is a 200 that holds no error and ends in [DONE]; only
those that succeed are timed. Where one event holds several tokens, the time between tokens counts it once.

Without --rate, --concurrency requests run at all times. With it they arrive at random (Poisson) moments, and time
spent waiting for one of the --concurrency connections counts as part of the request.
"""

import argparse
import asyncio
import os
import random
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import orjson
import uvloop
from tqdm import tqdm

from perf.options import positive
from perf.report import figure, table
from perf.streaming import Connection, RequestFailed, Stream

PATHS = {"chat": "/v1/chat/completions", "completions": "/v1/completions", "generate": "/generate"}
TEXT = "the of and to in is that for it with as was on be by at this have from or one had not but what all were when"
WORDS = TEXT.split()


def request_bodies(options: argparse.Namespace) -> Iterator[bytes]:
    rng = random.Random(options.seed)
    shared = rng.choices(WORDS, k=options.shared_words)
    for _ in range(options.requests):
        prompt = " ".join(shared + rng.choices(WORDS, k=options.input_words))
        body: dict[str, Any]
        if options.api == "generate":
            body = {"text": prompt, "sampling_params": {"max_new_tokens": options.output_tokens, "ignore_eos": True}}
        else:
            body = {"messages": [{"role": "user", "content": prompt}]} if options.api == "chat" else {"prompt": prompt}
            body |= {"model": options.model, "max_tokens": options.output_tokens, "ignore_eos": True}
            body["stream_options"] = {"include_usage": True}
        yield orjson.dumps({**body, "stream": True})


async def run(options: argparse.Namespace) -> dict[str, Any]:
    def connection() -> Connection:
        return Connection(options.url, options.api_key, options.timeout)

    async def user() -> None:
        with connection() as link:
            for body, arrival in schedule:
                if options.rate:
                    await asyncio.sleep(began + arrival - time.perf_counter())
                since = min(began + arrival, time.perf_counter()) if options.rate else time.perf_counter()
                try:
                    streams.append(await link.stream(PATHS[options.api], body, since))
                except RequestFailed as error:
                    failures[str(error)] += 1
                    progress.set_postfix(failed=failures.total(), refresh=False)
                progress.update()

    if options.api != "generate" and not options.model:
        with connection() as link:
            options.model = await link.model()
    rng = random.Random(options.seed)
    arrivals = accumulate(rng.expovariate(options.rate) if options.rate else 0 for _ in range(options.requests))
    schedule = zip(request_bodies(options), arrivals, strict=True)
    streams: list[Stream] = []
    failures: Counter[str] = Counter()
    with tqdm(total=options.requests, unit="request", disable=None) as progress:
        began, cpu = time.perf_counter(), time.process_time()
        await asyncio.gather(*(user() for _ in range(options.concurrency)))
        seconds = time.perf_counter() - began
    return summary(streams, failures, seconds) | {"client_busy": (time.process_time() - cpu) / seconds}


def summary(streams: list[Stream], failures: Counter[str], seconds: float) -> dict[str, Any]:
    times = {
        "to first token": [stream.arrivals[0] - stream.began for stream in streams if stream.arrivals],
        "between tokens": [later - earlier for stream in streams for earlier, later in pairwise(stream.arrivals)],
        "whole request": [stream.ended - stream.began for stream in streams],
    }
    tokens = sum(stream.tokens for stream in streams)
    return {
        "succeeded": len(streams),
        "failed": dict(failures.most_common()),
        "output_tokens": tokens,
        "seconds": seconds,
        "requests_per_second": len(streams) / seconds,
        "tokens_per_second": tokens / seconds,
        "milliseconds": {name: _spread(sorted(values)) for name, values in times.items() if values},
    }


def _spread(ordered: list[float]) -> dict[str, float]:
    quantiles = {f"p{percent}": ordered[len(ordered) * percent // 100] for percent in (50, 90, 99)}
    spread = {"mean": sum(ordered) / len(ordered), **quantiles, "max": ordered[-1]}
    return {name: seconds * 1000 for name, seconds in spread.items()}


def as_text(result: dict[str, Any]) -> str:
    lines = [
        f"{result['succeeded']:,} requests succeeded and {sum(result['failed'].values()):,} failed "
        f"in {result['seconds']:.1f} s: {figure(result['requests_per_second'])} requests/s, "
        f"{figure(result['tokens_per_second'])} output tokens/s"
    ]
    if rows := [[name, *map(figure, spread.values())] for name, spread in result["milliseconds"].items()]:
        lines += ["", table(["milliseconds", "mean", "p50", "p90", "p99", "max"], rows)]
    lines += [f"{count:,} failed: {cause}" for cause, count in list(result["failed"].items())[:10]]
    if result["client_busy"] > 0.8:
        lines.append(f"This client was {result['client_busy']:.0%} busy and may be the limit: run several at once.")
    return "\n".join(lines)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m perf.load", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, default = parser.add_argument, "(default: %(default)s)"
    add("url", help="of the router, such as http://127.0.0.1:30000")
    add("--api", choices=PATHS, default="chat", help=default)
    add("--requests", type=positive(int), default=200, help=default)
    add("--concurrency", type=positive(int), default=32, help=f"most requests at once {default}")
    add("--rate", type=positive(float), help="requests per second (default: as fast as they are answered)")
    add("--input-words", type=positive(int), default=256, help=f"that are each prompt's own {default}")
    add("--shared-words", type=int, default=0, help=f"that all prompts begin with {default}")
    add("--output-tokens", type=positive(int), default=64, help=default)
    add("--model", help="(default: the first in /v1/models)")
    add("--api-key", default=os.environ.get("FASTLB_API_KEY"), help="(default: $FASTLB_API_KEY)")
    add("--timeout", type=positive(float), default=600, help=f"seconds for each request {default}")
    add("--seed", type=int, help="repeats prompts and arrivals (default: new ones, which no worker has cached)")
    add("--json", action="store_true", help="print the result as JSON")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, options.concurrency + 1024), most))
    try:
        result = uvloop.run(run(options))
    except (RequestFailed, ValueError) as error:
        sys.exit(f"{options.url}: {error}")
    print(orjson.dumps(result).decode() if options.json else as_text(result))
    if result["failed"]:
        sys.exit(1)


if __name__ == "__main__":
    main()
