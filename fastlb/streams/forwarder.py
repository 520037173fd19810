"""The loop of a stream process. It knows chunk framing, and nothing else of HTTP or SGLang."""

import mmap
import os
import re
import select
import socket
from contextlib import suppress
from time import monotonic, process_time
from typing import Final

from ..http.chunks import may_be_piped
from ..http.transcript import Transcript
from .wire import MARK, ORDER, RECALL, Return, framed

_READ_SIZE: Final = 120_000  # From 128 KiB on, glibc would map new memory for each read.
_OUTPUT_SECS: Final = 0.05  # The router hears of a worker's output within this time.
_IDLE_SECS: Final = 1.0  # A process with nothing to say still reports this often.
_MOST_KEPT: Final = 2**16  # A longer transcript goes back to the router, which has the budget for all of them.
_SIZE_LINE: Final = re.compile(rb"([0-9A-Fa-f]{1,5})\r\n")  # Five digits limit an unfinished chunk to 1 MiB.
# Compiled code calls these without looking them up in their module.
_read: Final = os.read
_write: Final = os.write


class _Stream:
    """The two sockets of a stream, and the bytes that the router will need with them."""

    def __init__(self, number: int, worker: int, source: int, sink: int, transcript: Transcript | None) -> None:
        self.number: Final = number
        self.worker: Final = worker
        self.source: Final = source
        self.sink: Final = sink
        self.needs_router = False
        self._transcript: Final = transcript
        self._unsent = self._unread = self._earlier = self._last = b""
        self._errno = 0

    def read(self) -> bytes:
        """Return what the worker has sent if that is whole events, by the test of WorkerConnection's pipe."""
        read = b""
        try:
            read = _read(self.source, _READ_SIZE)
        except OSError as error:  # A socket reports its error only once, so the router must be told.
            self._errno = 0 if isinstance(error, BlockingIOError) else error.errno or 0
        data = read
        if self._unread:
            data, self._unread = self._unread + read, b""
        if may_be_piped(data) and (self._transcript is None or _takes(self._transcript, data)):
            self._earlier, self._last = self._last, data
            return data
        self._unread, self.needs_router = data, not (read and _is_unfinished_chunk(data))
        return b""

    def write(self, events: bytes) -> bool:
        """Return whether the client's socket took everything."""
        written = 0
        try:  # noqa: SIM105
            written = _write(self.sink, events)
        except OSError:  # The router will try again, and then wait for the client or see that it has left.
            pass
        if written < len(events):
            self._unsent = events[written:]
            return False
        return True

    def close(self) -> Return:
        os.close(self.source)
        os.close(self.sink)
        kept = b"" if self._transcript is None else self._transcript.events()
        return self.number, self._unsent, self._unread, self._earlier, self._last, self._errno, kept


class Forwarder:
    """Copies whole events from workers to clients, and hands a stream back as soon as it needs anything else.

    Each stream that is lent comes back exactly once, with every byte that was read and not written. Its descriptors are
    closed before the router is told, so the two processes never use a socket at the same time.
    """

    def __init__(self, router: int, orders: int, reports: int, mark: int) -> None:
        self._router = router
        self._orders = socket.socket(fileno=orders)
        self._reports = socket.socket(fileno=reports)
        self._mark = memoryview(mmap.mmap(mark, MARK.size)).cast("Q")
        self._poller = select.epoll()
        self._by_source: dict[int, _Stream] = {}
        self._by_number: dict[int, _Stream] = {}
        self._heard: dict[int, int] = {}  # This names one stream for each worker with output since the last report.
        self._returns: list[Return] = []
        self._reported_at = 0.0
        self._orders.setblocking(False)
        self._poller.register(orders, select.EPOLLIN)

    def run(self) -> None:
        """Return when the router is gone. Its sockets may outlive it in a process that it forked."""
        with suppress(ConnectionError):
            self._report()  # The first report says that this process is ready.
            while self._turn():
                waited = monotonic() - self._reported_at
                if self._returns or waited >= (_OUTPUT_SECS if self._heard else _IDLE_SECS):
                    if os.getppid() != self._router:
                        return
                    self._report()

    def _turn(self) -> bool:
        has_orders = False
        for source, _ in self._poller.poll(_OUTPUT_SECS if self._heard else _IDLE_SECS):
            stream = self._by_source.get(source)
            if stream is None:
                has_orders = True
            else:
                self._forward(stream)
        self._mark[0] = 0
        # Orders come last, since they close descriptors that the list above may name.
        return not has_orders or self._obey()

    def _forward(self, stream: _Stream) -> None:
        if events := stream.read():
            self._heard[stream.worker] = self._mark[0] = stream.number
            if not stream.write(events):
                self._hand_back(stream)
                self._report()  # The mark must stay on this stream until the router has the rest of its event.
        elif stream.needs_router:
            self._hand_back(stream)

    def _obey(self) -> bool:
        """Carry out the orders that wait. Returns whether more can come."""
        while True:
            try:
                order, descriptors, _, _ = socket.recv_fds(self._orders, ORDER.size, 2)
            except BlockingIOError:
                return True
            if not order:
                return False
            number, worker, is_kept, is_cumulative = ORDER.unpack(order)
            if worker == RECALL:
                if number in self._by_number:  # Otherwise the stream is already on its way back.
                    self._hand_back(self._by_number[number])
            elif len(descriptors) == 2:
                transcript = Transcript(is_cumulative) if is_kept else None
                stream = _Stream(number, worker, descriptors[0], descriptors[1], transcript)
                self._by_number[number] = self._by_source[stream.source] = stream
                self._poller.register(stream.source, select.EPOLLIN)
            else:  # This process is at its limit of descriptors.
                for descriptor in descriptors:
                    os.close(descriptor)
                self._returns.append((number, b"", b"", b"", b"", 0, b""))

    def _hand_back(self, stream: _Stream) -> None:
        del self._by_source[stream.source], self._by_number[stream.number]
        self._poller.unregister(stream.source)  # Closing would not do this, since the router has the socket open.
        self._returns.append(stream.close())

    def _report(self) -> None:
        self._reports.sendall(framed((process_time(), list(self._heard.values()), self._returns)))
        self._heard, self._returns = {}, []
        self._reported_at = monotonic()


def _takes(transcript: Transcript, read: bytes) -> bool:
    return (transcript.is_cumulative or transcript.size < _MOST_KEPT) and transcript.takes(read)


def _is_unfinished_chunk(data: bytes) -> bool:
    """A long event, such as one with logprobs, crosses a network in several packets. Its rest is worth waiting for."""
    line = _SIZE_LINE.match(data)
    return line is not None and (size := int(line[1], 16)) > 0 and len(data) < line.end() + size + 2
