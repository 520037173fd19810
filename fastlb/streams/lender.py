"""All stream processes of a router, and which streams go to them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import islice
from time import monotonic, thread_time

from . import sizing
from .loan import Stream, ends_of
from .process import StreamProcess

log = logging.getLogger("fastlb.streams")

_LOAD_SECS = 1.0  # Load is measured over this time.
_UNUSED_SECS = 60.0  # Under `auto`, processes that have not been wanted for this long are stopped.
_STUCK_SECS = 10.0  # A process that has sent no report for this long is killed.
_RETRY_SECS = 10.0  # After a process has failed to start, the next try waits this long.
_WAIT_SECS = 5.0  # The router's start and stop wait at most this long for the processes.
_LONGEST_STEP = 0.5  # A longer time between sweeps means that the router was not listening.
_MOST_LENT = 1024  # A sweep lends at most this many streams, so that it does not hold the loop.
_MOST_MOVED = 128  # A sweep takes at most this many streams from a process that has more than its share.


class Lender:
    """Keeps as many stream processes as are wanted, and lends each stream to the one that has the fewest.

    A sweep lends the streams that the sweep before it also found piped, so a short stream never pays for a loan, and a
    stream that keeps coming back is lent only twice a second. With a fixed number of processes, a stream is also lent
    as soon as it is offered. While no process is wanted, a sweep reads a clock and looks at no stream.
    """

    def __init__(self, count: int | str, streams: Collection[Stream]) -> None:
        """`count` is a number or "auto". `streams` is a live view of the running requests."""
        self.processes: list[StreamProcess] = []
        self._is_fixed = isinstance(count, int)
        self._most = count if isinstance(count, int) else sizing.spare_cores()
        self._wanted = self._most if self._is_fixed else 0
        self._streams = streams
        self._seen: set[Stream] = set()
        self._changed = asyncio.Event()
        self._swept_at = self._measured_at = self._wanted_at = self._retry_at = monotonic()
        self._own_cpu_secs, self._their_cpu_secs = thread_time(), 0.0

    @property
    def ready(self) -> list[StreamProcess]:
        return [process for process in self.processes if process.is_ready and not process.is_dead]

    @property
    def lent(self) -> int:
        return sum(len(process.loans) for process in self.processes)

    async def start(self) -> None:
        self._start_missing(monotonic())
        await self._until(lambda: all(process.is_ready or process.is_dead for process in self.processes))

    async def close(self) -> None:
        """Take every stream back, and stop the processes."""
        self._wanted = self._most = 0
        try:
            for process in self.processes:
                process.recall(len(process.loans))
            await self._until(lambda: not self.lent)
        finally:
            while self.processes:
                self.processes.pop().reap()
        await asyncio.sleep(0)  # The last loans end on the loop's next turn.

    async def _until(self, condition: Callable[[], bool]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_SECS):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()

    # Streams

    def offer(self, stream: Stream) -> None:
        # What was just written to the client may be sent only at the end of this turn.
        asyncio.get_running_loop().call_soon(self._lend, (stream,))

    def _lend(self, streams: Iterable[Stream]) -> None:
        takers = self.ready if self._wanted else []
        for stream in streams:
            if takers and (ends := ends_of(stream)) is not None:
                taker = min(takers, key=_loans)
                if not taker.borrow(stream, *ends):
                    takers.remove(taker)

    def _lendable(self) -> set[Stream]:
        # A difference of sets reads none of the streams that are lent, which are most of them.
        unlent = set(self._streams).difference(*(process.streams for process in self.processes))
        return {stream for stream in unlent if ends_of(stream) is not None}

    def _even_out(self) -> None:
        """A new process would otherwise wait for new streams, while the old ones stay overloaded."""
        if ready := self.ready:
            share = self.lent // len(ready)
            for process in ready:
                if len(process.loans) > share + share // 4 + 8:
                    process.recall(min(len(process.loans) - share, _MOST_MOVED))

    # Processes

    def sweep(self, now: float) -> None:
        if not self._most:
            return
        step, self._swept_at = min(now - self._swept_at, _LONGEST_STEP), now
        for process in tuple(self.processes):
            self._look_after(process, now, step)
        if not self._is_fixed and now - self._measured_at >= _LOAD_SECS:
            self._follow_load(now)
        self._start_missing(now)
        earlier, self._seen = self._seen, self._lendable() if self._wanted else set()
        if self._wanted:
            self._lend(islice(earlier & self._seen, _MOST_LENT))
            self._even_out()

    def _look_after(self, process: StreamProcess, now: float, step: float) -> None:
        child = process.child
        if process.is_dead and child.poll() is not None:
            log.error("Stream process %d ended with status %d, and will be replaced", child.pid, child.returncode)
            self._remove(process)
            if not process.is_ready:
                self._retry_at = now + _RETRY_SECS
        elif process.silence_after(step) > _STUCK_SECS:
            log.error("Stream process %d has said nothing for %g s, and is killed", child.pid, _STUCK_SECS)
            child.kill()
        elif not (self._wanted or process.loans) and now - self._wanted_at > _UNUSED_SECS:
            self._remove(process)

    def _remove(self, process: StreamProcess) -> None:
        process.reap()
        self.processes.remove(process)
        self._their_cpu_secs -= process.cpu_secs

    def _follow_load(self, now: float) -> None:
        seconds, own, theirs = now - self._measured_at, thread_time(), sum(each.cpu_secs for each in self.processes)
        own_load, their_load = (own - self._own_cpu_secs) / seconds, (theirs - self._their_cpu_secs) / seconds
        self._measured_at, self._own_cpu_secs, self._their_cpu_secs = now, own, theirs
        wanted = sizing.wanted(len(self.processes), own_load, their_load, lambda: len(self._lendable()))
        self._wanted = min(wanted, self._most)
        if self._wanted:
            self._wanted_at = now

    def _start_missing(self, now: float) -> None:
        while len(self.processes) < self._wanted and now >= self._retry_at:
            try:
                self.processes.append(StreamProcess(self._changed.set))
            except OSError as error:
                log.error("Cannot start a stream process: %s", error)
                self._retry_at = now + _RETRY_SECS
            else:
                log.info("Started stream process %d", self.processes[-1].child.pid)


def _loans(process: StreamProcess) -> int:
    return len(process.loans)
