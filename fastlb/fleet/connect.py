"""How a connection to a worker is made, by its URL's scheme."""

import asyncio
import ipaddress
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from ..args import RouterArgs
from ..http import tls
from ..http.address import Address
from ..http.upstream import Connect

if TYPE_CHECKING:
    from ..grpc import Bridge

log = logging.getLogger("fastlb.fleet")

ProtocolFactory = Callable[[], asyncio.Protocol]

_LOOKUP_SECS = 2  # With a last good address at hand, a name server gets this long.
# A node that vanishes closes nothing. With these options the kernel gives its connections up after 20 s.
TCP_OPTIONS = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 5, socket.TCP_USER_TIMEOUT: 20_000}


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


@lru_cache(1024)
def is_loopback(host: str) -> bool:
    return host == "localhost" or getattr(ip_of(host), "is_loopback", False)


async def look_up(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


class Dialer:
    """Opens connections to one worker. This base class leaves the work to `connect`, as the gRPC bridge needs."""

    def __init__(self, connect: Connect) -> None:
        self.connect = connect
        self.ip = ""  # All connections go to this address, once it is known.
        self.own_ip = ""  # The worker sees the router at this address.

    async def reconnect(self, protocol: ProtocolFactory) -> None:
        """Connect to a worker that may have moved."""
        await self.connect(protocol)


class TcpDialer(Dialer):
    """Looks a name up only in `reconnect`. So a worker stays one machine, and serves while its name server fails."""

    def __init__(self, address: Address, context: ssl.SSLContext | None) -> None:
        super().__init__(self._connect)
        self._address, self._context = address, context

    async def _connect(self, protocol: ProtocolFactory) -> None:
        await (self._open(protocol, self.ip) if self.ip else self.reconnect(protocol))

    async def reconnect(self, protocol: ProtocolFactory) -> None:
        *others, last = sorted(await self._look_up(), key=lambda ip: ip != self.ip)
        for ip in others:
            with suppress(OSError):
                return await self._settle_on(protocol, ip)
        await self._settle_on(protocol, last)

    async def _look_up(self) -> list[str]:
        host = self._address.host
        try:
            async with asyncio.timeout(_LOOKUP_SECS if self.ip else None):
                return [host] if ip_of(host) else await look_up(host, self._address.port)
        except OSError as error:
            if not self.ip:
                raise
            log.debug("%s does not resolve, so %s is used: %s", host, self.ip, error)
            return [self.ip]

    async def _settle_on(self, protocol: ProtocolFactory, ip: str) -> None:
        transport = await self._open(protocol, ip)
        self.ip, self.own_ip = ip, (transport.get_extra_info("sockname") or [""])[0]

    async def _open(self, protocol: ProtocolFactory, ip: str) -> asyncio.BaseTransport:
        name = self._address.host if self._context else None
        transport, _ = await asyncio.get_running_loop().create_connection(
            protocol, ip, self._address.port, ssl=self._context, server_hostname=name
        )
        if not transport.is_closing():
            _keep_alive(transport.get_extra_info("socket").fileno())
        return transport


def _keep_alive(descriptor: int) -> None:
    """uvloop's own socket object would make a real one for each option."""
    connected = socket.SocketType(socket.AF_INET, socket.SOCK_STREAM, 0, descriptor)
    try:
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in TCP_OPTIONS.items():
            connected.setsockopt(socket.IPPROTO_TCP, option, value)
    finally:
        connected.detach()


class Connector:
    """Makes the dialer for each worker, and owns what they share: the TLS context and the gRPC bridge."""

    def __init__(self, args: RouterArgs) -> None:
        self._args = args
        self._bridge: Bridge | None = None
        if args.client_cert_path or args.ca_cert_paths:
            _ = self._tls  # A bad file should stop the start, and not the first request.

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return tls.towards_workers(self._args.client_cert_path, self._args.client_key_path, self._args.ca_cert_paths)

    def to(self, address: Address) -> Dialer:
        """Raises ValueError if such a worker cannot be served."""
        if address.scheme == "grpc":
            return Dialer(self._grpc().connector(address))
        return TcpDialer(address, self._tls if address.scheme == "https" else None)

    def _grpc(self) -> "Bridge":
        if self._bridge is None:
            try:
                from ..grpc import Bridge
            except ModuleNotFoundError as error:
                raise ValueError(
                    f"grpc:// workers need {error.name}: run `pip install '.[grpc]'` in fastlb's source folder"
                ) from None
            self._bridge = Bridge(self._args)
        return self._bridge

    async def close(self) -> None:
        if self._bridge is not None:
            await self._bridge.close()
