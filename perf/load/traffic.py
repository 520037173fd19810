"""What a load test sends, and when. This module does no I/O."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from random import Random
from typing import NamedTuple, Protocol

from perf.engine.spec import Request
from perf.replay.workloads import MEAN_PAUSE, Workload, agent_turns, draw, fresh_prompt, overlay, under_way


class Turn(NamedTuple):
    """The request's prompt is the last message. Those before it are the user's and the assistant's by turns."""

    request: Request
    history: tuple[Request, ...] = ()

    def changed(self, at: float, session: int | None = None) -> "Turn":
        return Turn(self.request._replace(at=at, session=session), self.history)


class Plan(NamedTuple):
    """The warm-up fills the caches and is not measured. The times of `turns` count from its end, and are sorted."""

    warm_up: list[Turn]
    turns: list[Turn]


class Traffic(Protocol):
    def plan(self, requests: int, rate: float | None, rng: Random) -> Plan:
        """With no rate, all requests are due at once."""


Script = Callable[[Random, Iterator[int]], Iterator[Turn]]


@dataclass(frozen=True)
class Chat:
    """Each figure is a mean. With one turn, no two prompts have anything in common."""

    input_words: int
    output_tokens: int
    spread: float
    turns: float = 1

    def script(self, rng: Random, ids: Iterator[int]) -> Iterator[Turn]:
        history: tuple[Request, ...] = ()
        while True:
            words, tokens = (max(1, round(draw(rng, n, self.spread))) for n in (self.input_words, self.output_tokens))
            question = fresh_prompt(ids, words, tokens)
            yield Turn(question, history)
            history = () if rng.random() < 1 / self.turns else (*history, question, fresh_prompt(ids, tokens))


def agent_script(rng: Random, ids: Iterator[int]) -> Iterator[Turn]:
    return map(Turn, agent_turns(rng, ids))


@dataclass(frozen=True)
class Strangers:
    """No request waits for another."""

    script: Script

    def plan(self, requests: int, rate: float | None, rng: Random) -> Plan:
        turns = zip(_arrivals(requests, rate, rng), self.script(rng, count()), strict=False)
        return Plan([], [turn.changed(at) for at, turn in turns])


@dataclass(frozen=True)
class Users:
    """A higher rate means more users, and not faster ones, so it also asks more of the caches.

    Each user is in the middle of a conversation, which the warm-up sends. So a short run is like part of a long one.
    """

    script: Script
    without_rate: int  # With no rate to follow from, there are this many users.

    def plan(self, requests: int, rate: float | None, rng: Random) -> Plan:
        users = rng.choices(range(math.ceil(rate * MEAN_PAUSE) if rate else self.without_rate), k=requests)
        ids = count(2**32)  # A script may use lower ids for what all its users share.
        scripts = {user: under_way(self.script(rng, ids), rng) for user in dict.fromkeys(users)}
        warm_up = [next(script) for script in scripts.values()]
        arrivals = zip(_arrivals(requests, rate, rng), users, strict=True)
        return Plan(warm_up, [next(scripts[user]).changed(at, user) for at, user in arrivals])


@dataclass(frozen=True)
class Trace:
    """The start of a trace, with its own bursts, played faster or slower. One that is too short is overlaid."""

    workload: Workload

    def plan(self, requests: int, rate: float | None, rng: Random) -> Plan:
        warm_up, measured = overlay(self.workload, math.ceil(requests / len(self.workload.requests)))
        span = measured[requests - 1].at
        stretch = requests / rate / span if rate and span else 0
        turns = [Turn(request._replace(at=request.at * stretch)) for request in islice(measured, requests)]
        return Plan(list(map(Turn, warm_up)), turns)


def _arrivals(requests: int, rate: float | None, rng: Random) -> Sequence[float]:
    """These are Poisson arrivals whose number is known, so that the mean rate is exact."""
    return sorted(rng.uniform(0, requests / rate) if rate else 0 for _ in range(requests))
