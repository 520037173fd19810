"""A listening port, which a router may share with its successor."""

import array
import asyncio
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from .acceptor import Acceptor
from .address import bracketed

_BACKLOG = 65535  # The kernel lowers this number to net.core.somaxconn.
# uvloop accepts one connection from a descriptor in each turn, and requests cost less in batches. So it watches this
# many descriptors of one socket. More would make a lone connection dearer, since each of them tries to accept it.
_WATCHES = 4
_HANDSHAKE_SECS = 0.05  # A TCP handshake that has begun gets this long to end before a shared port closes.
_SO_ATTACH_REUSEPORT_CBPF = 51  # This is Linux's number, which Python does not name.
_BPF_RETURN = 0x06
_NO_PLACE = 0xFFFFFFFF


class Port:
    """The sockets on which a server listens: bound by `bind`, and listening from `start` until `stop`.

    The kernel spreads the connections to a `shared` port over all routers that listen on it. When one of them closes
    its socket, the kernel resets the connections that wait there. So `stop` first steers new connections to
    another router, and accepts all that wait.
    """

    url: str

    def __init__(
        self, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None, timeout: float, shared: bool
    ) -> None:
        self.is_secure = tls is not None
        self._shared = shared
        self._tls: dict[str, Any] = {"ssl": tls, "ssl_handshake_timeout": timeout} if tls else {}
        self._protocol = protocol
        self._servers: list[Any] = []  # The server types of uvloop and asyncio differ.
        self._sockets: list[socket.socket] = []  # These are copies, since the loop keeps its own to itself.
        self._acceptor = Acceptor(protocol, self._tls)

    async def bind(self, host: str, port: int) -> None:
        """Raises OSError."""
        host = host.strip().strip("[]")
        where: dict[str, Any] = {"host": host, "port": port, "reuse_port": self._shared}
        if host == "::":
            where = {"sock": _bound_for_both_families(port, self._shared)}
        create = partial(asyncio.get_running_loop().create_server, backlog=_BACKLOG, start_serving=False, **self._tls)
        self._servers = [await create(self._acceptor.loop_accepted, **where)]
        self._sockets = [each.dup() for each in self._servers[0].sockets]
        for each in self._sockets * (_WATCHES - 1):
            self._servers.append(await create(self._protocol, sock=each.dup()))
        self._acceptor.watch(self._sockets)
        host, port = self._sockets[0].getsockname()[:2]
        self.url = f"{'https' if self.is_secure else 'http'}://{bracketed(host)}:{port}"

    async def start(self) -> None:
        """Raises OSError."""
        for each in self._sockets:  # uvloop would log a failure to listen, and not raise it.
            each.listen(_BACKLOG)
            if self._shared:  # The steering of a router that has stopped outlives it.
                _steer(each, _NO_PLACE)
        for server in self._servers:
            await server.start_serving()

    async def stop(self) -> None:
        """Stop listening, but serve each connection that the kernel has already made."""
        if self._shared:
            for each in self._sockets:
                _steer(each, 1 if self._is_first(each) else 0)
            await asyncio.sleep(_HANDSHAKE_SECS)
        self._acceptor.accept(_BACKLOG)
        self._close_sockets()
        await self._acceptor.adopted()

    def _is_first(self, listener: socket.socket) -> bool:
        """The kernel does not say which place a listener has in the port's list, so a connection has to show it."""
        _steer(listener, 0)
        with suppress(OSError), socket.socket(listener.family) as probe:
            probe.settimeout(_HANDSHAKE_SECS)
            probe.connect(listener.getsockname())
            return probe.getsockname() in self._acceptor.accept(_BACKLOG)
        return True  # It is usually the oldest router that stops.

    async def close(self) -> None:
        self._close_sockets()
        await self._acceptor.close()

    def _close_sockets(self) -> None:
        for each in (*self._servers, *self._sockets):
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


def _steer(listener: socket.socket, place: int) -> None:
    """Send all new connections to the listener at this place in the port's list. If there is none, they are spread."""
    program = array.array("B", struct.pack("HBBI", _BPF_RETURN, 0, 0, place))
    with suppress(OSError):  # A sandbox may forbid this, which must not cost the running requests their grace period.
        listener.setsockopt(
            socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, struct.pack("HP", 1, program.buffer_info()[0])
        )
