"""A listening port, which a router may share with its successor."""

import array
import asyncio
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .address import bracketed
from .backlog import Backlog

_BACKLOG = 65535  # The kernel lowers this number to net.core.somaxconn.
_HANDSHAKE_SECS = 0.05  # A TCP handshake that has begun gets this long to end before a shared port closes.
_SO_ATTACH_FILTER = 26  # This is Linux's number, which Python does not name.
# This classic BPF program drops the first packet of a TCP handshake, and keeps all others.
_DROP_SYN = (
    (0x30, 0, 0, 13),  # Load the byte of flags from the TCP header.
    (0x45, 0, 1, 0x02),  # Skip the next instruction unless SYN is set.
    (0x06, 0, 0, 0),  # Drop the packet.
    (0x06, 0, 0, 0xFFFFFFFF),  # Keep the packet.
)


class Port:
    """The sockets on which a server listens: bound by `bind`, and listening from `start` until `stop`.

    The kernel spreads the connections to a `shared` port over all routers that listen on it. When one of them closes
    its socket, the kernel resets the connections that wait there. So `stop` first makes sure that none waits.
    """

    url: str

    def __init__(
        self, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None, timeout: float, shared: bool
    ) -> None:
        self.is_secure = tls is not None
        self._shared = shared
        self._tls: dict[str, Any] = {"ssl": tls, "ssl_handshake_timeout": timeout} if tls else {}
        self._server: Any = None  # The server types of uvloop and asyncio differ.
        self._sockets: list[socket.socket] = []  # These are copies, since the loop keeps its own to itself.
        self._backlog = Backlog(protocol, self._tls)

    async def bind(self, host: str, port: int) -> None:
        """Raises OSError."""
        host = host.strip().strip("[]")
        where: dict[str, Any] = {"host": host, "port": port, "reuse_port": self._shared}
        if host == "::":
            where = {"sock": _bound_for_both_families(port, self._shared)}
        self._server = await asyncio.get_running_loop().create_server(
            self._backlog.loop_accepted, backlog=_BACKLOG, start_serving=False, **where, **self._tls
        )
        self._sockets = [each.dup() for each in self._server.sockets]
        self._backlog.watch(self._sockets)
        host, port = self._sockets[0].getsockname()[:2]
        self.url = f"{'https' if self.is_secure else 'http'}://{bracketed(host)}:{port}"

    async def start(self) -> None:
        """Raises OSError."""
        for each in self._sockets:  # uvloop would log a failure to listen, and not raise it.
            each.listen(_BACKLOG)
        await self._server.start_serving()

    async def stop(self) -> None:
        """Stop listening, but serve each connection that the kernel has already made."""
        if self._shared:  # A client whose SYN is dropped repeats it after a second, and then reaches another router.
            for each in self._sockets:
                _drop_new_connections(each)
            await asyncio.sleep(_HANDSHAKE_SECS)
        self._backlog.accept(_BACKLOG)
        self._close_sockets()
        await self._backlog.adopted()

    async def close(self) -> None:
        self._close_sockets()
        await self._backlog.close()

    def _close_sockets(self) -> None:
        if self._server is not None:
            self._server.close()
        for each in self._sockets:
            each.close()


def _bound_for_both_families(port: int, shared: bool) -> socket.socket:
    """The event loop would serve only IPv6 on `::`, and socket.create_server would listen too early."""
    with ExitStack() as on_failure:
        bound = on_failure.enter_context(socket.socket(socket.AF_INET6))
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        bound.bind(("::", port))
        on_failure.pop_all()
    return bound


def _drop_new_connections(listener: socket.socket) -> None:
    program = array.array("B", b"".join(struct.pack("HBBI", *instruction) for instruction in _DROP_SYN))
    listener.setsockopt(
        socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(_DROP_SYN), program.buffer_info()[0])
    )
