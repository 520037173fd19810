"""Which workers were sent which prefixes, known by chained hashes of the prompt's bytes.

A prompt is hashed at *marks*. The coarse marks are the same for all prompts and grow apart with depth, so a long
prompt has few. Past its last coarse mark, a prompt has a fine mark for each binary digit of the remaining length,
so that a binary search from a later turn finds where it ended.
"""

from dataclasses import dataclass
from itertools import pairwise

from xxhash import xxh3_64_intdigest as digest

from .ranking import Account

SHORT_PROMPT = 2048  # a shorter one is cheap to prefill again, so it is matched less finely
SHORT_GRAIN = 64
PREFIX_SIZE = 4  # a Prefix takes the memory of about this many marks

_OCTAVES = (eighth << shift for shift in range(11, 37) for eighth in range(8, 16))
_BLOCKS = tuple(pairwise((0, 64, 256, 512, 1024, 2048, 4096, 6144, 8192, 12288, *_OCTAVES)))


@dataclass(slots=True, eq=False)
class Prefix:
    """The marks between two points at which prompts ended or parted."""

    end: int
    holders: dict[Account, int]  # each one's `written` when it last used this prefix
    seen: int  # the number of the last choice that passed through
    rush: int = 0  # prompts in a row that parted here, close on each other's heels
    waited: int = 0  # work that such prompts queued behind, to stay with the holders


# The known prefixes of a prompt, shortest first, with how far each matches; the keys of the known marks;
# the keys of the new marks; and the last mark.
Path = tuple[dict[Prefix, int], list[int], list[int], int]


class PrefixIndex:
    """Two generations of marks. Use renews a mark, and `age` drops those not used since the last call."""

    __slots__ = ("_old", "_retained", "_young", "size")

    def __init__(self, retained: int) -> None:
        self._retained = retained  # a holder loses a prefix once this much has been written after it
        self._young: dict[int, Prefix] = {}
        self._old: dict[int, Prefix] = {}
        self.size = 0  # the memory of this generation, in marks

    def age(self) -> None:
        self._old, self._young, self.size = self._young, {}, 0

    def trace(self, content: bytes | memoryview, scope: bytes) -> Path:
        length = len(content) - 1  # the next turn replaces the closing bracket or quote
        grain = 1
        if length >= SHORT_PROMPT:
            content = memoryview(content)
        else:
            grain = SHORT_GRAIN
            length -= length % grain
        young = self._young
        prefixes: dict[Prefix, int] = {}
        known: list[int] = []
        new: list[int] = []
        key = digest(scope)
        matched = gap = 0
        for start, stop in _BLOCKS:
            if stop > length:
                break
            key = digest(content[start:stop], key)
            if new:
                new.append(key)
            elif prefix := young.get(key) or self._renew(key):
                prefixes[prefix] = matched = stop
                known.append(key)
            else:
                new.append(key)
                gap = stop - start - 1
        if known:
            reach = matched + gap if new else length
            last = known[-1]
            step = 1 << (reach - matched).bit_length() >> 1
            while step >= grain:
                if matched + step <= reach:
                    probe = digest(content[matched : matched + step], last)
                    if prefix := young.get(probe) or self._renew(probe):
                        prefixes[prefix] = matched = matched + step
                        known.append(last := probe)
                step >>= 1
        while start < length:
            stop = start + (1 << (length - start).bit_length() - 1)
            key = digest(content[start:stop], key)
            if stop > matched:
                new.append(key)
            start = stop
        return prefixes, known, new, length

    def record(self, path: Path, account: Account, choice: int) -> None:
        """The traced prompt went to `account`."""
        prefixes, known, new, length = path
        young, written = self._young, account.written
        for prefix, matched in prefixes.items():
            if matched < prefix.end:
                prefix = self._split(prefix, matched, known)
            if account not in prefix.holders:
                self._drop_lost_holders(prefix)
                self.size += 1
            prefix.holders[account] = written
            prefix.seen = choice
        if new:
            prefix = Prefix(length, {account: written}, choice)
            for key in new:
                young[key] = prefix
            self.size += len(new) + PREFIX_SIZE

    def _drop_lost_holders(self, prefix: Prefix) -> None:
        holders = prefix.holders.items()
        prefix.holders = {holder: used for holder, used in holders if holder.written - used <= self._retained}

    def _split(self, prefix: Prefix, matched: int, known: list[int]) -> Prefix:
        head = Prefix(matched, dict(prefix.holders), prefix.seen, prefix.rush, prefix.waited)
        for key in known:
            if self._young[key] is prefix:
                self._young[key] = head
        self.size += len(head.holders) + PREFIX_SIZE
        return head

    def _renew(self, key: int) -> Prefix | None:
        if prefix := self._old.get(key):
            self._young[key] = prefix
            self.size += 1
        return prefix
