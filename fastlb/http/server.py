"""A listening socket and its connections."""

import asyncio
import ssl
import sys
from collections.abc import Callable
from typing import Any

from .address import bracketed
from .backlog import Backlog
from .client import ClientConnection, HandlerFor
from .limits import Limits

_BACKLOG = 65535  # The kernel lowers this number to net.core.somaxconn.


class Server:
    """Accepts connections, keeps the set of open ones, and ends them at shutdown.

    A connection is in `connections` from the moment it is made until it is lost. The server has no timer: time limits
    are enforced only when its owner calls `sweep`. A draining server still accepts and answers requests, so that
    probes can learn that it is stopping.
    """

    def __init__(
        self,
        handler_for: HandlerFor,
        timeout: float,
        max_body: int,
        max_buffered: int = sys.maxsize,
        on_disconnect: Callable[[], None] | None = None,
    ) -> None:
        self.connections: set[ClientConnection] = set()
        self._handler_for = handler_for
        self._limits = Limits(timeout, max_body, max_buffered)
        self._on_disconnect = on_disconnect
        self._unsent = 0  # The answers held this many unread bytes at the last sweep.
        self._listener: Any = None  # The server types of uvloop and asyncio differ.
        self._backlog: Backlog | None = None

    @property
    def buffered(self) -> int:
        """The bytes of request bodies that are in memory."""
        return self._limits.buffered

    @property
    def draining(self) -> bool:
        return self._limits.draining

    async def listen(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> str:
        """Returns the URL that is served."""
        handshake_secs = self._limits.timeout if tls else None
        self._listener = await asyncio.get_running_loop().create_server(
            self._accepted, host.strip("[]"), port, backlog=_BACKLOG, ssl=tls, ssl_handshake_timeout=handshake_secs
        )
        listeners = [listener.dup() for listener in self._listener.sockets]
        self._backlog = Backlog(listeners, self.new_connection, tls, handshake_secs)
        host, port = self._listener.sockets[0].getsockname()[:2]
        return f"{'https' if tls else 'http'}://{bracketed(host)}:{port}"

    def _accepted(self) -> ClientConnection:
        if self._backlog is not None:
            self._backlog.loop_accepted()
        return self.new_connection()

    def new_connection(self) -> ClientConnection:
        """Make the protocol for one socket that this server is to serve."""
        return ClientConnection(self._limits, self._handler_for, self)

    def connection_opened(self, connection: ClientConnection) -> None:
        self.connections.add(connection)

    def connection_closed(self, connection: ClientConnection) -> None:
        self.connections.discard(connection)
        if self._on_disconnect is not None:
            self._on_disconnect()

    def sweep(self, now: float, patience: float = 0) -> None:
        """A client may read nothing for `patience` seconds, if that is longer than the timeout and memory allows."""
        limits = self._limits
        limits.set_time(now)
        is_tight = self._unsent + limits.buffered > limits.max_buffered
        stall = limits.timeout if is_tight else max(limits.timeout, patience)
        self._unsent = sum([connection.sweep(now, stall) for connection in tuple(self.connections)])

    def drain(self) -> None:
        """From now on, close each connection after its next answer."""
        self._limits.drain()

    async def drained(self) -> None:
        """Return once no connection is busy. The caller may cancel the wait, for example with a timeout."""
        while busy := [connection for connection in self.connections if connection.busy]:
            for connection in busy:
                while connection in self.connections and connection.busy:
                    await connection.progress()

    async def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        if self._backlog is not None:
            await self._backlog.close()
        for connection in tuple(self.connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # Transports close their sockets on the loop's next turn.
