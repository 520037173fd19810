"""Logging to standard error, which nobody may be reading."""

import logging
import os
import select
import sys
import threading
from collections import Counter
from contextlib import suppress
from queue import SimpleQueue

MAX_WAITING = 4 * 2**20  # This many characters may wait for the reader.
_LAST_LINES_SECS = 2  # A stop waits this long for the reader to take what is left.

LINES: Counter[str] = Counter()  # Its "dropped" counts for the whole process, which has one standard error.


class StderrHandler(logging.Handler):
    """Hands each record to a thread, so that a full pipe blocks only that thread.

    Records are written in order. One that does not fit in the buffer is dropped, and the next that fits is preceded by
    the count of lost lines. The thread holds no lock while it writes, so it cannot keep the process from exiting.
    """

    def __init__(self) -> None:
        super().__init__()
        self._stream = sys.stderr
        self._is_replaced = sys.stderr is not sys.__stderr__  # A notebook, for one, has an object of its own there.
        self._queue: SimpleQueue[str] = SimpleQueue()
        self._queued = self._written = 0  # Each of these counts of characters is written by one thread only.
        self._unreported = 0
        self._is_closed = False
        self._thread = threading.Thread(target=self._write_all, name="fastlb-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record) + "\n"
        except Exception:
            self.handleError(record)
            return
        if self._queued - self._written + len(text) > MAX_WAITING:
            self._unreported += (lines := text.count("\n"))
            LINES["dropped"] += lines
        else:
            self._put(self._report() + text)

    def close(self) -> None:
        if not self._is_closed:  # `logging` closes every handler again at exit.
            self._is_closed = True
            self._put(self._report())
            self._queue.put("")
            self._thread.join(_LAST_LINES_SECS)
        super().close()

    def _report(self) -> str:
        lost, self._unreported = self._unreported, 0
        message = f"{lost} log lines were dropped, because standard error was not read"
        record = {"name": "fastlb", "msg": message, "levelname": "WARNING"}
        return self.format(logging.makeLogRecord(record)) + "\n" if lost else ""

    def _put(self, text: str) -> None:
        if text:
            self._queued += len(text)
            self._queue.put(text)

    def _write_all(self) -> None:
        for text in iter(self._queue.get, ""):
            with suppress(OSError, ValueError, AttributeError):  # Standard error is closed, or there is none.
                self._write(text)
            self._written += len(text)

    def _write(self, text: str) -> None:
        stream = self._stream
        if self._is_replaced:
            stream.write(text)
            stream.flush()
            return
        # The stream's own `write` would block with a lock that Python needs in order to exit.
        rest = memoryview(text.encode(stream.encoding, "backslashreplace"))
        while rest:
            try:
                rest = rest[os.write(stream.fileno(), rest) :]
            except BlockingIOError:
                select.select([], [stream], [])
