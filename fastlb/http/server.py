"""A listening socket and its connections."""

import asyncio
import logging
import ssl
import sys
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Final

from .client import ClientConnection, HandlerFor, Owner
from .limits import Limits
from .outbox import Outbox, running_outbox
from .port import Port

log: Final = logging.getLogger("fastlb.http")


class Server(Owner):
    """Accepts connections, keeps the set of open ones, and ends them at shutdown.

    A connection is in `connections` from the moment it is made until it is lost. The server has no timer: time limits
    are enforced only when its owner calls `sweep`. A server that has stopped accepts nothing, but still answers the
    requests on its open connections, and tells each client not to send another.
    """

    def __init__(
        self,
        handler_for: HandlerFor,
        timeout: float,
        max_body: int,
        max_buffered: int = sys.maxsize,
        on_disconnect: Callable[[], None] | None = None,
        outbox: Outbox | None = None,
    ) -> None:
        self.connections: set[ClientConnection] = set()
        self._handler_for = handler_for
        self._limits = Limits(timeout, max_body, max_buffered)
        self._outbox = outbox or running_outbox()
        self._on_disconnect = on_disconnect
        self._unsent = 0  # The answers held this many unread bytes at the last sweep.
        self._port: Port | None = None
        self._warned: set[str] = set()

    @property
    def buffered(self) -> int:
        """The bytes of request bodies that are in memory."""
        return self._limits.buffered

    @property
    def draining(self) -> bool:
        return self._limits.draining

    async def bind(self, host: str, port: int, tls: ssl.SSLContext | None = None, shared: bool = False) -> str:
        """Take the port, on which other routers may listen too if it is `shared`. Returns its URL. Raises OSError."""
        self._port = Port(self.new_connection, tls, self._limits.timeout, shared)
        await self._port.bind(host, port)
        return self._port.url

    async def listen(self) -> None:
        """Raises OSError."""
        assert self._port is not None
        await self._port.start()

    def new_connection(self) -> ClientConnection:
        """Make the protocol for one socket that this server is to serve."""
        return ClientConnection(self._limits, self._outbox, self._handler_for, self)

    def connection_opened(self, connection: ClientConnection) -> None:
        self.connections.add(connection)

    def connection_closed(self, connection: ClientConnection) -> None:
        self.connections.discard(connection)
        if self._on_disconnect is not None:
            self._on_disconnect()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def sweep(self, now: float, patience: float = 0, hurried: Container[ClientConnection] = ()) -> None:
        """A client may read nothing for `patience` seconds, if memory allows and it is not `hurried`."""
        limits = self._limits
        limits.set_time(now)
        is_tight = self._unsent + limits.buffered > limits.max_buffered
        stall = limits.timeout if is_tight else max(limits.timeout, patience)
        connections = tuple(self.connections)
        self._unsent = sum([each.sweep(now, limits.timeout if each in hurried else stall) for each in connections])

    def set_sizes(self, max_body: int, max_buffered: int) -> None:
        self._limits.set_sizes(max_body, max_buffered)

    def forget_handlers(self) -> None:
        """What follows from a head has changed, such as whether its key is valid."""
        for connection in self.connections:
            connection.forget_handler()

    def drain(self) -> None:
        """From now on, close each connection after its next answer."""
        self._limits.drain()

    async def stop(self) -> None:
        """Drain, and free the port."""
        self.drain()
        if self._port is not None:
            await self._port.stop()

    async def drained(self, idle_secs: float = 0) -> None:
        """Return once no connection is busy. The caller may cancel the wait, for example with a timeout.

        A client that was not told to close its connection may be about to use it. It gets `idle_secs` to do so, and is
        told in that answer.
        """
        await self._answered()
        with suppress(TimeoutError):
            async with asyncio.timeout(idle_secs):
                if self._port is not None and self._port.is_secure:  # A connection shows only after its handshake.
                    await asyncio.sleep(idle_secs)
                while self.connections:
                    await next(iter(self.connections)).progress()
        await self._answered()

    async def _answered(self) -> None:
        while busy := [connection for connection in self.connections if connection.busy]:
            for connection in busy:
                while connection in self.connections and connection.busy:
                    await connection.progress()

    async def close(self) -> None:
        if self._port is not None:
            await self._port.close()
        for connection in tuple(self.connections):
            connection.flush()
            connection.transport.abort()
        await asyncio.sleep(0)  # Transports close their sockets on the loop's next turn.
