"""A listening socket, its connections and the limits that they share."""

import asyncio
import ssl
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any

from .address import bracketed
from .client import ClientConnection, Handler
from .errors import RETRY_AFTER, HttpError
from .request import Head

_BACKLOG = 65535  # the kernel lowers it to net.core.somaxconn


class Server:
    def __init__(
        self,
        handler_for: Callable[[Head, ClientConnection], Handler],
        timeout: float,
        max_body: int,
        max_buffered: int = sys.maxsize,
    ) -> None:
        self.handler_for = handler_for
        self.timeout = timeout
        self.max_body = min(max_body, max_buffered)
        self.max_buffered = max_buffered
        self.buffered = 0
        self.connections: set[ClientConnection] = set()
        self.draining = False
        self.on_disconnect: Callable[[], None] | None = None
        self.loop = asyncio.get_running_loop()
        self.now = monotonic()  # as of the last sweep
        self._listener: Any = None  # uvloop's server differs from asyncio's in its types

    async def listen(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> str:
        """Returns the URL that is served."""
        host = host.strip("[]")
        self._listener = await self.loop.create_server(
            lambda: ClientConnection(self),
            host,
            port,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=self.timeout if tls else None,
        )
        host, port = self._listener.sockets[0].getsockname()[:2]
        return f"{'https' if tls else 'http'}://{bracketed(host)}:{port}"

    def check_size(self, size: int) -> None:
        if size > self.max_body:
            flag = "--max-buffered-bytes" if self.max_body == self.max_buffered else "--max-payload-size"
            raise HttpError(413, f"The request body is over the limit of {self.max_body} bytes ({flag}).")

    def out_of_buffer(self) -> HttpError:
        message = f"The router already holds {self.max_buffered} bytes of request bodies (--max-buffered-bytes)."
        return HttpError(429, message, RETRY_AFTER)

    def sweep(self, now: float) -> None:
        self.now = now
        for connection in tuple(self.connections):
            connection.sweep(now)

    async def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        for connection in tuple(self.connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # transports close their sockets on the next turn
