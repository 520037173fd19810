"""A silent connection that a worker's process cannot end without closing.

Health checks alone would miss a restart between two probes, and with it a return to old weights.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import cast

# A machine that loses power closes nothing. Keep-alive probes find that out within about 15 s.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 3}


class Tripwire(asyncio.Protocol):
    def __init__(self, tripped: Callable[["Tripwire"], None]) -> None:
        self._tripped = tripped
        self._transport: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        with suppress(OSError, AttributeError):  # not TCP, or not Linux
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEP_ALIVE.items():
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def connection_lost(self, error: Exception | None) -> None:
        self._tripped(self)

    def close(self) -> None:
        if self._transport is not None:
            self._transport.abort()
