"""What all grpc:// workers share: the tokenizer, and a link to each while it is in use."""

import asyncio
from collections.abc import Callable

from ..args import RouterArgs
from ..http.address import Address
from ..http.upstream import Connect
from .link import Link
from .source import TokenizerSource


class Bridge:
    """Gives the router connections to gRPC workers that behave like connections to HTTP workers.

    Each address has at most one current link. A link that is ending gets no new connections: the next connection opens
    a new link, which reads the scheduler again.
    """

    def __init__(self, args: RouterArgs) -> None:
        """Raises ValueError if the options name no usable tokenizer."""
        self._source = TokenizerSource(args)
        self._current: dict[Address, Link] = {}
        self._links: dict[asyncio.Task[None], Link] = {}  # A lost link stays here until its requests have ended.

    def connector(self, address: Address) -> Connect:
        async def connect(protocol: Callable[[], asyncio.Protocol]) -> None:
            tokenizer = await self._source.tokenizer()
            link = self._current.get(address)
            if link is None or link.ending:
                self._current[address] = link = Link(address, tokenizer)
                self._links[link.task] = link
                link.task.add_done_callback(self._forget)
            await link.connect(protocol)

        return connect

    def _forget(self, task: asyncio.Task[None]) -> None:
        link = self._links.pop(task)
        if self._current.get(link.address) is link:
            del self._current[link.address]

    async def close(self) -> None:
        await asyncio.gather(*[link.close() for link in self._links.values()])
