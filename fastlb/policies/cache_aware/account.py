"""What `cache_aware` knows of one target."""

from math import inf
from typing import Final

from ..target import Target
from .pace import Pace

_FLUSH: Final = 2**48  # Writing this many tokens pushes everything out of any cache.
_SHRINK: Final = 0.8  # One miss takes the believed size of a cache down to this share, and no further.


class Account:
    """An account holds a target's work, its pace and the state of its cache.

    `written` only grows, and serves as the clock of the target's cache: a prefix is as old as the tokens written since
    its last use. A flush moves that clock far ahead, so the index needs no search for the target's prefixes.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.pace = Pace()
        self.work = 0  # The target has been charged this much, which has not yet been released.
        self.opens = -inf  # From this time on it should be sent more.
        self.place = 0  # The ranking sorts by this key, which is 0 while the target is not on offer.
        self.written = 0
        self.forgotten = False  # The target lost its cache and has not been chosen since.
        self._has_hit = False  # Before this, a miss may only mean that the engine does not report its hits.
        self._learned_capacity = 0

    def backlog(self, now: float) -> int:
        return self.work - self.pace.done(self.target.traits.chunk, now)

    @property
    def capacity(self) -> int:
        """A prefix stays cached while this many tokens are written after it. 0 means that no limit is known."""
        return self._learned_capacity or self.target.cache_tokens

    def open_at(self, time: float) -> None:
        self.opens = time

    def write(self, tokens: int) -> None:
        self.written += tokens
        self.forgotten = False

    def forget(self) -> None:
        self.written += _FLUSH
        self.forgotten = True

    def learn_capacity(self, age: int, hit: bool) -> None:
        """A reply has shown whether a prefix of this age was still cached."""
        capacity = self.capacity
        if hit:
            self._has_hit = True
            if 0 < capacity < age:
                self._learned_capacity = (capacity + age) // 2
        elif self._has_hit and (not capacity or age < capacity):
            self._learned_capacity = max(age, int(_SHRINK * min(capacity or _FLUSH, self.written)))
