"""A silent connection that a worker's process cannot end without closing."""

import asyncio
from collections.abc import Callable
from typing import cast


class SentinelConnection(asyncio.Protocol):
    """Tells of a worker's death at once. Polling alone would let requests reach a restarted worker's old weights."""

    def __init__(self, lost: Callable[["SentinelConnection"], None]) -> None:
        self._lost = lost
        self._transport: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._lost(self)

    def close(self) -> None:
        if self._transport is not None:
            self._transport.abort()
