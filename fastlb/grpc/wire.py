"""A connection within one process, which spares each token two system calls."""

import asyncio
from collections import deque
from collections.abc import Iterable
from typing import Any

_FULL = 2**16


class _End(asyncio.Transport):
    """What is written here reaches the other end's protocol in order, and so does a close."""

    other: "_End"

    def __init__(self, protocol: asyncio.Protocol, writes_at_once: bool) -> None:
        super().__init__()
        self._protocol, self._writes_at_once = protocol, writes_at_once
        self._loop = asyncio.get_running_loop()
        self._unread: deque[bytes] = deque()
        self._unread_size = 0
        self._is_reading = True
        self._is_closing = self._is_full = False

    def write(self, data: Any) -> None:
        if not self._is_closing:
            self.other._receive(bytes(data), self._writes_at_once)

    def writelines(self, pieces: Iterable[Any]) -> None:
        self.write(b"".join(pieces))

    def _receive(self, data: bytes, at_once: bool) -> None:
        if self._is_closing:
            return
        if at_once and self._is_reading and not self._unread:
            self._protocol.data_received(data)
            return
        self._unread.append(data)
        self._unread_size += len(data)
        self.other._note_pressure()
        self._loop.call_soon(self._read)

    def _read(self) -> None:
        while self._unread and self._is_reading and not self._is_closing:
            self._unread_size -= len(self._unread[0])
            self._protocol.data_received(self._unread.popleft())
        self.other._note_pressure()
        if self.other._is_closing and not self._unread:
            self.close()

    def _note_pressure(self) -> None:
        if not self._is_closing and self._is_full != (self.get_write_buffer_size() > _FULL):
            self._is_full = not self._is_full
            (self._protocol.pause_writing if self._is_full else self._protocol.resume_writing)()

    def get_write_buffer_size(self) -> int:
        return self.other._unread_size

    def pause_reading(self) -> None:
        self._is_reading = False

    def resume_reading(self) -> None:
        self._is_reading = True
        self._loop.call_soon(self._read)

    def can_write_eof(self) -> bool:
        return False

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            self._loop.call_soon(self._protocol.connection_lost, None)
            self._loop.call_soon(self.other._read)

    abort = close


def connect(client: asyncio.Protocol, server: asyncio.Protocol) -> None:
    """A client is not ready for an answer until its write has returned, so only the server's writes arrive at once."""
    clients, servers = _End(client, False), _End(server, True)
    clients.other, servers.other = servers, clients
    server.connection_made(servers)
    client.connection_made(clients)
