"""A time limit on a peer that does not count the router's own absence against it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

ABSENT_SECS = 1.0  # A timer that fires this late shows that the process was stopped, or was starved of CPU.


@asynccontextmanager
async def deadline(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`. But after an absence the time starts anew, since the answer may be waiting to be read."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def expire(due: float) -> None:
        nonlocal timer
        if loop.time() - due < ABSENT_SECS:
            limit.reschedule(due)
        else:
            timer = loop.call_later(seconds, expire, loop.time() + seconds)

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(seconds, expire, loop.time() + seconds)
        try:
            yield
        finally:
            timer.cancel()
