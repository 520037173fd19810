"""Sends a plan's requests when they are due, and times their answers."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count
from typing import NoReturn

from tqdm import tqdm

from perf.streaming import Connection, RequestFailed

from .bodies import PATHS, Bodies
from .result import Result, Tally
from .search import Judge
from .traffic import Turn

_TICK_SECONDS = 0.02


class Sender:
    """A sender makes one run. As in a replay, a session's turn waits for the first token of the turn before it.

    In a paced run a request's time counts from when it was due, so nothing that holds the sender up can hide a wait.
    """

    def __init__(
        self,
        connect: Callable[[], Connection],
        bodies: Bodies,
        concurrency: int,
        is_paced: bool = False,
        judge: Judge | None = None,
    ) -> None:
        self._connect, self._bodies, self._is_paced, self._judge = connect, bodies, is_paced, judge
        self._slots = asyncio.Semaphore(concurrency)
        self._idle: list[Connection] = []
        self._stack = ExitStack()
        self._tally = Tally()
        self._answered: dict[int | str, asyncio.Future[float]] = {}  # Each session's latest turn has a first token.
        self._stopped: asyncio.Future[None] = asyncio.Future()

    async def run(self, turns: Sequence[Turn], title: str | None = None) -> Result:
        with self._stack, tqdm(desc=title, total=len(turns), unit="request", disable=None, leave=False) as progress:
            began, cpu = time.perf_counter(), time.process_time()
            async with asyncio.TaskGroup() as background:
                watch = background.create_task(self._watch_lag(began))
                async with asyncio.TaskGroup() as requests:
                    for turn in turns:
                        if (due := await self._take_slot(began + turn.request.at)) is None:
                            break
                        task = requests.create_task(self._send(turn, due))
                        task.add_done_callback(lambda _: self._show(progress))
                watch.cancel()
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        return Result.of(self._tally, seconds, cpu)

    async def _take_slot(self, due: float) -> float | None:
        """Return the moment from which the request's time counts, or None if the run has been stopped."""
        if (delay := due - time.perf_counter()) > 0:
            await asyncio.wait([self._stopped], timeout=delay)
        self._tally.waited += self._is_paced and self._slots.locked()
        await self._slots.acquire()
        now = time.perf_counter()
        return None if self._stopped.done() else min(due, now) if self._is_paced else now

    async def _send(self, turn: Turn, due: float) -> None:
        answered: asyncio.Future[float] = asyncio.Future()

        def on_output() -> None:
            if not answered.done():
                answered.set_result(time.perf_counter())

        if (session := turn.request.session) is not None:
            before, self._answered[session] = self._answered.get(session), answered
            due = max(due, await before) if before else due
        link = self._idle.pop() if self._idle else self._stack.enter_context(self._connect())
        stream = None
        try:
            stream = await link.stream(PATHS[self._bodies.api], self._bodies.of(turn), due, on_output)
            self._tally.streams.append(stream)
        except RequestFailed as error:
            self._tally.failures[str(error)] += 1
        on_output()
        if self._judge and self._judge(stream) and not self._stopped.done():
            self._stopped.set_result(None)
        self._idle.append(link)
        self._slots.release()

    def _show(self, progress: "tqdm[NoReturn]") -> None:
        if self._tally.failures:
            progress.set_postfix(failed=self._tally.failures.total(), refresh=False)
        progress.update()

    async def _watch_lag(self, began: float) -> None:
        """Each tick that a stall covers is counted, so a stall weighs as much as it lasts."""
        for due in count(began, _TICK_SECONDS):
            if (delay := due - time.perf_counter()) > 0:
                await asyncio.sleep(delay)
            self._tally.lags.append(max(0, time.perf_counter() - due))
