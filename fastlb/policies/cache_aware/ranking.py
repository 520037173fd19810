"""Workers in the order in which they should get work, at a cost that hardly grows with their number."""

from collections.abc import Sequence
from typing import Final

from ..target import Target
from .account import Account

_TIE_BITS: Final = 44
_CLOSED: Final = 2**60  # This is beyond any work, even with a negative time added.


class Ranking:
    """The ranking sorts the accounts of the targets on offer: open ones by work, and then the others by opening time.

    An account's place holds that key in the high bits and the number of its last change in the low bits. So no two
    places are equal, and ties rotate: among equals, the account that was left alone longest comes first.
    """

    __slots__ = ("_changes", "accounts", "order", "targets")

    def __init__(self) -> None:
        self.targets: Sequence[Target] = ()
        self.accounts: dict[Target, Account] = {}
        self.order: list[Account] = []
        self._changes = 0

    def offer(self, targets: Sequence[Target], now: float) -> None:
        """Rank these targets only. The others keep their accounts, unless they are forgotten and idle."""
        offered = dict.fromkeys(targets)
        for target, account in list(self.accounts.items()):
            if target not in offered:
                account.place = 0
                if account.forgotten and not account.work:
                    del self.accounts[target]
        self.order = [self.account_of(target) for target in offered]
        for account in self.order:
            if not account.place:
                account.place = self._place_of(account, now)
        self.order.sort(key=lambda account: account.place)
        self.targets = targets

    def account_of(self, target: Target) -> Account:
        account = self.accounts.get(target)
        if account is None:
            account = self.accounts[target] = Account(target)
        return account

    def move(self, account: Account, now: float) -> None:
        """Call this after each change to the account's work or opening time."""
        if account.place:
            self.order.pop(self._index_of(account.place))
            account.place = self._place_of(account, now)
            self.order.insert(self._index_of(account.place), account)

    def _index_of(self, place: int) -> int:
        order, low, high = self.order, 0, len(self.order)
        while low < high:  # Compiled, this search costs a fraction of a call to `bisect`.
            middle = (low + high) >> 1
            if order[middle].place < place:
                low = middle + 1
            else:
                high = middle
        return low

    def _place_of(self, account: Account, now: float) -> int:
        self._changes += 1
        key = account.work if account.opens <= now else _CLOSED + int(account.opens * 1e6)
        return (key << _TIE_BITS) + self._changes
