"""How many more requests each endpoint that decodes can take. This module does no I/O."""

from typing import Final

from ..fleet.worker import Endpoint

# An endpoint is measured against three marks.
TIGHT: Final = 0  # This is for requests that leave room for others.
FULL: Final = 1
WIDE: Final = 2  # This is for a prompt that is cached there.
_FILLS: Final = (0.95, 1.0, 1.5)  # The marks are at these shares of its slots and its memory.
_BACKLOGS: Final = (0.25, 2.0, 4.0)  # On a plain worker, they are also where this many chunks wait for prefill.

_RESERVE: Final = 512  # A decode engine keeps this many tokens free for each request. A plain one may keep fewer.
_TYPICAL: Final = 1024.0  # A request is taken to have this many tokens, where there are none to go by.
_PLENTY: Final = 10**6
_FADING: Final = 0.7


class Gauge:
    """Has an endpoint's last reading of /v1/loads, and what the router has sent since. Without readings it is empty."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint: Final = endpoint
        self.target: Final = endpoint.target
        self.spare = [0, 0, 0]  # It can take this many more requests before each mark.
        self.has_backlog = False  # Only a new reading can show that it has computed those prompts.
        self._is_plain = endpoint.worker.role == "regular"
        self._is_pooled = False
        self._usage: object = None
        self._renewed_at = 0.0
        self._slots = self._capacity = self._chunk = 0
        self._requests = self._tokens = self._uncomputed = self._load = 0  # These include what was sent since.
        self._recent = 0.0  # About this many requests were sent in the last second, which a reading may have missed.

    def note_sent(self, tokens: int, uncached: int, answers: int) -> None:
        self._read()
        self._load += 1
        self._requests += answers
        self._tokens += uncached if self._is_plain else tokens
        self._uncomputed += uncached
        self._recent += 1

    def sweep(self) -> None:
        self._recent *= _FADING

    def _read(self) -> None:
        usage = self.endpoint.usage
        if usage is self._usage:
            return
        self._usage, self._chunk, self._is_pooled = usage, self.target.traits.chunk, self.target.traits.pooled
        if not usage.renewed_at or usage.renewed_at != self._renewed_at:  # During a long step it repeats itself.
            self._renewed_at, self._slots, self._capacity = float(usage.renewed_at), usage.slots, usage.capacity
            self._requests, self._tokens, self._load = usage.requests, usage.tokens, usage.load
            self._uncomputed = usage.uncomputed

    def measure(self, stretch: float) -> None:
        """Readings come `stretch` times further apart than they should, so that much more is sent between two."""
        self._read()
        load, known = self.target.load, self._requests
        requests = max(known + load - self._load, 0)
        requests = max(requests, min(load, requests + int(self._recent + _FADING)))
        size = self._tokens / known if self._tokens and known else _TYPICAL
        is_read = bool(self._slots or self._capacity)
        backlog = self._uncomputed / (self._chunk * stretch) if self._is_plain and is_read and load else 0.0
        self.has_backlog = backlog >= _BACKLOGS[TIGHT]
        for mark in range(3):
            # An engine that spreads requests over its ranks itself needs a queue to keep them all full.
            fill, limit = _FILLS[WIDE if self._is_pooled and mark else mark], _PLENTY
            if self._slots:
                limit = int(fill * self._slots)
            if self._capacity:
                limit = min(limit, int(fill * self._capacity / (size + (0 if self._is_plain and mark else _RESERVE))))
            spare = 0 if backlog >= _BACKLOGS[mark] else limit - requests
            self.spare[mark] = max(spare, 0 if load else 1)  # Other replicas cannot keep this one out altogether.


class Group:
    """Some endpoints, of which a request needs any one."""

    def __init__(self, gauges: list[Gauge]) -> None:
        self.gauges: Final = gauges
