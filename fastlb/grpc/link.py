"""One gRPC connection to a scheduler, and the router's HTTP connections that stand for it.

The HTTP connections end with the gRPC connection, which is how the router learns of a death or a restart.
"""

import asyncio
import sys
from collections.abc import Callable

from ..http.address import Address
from ..http.errors import HttpError
from ..http.outbox import Outbox
from ..http.server import Server
from . import wire
from .endpoints import Endpoints
from .handler import BridgeHandler
from .scheduler import Scheduler
from .tokenizer import Tokenizer

_OPEN_SECS = 20


class Link:
    """One gRPC connection to a scheduler, and an HTTP server in front of it.

    A link never reconnects, so all that it has read describes one scheduler process. Once the gRPC connection is lost,
    idle HTTP connections close at once, and the others close after their answers. `task` frees everything and ends when
    no HTTP connection is left, or when `close` is called.
    """

    def __init__(self, address: Address, tokenizer: Tokenizer) -> None:
        self.address = address
        self._scheduler = Scheduler(address)
        self._handler = BridgeHandler(Endpoints(self._scheduler, tokenizer), lambda: self._server.draining)
        # The router has applied its limits, and its end of each connection keeps the deadlines.
        self._server = Server(
            lambda head, client: self._handler,
            timeout=0,
            max_body=sys.maxsize,
            on_disconnect=self._check_use,
            outbox=Outbox(holds=False),
        )
        self._connecting = 0
        self._opened = asyncio.Event()  # This is set when opening has ended, even in failure.
        self._why_not = "the gRPC connection was lost"
        self._unused = asyncio.Event()
        self._watching = asyncio.create_task(self._watch(tokenizer.vocab_size))
        self.task = asyncio.create_task(self._live())

    @property
    def ending(self) -> bool:
        return self._server.draining or self._unused.is_set()

    async def connect(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        """Raises OSError if the scheduler cannot be reached."""
        self._connecting += 1
        try:
            await self._opened.wait()
            if not self.ending:
                wire.connect(protocol(), self._server.new_connection())
            if self.ending:
                self._close_idle()
                raise ConnectionError(self._why_not)
        finally:
            self._connecting -= 1
            self._check_use()

    async def close(self) -> None:
        self._unused.set()
        await self.task

    def _check_use(self) -> None:
        if not (self._connecting or self._server.connections):
            self._unused.set()

    async def _watch(self, vocab_size: int) -> None:
        try:
            async with asyncio.timeout(_OPEN_SECS):
                await self._scheduler.open(vocab_size)
            self._opened.set()
            await self._scheduler.watch()
        except (OSError, HttpError) as error:
            self._why_not = str(error) or "timed out"
        finally:
            self._server.drain()  # A scheduler that stops gracefully still finishes what it runs.
            self._opened.set()
            self._close_idle()

    def _close_idle(self) -> None:
        for connection in tuple(self._server.connections):
            if not connection.attached:
                connection.close()

    async def _live(self) -> None:
        await self._unused.wait()
        self._watching.cancel()
        await self._server.close()
        await asyncio.gather(self._watching, self._handler.close(), return_exceptions=True)
        await self._scheduler.close()
