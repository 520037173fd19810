"""Moving the middle of a large answer from one socket to another inside the kernel."""

import asyncio
import fcntl
import os
from contextlib import ExitStack, suppress

from .client import ClientConnection
from .response import Response
from .upstream import WorkerConnection

TAIL = 8192  # The router reads this much of an answer's end, which has its counts.
_LEAST = 2**19  # For fewer bytes, the descriptors cost more than the copies.
_PIPE_SIZE = 2**20
# If nothing moves for this long, the sockets go back to their transports. Those have the deadlines, and they notice a
# reset that came together with data, after which uvloop never calls a reader again.
_PATIENCE_SECS = 0.5


def is_bare(transport: asyncio.Transport) -> bool:
    """Whether its socket can be used without it. The state of TLS, and a gRPC worker's bridge, are in this process."""
    is_idle = not (transport.is_closing() or transport.get_write_buffer_size())
    return is_idle and not transport.get_extra_info("sslcontext") and transport.get_extra_info("socket") is not None


def bypass(worker: WorkerConnection, response: Response, client: ClientConnection) -> None:
    """Start a `Bypass` if that is possible and pays. Otherwise the connections go on as they are."""
    client.flush()
    if worker.has_collected:  # These bytes must reach the client first.
        return
    if response.left > _LEAST and client.knows_length and is_bare(worker.transport) and is_bare(client.transport):
        with suppress(OSError), ExitStack() as descriptors:  # Descriptors, or the memory for pipes, may be used up.
            Bypass(worker, response, client, descriptors)


class Bypass:
    """Borrows both sockets until only the tail is left or anything unusual happens, which their owners then meet."""

    def __init__(self, worker: WorkerConnection, response: Response, client: ClientConnection, opened: ExitStack):
        def own(descriptor: int) -> int:
            opened.callback(os.close, descriptor)
            return descriptor

        self._out, self._in = map(own, os.pipe())
        fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        # The loop watches a transport's own descriptor for nobody else.
        self._source = own(os.dup(worker.transport.get_extra_info("socket").fileno()))
        self._sink = own(os.dup(client.transport.get_extra_info("socket").fileno()))
        self._opened, self._loop = opened.pop_all(), asyncio.get_running_loop()
        self._worker, self._response, self._client = worker, response, client
        self._piped = 0
        self._is_full = False  # The client's socket has no room for what is in the pipe.
        self._stall = self._loop.call_later(_PATIENCE_SECS, self._end)
        worker.lend(self._end)
        client.lend()
        self._loop.add_reader(self._source, self._read)

    def _read(self) -> None:
        self._piped = self._move(self._source, self._in, min(self._response.left - TAIL, _PIPE_SIZE))
        if self._piped > 0:
            self._response.skip(self._piped)
            self._worker.pool.hear()
            self._write()
        else:
            self._piped = 0
            self._end()

    def _write(self) -> None:
        if (moved := self._move(self._out, self._sink, self._piped)) < 0:
            self._end()
            return
        self._piped -= moved
        was_full, self._is_full = self._is_full, self._piped > 0
        self._stall.cancel()
        self._stall = self._loop.call_later(_PATIENCE_SECS, self._end)
        if self._piped and not was_full:
            self._loop.remove_reader(self._source)
            self._loop.add_writer(self._sink, self._write)
        elif not self._piped and self._response.left == TAIL:
            self._end()
        elif not self._piped and was_full:
            self._loop.remove_writer(self._sink)
            self._loop.add_reader(self._source, self._read)

    def _move(self, source: int, sink: int, size: int) -> int:
        """Returns -1 for an error."""
        try:
            return os.splice(source, sink, size, flags=os.SPLICE_F_NONBLOCK)
        except OSError as error:
            return 0 if isinstance(error, BlockingIOError) else -1

    def _end(self) -> None:
        self._stall.cancel()
        self._loop.remove_reader(self._source)
        self._loop.remove_writer(self._sink)
        with self._opened:
            unsent = os.read(self._out, self._piped) if self._piped else b""
        self._worker.take_back(b"", b"")
        self._client.take_back(unsent)
