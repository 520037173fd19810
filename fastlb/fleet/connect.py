"""How a connection to a worker is made, by its URL's scheme."""

import asyncio
import ssl
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from ..args import RouterArgs
from ..http import tls
from ..http.address import Address
from ..http.upstream import Connect

if TYPE_CHECKING:
    from ..grpc import Bridge


class Connector:
    def __init__(self, args: RouterArgs) -> None:
        self._args = args
        self._bridge: Bridge | None = None
        if args.client_cert_path or args.ca_cert_paths:
            _ = self._tls  # a bad file should stop the start, not the first request

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return tls.towards_workers(self._args.client_cert_path, self._args.client_key_path, self._args.ca_cert_paths)

    def to(self, address: Address) -> Connect:
        """Raises ValueError if such a worker cannot be served."""
        if address.scheme == "grpc":
            return self._grpc().connector(address)
        context = self._tls if address.scheme == "https" else None

        async def connect(protocol: Callable[[], asyncio.Protocol]) -> None:
            await asyncio.get_running_loop().create_connection(protocol, address.host, address.port, ssl=context)

        return connect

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
