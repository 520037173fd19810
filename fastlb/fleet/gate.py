"""Whether the whole fleet takes new generation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

PAUSE = "pause"  # This stands beside SGLang's memory tags, as one more part of a worker that can be suspended.
MEMORY_TAGS = frozenset(("kv_cache", "weights", "cuda_graph"))
DRAIN = "drain "  # A part whose name starts so is suspended only while one call waits for running requests.


def lasting(suspended: set[str]) -> frozenset[str]:
    """The parts that stay suspended until a call brings them back."""
    return frozenset(part for part in suspended if not part.startswith(DRAIN))


def awaited_calls(suspended: set[str]) -> str:
    """Which calls would undo these suspensions."""
    calls = ["/continue_generation"] * (PAUSE in suspended) + ["/resume_memory_occupation"] * bool(suspended - {PAUSE})
    return " and ".join(calls)


class Gate:
    """Holds new generation back while the fleet is paused, has released its memory or changes its weights.

    The gate is open exactly while it has no reason. Each owner lifts its own, so holds may overlap.
    """

    def __init__(self, changed: Callable[[], None]) -> None:
        self.reasons: dict[object, str] = {}
        self.suspended: set[str] = set()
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
        self.suspended |= parts
        self._explain()

    def resume(self, parts: frozenset[str]) -> None:
        self.suspended -= parts
        self._explain()

    def has_paused(self, suspended: set[str]) -> bool:
        """Whether the router has paused a worker with these suspensions of its own, alone or with the fleet."""
        return PAUSE in self.suspended or PAUSE in suspended

    def _explain(self) -> None:
        if self.suspended:
            what = "generation is paused" if PAUSE in self.suspended else "memory is released"
            self.close(self, f"{what} until {awaited_calls(self.suspended)}")
        else:
            self.open(self)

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
        return bool(self.draining) and not lasting(self.suspended)

    @property
    def why(self) -> str:
        return " and ".join(dict.fromkeys(self.reasons.values()))
