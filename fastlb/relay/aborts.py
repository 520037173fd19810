"""The aborts that the router has sent to workers."""

from collections import OrderedDict
from collections.abc import Callable
from time import monotonic

SendAbort = Callable[[str, str], None]  # It takes a worker's URL and a rid.

ANYWHERE = ""  # This stands for the URL where another replica may have sent the abort to any worker.
_REMEMBERED_SECS = 30.0
_SWEEP_SECS = 2.5  # An engine aborts whatever has the rid of a stream 2 s after that was closed.


class SentAborts:
    """An engine keeps an abort for a rid that it does not run for 30 s, and ends the next request with that rid.

    Any abort can arrive just after its request has ended. So the router remembers them too, and can tell such an ending
    from one that somebody wants.
    """

    def __init__(self) -> None:
        self._sent: OrderedDict[tuple[str, str], float] = OrderedDict()  # Each abort can strike until this time.

    def note(self, url: str, rid: str, secs: float = _REMEMBERED_SECS) -> None:
        now = monotonic()
        self._sent[url, rid] = max(self._sent.pop((url, rid), now), now + secs)
        while next(iter(self._sent.values())) < now:
            self._sent.popitem(last=False)

    def note_closed(self, urls: list[str], rids: tuple[str, ...]) -> None:
        for url in urls:
            for rid in rids:
                self.note(url, rid, _SWEEP_SECS)

    def take(self, urls: list[str], rids: tuple[str, ...]) -> bool:
        """Whether an abort may be lying in wait at one of these workers. A request that goes there uses it up."""
        if not self._sent:
            return False
        times = [self._sent.pop((url, rid), None) for url in urls for rid in rids]
        times += [self._sent.get((ANYWHERE, rid)) for rid in rids]
        return any(time is not None and monotonic() <= time for time in times)
