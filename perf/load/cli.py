"""The command: one run, or a search that makes one for each rate."""

import dataclasses
import resource
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from random import Random

import orjson
import uvloop

from fastlb.tuning import tuned
from perf.replay.clients import WARM_UP_CLIENTS
from perf.replay.trace import TraceError, read_trace
from perf.replay.workloads import part_of
from perf.streaming import Connection, RequestFailed

from . import text
from .bodies import Bodies
from .options import parse
from .result import BETWEEN, FIRST, Result
from .search import Limits, Search
from .sender import Sender
from .traffic import Chat, Strangers, Trace, Traffic, Turn, Users, agent_script

_SPARE_FILES = 64


class LoadTest:
    """Each run has text of its own, so none finds the prompts of an earlier one in a cache."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._traffic = _traffic(options)
        self._rng = Random(options.seed)
        self._model: str | None = options.model

    def _connect(self) -> Connection:
        return Connection(self._options.url, self._options.api_key, self._options.timeout)

    async def run(self, requests: int, rate: float | None, limits: Limits | None = None) -> Result:
        options = self._options
        with self._connect() as link:
            if options.api != "generate" and not self._model:
                self._model = await link.model()
        # A connection for which no file is left would look like a failure of the fleet.
        concurrency = min(options.concurrency, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES)
        bodies = Bodies(options.api, self._model, options.shared_words, options.scale, self._rng.getrandbits(64))
        warm_up, turns = self._traffic.plan(requests, rate, self._rng)
        if warm_up:
            prompts = [Turn(request._replace(at=0, output_tokens=1), history) for request, history in warm_up]
            warmed = await Sender(self._connect, bodies, min(concurrency, WARM_UP_CLIENTS)).run(prompts, "warm-up")
            if warmed.failed:
                print(f"{warmed.failures:,} failed in the warm-up: {next(iter(warmed.failed))}", file=sys.stderr)
        judge = limits.judge(requests, sum(map(bodies.output_tokens, turns))) if limits else None
        sender = Sender(self._connect, bodies, concurrency, bool(rate), judge)
        return await sender.run(turns, f"{rate:g} requests/s" if rate else None)


def _traffic(options: Namespace) -> Traffic:
    users = 2 * options.concurrency  # With no more users than connections, many would wait for their own last turn.
    match options.workload:
        case "single":
            return Strangers(Chat(options.input_words, options.output_tokens, options.spread).script)
        case "chat":
            return Users(Chat(options.input_words, options.output_tokens, options.spread, options.turns).script, users)
        case "agents":
            return Users(agent_script, users)
    return Trace(part_of(read_trace(Path(options.workload)), slice(None), options.warm_up))


def _run(test: LoadTest, options: Namespace) -> bool:
    result = uvloop.run(test.run(options.requests, options.rate))
    figures = dataclasses.asdict(result) | {"client_limit": result.client_limit([FIRST])}
    print(orjson.dumps(figures).decode() if options.json else text.of_run(result))
    return not result.failed


def _search(test: LoadTest, options: Namespace) -> bool:
    most = {FIRST: options.ttft_ms} | ({BETWEEN: options.itl_ms} if options.itl_ms else {})
    search = Search(Limits(most, options.percentile), options.rate, options.max_rate)
    with suppress(KeyboardInterrupt):  # The steps so far took minutes, and are still worth a report.
        while rate := search.next_rate():
            result = uvloop.run(test.run(max(options.requests, round(rate * options.seconds)), rate, search.limits))
            print(text.of_step(search.add(rate, result), search.limits), file=sys.stderr)
    if not search.steps:
        raise KeyboardInterrupt
    figures = {
        "highest_rate": search.best and search.best.rate,
        "client_limit": search.client_limit,
        "finished": not rate,
        "limits": search.limits,
        "steps": search.steps,
    }
    print(orjson.dumps(figures).decode() if options.json else text.of_search(search, options.seconds), flush=True)
    if options.plot:
        from .plot import plot  # The import waits until here because matplotlib is slow to load.

        plot(search, f"{Path(options.workload).name} on {options.url}, {options.seconds:g} s a rate", options.plot)
    return bool(search.best) and not rate


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    try:
        with tuned():
            is_good = (_search if options.ttft_ms else _run)(LoadTest(options), options)
    except TraceError as error:
        sys.exit(str(error))
    except (RequestFailed, ValueError) as error:
        sys.exit(f"{options.url}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if not is_good:
        sys.exit(1)
