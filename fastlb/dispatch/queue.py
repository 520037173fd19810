"""Where requests wait, and in which order they go. This module decides nothing else."""

import asyncio
from collections.abc import Callable, Collection
from heapq import heappop, heappush, heapreplace
from time import monotonic
from typing import Final, Generic, Literal, TypeVar

from ..classes import BULK, CLASSES, DEFAULT_CLASS
from ..policies import Prompt
from ..policies.cache_aware.account import Account
from ..policies.cache_aware.job import Job
from ..telemetry.counters import Wait as Wait
from .caches import Cache, Conversation
from .gauges import Group
from .shares import Share

FOR_WORKERS: Final = ("turn", "memory", "capacity")  # Without the router, these would be waits in an engine.
# A line has all who wait for the same thing. The line "turn" waits for any prefill worker. An account's line waits for
# that prefill worker alone, and a job's line for the reply to that job. Those two also count as the wait "turn".
# Likewise, "memory" and "prefill memory" wait for room in any cache of their role, and a cache's line for room there.
# A group's line waits for capacity on any endpoint of that group.
Line = Wait | Literal["prefill memory"] | Account | Job | Cache | Group
Key = tuple[int, float, int]
Order = tuple[int, float, Key]

STARVED: Final = -1  # This rank goes before all others.
USUAL_RANK: Final = 2 * DEFAULT_CLASS + 1
RANKS: Final = 2 * len(CLASSES)
# A job is overtaken only by those that arrive before each worker has done this many times its work.
_PATIENCE: Final = 4
# Bulk requests are starved once they have waited this long, while under one in this many of those that run is bulk.
_STARVED_SECS = 10.0
_BULK_FLOOR: Final = 16


class Waiter:
    """What can wait: a request before its admission, and each of its tickets after that."""

    def __init__(self, share: Share) -> None:
        self.share: Final = share
        # Each class has two ranks. The first is for a tenant that asks for little while others of its class wait.
        self.rank = 2 * share.class_ + 1
        self.urgency = 0  # This is its `priority`, as the engines order that. It counts only for admission.
        self.job: Job | None = None  # The job and the prompt are set only during the wait "turn".
        self.prompt: Prompt | None = None
        self.conversation: Conversation | None = None

    def note_job(self, job: Job | None, prompt: Prompt | None) -> None:
        self.job, self.prompt = job, prompt

    def give_rank(self, rank: int) -> None:
        self.rank = rank

    def on_wait(self, wait: Wait) -> None:
        """It has begun to wait for this, or has changed from another wait."""


def order(waiter: Waiter, key: Key) -> Order:
    """The order of every line, lowest first: by class, then by the tenant's work so far, and then by the key."""
    return waiter.rank, waiter.share.served, key


def key_of(waiter: Waiter, serial: int) -> Key:
    """Waiters of one tenant and class go by arrival, unless a rule for their wait comes first."""
    job, conversation = waiter.job, waiter.conversation
    if job is not None:  # For prefill, the engine's priority comes first, and then the shortest work.
        return job.urgency, job.arrival + _PATIENCE * job.work, serial
    if conversation is not None:  # For memory, the longest conversation goes first, since it is nearest its end.
        return 0, -float(conversation.tokens), serial
    return waiter.urgency, 0.0, serial


W = TypeVar("W", bound=Waiter)


def wait_of(line: Line) -> Wait:
    if isinstance(line, str):
        return "memory" if line == "prefill memory" else line
    return "memory" if isinstance(line, Cache) else "capacity" if isinstance(line, Group) else "turn"


class Place:
    """One waiter's place in a line."""

    def __init__(self, line: Line) -> None:
        self.line = line
        self.key: Key = (0, 0.0, 0)
        self.wait = wait_of(line)
        self.since = monotonic()
        self._timer: asyncio.TimerHandle | None = None

    def give_key(self, key: Key) -> None:
        self.key = key

    def set_timer(self, timer: asyncio.TimerHandle | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = timer


class _Lanes:
    """One line. The waiters of one rank and share have a lane, which is a heap of their keys.

    The order of the lanes changes as their shares are served, so each is sorted anew when it comes to the top.
    """

    def __init__(self) -> None:
        self.lanes: dict[tuple[int, Share], list[Key]] = {}
        self._heap: list[tuple[int, float, int, Share, list[Key]]] = []
        self._entries = 0

    def add(self, waiter: Waiter, key: Key) -> None:
        name = waiter.rank, waiter.share
        if (lane := self.lanes.get(name)) is None:
            lane = self.lanes[name] = []
            self._entries += 1
            heappush(self._heap, (waiter.rank, waiter.share.served, self._entries, waiter.share, lane))
        heappush(lane, key)

    def first(self) -> Order:
        while True:
            rank, served, entry, share, lane = self._heap[0]
            if not lane:
                heappop(self._heap)
            elif served != share.served:
                heapreplace(self._heap, (rank, share.served, entry, share, lane))
            else:
                return rank, served, lane[0]


class Queue(Generic[W]):
    """Has each waiter once, in one line. Its owner takes a waiter out, also after it has heard `expired`."""

    def __init__(self, expired: Callable[[W, Wait], None]) -> None:
        self.places: dict[W, Place] = {}
        self.of_class = [0] * len(CLASSES)  # These count the waiters.
        self.of_rank = [0] * (RANKS + 1)  # The last is that of STARVED.
        self._of_share: dict[Share, int] = {}
        self._of_wait: dict[Wait, int] = {}
        # Each waiter is found here by the serial number at the end of its key. A key that has left stays in its lane
        # until it is on top.
        self._waiters: dict[int, W] = {}
        self._lines: dict[Line, _Lanes] = {}
        self._expired = expired
        self._serial = 0

    def put(self, waiter: W, line: Line, seconds: float | None = None) -> None:
        """A waiter that is in this line already keeps its place and its deadline."""
        earlier = self.places.get(waiter)
        if earlier is not None and earlier.line == line:
            return
        self.remove(waiter)
        place = self.places[waiter] = Place(line)
        self._link(waiter, place)
        if seconds is not None:
            self.expire_after(waiter, seconds)
        if earlier is None or earlier.wait != place.wait:
            waiter.on_wait(place.wait)

    def expire_after(self, waiter: W, seconds: float) -> None:
        place = self.places[waiter]
        place.set_timer(asyncio.get_running_loop().call_later(seconds, self._expired, waiter, place.wait))

    def remove(self, waiter: W) -> None:
        if self.places and (place := self.places.pop(waiter, None)) is not None:
            place.set_timer(None)
            self._unlink(waiter, place)

    def _link(self, waiter: W, place: Place) -> None:
        self._serial += 1
        place.give_key(key_of(waiter, self._serial))
        self._waiters[self._serial] = waiter
        if (lanes := self._lines.get(place.line)) is None:
            lanes = self._lines[place.line] = _Lanes()
        lanes.add(waiter, place.key)
        self._count(waiter, place, 1)

    def _unlink(self, waiter: W, place: Place) -> None:
        del self._waiters[place.key[-1]]
        lanes, name = self._lines[place.line].lanes, (waiter.rank, waiter.share)
        lane = lanes[name]
        while lane and lane[0][-1] not in self._waiters:
            heappop(lane)
        if not lane:
            del lanes[name]
        if not lanes:
            del self._lines[place.line]
        self._count(waiter, place, -1)

    def _count(self, waiter: W, place: Place, step: int) -> None:
        share = waiter.share
        self.of_class[share.class_] += step
        self.of_rank[waiter.rank] += step
        self._of_wait[place.wait] = self.count(place.wait) + step
        if left := self.count_of(share) + step:
            self._of_share[share] = left
        else:
            del self._of_share[share]

    def count(self, wait: Wait) -> int:
        return self._of_wait.get(wait, 0)

    def count_of(self, share: Share) -> int:
        return self._of_share.get(share, 0)

    def has(self, line: Line) -> bool:
        return line in self._lines

    def first(self, lines: list[Line]) -> W | None:
        """The waiter that goes before all others in these lines."""
        firsts = [self._lines[line].first() for line in lines if line in self._lines]
        return self._waiters[min(firsts)[2][-1]] if firsts else None

    def in_line(self, line: Line) -> list[W]:
        """All waiters of one line, in their order."""
        lanes = self._lines[line].lanes.values() if line in self._lines else ()
        waiters = [self._waiters[key[-1]] for lane in lanes for key in lane if key[-1] in self._waiters]
        return sorted(waiters, key=lambda waiter: order(waiter, self.places[waiter].key))

    def promote_starved(self, running: Collection[W], now: float) -> None:
        """Give the first rank to some bulk waiters, the oldest first, if higher classes leave them too little."""
        if not self.of_class[BULK]:
            return
        have = sum([waiter.share.class_ == BULK for waiter in running]) + self.of_rank[STARVED]
        wanted = max(len(running) // _BULK_FLOOR, 1) - have
        starved: list[W] = []
        for waiter, place in self.places.items():
            # They go a few at a time, since each may make a higher class wait in an engine.
            if 8 * len(starved) >= wanted or now - place.since < _STARVED_SECS:
                break
            if waiter.share.class_ == BULK and waiter.rank != STARVED:
                starved.append(waiter)
        for waiter in starved:
            self._unlink(waiter, self.places[waiter])
            waiter.give_rank(STARVED)
            self._link(waiter, self.places[waiter])
