"""The network between the router and a server, which a test can break."""

import asyncio
import re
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
        try:
            server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._server_port)
        except ConnectionError:  # A test has killed the server.
            return writer.transport.abort()
        self._writers |= {writer, server_writer}
        if not self.up:
            self.cut()
        await self._carry(reader, writer, server_reader, server_writer)

    async def _carry(self, reader, writer, server_reader, server_writer):
        await asyncio.gather(self._copy(reader, server_writer), self._copy(server_reader, writer))

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                if writer not in self._silent and not writer.is_closing():
                    writer.write(data)
        if writer not in self._silent:
            writer.close()
            self._writers.discard(writer)


class CuttingLink(Link):
    """Breaks the first answer to a request whose id starts with cut-N, after N events."""

    def __init__(self, server_port):
        super().__init__(server_port)
        self.cut_ids = set()

    async def _carry(self, reader, writer, server_reader, server_writer):
        async def requests():
            nonlocal left
            while data := await reader.read(1 << 16):
                if (found := re.search(rb"x-request-id: cut-(\d+)\S*", data)) and found[0] not in self.cut_ids:
                    self.cut_ids.add(found[0])
                    left = int(found[1])
                server_writer.write(data)
            server_writer.close()

        async def answers():
            nonlocal left
            while left != 0 and (data := await server_reader.read(1 << 16)):
                for part in re.split(rb"(?<=\n\n\r\n)", data):
                    if left != 0:
                        writer.write(part)
                    if left and part.endswith(b"\n\n\r\n"):
                        left -= 1
            writer.close()
            server_writer.close()

        left = None
        await asyncio.gather(requests(), answers(), return_exceptions=True)
