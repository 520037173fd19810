"""Where each session, stored response and routing key lives. This module does no I/O."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from time import time

from xxhash import xxh3_64_intdigest

from ..formats.records import Home

MAX_HOMES = 2**18


def key_of(name: str) -> int:
    """A name is enough to read a stored response, so only its hash is kept."""
    return xxh3_64_intdigest(name.encode(errors="surrogatepass"))


class Homes:
    """The MAX_HOMES homes that were used last. Of two homes for one key, every replica keeps the later one."""

    def __init__(self) -> None:
        self.by_key: OrderedDict[int, Home] = OrderedDict()  # The longest idle home comes first.
        self._settled: Callable[[Home], None] | None = None

    def watch(self, settled: Callable[[Home], None]) -> None:
        """`settled` hears of each home that this router gives."""
        self._settled = settled

    def find(self, key: int) -> Home | None:
        if (home := self.by_key.get(key)) is not None:
            self.by_key.move_to_end(key)
        return home

    def settle(self, key: int, url: str | None, rank: int | None) -> None:
        earlier = self.by_key.get(key)  # It may come from a machine whose clock is ahead.
        home = Home(key, url, rank, max(time(), earlier.since + 0.001) if earlier else time())
        self._keep(home)
        if self._settled is not None:
            self._settled(home)

    def merge(self, homes: Iterable[Home]) -> None:
        for home in homes:
            if (earlier := self.by_key.get(home.key)) is None or home.since > earlier.since:
                self._keep(home)

    def _keep(self, home: Home) -> None:
        self.by_key[home.key] = home
        self.by_key.move_to_end(home.key)
        if len(self.by_key) > MAX_HOMES:
            self.by_key.popitem(last=False)
