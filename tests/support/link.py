"""The network between the router and a server, which a test can break."""

import asyncio
from contextlib import suppress


class Link:
    def __init__(self, server_port):
        self._server_port = server_port
        self._writers = set()
        self._silent = set()
        self.up = True
        self.connections = 0  # This counts closed connections too.

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.cut()

    @property
    def idle(self):
        return not self._writers

    def cut(self):
        """Reset every connection, and all new ones until `up` is set again."""
        self.up = False
        for writer in self._writers:
            writer.transport.abort()

    def go_silent(self):
        """Lose whatever the present connections carry from now on, as when a NAT forgets them."""
        self._silent |= self._writers

    async def _join(self, reader, writer):
        self.connections += 1
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._server_port)
        self._writers |= {writer, server_writer}
        if not self.up:
            self.cut()
        await asyncio.gather(self._copy(reader, server_writer), self._copy(server_reader, writer))

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                if writer not in self._silent and not writer.is_closing():
                    writer.write(data)
        if writer not in self._silent:
            writer.close()
            self._writers.discard(writer)
