"""What a replay plays: part of a trace, generated agent sessions, or the burst of an RL step."""

from collections.abc import Iterator
from itertools import count, islice
from random import Random
from typing import NamedTuple, TypeVar

from perf.engine.pool import Pool
from perf.engine.spec import BLOCK_TOKENS, Request, Spec

from .trace import TraceError

SYSTEM_BLOCKS = 24
MAX_CONTEXT = 200_000
REWRITE_SHARE = 0.04
MEAN_PAUSE = 24  # This many seconds pass between two turns of a user, before times are scaled to a load.
# These are round guesses for a model of 32B on four H100s.
AGENT_ENGINE = Spec(
    cache_tokens=900_000, decode_tokens=900_000, step_seconds=0.002, output_token_seconds=0.008, context_seconds=2.5e-8
)

T = TypeVar("T")


class Workload(NamedTuple):
    """The warm-up fills the caches and is not measured. The times of `requests` count from its end, and are sorted."""

    warm_up: list[Request]
    requests: list[Request]


def part_of(trace: list[Request], part: slice, warm_up: int) -> Workload:
    """Take a part of a trace. Its first `warm_up` requests become the warm-up."""
    chosen = trace[part]
    measured = chosen[warm_up:]
    if not measured or measured[0].at == measured[-1].at:
        raise TraceError(f"of the trace's {len(trace):,} requests, those left to measure span no time")
    return Workload(chosen[:warm_up], [request._replace(at=request.at - measured[0].at) for request in measured])


def agent_sessions(users: int, turns: int, seed: int = 0) -> Workload:
    """Generate the traffic of users who each run one coding agent's session after another.

    A user's first turn is in the middle of a session, and is part of the warm-up.
    """
    rng, ids = Random(seed), count(SYSTEM_BLOCKS)
    warm_up, requests = [], []
    for user in range(users):
        script = under_way(agent_turns(rng, ids), rng)
        warm_up.append(next(script))
        at = rng.uniform(0, MEAN_PAUSE)
        while at < turns * MEAN_PAUSE:
            requests.append(next(script)._replace(at=at, session=user))
            at += rng.gammavariate(2, MEAN_PAUSE / 2)
    return Workload(warm_up, sorted(requests, key=lambda request: request.at))


def under_way(turns: Iterator[T], rng: Random) -> Iterator[T]:
    """Skip to some point in a user's endless turns."""
    return islice(turns, rng.randrange(100), None)


def draw(rng: Random, mean: float, spread: float) -> float:
    return mean * rng.lognormvariate(-spread * spread / 2, spread)


def fresh_prompt(ids: Iterator[int], tokens: int, output_tokens: int = 1) -> Request:
    """Make a prompt that shares no block with another."""
    return Request(0, tokens, tuple(islice(ids, -(-tokens // BLOCK_TOKENS))), output_tokens)


def agent_turns(rng: Random, ids: Iterator[int]) -> Iterator[Request]:
    """All sessions share one system prompt. Most turns add under 1,000 tokens, and a few rewrite the history."""
    while True:
        tokens, blocks = SYSTEM_BLOCKS * BLOCK_TOKENS + rng.randint(2000, 30_000), list(range(SYSTEM_BLOCKS))
        for _ in range(rng.randint(5, 120)):
            blocks += islice(ids, tokens // BLOCK_TOKENS - len(blocks))
            short_block = [next(ids)] if tokens % BLOCK_TOKENS else []
            yield Request(0, tokens, (*blocks, *short_block), rng.randint(50, 750))
            tokens += 1 + int(rng.lognormvariate(6.7, 1.3))
            if rng.random() < REWRITE_SHARE:
                del blocks[rng.randint(SYSTEM_BLOCKS, len(blocks)) :]
            if tokens > MAX_CONTEXT:
                break


def rollout(
    agents: int,
    turns: tuple[int, int] = (10, 60),
    first_tokens: int = 4000,
    output_tokens: int = 300,
    tool_secs: float = 3,
    group: int = 1,
    seed: int = 0,
) -> Workload:
    """Generate agents that all start at once. Each turn repeats the last one, with its answer and a tool's result.

    The agents of a group share their first prompt. Sizes and times are means.
    """
    rng, ids, requests = Random(seed), count(), []
    for agent in range(agents):
        if agent % group == 0:
            first = fresh_prompt(ids, 1 + int(draw(rng, first_tokens, 0.4)))
        tokens, blocks, pause = first.tokens, list(first.blocks), None
        for _ in range(rng.randint(*turns)):
            output = 1 + int(draw(rng, output_tokens, 0.8))
            requests.append(Request(agent / 10_000, tokens, tuple(blocks), output, agent, pause=pause))
            # The text of a short last block is the start of the whole one's, as the engine's tokens would be.
            tokens, pause = tokens + output + int(draw(rng, 900, 1.1)), draw(rng, tool_secs, 1.2)
            blocks += islice(ids, -(-tokens // BLOCK_TOKENS) - len(blocks))
    return Workload([], requests)


def rl_burst(prompts: int, samples: int, mean_tokens: int, seed: int = 0) -> Workload:
    """Generate one RL step: unrelated prompts, each sent once for each of its samples, at 10,000 requests a second.

    The warm-up stands for the step before, from which a router may have learned how fast the workers are.
    """
    rng, ids = Random(seed), count()

    def prompt(mean: int) -> Request:
        return fresh_prompt(ids, 1 + int(draw(rng, mean, 0.5)), 200)

    warm_up = [prompt(30_000) for _ in range(20)]
    requests = [request for _ in range(prompts) for request in [prompt(mean_tokens)] * samples]
    return Workload(warm_up, [request._replace(at=number / 10_000) for number, request in enumerate(requests)])


def overlay(workload: Workload, copies: int) -> Workload:
    """Make traffic for a fleet `copies` times as large, from copies of the workload that are shifted round in time.

    The copies share only the prefix that every request has.
    """
    warm_up, requests = workload
    span = requests[-1].at
    common = set(requests[0].blocks).intersection(*(request.blocks for request in requests))

    def copied(request: Request, copy: int) -> Request:
        return request._replace(
            at=(request.at + span * copy / copies) % span if copy else request.at,
            blocks=tuple(block * copies + (0 if block in common else copy) for block in request.blocks),
            session=None if request.session is None else f"{request.session}/{copy}",
        )

    shifted = (copied(request, copy) for copy in range(copies) for request in requests)
    return Workload(
        [copied(request, copy) for request in warm_up for copy in range(copies)],
        sorted(shifted, key=lambda request: request.at),
    )


def at_load(workload: Workload, load: float, workers: int, spec: Spec) -> Workload:
    """Scale the times so that a fleet with one pooled cache and full steps would be busy for the share `load`."""
    warm_up, requests = workload
    pooled = Pool(workers * spec.cache_tokens)
    _least_seconds(warm_up, spec, pooled)
    scale = _least_seconds(requests, spec, pooled) / (workers * load * requests[-1].at)
    return Workload(warm_up, [request._replace(at=request.at * scale) for request in requests])


def _least_seconds(requests: list[Request], spec: Spec, cache: Pool) -> float:
    """Return how long one worker with `cache` would be busy with these requests, if every step were full."""
    seconds = 0.0
    for request in requests:
        cached = cache.match(request)
        cache.insert(request)
        seconds += spec.compute_seconds(cached, request.tokens)
        seconds += spec.step_seconds * (request.tokens - cached) / spec.chunk_tokens
    return seconds
