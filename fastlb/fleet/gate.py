"""Holds new generation back while the fleet is paused, asleep or changing weights."""

from collections import OrderedDict
from collections.abc import Callable


class Gate:
    def __init__(self) -> None:
        self.reasons: dict[object, str] = {}  # by who closed it; open when empty
        self.waiting: OrderedDict[Callable[[], None], None] = OrderedDict()
        self.closings = 0
        self.draining = 0  # how many callers wait for running requests to end

    def close(self, owner: object, reason: str) -> None:
        self.reasons[owner] = reason
        self.closings += 1

    def open(self, owner: object) -> None:
        self.reasons.pop(owner, None)
        while self.waiting and not self.reasons:
            resume, _ = self.waiting.popitem(last=False)  # one by one: each may end others
            resume()

    @property
    def idle(self) -> bool:
        """Whether workers have a reason not to answer probes."""
        return bool(self.reasons) and not self.draining

    @property
    def why(self) -> str:
        return " and ".join(dict.fromkeys(self.reasons.values()))
