"""What the router believes to be in each endpoint's KV memory. This module does no I/O."""

from collections import OrderedDict
from typing import Final

from ..fleet.worker import Endpoint
from ..roles import Role
from .thrashing import SOON_SECS

_STEP: Final = 1.01  # Each reply that contradicts the believed size of a cache moves it by this factor.
_LEAST: Final = 0.8  # It stays between these multiples of the size that the engine states.
_MOST: Final = 16.0

# A conversation is at one of these stages.
ARRIVED: Final = 0  # Its next turn is in the router.
RUNNING: Final = 1  # That turn has memory on a worker, or is about to get it.
IDLE: Final = 2


class Conversation:
    """Turns of which each repeats the last one's prompt, or has its routing key. Sizes are in tokens."""

    def __init__(self, id: int, role: Role, shared: int) -> None:
        self.id, self.role = id, role
        self.stage = ARRIVED
        self.shared = shared  # This much of its first prompt was known from others, such as a system prompt.
        self.length = 0  # Its latest prompt has this many bytes.
        self.tokens = 0
        self.size = 0  # It takes this much memory of its own.
        self.cache: Cache | None = None  # It runs here, or is believed to be cached here.
        self.began_at = self.ended_at = 0.0
        self.reusable = 0  # If this turn came soon after the last, it could reuse this many of its own tokens.
        self.was_cached = False  # The router believed those to be cached when this turn began.
        self.is_back = False  # This turn went where the last one did.
        self._rested_in: Cache | None = None

    def arrive(self, length: int, tokens: int, is_soon: bool) -> None:
        """`is_soon` says that the turn has come soon enough for memory to be kept for it."""
        self.reusable = max(min(self.tokens, tokens) - self.shared, 0) if is_soon else 0
        self.stage, self.length, self.tokens = ARRIVED, length, tokens

    def run(self, cache: "Cache", output: int, now: float) -> None:
        self.began_at = now
        self.was_cached, self.is_back = self.cache is cache, self._rested_in is cache
        self.leave()
        self.stage, self.cache, self.size = RUNNING, cache, max(self.tokens - self.shared, 0) + output
        cache.add_running(self.size)

    def rest(self, tokens: int, cached: int, output: int, now: float) -> None:
        cache = self.cache
        self.leave()
        self.stage, self.tokens, self.ended_at = IDLE, tokens, now
        self.cache = self._rested_in = cache
        self.shared = min(self.shared, cached)  # What its worker had to compute is its own there.
        if cache is not None:  # The least size keeps a cache's list short.
            self.size = max(max(tokens - self.shared, 0) + output, int(cache.capacity) >> 13, 1)
            cache.add_idle(self)

    def flush(self) -> None:
        """What its next turn recomputes after a flush does not show that the cache is too small."""
        self.leave()
        self.ended_at -= SOON_SECS

    def leave(self) -> None:
        """It no longer has any memory."""
        cache, self.cache = self.cache, None
        if cache is not None and self.stage == RUNNING:
            cache.add_running(-self.size)
        elif cache is not None:
            cache.remove_idle(self)


class Cache:
    """One endpoint's conversations. As in the engine, the longest idle goes when they outgrow the memory."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.running = 0
        self.due = 0  # The conversations that are expected back take this much.
        self._idle = 0
        self._due: OrderedDict[Conversation, None] = OrderedDict()  # In both, the longest idle comes first.
        self._overdue: OrderedDict[Conversation, None] = OrderedDict()
        self._factor = 1.0

    @property
    def capacity(self) -> float:
        return self.endpoint.prefix_tokens * self._factor

    def learn(self, was_cached: bool, hit: bool) -> None:
        """Further tiers of cache, and prefixes that conversations share, show only in replies."""
        if hit != was_cached:
            self._factor = min(max(self._factor * (_STEP if hit else 1 / _STEP), _LEAST), _MOST)

    def add_running(self, size: int) -> None:
        self.running += size
        if size > 0:
            self._evict()

    def add_idle(self, conversation: Conversation) -> None:
        self._due[conversation] = None
        self.due += conversation.size
        self._idle += conversation.size
        self._evict()

    def remove_idle(self, conversation: Conversation) -> None:
        self._idle -= conversation.size
        if conversation in self._due:
            del self._due[conversation]
            self.due -= conversation.size
        else:
            del self._overdue[conversation]

    def _evict(self) -> None:
        while self.running + self._idle > self.capacity and (self._overdue or self._due):
            next(iter(self._overdue or self._due)).leave()

    def stop_expecting(self, before: float) -> None:
        """No memory is kept for the conversations that have been idle since this time."""
        while self._due and (oldest := next(iter(self._due))).ended_at < before:
            del self._due[oldest]
            self.due -= oldest.size
            self._overdue[oldest] = None

    def flush(self) -> None:
        for conversation in [*self._due, *self._overdue]:
            conversation.flush()
