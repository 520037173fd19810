"""Sticky routing by the client's own key."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from random import choice
from time import monotonic
from typing import Protocol

from xxhash import xxh3_64_intdigest

from .base import Policy, Prompt, Target
from .options import ASSIGNMENT_MODES, PolicyOptions

MAX_KEYS = 100_000
EXPIRIES_PER_CHOICE = 4  # A few expiries at a time outpace new keys, and never stall the loop after a long lull.


class SharedPins(Protocol):
    """The pins of all replicas, and those from before a restart."""

    def find(self, key: int) -> Target | None: ...
    def note(self, key: int, target: Target) -> None: ...


class Manual(Policy):
    """Requests with one routing key stay on one worker, and move only when that worker cannot be chosen.

    The policy pins each new key to a worker by the assignment mode. It keeps at most MAX_KEYS pins and drops idle ones;
    `_keys_on` always counts the pins of each worker. A shared pin outweighs this router's own.
    """

    def __init__(self, options: PolicyOptions, clock: Callable[[], float] = monotonic) -> None:
        if options.assignment_mode not in ASSIGNMENT_MODES:
            raise ValueError(f"assignment mode {options.assignment_mode!r} is not one of {', '.join(ASSIGNMENT_MODES)}")
        self._mode = options.assignment_mode
        self._max_idle = options.max_idle_secs or float("inf")
        self._clock = clock
        self._pins: OrderedDict[int, tuple[Target, float]] = OrderedDict()  # The longest idle key comes first.
        self._keys_on: Counter[Target] = Counter()
        self._targets: Sequence[Target] = ()
        self._offered: frozenset[Target] = frozenset()
        self._turn = 0
        self._shared: SharedPins | None = None

    def share(self, shared: SharedPins) -> None:
        self._shared = shared

    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        if not prompt.routing_key:
            return self._assign(targets, by_keys=False)
        if targets is not self._targets:
            self._targets, self._offered = targets, frozenset(targets)
        now = self._clock()
        self._expire(now)
        key = xxh3_64_intdigest(prompt.routing_key)  # Once hashed, a long key takes no more room than a short one.
        pin = self._pins.get(key)
        shared = self._shared.find(key) if self._shared else None
        shared = shared if shared in self._offered else None
        if pin and pin[0] in self._offered and now - pin[1] <= self._max_idle and shared in (None, pin[0]):
            target = pin[0]
            self._pins.move_to_end(key)
        else:
            if pin:
                self._unpin(key)
            elif len(self._pins) >= MAX_KEYS:
                self._unpin(next(iter(self._pins)))
            target = shared or self._assign(targets, by_keys=self._mode == "min_group")
            self._keys_on[target] += 1
        self._pins[key] = target, now
        if self._shared:
            self._shared.note(key, target)
        return target

    def _assign(self, targets: Sequence[Target], by_keys: bool) -> Target:
        if self._mode == "random":
            return choice(targets)
        self._turn = turn = (self._turn + 1) % len(targets)
        rotated = (*targets[turn:], *targets[:turn])
        return min(rotated, key=self._keys_on.__getitem__ if by_keys else lambda target: target.load)

    def _expire(self, now: float) -> None:
        for _ in range(EXPIRIES_PER_CHOICE):
            oldest = next(iter(self._pins), None)
            if oldest is None or now - self._pins[oldest][1] <= self._max_idle:
                return
            self._unpin(oldest)

    def _unpin(self, key: int) -> None:
        target, _ = self._pins.pop(key)
        self._keys_on[target] -= 1
        if not self._keys_on[target]:
            del self._keys_on[target]
