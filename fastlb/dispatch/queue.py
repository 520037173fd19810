"""Where requests wait, and in which order they go. This module decides nothing else."""

import asyncio
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Final, Generic, Literal, TypeVar

from ..policies import Prompt
from ..policies.cache_aware.account import Account
from ..policies.cache_aware.job import Job
from .caches import Cache, Conversation

Wait = Literal[
    "queue",  # The request waits for admission.
    "hold",  # The gate is closed, or the workers that the ticket needs are expected back.
    "turn",  # The prefill workers are busy, or one of them is computing the same prefix for another request.
    "memory",  # The workers thrash, and no cache has room for another conversation.
    "backoff",  # The ticket's last attempt has failed.
]
# A line has all who wait for the same thing. The line "turn" waits for any prefill worker. An account's line waits for
# that prefill worker alone, and a job's line for the reply to that job. Those two also count as the wait "turn".
# Likewise, "memory" and "prefill memory" wait for room in any cache of their role, and a cache's line for room there.
Line = Wait | Literal["prefill memory"] | Account | Job | Cache
Key = tuple[int, float, int]

# A job is overtaken only by those that arrive before each worker has done this many times its work.
_PATIENCE: Final = 4


class Waiter:
    """What can wait: a request before its admission, and each of its tickets after that."""

    def __init__(self) -> None:
        self.job: Job | None = None  # The job and the prompt are set only during the wait "turn".
        self.prompt: Prompt | None = None
        self.conversation: Conversation | None = None

    def note_job(self, job: Job | None, prompt: Prompt | None) -> None:
        self.job, self.prompt = job, prompt

    def on_wait(self, wait: Wait) -> None:
        """It has begun to wait for this, or has changed from another wait."""


def order(waiter: Waiter, serial: int) -> Key:
    """The order of every line, lowest first: by arrival, unless a rule for the waiter's wait comes first."""
    job, conversation = waiter.job, waiter.conversation
    if job is not None:  # For prefill, the engine's priority comes first, and then the shortest work.
        return job.urgency, job.arrival + _PATIENCE * job.work, serial
    if conversation is not None:  # For memory, the longest conversation goes first, since it is nearest its end.
        return 0, -float(conversation.tokens), serial
    return 0, 0.0, serial


W = TypeVar("W", bound=Waiter)


def wait_of(line: Line) -> Wait:
    if isinstance(line, str):
        return "memory" if line == "prefill memory" else line
    return "memory" if isinstance(line, Cache) else "turn"


class Place:
    """One waiter's place in a line."""

    def __init__(self, line: Line, key: Key) -> None:
        self.line, self.key = line, key
        self.wait = wait_of(line)
        self._timer: asyncio.TimerHandle | None = None

    def set_timer(self, timer: asyncio.TimerHandle | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = timer


class Queue(Generic[W]):
    """Has each waiter once, in one line. Its owner takes a waiter out, also after it has heard `expired`."""

    def __init__(self, expired: Callable[[W, Wait], None]) -> None:
        self.places: dict[W, Place] = {}
        self._waiters: dict[int, W] = {}  # Each waiter is found here by the serial number at the end of its key.
        self._lines: dict[Line, list[Key]] = {}  # Each line is a heap. A key that has left stays until it is on top.
        self._expired = expired
        self._serial = 0

    def put(self, waiter: W, line: Line, seconds: float | None = None) -> None:
        """A waiter that is in this line already keeps its place and its deadline."""
        earlier = self.places.get(waiter)
        if earlier is not None and earlier.line == line:
            return
        self.remove(waiter)
        self._serial += 1
        place = self.places[waiter] = Place(line, order(waiter, self._serial))
        self._waiters[self._serial] = waiter
        heappush(self._lines.setdefault(line, []), place.key)
        if seconds is not None:
            self.expire_after(waiter, seconds)
        if earlier is None or earlier.wait != place.wait:
            waiter.on_wait(place.wait)

    def expire_after(self, waiter: W, seconds: float) -> None:
        place = self.places[waiter]
        place.set_timer(asyncio.get_running_loop().call_later(seconds, self._expired, waiter, place.wait))

    def remove(self, waiter: W) -> None:
        if not self.places or (place := self.places.pop(waiter, None)) is None:
            return
        place.set_timer(None)
        del self._waiters[place.key[-1]]
        heap = self._lines[place.line]
        while heap and heap[0][-1] not in self._waiters:
            heappop(heap)
        if not heap:
            del self._lines[place.line]

    def has(self, line: Line) -> bool:
        return line in self._lines

    def first(self, lines: list[Line]) -> W | None:
        """The waiter that goes before all others in these lines."""
        keys = [self._lines[line][0] for line in lines if line in self._lines]
        return self._waiters[min(keys)[-1]] if keys else None

    def in_line(self, line: Line) -> list[W]:
        """All waiters of one line, in their order."""
        return [self._waiters[key[-1]] for key in sorted(self._lines.get(line, ())) if key[-1] in self._waiters]

    def waiting_for(self, wait: Wait) -> list[W]:
        return [waiter for waiter, place in self.places.items() if place.wait == wait]
