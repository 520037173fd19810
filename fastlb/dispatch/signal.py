"""Waiting for a condition without polling it."""

import asyncio
from collections.abc import Callable


class Signal:
    """Wakes its waiters whenever their conditions may have changed. Firing it costs nothing while nobody waits."""

    def __init__(self) -> None:
        self._event: asyncio.Event | None = None

    def fire(self) -> None:
        event = self._event
        if event is not None:
            self._event = None
            event.set()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self._event is None:
                self._event = asyncio.Event()
            await self._event.wait()
