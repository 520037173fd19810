"""Send a prompt where its prefix is warm, unless the queue there costs more than the cache saves."""

import re
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Final

from .base import Policy, Prompt, Target
from .options import PolicyOptions
from .prefix_index import DOUBTFUL, HELD, LOST, Prefix, PrefixIndex
from .ranking import ID_BYTES_PER_TOKEN, TEXT_BYTES_PER_TOKEN, Account, Ranking

# A prompt waits behind this much queued work for each byte that the cache saves. The factor is above 1 because work
# done twice also delays every later request and evicts someone else's prefix.
AFFINITY: Final = 6
DOUBTFUL_AFFINITY: Final = 2  # This factor applies when the worker has probably evicted the prefix.

REQUEST_WORK: Final = 256  # Every request costs this much more, however short or well cached it is.
DECODE_SHARE: Final = 16  # A request that runs on a plain worker counts as its prompt's size divided by this.

# A prefix spreads once RUSH prompts in a row have parted from it, each within RUSH_GAP choices of its last use.
RUSH: Final = 3
RUSH_GAP: Final = 2

# When a prefix has more holders than this, only this many of the least busy workers are considered.
MAX_CANDIDATES: Final = 16

# One generation of the index holds this many marks for each worker, within the two bounds.
MARKS_PER_WORKER = 2**13
MIN_MARKS, MAX_MARKS = 2**15, 2**18

# New content of at least this size is sampled for base64, which marks an inline image.
LARGE_ADDITION: Final = 8192
BASE64: Final = re.compile(rb"[A-Za-z0-9+/]{128}")


class CacheAware(Policy):
    """The `cache_aware` policy for prefill and plain workers.

    Each choice weighs the *warm* worker, which holds the longest prefix of the prompt, against the *free* worker,
    which has the least work queued. The chosen worker is charged for the uncached part of the prompt until
    `prefilled`. If it also decodes, it carries a smaller charge until `finished`. Each charge is remembered under its
    prompt and released exactly, so a worker without requests has no work.
    """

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
        self._written = 0  # All workers together were sent this much new content in the index's young generation.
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
        # An inline image has far fewer tokens than bytes. One sample is enough, as only the sum matters.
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
        """Return the worker for a prompt, and how many of the prompt's bytes that worker has cached.

        `parts` is true if the prompt parts from the known prefixes with new content, and false if it is a repeat.
        """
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
        """Tell whether enough workers are idle to copy a popular prefix to another one.

        One idle worker is enough while the wait is short. Otherwise half must be idle, so that a burst of questions
        about a document that is still being prefilled does not occupy a busy fleet.
        """
        order = self._ranking.order
        return not order[0 if wait < saving else (len(order) - 1) // 2].work

    def _best_holder(self, prefix: Prefix) -> tuple[Account | None, bool]:
        """Return the least busy holder of `prefix`, and whether it has probably evicted the prefix.

        Such a doubtful holder is returned only if there is no other.
        """
        holders = prefix.holders
        best, best_rank = None, (True, 0)
        for account in holders if len(holders) <= MAX_CANDIDATES else self._ranking.order[:MAX_CANDIDATES]:
            if account.place and account in holders:
                retention = self._index.retention(account, holders[account])
                rank = retention == DOUBTFUL, account.place
                if retention != LOST and (best is None or rank < best_rank):
                    best, best_rank = account, rank
        return best, best_rank[0]

    def _cached(self, account: Account, prefixes: dict[Prefix, int]) -> int:
        for prefix in reversed(prefixes):
            if account in prefix.holders and self._index.retention(account, prefix.holders[account]) == HELD:
                return prefixes[prefix]
        return 0

    def _sweep_is_due(self) -> bool:
        """Tell whether to free the old generation, because the average worker has taken in `max_tree_size` since."""
        if self._written <= self._options.max_tree_size * len(self._ranking.order) or self._clock() < self._next_sweep:
            return False
        self._next_sweep = self._clock() + self._options.eviction_interval_secs
        return True
