"""Workers in order of the work that they have been given, at a cost that hardly grows with their number."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from .base import Target

# Work is measured in bytes of prompt text. Only the ratios matter, and none of them closely.
TEXT_BYTES_PER_TOKEN: Final = 4
ID_BYTES_PER_TOKEN: Final = 6

_TURN_BITS: Final = 44
_FLUSH: Final = 2**64  # pushes everything out of any cache


@dataclass(slots=True, eq=False)
class Account:
    """What a policy knows of one target."""

    target: Target
    work: int = 0
    place: int = 0  # its sort key; 0 while it is not on offer
    written: int = 0  # all that was ever added to its cache
    forgotten: bool = False  # and not chosen since


class Ranking:
    """Among equals, the one that has been left alone longest comes first, so ties rotate."""

    __slots__ = ("_places", "_turn", "accounts", "order", "targets")

    def __init__(self) -> None:
        self.targets: Sequence[Target] = ()
        self.accounts: dict[Target, Account] = {}
        self.order: list[Account] = []
        self._places: list[int] = []
        self._turn = 0

    def offer(self, targets: Sequence[Target]) -> None:
        """Rank these targets only. The others keep their accounts, unless they are forgotten and idle."""
        offered = dict.fromkeys(targets)
        for target, account in list(self.accounts.items()):
            if target not in offered:
                account.place = 0
                if account.forgotten and not account.work:
                    del self.accounts[target]
        self.order = [self.accounts.get(target) or self._open(target) for target in offered]
        for account in self.order:
            if not account.place:
                self._turn += 1
                account.place = (account.work << _TURN_BITS) + self._turn
        self.order.sort(key=lambda account: account.place)
        self._places = [account.place for account in self.order]
        self.targets = targets

    def add(self, account: Account, work: int) -> None:
        account.work += work
        if account.place:
            places, order = self._places, self.order
            index = bisect_left(places, account.place)
            del places[index], order[index]
            self._turn += 1
            account.place = place = (account.work << _TURN_BITS) + self._turn
            index = bisect_left(places, place)
            places.insert(index, place)
            order.insert(index, account)

    def forget(self, target: Target) -> None:
        if account := self.accounts.get(target):
            account.written += _FLUSH
            account.forgotten = True

    def _open(self, target: Target) -> Account:
        account = self.accounts[target] = Account(target)
        return account
