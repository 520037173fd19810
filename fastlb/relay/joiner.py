"""Running the join of a request's samples."""

from collections import deque
from functools import partial
from typing import Protocol

from ..protocol.join import Join
from ..protocol.merge import MISSHAPEN
from .pump import PORTION, Pump
from .sample import Sample


class Listener(Protocol):
    """The exchange whose samples are joined."""

    def respond(self, sample: Sample, headers: bytes, body: bytes) -> None: ...
    def send_events(self, sample: Sample, headers: bytes, events: bytes, last: bool) -> None: ...
    def client_pressure_changed(self) -> None: ...
    def misshapen(self) -> None: ...


class Joiner:
    """Turns the output of all samples into that of one request, in the order in which it came.

    Short events are joined at once. Anything else takes a pump, and while one runs `is_busy` is set, so that the
    samples can stop reading. After `close` the listener hears nothing more.
    """

    def __init__(self, listener: Listener, join: Join, samples: int) -> None:
        self._listener, self.join = listener, join
        self._answers = [b""] * samples
        self._unfinished = samples
        self._waiting: deque[tuple[Sample, bytes, bytes, bool]] = deque()
        self._pump: Pump | None = None

    @property
    def is_busy(self) -> bool:
        return self._pump is not None

    def add_answer(self, sample: Sample, headers: bytes, body: bytes) -> None:
        self._answers[sample.index] = body
        self._unfinished -= 1
        if not self._unfinished:
            answers, self._answers = self._answers, []
            deliver = partial(self._answer_joined, sample, headers)
            self._pump = Pump(self.join.whole(answers), False, deliver, self._listener.misshapen)
            self._pump.start(sum([len(answer) for answer in answers]))

    def _answer_joined(self, sample: Sample, headers: bytes, body: bytes, ended: bool) -> None:
        self._listener.respond(sample, headers, body)

    def add_events(self, sample: Sample, headers: bytes, events: bytes, last: bool) -> None:
        if self._pump is not None:
            self._waiting.append((sample, headers, events, last))
            return
        self._unfinished -= last
        steps = self.join.events(sample.index, events, not self._unfinished)
        if len(events) > PORTION:
            self._pump = Pump(steps, True, partial(self._events_joined, sample, headers), self._listener.misshapen)
            self._pump.start_soon()
            return
        try:
            joined = b"".join(steps)
        except MISSHAPEN:
            self._listener.misshapen()
        else:
            self._listener.send_events(sample, headers, joined, self.join.failed or not self._unfinished)

    def _events_joined(self, sample: Sample, headers: bytes, events: bytes, ended: bool) -> None:
        self._listener.send_events(sample, headers, events, ended and (self.join.failed or not self._unfinished))
        if ended:
            self._pump = None
            while self._waiting and not self.is_busy:  # Compiled, `_pump` could only be None here.
                self.add_events(*self._waiting.popleft())
            self._listener.client_pressure_changed()

    def close(self) -> None:
        self._waiting.clear()
        if self._pump is not None:
            self._pump.cancel()
            self._pump = None
