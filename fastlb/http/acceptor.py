"""Accepting a burst of connections."""

import asyncio
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, Final

_SLOW_SECS: Final = 0.001
_SLOW_TURNS: Final = 3  # A batch of connections makes a turn or two slow, which must not call for the next batch.
_PER_TURN, _PER_TURN_WITH_TLS = 128, 16  # A handshake costs about as much as eight plain connections.


class Acceptor:
    """Takes waiting connections off the listening sockets when the loop is slow to.

    uvloop accepts a few connections in each turn, and with many streams a turn takes milliseconds. Its way is the
    cheaper one, though, so this class steps in only when connections were accepted after several slow turns in a row.
    """

    def __init__(self, protocol: Callable[[], asyncio.Protocol], tls: dict[str, Any]) -> None:
        """`tls` holds the event loop's keyword arguments for TLS, or nothing."""
        self._protocol, self._tls = protocol, tls
        self._listeners: list[socket.socket] = []
        self._last = 0.0
        self._slow = 0  # This many accepts in a row came late, since no connection last waited.
        self._adopting: set[asyncio.Task[None]] = set()
        self._waiting = select.poll()

    def watch(self, listeners: list[socket.socket]) -> None:
        self._listeners = listeners
        for listener in listeners:
            listener.setblocking(False)
            self._waiting.register(listener, select.POLLIN)

    def loop_accepted(self) -> asyncio.Protocol:
        """Make the protocol for a connection that the loop has accepted. Only one descriptor may call this."""
        last, self._last = self._last, monotonic()
        self._slow = self._slow + 1 if self._last - last >= _SLOW_SECS else 0
        if self._slow >= _SLOW_TURNS:
            most = _PER_TURN_WITH_TLS if self._tls else _PER_TURN
            if not self._waiting.poll(0) or len(self.accept(most)) < most:
                self._slow = 0
        return self._protocol()

    def accept(self, most: int) -> list[object]:
        """Accept up to `most` connections from each listener, and return the addresses of their clients."""
        addresses: list[object] = []
        for listener in self._listeners:
            with suppress(OSError):  # No connection waits, or no descriptor is free.
                for _ in range(most):
                    accepted, address = listener.accept()
                    addresses.append(address)
                    task = asyncio.create_task(self._adopt(accepted))
                    self._adopting.add(task)
                    task.add_done_callback(self._adopting.discard)
        return addresses

    async def _adopt(self, accepted: socket.socket) -> None:
        with suppress(OSError):  # The handshake failed, and the loop has closed the socket.
            await asyncio.get_running_loop().connect_accepted_socket(self._protocol, accepted, **self._tls)

    async def adopted(self) -> None:
        """Return once each accepted connection has been made, unless it is in a TLS handshake, which may take long."""
        await asyncio.sleep(0)  # The loop makes its own on its next turn, and each task hands its socket over then.
        if self._adopting and not self._tls:
            await asyncio.wait(self._adopting)

    async def close(self) -> None:
        await self.adopted()
        for task in self._adopting:
            task.cancel()
        await asyncio.gather(*self._adopting, return_exceptions=True)
