"""Running a merge or a join, however large, without holding the loop."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Final

from ..protocol.merge import MISSHAPEN
from ..protocol.steps import LARGE, Steps
from .buffers import Buffer, appended, content_of, size_of

SLICE_SECS: Final = 0.002  # Long work gives the loop a turn after this time.
PORTION: Final = 2**16  # A stream's output is handed on once it has this many bytes.


class Pump:
    """Runs `steps`, whose pieces add up to the output, for a slice of time in each turn of the loop.

    Work that fits in a slice ends within `start`. The pump ends once: with a call of `deliver` whose flag is set, with
    `fail`, or with `cancel`. With `streams` it also delivers whole events on the way. It does no work while paused.
    """

    def __init__(
        self, steps: Steps, streams: bool, deliver: Callable[[bytes, bool], None], fail: Callable[[], None]
    ) -> None:
        self._steps, self._streams, self._deliver, self._fail = steps, streams, deliver, fail
        self._output: Buffer = b""
        self._paused = self._ended = False
        self._is_due = True  # This is set while `_run` runs, or is about to.

    def start(self, size: int) -> None:
        """`size` is that of the input. A large one has already cost this turn enough."""
        if size > LARGE:
            self.start_soon()
        else:
            self._run()

    def start_soon(self) -> None:
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.call_soon, self._run)  # A single call would run before the loop has read anything else.

    def _run(self) -> None:
        deadline = monotonic() + SLICE_SECS
        while not (self._ended or self._paused):
            try:
                piece = next(self._steps, None)
            except MISSHAPEN:
                self._ended = True
                self._fail()
                return
            self._ended = piece is None
            if piece:
                self._output = appended(self._output, piece)
            if piece is None or (self._streams and size_of(self._output) >= PORTION and piece[-2:] == b"\n\n"):
                output, self._output = self._output, b""
                self._deliver(content_of(output), self._ended)
            if not self._ended and monotonic() > deadline:
                asyncio.get_running_loop().call_soon(self._run)
                return
        self._is_due = False

    def pause(self, paused: bool) -> None:
        self._paused = paused
        if not (paused or self._is_due):
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._run)

    def cancel(self) -> None:
        self._ended = True
