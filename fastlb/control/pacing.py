"""Long work in a task, done so that streams go on meanwhile."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from time import monotonic
from typing import TypeVar

from ..fleet.worker import Worker
from ..http.fetch import Reply
from ..relay.pump import SLICE_SECS
from .fanout import Outcome, outcome_of

T = TypeVar("T")

_CALLS_PER_TURN = 16


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Yield the items, and give the loop a turn whenever the work on them has used up a slice of time."""
    deadline = monotonic() + SLICE_SECS
    for item in items:
        yield item
        if monotonic() > deadline:
            await asyncio.sleep(0)
            deadline = monotonic() + SLICE_SECS


async def survey(workers: Iterable[Worker], call: Callable[[Worker], Awaitable[Reply]]) -> list[Outcome]:
    """Fan out a call that only reads. The calls start a few in each turn of the loop, and then run together."""
    calls: list[asyncio.Task[Outcome]] = []
    async with asyncio.TaskGroup() as group:
        for worker in list(workers):
            calls.append(group.create_task(outcome_of(worker, call(worker))))
            if len(calls) % _CALLS_PER_TURN == 0:
                await asyncio.sleep(0)
    return [each.result() for each in calls]
