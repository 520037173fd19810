"""The index remembers which workers were sent which prefixes, as chained hashes of the prompt's bytes.

A prompt is hashed at *marks*. The coarse marks are the same for all prompts and grow apart with depth, so a long
prompt has few. Past its last coarse mark, a prompt has a fine mark for each binary digit of the remaining length,
so that a binary search from a later turn finds where it ended.
"""

from itertools import pairwise
from typing import Final

from xxhash import xxh3_64_intdigest

from .account import Account

_digest: Final = xxh3_64_intdigest  # Compiled code calls this without looking it up in its module.

PREFIX_SIZE: Final = 4  # A Prefix takes the memory of about this many marks.

# `PrefixIndex.retention` gives one of these answers about a prefix that a worker was once sent.
CACHED: Final = 0
DOUBTFUL: Final = 1  # The worker has since taken in more than its cache holds.
LOST: Final = 2  # The worker has since taken in more than the index remembers, or its cache was flushed.

# A block lies between two coarse marks, and has a start, a stop and a finest step.
# Short prompts are cheap to prefill again, so they are matched roughly.
_EIGHTHS_OF_OCTAVES = (eighths << shift for shift in range(11, 37) for eighths in range(8, 16))
_BLOCKS: Final = (
    (0, 64, 64),
    (64, 256, 64),
    (256, 1024, 128),
    (1024, 2048, 128),
    *((start, stop, 1) for start, stop in pairwise((2048, 3072, 4096, 6144, 8192, 12288, *_EIGHTHS_OF_OCTAVES))),
)


class Prefix:
    """A run of marks between two points at which prompts ended or parted, like an edge of a radix tree.

    All marks of the run share this object, and so are cached on the same workers. A prompt that ends or parts inside
    the run splits it in two.
    """

    __slots__ = ("cached_on", "conversation", "end", "rush", "seen", "waited", "writer")

    def __init__(
        self, end: int, cached_on: dict[Account, int], seen: int, writer: int, rush: int = 0, waited: int = 0
    ) -> None:
        self.end = end
        self.conversation = 0  # A prompt of this conversation ended here.
        self.cached_on = cached_on  # Each holder maps to its `written` at the time when it last used this prefix.
        self.seen = seen  # This is the number of the last choice whose prompt had this prefix.
        self.writer = writer  # This is the number of the last choice whose worker had to compute it.
        self.rush = rush  # This many prompts in a row have parted here, each soon after the one before.
        self.waited = waited  # Prompts that parted here waited behind this much work beyond what the cache saved.


Marks = dict[int, int]  # The hash at each mark leads to the mark's position.


class Path:
    """One prompt's way through the index."""

    __slots__ = ("known", "new", "prefixes")

    def __init__(self) -> None:
        self.prefixes: dict[Prefix, int] = {}  # The known prefixes come shortest first, each with how far it matches.
        self.known: Marks = {}
        self.new: Marks = {}


class PrefixIndex:
    """The index maps the hash at each mark to the prefix that the mark belongs to.

    `trace` looks a prompt up, and `remember` notes where it went; no other prompt may come between the two. The
    marks live in two generations, which bounds the memory without a list of ages. A lookup copies an old mark to the
    young generation, and `age` drops the marks that were not used since its last call.
    """

    __slots__ = ("_last", "_old", "_retained", "_young", "size")

    def __init__(self, retained: int) -> None:
        self._retained = retained  # A holder loses a prefix once this many tokens have been written after it.
        self._young: dict[int, Prefix] = {}
        self._old: dict[int, Prefix] = {}
        self.size = 0  # The young generation takes the memory of this many marks.
        # The samples of one request have the same content, so the last path is kept until the index changes under it.
        self._last: tuple[bytes | memoryview, bytes, Path] | None = None

    def retention(self, holder: Account, used: int) -> int:
        """Estimate whether `holder` still caches a prefix that it last used when its `written` was `used`."""
        since = holder.written - used
        if since > self._retained:
            return LOST
        return DOUBTFUL if 0 < holder.capacity < since else CACHED

    def age(self) -> None:
        self._old, self._young, self.size = self._young, {}, 0
        self._last = None

    def release_last_prompt(self) -> None:
        self._last = None

    def trace(self, content: bytes | memoryview, scope: bytes) -> Path:
        last = self._last
        if last is not None and last[0] is content and last[1] == scope:
            return last[2]
        path = self._search(content, scope)
        self._last = content, scope, path
        return path

    def _search(self, content: bytes | memoryview, scope: bytes) -> Path:
        length = len(content) - 1  # The last byte is a closing bracket or quote, which the next turn replaces.
        young, old = self._young, self._old
        path = Path()
        prefixes, known, new = path.prefixes, path.known, path.new
        key = last_known = _digest(scope) if scope else 0
        matched = 0
        for start, stop, grain in _BLOCKS:
            if stop > length:
                break
            key = _hash(content, start, stop, key)
            if new:
                new[key] = stop
            elif key in young or (key in old and self._renew(key)):
                prefixes[young[key]] = known[key] = matched = stop
                last_known = key
            else:
                new[key] = stop
                reach, finest = stop - 1, grain
        if known:  # The block in which the match ended may hold fine marks of earlier prompts.
            if not new:
                reach, finest = length, grain
            step = 1 << (reach - matched).bit_length() >> 1
            while step >= finest:
                if matched + step <= reach:
                    probe = _hash(content, matched, matched + step, last_known)
                    if probe in young or (probe in old and self._renew(probe)):
                        prefixes[young[probe]] = known[probe] = matched = matched + step
                        last_known = probe
                step >>= 1
        while matched < length and length - start >= grain:  # The prompt gets fine marks, for later turns to find.
            stop = start + (1 << (length - start).bit_length() - 1)
            key = _hash(content, start, stop, key)
            if stop > matched:
                new[key] = stop
            start = stop
        return path

    def follow(self, marks: Marks) -> Path:
        """Look up a prompt by the marks of an earlier `trace`, which may have been another router's."""
        self._last = None
        young, path = self._young, Path()
        for key, position in marks.items():
            if key in young or (key in self._old and self._renew(key)):
                path.prefixes[young[key]] = path.known[key] = position
            else:
                path.new[key] = position
        return path

    def remember(self, path: Path, account: Account, choice: int, cached: int, conversation: int) -> None:
        """The traced prompt went to `account`, which had its first `cached` bytes."""
        young, written = self._young, account.written
        for prefix, matched in path.prefixes.items():
            if matched < prefix.end:
                prefix = self._split(prefix, matched, path.known)
            if account not in prefix.cached_on:
                self._drop_lost(prefix)
                self.size += 1
            prefix.cached_on[account] = written
            prefix.seen = choice
            if matched > cached:
                prefix.writer = choice
        if path.new:
            self._last, prefix = None, Prefix(0, {account: written}, choice, choice)
            prefix.conversation = conversation
            for key, position in path.new.items():
                young[key], prefix.end = prefix, position
            self.size += len(path.new) + PREFIX_SIZE

    def _drop_lost(self, prefix: Prefix) -> None:
        cached_on = prefix.cached_on.items()
        prefix.cached_on = {holder: used for holder, used in cached_on if self.retention(holder, used) != LOST}

    def _split(self, prefix: Prefix, matched: int, known: Marks) -> Prefix:
        self._last = None
        head = Prefix(matched, dict(prefix.cached_on), prefix.seen, prefix.writer, prefix.rush, prefix.waited)
        for key in known:
            if self._young[key] is prefix:
                self._young[key] = head
        self.size += len(head.cached_on) + PREFIX_SIZE
        return head

    def _renew(self, key: int) -> bool:
        self._young[key] = self._old[key]
        self.size += 1
        return True


def _hash(content: bytes | memoryview, start: int, stop: int, seed: int) -> int:
    if isinstance(content, bytes):  # Compiled code slices three times faster where it knows the type.
        return _digest(content[start:stop], seed)
    return _digest(content[start:stop], seed)
