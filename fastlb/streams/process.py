"""One stream process, as the router sees it."""

import asyncio
import os
import socket
import struct
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path

from ..http.client import ClientConnection
from ..http.upstream import WorkerConnection
from .loan import Loan, Stream
from .wire import MARK, ORDER, RECALL, take_report

# -S skips site-packages, of which the process needs nothing, and -P keeps the program's folder off its path.
_COMMAND = (sys.executable, "-S", "-P", str(Path(__file__).with_name("__main__.py")))
_READ_SIZE = 120_000
_DESCRIPTORS = struct.Struct("ii")


class StreamProcess:
    """Starts a process, lends it streams, and ends each loan once: when the stream comes back or the process is dead.

    The process counts as dead only when its socket of reports has closed, because until then it may write to a client.
    Nothing here waits for the process, except `reap`. `on_change` is called after each report and after the death.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        """Raises OSError if the process cannot be started."""
        self.loans: dict[int, Loan] = {}
        self.streams: set[Stream] = set()  # These are the streams of those loans.
        self.is_ready = self.is_dead = False
        self.cpu_secs = 0.0
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._silent_secs = 0.0
        self._last_number = 0
        self._recalls: deque[int] = deque()  # These wait for room in the socket of orders.
        self._received = bytearray()
        with ExitStack() as theirs, ExitStack() as ours:
            self._orders, orders = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.enter_context(self._orders)
            theirs.enter_context(orders)
            self._reports, reports = socket.socketpair()
            ours.enter_context(self._reports)
            theirs.enter_context(reports)
            self._mark = os.memfd_create("fastlb-mark")
            ours.callback(os.close, self._mark)
            os.ftruncate(self._mark, MARK.size)
            passed = (orders.fileno(), reports.fileno(), self._mark)
            # Unlike multiprocessing and the event loop, subprocess neither copies a trainer nor minds being a daemon.
            self.child = subprocess.Popen(
                [*_COMMAND, str(os.getpid()), *map(str, passed)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=passed,
            )
            self._descriptors = ours.pop_all()
        self._orders.setblocking(False)
        self._loop.add_reader(self._reports.fileno(), self._read)

    def borrow(self, stream: Stream, worker: WorkerConnection, client: ClientConnection) -> bool:
        """Returns False if the process cannot take an order now."""
        self._last_number = number = self._last_number + 1
        source, sink = worker.transport.get_extra_info("socket"), client.transport.get_extra_info("socket")
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTORS.pack(source.fileno(), sink.fileno())
        transcript = worker.transcript
        keeping = (transcript.is_kept, transcript.is_cumulative) if transcript else (False, False)
        try:
            self._orders.sendmsg([ORDER.pack(number, id(worker.pool), *keeping)], [rights])
        except OSError:
            return False
        self.loans[number] = Loan(stream, worker, client, partial(self._recall, number))
        self.streams.add(stream)
        return True

    def recall(self, count: int) -> None:
        """Ask for this many streams back."""
        for number in islice(self.loans, count):
            self._recall(number)

    def _recall(self, number: int) -> None:
        if number in self.loans:
            self._recalls.append(number)
            if len(self._recalls) == 1:
                self._loop.add_writer(self._orders.fileno(), self._send_recalls)

    def _send_recalls(self) -> None:
        with suppress(OSError):  # The socket is full, or the process is dead, which `_read` is about to learn.
            while self._recalls:
                self._orders.send(ORDER.pack(self._recalls[0], RECALL, False, False))
                self._recalls.popleft()
            self._loop.remove_writer(self._orders.fileno())

    def _read(self) -> None:
        data = self._reports.recv(_READ_SIZE)
        if not data:
            self._bury()
        self._received += data
        while (report := take_report(self._received)) is not None:
            self.is_ready, self._silent_secs = True, 0.0
            self.cpu_secs, heard, returns = report
            for number in heard:
                self.loans[number].worker.pool.hear()
            for returned in returns:
                loan = self.loans.pop(returned[0])
                self.streams.remove(loan.stream)
                # Each loan ends in a callback of its own, so that an exception in one cannot strand the others.
                self._loop.call_soon(loan.end, returned)
        self._on_change()

    def _bury(self) -> None:
        self.is_dead = True
        (marked,) = MARK.unpack(os.pread(self._mark, MARK.size, 0))
        self._loop.remove_reader(self._reports.fileno())
        self._loop.remove_writer(self._orders.fileno())
        self._descriptors.close()
        loans, self.loans, self.streams = self.loans, {}, set()
        for number, loan in loans.items():
            self._loop.call_soon(loan.lose, number == marked)

    def silence_after(self, seconds: float) -> float:
        """Add to the time since the last report, and return it."""
        self._silent_secs += seconds
        return self._silent_secs

    def reap(self) -> None:
        """Kill the process and wait for it. Any stream that it still has is lost."""
        self.child.kill()
        self.child.wait()
        while not self.is_dead:
            self._read()
