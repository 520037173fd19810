"""Where the time of one generation request went."""

import logging
import time
from typing import Final, Protocol

from .counters import Counters, RouteCounters
from .lines import Report, text_of

log: Final = logging.getLogger("fastlb.relay")

_MAX_MESSAGE: Final = 300
_now: Final = time.monotonic  # Compiled code calls this without looking it up in its module.


class Trace(Protocol):
    """The spans of one request. `tracing.py` makes them, and is imported only if traces are wanted."""

    def waited(self, wait: str, seconds: float) -> None: ...
    def begin_leg(self, leg: object, role: str, url: str, rank: int | None, tries: int) -> bytes: ...
    def end_leg(self, leg: object, error: str | None) -> None: ...
    def end(self, status: int, cause: str, phase: str, timeline: "Timeline") -> None: ...


class Timeline:
    """Hears what happens to a request's samples, for its access line, for the counters and for its trace.

    Where a request has several samples, `tries` and `queued` are those of the sample that had the most.
    """

    def __init__(self, id: bytes, counters: Counters, route: RouteCounters, trace: Trace | None) -> None:
        self.started: Final = _now()
        self.trace: Final = trace
        self.tries = 0
        self.queued = 0.0
        self.waited_for = ""  # Its longest wait was of this kind.
        self._longest = 0.0
        self.first_token = 0.0  # The first token came after this many seconds, or else is not known to have come.
        self.class_name = ""  # The access line names every class but the default.
        self.tokens: tuple[int, int, int] | None = None  # It had these prompt, cached and output tokens; -1 is unknown.
        self.answer_id = ""
        self._id = id
        self.counters: Final = counters
        self.route: Final = route

    def waited(self, wait: str, seconds: float, in_all: float) -> None:
        self.queued = max(self.queued, in_all)
        if seconds >= self._longest:
            self.waited_for, self._longest = wait, seconds
        self.counters.queue_wait[wait].observe(seconds)
        if self.trace is not None:
            self.trace.waited(wait, seconds)

    def has_class(self, name: str) -> None:
        self.class_name = name

    def used(self, prompt: int, cached: int, output: int) -> None:
        self.tokens = prompt, cached, output

    def answered_as(self, id: str) -> None:
        self.answer_id = self.answer_id or id

    def generated(self, tokens: int) -> None:
        """One whole answer had this many tokens, and has just ended."""
        if tokens > 1 and self.first_token:
            self.counters.between_tokens.observe((_now() - self.started - self.first_token) / (tokens - 1))

    def tried(self, tries: int) -> None:
        self.tries = max(self.tries, tries)

    def try_failed(self, level: int, tries: int, role: str, url: str, cause: str, status: int, message: str) -> None:
        fields = {"id": text_of(self._id), "try": tries, "role": role, "worker": url, "cause": cause, "status": status}
        log.log(level, Report("A try failed", fields | {"detail": message[:_MAX_MESSAGE]}))

    def retried(self, role: str) -> None:
        self.route.retries[role] += 1

    def resumed(self) -> None:
        self.counters.count_resume()

    def ran_out_of_tries(self, role: str) -> None:
        self.route.exhausted[role] += 1

    def prefilled(self) -> None:
        """An unstreamed answer shows no first token, but prefill has made one by now."""
        self.first_token = _now() - self.started

    def began_stream(self) -> None:
        self.first_token = seconds = _now() - self.started
        self.counters.first_token.observe(seconds)
