"""Whether the whole fleet takes new generation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

PAUSE = "pause"  # This stands beside SGLang's memory tags, as one more part of a worker that can be suspended.
MEMORY_TAGS = frozenset(("kv_cache", "weights", "cuda_graph"))
UNREAD = "the stored state has not been read"  # Of all that close the gate, only this owner makes the router unready.


def awaited_calls(suspended: frozenset[str]) -> str:
    """Which calls would undo these suspensions."""
    calls = ["/continue_generation"] * (PAUSE in suspended) + ["/resume_memory_occupation"] * bool(suspended - {PAUSE})
    return " and ".join(calls)


class Gate:
    """Holds new generation back while the fleet is paused, has released its memory or changes its weights.

    The gate is open exactly while it has no reason. Each owner lifts its own, so holds may overlap.
    """

    def __init__(self, changed: Callable[[], None]) -> None:
        self.reasons: dict[object, str] = {}
        self.suspended: frozenset[str] = frozenset()
        self.closings = 0
        self.draining = 0  # This many callers wait for running requests to end.
        self._steps = 0
        self._stepped_at = 0.0
        self._changed = changed

    def close(self, owner: object, reason: str) -> None:
        self.reasons[owner] = reason
        self.closings += 1
        self._changed()

    def open(self, owner: object) -> None:
        if self.reasons.pop(owner, None):
            self._changed()

    def suspend(self, parts: frozenset[str]) -> None:
        """From now on exactly these parts are suspended."""
        self.suspended = parts
        if parts:
            what = "generation is paused" if PAUSE in parts else "memory is released"
            self.close(self, f"{what} until {awaited_calls(parts)}")
        else:
            self.open(self)

    def has_paused(self, suspended: frozenset[str]) -> bool:
        """Whether the router has paused a worker with these suspensions of its own, alone or with the fleet."""
        return PAUSE in self.suspended or PAUSE in suspended

    @property
    def is_unready(self) -> bool:
        return UNREAD in self.reasons

    @contextmanager
    def step(self, draining: bool = False) -> Iterator[None]:
        """Mark a wait of the router's own, which has its own deadline. It does not use up the held requests' time."""
        self._steps += 1
        self.draining += draining
        if draining:
            self._changed()
        try:
            yield
        finally:
            self._steps -= 1
            self.draining -= draining
            self._stepped_at = monotonic()

    @property
    def stalled_secs(self) -> float:
        """How long ago the last step ended."""
        return 0 if self._steps else monotonic() - self._stepped_at

    @property
    def idle(self) -> bool:
        """Whether workers have a reason not to answer probes."""
        return bool(self.reasons) and not self.draining

    @property
    def is_only_draining(self) -> bool:
        """Whether the workers still generate, so that a request that has begun may send its other samples."""
        return bool(self.draining) and not self.suspended

    @property
    def why(self) -> str:
        return " and ".join(dict.fromkeys(self.reasons.values()))
