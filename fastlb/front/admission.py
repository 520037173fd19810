"""How many requests may run, and how fast they may start."""

import math
from collections import OrderedDict
from time import monotonic

from ..args import RouterArgs
from ..dispatch.ticket import Demand


class Admission:
    """Admits requests in their order of arrival, within the limits. A request keeps its slot until it leaves."""

    def __init__(self, args: RouterArgs) -> None:
        self.queued: OrderedDict[Demand, None] = OrderedDict()
        self.running: set[Demand] = set()
        self.admitted = 0
        self._size = args.queue_size
        self._cap = args.max_concurrent_requests if args.max_concurrent_requests > 0 else math.inf
        self._rate = float(args.rate_limit_tokens_per_second or 0)
        self._burst = self._tokens = max(self._rate, 1.0)  # The bucket holds one second's worth.
        self._filled = monotonic()

    def admit(self, demand: Demand) -> bool:
        if demand in self.running:
            return True
        if next(iter(self.queued), demand) is not demand or len(self.running) >= self._cap or not self._take_token():
            return False
        self.leave(demand)
        self.running.add(demand)
        self.admitted += 1
        return True

    def enqueue(self, demand: Demand) -> bool:
        """Returns False if there is no room."""
        if demand not in self.queued and len(self.queued) < self._size:
            self.queued[demand] = None
        return demand in self.queued

    def leave(self, demand: Demand) -> None:
        self.running.discard(demand)
        self.queued.pop(demand, None)

    def secs_until_token(self) -> float | None:
        """None if the first in line waits for a slot, and not for time to pass."""
        if not self._rate or len(self.running) >= self._cap:
            return None
        return max((1 - self._tokens) / self._rate, 0.001)

    def _take_token(self) -> bool:
        if not self._rate:
            return True
        now = monotonic()
        self._tokens, self._filled = min(self._burst, self._tokens + (now - self._filled) * self._rate), now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True
