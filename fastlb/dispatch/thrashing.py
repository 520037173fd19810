"""Whether one role's workers spend their time on recomputing what they have evicted. This module does no I/O."""

from math import exp, inf
from typing import Final

from .shares import OUTPUT_WORK

SOON_SECS: Final = 30.0  # No memory is kept for a conversation that has been idle for longer.
_MEMORY_SECS: Final = 20.0  # The sums fade with this time constant.
_FEWEST_MISSES: Final = 2.5
_WASTED: Final = 0.33  # The hold begins when this share of the work is recomputation.
_GAIN: Final = 1.5  # It goes on while the workers serve this many times the tokens that they could compute.
_SETTLING_SECS: Final = 60.0  # After this time, the sums no longer show how things were before a change.
_RESPITE_SECS: Final = 300.0  # A hold that has not paid stays off for this long.
_SUSTAINED: Final = 0.5
# Each return moves the horizon by this share. The first ones move it further, since it starts from a guess.
_GAP_STEP, _FIRST_GAP_STEP = 0.02, 0.15


class Thrashing:
    """Hears how turns end, and says whether cold turns should wait.

    The hold begins when all of these are true:

    - The workers have had a deep queue for half of the last 20 s. So what they compute now is their top speed.
    - A third of that work is recomputing conversations that came back soon.
    - The conversations that fit in the caches would be served more tokens a second than all get now, and 1.5 times the
      top speed. That is false where conversations pause for long, since their memory would be kept idle.

    It ends when the queue is gone, and the workers serve fewer than 1.5 times the tokens that they could compute.
    """

    def __init__(self, decodes: bool) -> None:
        self.is_holding = False
        self.horizon = 10.0  # Nine in ten of the conversations that return soon do so within this many seconds.
        self._gap_step = _FIRST_GAP_STEP
        self._output_work = OUTPUT_WORK if decodes else 0
        self._seconds = self._work = self._wasted = self._served = self._misses = 0.0
        self._answers = self._returns = self._tokens = self._outputs = 0.0
        self._token_secs = 0.01  # No output token has been seen to take less than this.
        self._speed = self._deep_seconds = 0.0
        self._swept_at = self._next_change = self._deep_at = -inf

    @property
    def return_rate(self) -> float:
        """The share of answers that soon have a next turn."""
        return min(self._returns / max(self._answers, 1.0), 1.0)

    @property
    def mean_tokens(self) -> float:
        return self._tokens / max(self._answers, 1e-9)

    @property
    def mean_output(self) -> int:
        return int(self._outputs / max(self._answers, 1e-9))

    def returned(self, gap: float) -> None:
        self._returns += 1
        step = 1 + 9 * self._gap_step if gap > self.horizon else 1 - self._gap_step
        self._gap_step = max(0.93 * self._gap_step, _GAP_STEP)
        self.horizon = min(max(self.horizon * step, 0.5), SOON_SECS)

    def ended(self, tokens: int, cached: int, output: int, recomputed: int, seconds: float) -> None:
        self._token_secs = min(self._token_secs, seconds / max(output, 1))
        self._answers += 1
        self._tokens += tokens
        self._outputs += output
        self._work += tokens - cached + self._output_work * output
        self._served += tokens + self._output_work * output
        self._wasted += recomputed
        self._misses += 2 * recomputed > tokens - cached

    def sweep(self, is_busy: bool, has_deep_queue: bool, has_waiters: bool, room: float, now: float) -> None:
        """Conversations may take `room` tokens of the caches."""
        seconds, self._swept_at = min(now - self._swept_at, 1.0), now
        if not (is_busy or self.is_holding):  # No time passes then, so an idle fleet keeps what it has learned.
            return
        self._fade(exp(-seconds / _MEMORY_SECS), seconds, has_deep_queue)
        if has_deep_queue:
            self._deep_at = now
        if now < self._next_change:
            return
        speed, served = self._work / self._seconds, self._served / self._seconds
        if not self.is_holding:
            is_thrashing = self._misses >= _FEWEST_MISSES and self._wasted > _WASTED * self._work
            would_serve = room / (self.horizon + self._token_secs * self.mean_output)
            if (
                is_thrashing
                and self._deep_seconds > _SUSTAINED * _MEMORY_SECS
                and would_serve > max(served, _GAIN * speed)
            ):
                self.is_holding, self._speed, self._next_change = True, speed, now + _SETTLING_SECS
        elif self._deep_seconds < _MEMORY_SECS / 2 and served < _GAIN * self._speed:
            self.is_holding, self._next_change = False, now + _RESPITE_SECS * has_waiters

    def shows_size(self, hit: bool, now: float) -> bool:
        """Whether a reply says how large a cache is. A turn that waits in an engine has no memory there yet.

        So under a deep queue the router takes too much for evicted. And without the hold, a miss may come from a wait.
        """
        return now - self._deep_at > _MEMORY_SECS if hit else self.is_holding and now >= self._next_change

    def _fade(self, kept: float, seconds: float, is_deep: bool) -> None:
        self._seconds, self._deep_seconds = (
            self._seconds * kept + seconds,
            self._deep_seconds * kept + seconds * is_deep,
        )
        self._work, self._wasted, self._served = self._work * kept, self._wasted * kept, self._served * kept
        self._answers, self._returns, self._misses = self._answers * kept, self._returns * kept, self._misses * kept
        self._tokens, self._outputs = self._tokens * kept, self._outputs * kept
