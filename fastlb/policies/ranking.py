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
_FLUSH: Final = 2**64  # Writing this much pushes everything out of any cache.


@dataclass(slots=True, eq=False)
class Account:
    """An account holds what `cache_aware` knows of one target.

    `written` only grows, and serves as the clock of the target's cache: a prefix is as old as the bytes written since
    its last use. A flush moves that clock far ahead, so the index needs no search for the target's prefixes.
    """

    target: Target
    work: int = 0  # The target has been charged this much and has not yet done it.
    place: int = 0  # The ranking sorts by this key, which is 0 while the target is not on offer.
    written: int = 0  # This many bytes were ever added to the target's cache.
    forgotten: bool = False  # The target lost its cache and has not been chosen since.


class Ranking:
    """The ranking keeps the accounts of the targets on offer sorted by work, least first.

    An account's place holds its work in the high bits and the turn of its last change in the low bits. So no two
    places are equal, and ties rotate: among equals, the account that was left alone longest comes first. `_places[i]`
    is always `order[i].place`, which lets a binary search find an account.
    """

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
