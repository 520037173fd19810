"""When each request of a workload is sent. This module does no I/O."""

from collections.abc import Callable
from functools import partial

from perf.engine.timeline import Timeline

from .workloads import Workload

WARM_UP_CLIENTS = 16
REST_SECONDS = 1  # The fleet is idle for this long between the warm-up and the first measured request.


class Clients:
    """The clients call `send` with the number of each request, when it is due. Numbers are places in `requests`.

    The warm-up goes first, from a few clients that each send again at their first token. After it, a request is due at
    its own time or, if that is later, at the first token of its session's previous turn. The sender must report every
    request to `answered` once, even one that failed.
    """

    def __init__(self, workload: Workload, timeline: Timeline, send: Callable[[int], object]) -> None:
        self.requests = [*workload.warm_up, *workload.requests]
        self.measured = range(len(workload.warm_up), len(self.requests))
        self.sent_at: dict[int, float] = {}
        self.answered_at: dict[int, float] = {}
        self._timeline = timeline
        self._send = send
        self._zero = 0.0
        self._next_turns: dict[int, int] = {}

    def start(self) -> None:
        for number in range(min(WARM_UP_CLIENTS, self.measured.start)):
            self._send_now(number)
        if not self.measured.start:
            self._start_measured()

    def answered(self, number: int) -> None:
        self.answered_at[number] = self._timeline.now
        if number in self._next_turns:
            if self.requests[self._next_turns[number]].pause is None:
                self._plan(self._next_turns[number])
        elif len(self.sent_at) < self.measured.start:
            self._send_now(len(self.sent_at))
        elif len(self.answered_at) == self.measured.start:
            self._start_measured()

    def ended(self, number: int) -> None:
        """The whole answer has come. Only a workload whose turns have a `pause` needs this."""
        following = self._next_turns.get(number)
        if following is not None and (pause := self.requests[following].pause) is not None:
            self._timeline.at(self._timeline.now + pause, partial(self._send_now, following))

    def _start_measured(self) -> None:
        self._zero = self._timeline.now + REST_SECONDS
        last_turns: dict[int | str, int] = {}
        for number in self.measured:
            session = self.requests[number].session
            if session in last_turns:
                self._next_turns[last_turns[session]] = number
            else:
                self._plan(number)
            if session is not None:
                last_turns[session] = number

    def _plan(self, number: int) -> None:
        self._timeline.at(self._zero + self.requests[number].at, partial(self._send_now, number))

    def _send_now(self, number: int) -> None:
        self.sent_at[number] = self._timeline.now
        self._send(number)
