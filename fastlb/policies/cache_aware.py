"""Send a prompt where its prefix is warm, unless the queue there costs more than the cache saves."""

import re
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Final

from .base import Policy, Prompt, Target
from .options import PolicyOptions
from .prefix_index import Prefix, PrefixIndex
from .ranking import ID_BYTES_PER_TOKEN, TEXT_BYTES_PER_TOKEN, Account, Ranking

# How much queued work a prompt will wait behind, per byte that the cache saves. More than 1, because work done
# twice also delays every later request and evicts someone else's prefix.
AFFINITY: Final = 6
DOUBTFUL_AFFINITY: Final = 2  # when the worker has probably evicted the prefix

REQUEST_WORK: Final = 256  # no request is free, however short or well cached
DECODE_SHARE: Final = 16  # on a worker that also decodes, a running request counts as this fraction of its prompt

# A prefix spreads once RUSH prompts in a row have parted from it, each within RUSH_GAP choices of its last use.
RUSH: Final = 3
RUSH_GAP: Final = 2
MAX_CANDIDATES: Final = 16

# The size of one generation of the index, in marks.
MARKS_PER_WORKER = 2**13
MIN_MARKS, MAX_MARKS = 2**15, 2**18

LARGE_ADDITION: Final = 8192
BASE64: Final = re.compile(rb"[A-Za-z0-9+/]{128}")


class CacheAware(Policy):
    """Weighs the worker that holds the longest prefix against the one with the least uncached work queued."""

    def __init__(self, options: PolicyOptions, decodes: bool = False, clock: Callable[[], float] = monotonic) -> None:
        self._options = options
        self._decodes = decodes
        self._clock = clock
        self._ranking = Ranking()
        self._index = PrefixIndex(options.max_tree_size)
        self._queued: dict[Prompt, tuple[Account, int]] = {}
        self._running: dict[Prompt, tuple[Account, int]] = {}
        self._choices = 0
        self._max_marks = MIN_MARKS
        self._written = 0  # in this generation of the index
        self._next_sweep = clock() + options.eviction_interval_secs

    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        ranking, index = self._ranking, self._index
        if targets is not ranking.targets:
            ranking.offer(targets)
            self._max_marks = min(max(MARKS_PER_WORKER * len(ranking.accounts), MIN_MARKS), MAX_MARKS)
        self._choices += 1
        content = prompt.content
        size = len(content)
        path = index.trace(content, prompt.scope)
        account, cached = self._weigh(path[0], size, parts=bool(path[2])) if path[0] else (ranking.order[0], 0)

        work = size - cached
        if prompt.token_ids:
            work = work * TEXT_BYTES_PER_TOKEN // ID_BYTES_PER_TOKEN
        # An inline image has far fewer tokens than bytes. One sample tells often enough: only the sum matters.
        if work < LARGE_ADDITION or not BASE64.match(content, (cached + size) // 2):
            account.written += work
            self._written += work
        account.forgotten = False
        index.record(path, account, self._choices)
        if index.size > self._max_marks or (self._written > self._options.max_tree_size and self._sweep_is_due()):
            index.age()
            self._written = 0

        work += REQUEST_WORK
        self._queued[prompt] = account, work
        if self._decodes:
            running = size // DECODE_SHARE + REQUEST_WORK
            self._running[prompt] = account, running
            work += running
        ranking.add(account, work)
        return account.target

    def prefilled(self, target: Target, prompt: Prompt) -> None:
        self._index.release_last_prompt()
        account, work = self._queued.pop(prompt)
        self._ranking.add(account, -work)

    def finished(self, target: Target, prompt: Prompt) -> None:
        if self._decodes:
            account, work = self._running.pop(prompt)
            self._ranking.add(account, -work)

    def forget(self, target: Target) -> None:
        self._ranking.forget(target)

    def _weigh(self, prefixes: dict[Prefix, int], size: int, parts: bool) -> tuple[Account, int]:
        """The worker for a prompt, and how much of it is cached there. `parts`: it is more than a repeat."""
        options = self._options
        free = self._ranking.order[0]
        cached_on_free = self._cached(free, prefixes)
        for prefix, matched in reversed(prefixes.items()):
            if matched <= cached_on_free:
                break
            warm, doubtful = self._best_holder(prefix)
            if warm is None:
                continue
            saving, wait = matched - cached_on_free, warm.work - free.work
            if parts:
                prefix.rush = prefix.rush + 1 if self._choices - prefix.seen <= RUSH_GAP else 0
                if prefix.rush >= RUSH and self._can_spare_a_copy(saving, wait):
                    prefix.rush = 0
                    break
            load, least = warm.target.load, free.target.load
            if load - least > options.balance_abs_threshold and load > least * options.balance_rel_threshold:
                break
            affinity = 1 if matched < options.cache_threshold * size else DOUBTFUL_AFFINITY if doubtful else AFFINITY
            # Prompts that share a prefix share its budget: once they have waited it out, another copy is cheaper.
            if wait + prefix.waited > affinity * saving:
                prefix.waited = 0
                break
            if parts and wait > saving:
                prefix.waited += wait - saving
            return warm, self._cached(warm, prefixes) if doubtful else matched
        return free, cached_on_free

    def _can_spare_a_copy(self, saving: int, wait: int) -> bool:
        """A burst of questions about one document, which its worker is still reading, must not occupy a busy fleet."""
        order = self._ranking.order
        return not order[0 if wait < saving else (len(order) - 1) // 2].work

    def _best_holder(self, prefix: Prefix) -> tuple[Account | None, bool]:
        """The least busy worker that holds `prefix`, or else that once did, and whether it is the latter."""
        holders = prefix.holders
        best, best_rank = None, (True, 0)
        for account in holders if len(holders) <= MAX_CANDIDATES else self._ranking.order[:MAX_CANDIDATES]:
            if account.place and account in holders:
                age = account.written - holders[account]
                rank = 0 < account.target.cache_tokens * TEXT_BYTES_PER_TOKEN < age, account.place
                if age <= self._options.max_tree_size and (best is None or rank < best_rank):
                    best, best_rank = account, rank
        return best, best_rank[0]

    def _cached(self, account: Account, prefixes: dict[Prefix, int]) -> int:
        for prefix in reversed(prefixes):
            if account in prefix.holders:
                age = account.written - prefix.holders[account]
                evicted = 0 < account.target.cache_tokens * TEXT_BYTES_PER_TOKEN < age
                if not evicted and age <= self._options.max_tree_size:
                    return prefixes[prefix]
        return 0

    def _sweep_is_due(self) -> bool:
        """Whether it is time to free the old generation, all of which `max_tree_size` has by now ruled out."""
        if self._written <= self._options.max_tree_size * len(self._ranking.order) or self._clock() < self._next_sweep:
            return False
        self._next_sweep = self._clock() + self._options.eviction_interval_secs
        return True
