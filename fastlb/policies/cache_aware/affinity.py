"""Send a prompt where its prefix is warm, unless the queue there costs more than the cache saves."""

from typing import Final

from ..options import PolicyOptions
from .account import Account
from .job import Job
from .prefix_index import CACHED, DOUBTFUL, LOST, Path, Prefix, PrefixIndex
from .ranking import Ranking

DOUBTFUL_AFFINITY: Final = 2  # This factor applies when the worker has probably evicted the prefix.

# A prefix spreads once RUSH prompts in a row have parted from it, each within RUSH_GAP choices of its last use.
RUSH: Final = 3
RUSH_GAP: Final = 2

# When a prefix is cached on more workers than this, only this many of the least busy workers are considered.
MAX_CANDIDATES: Final = 16


class Affinity:
    """Weighs the *warm* worker, which holds the longest prefix of a prompt, against the *free* one, which ranks first.

    A prompt waits behind `factor` times the work that the cache saves. The factor is above 1 because work done twice
    also delays every later request and evicts someone else's prefix. The warm worker's backlog counts only as far as it
    exceeds `tolerance` times the free one's.
    """

    def __init__(
        self, options: PolicyOptions, ranking: Ranking, index: PrefixIndex, factor: int, tolerance: float
    ) -> None:
        self._ranking, self._index, self._factor, self._tolerance = ranking, index, factor, tolerance
        self._threshold = float(options.cache_threshold)
        self._load_gap, self._load_ratio = options.balance_abs_threshold, float(options.balance_rel_threshold)

    def weigh(self, job: Job, path: Path, choice: int, now: float) -> tuple[Account, int]:
        """Return the worker for a job, and how many of the prompt's bytes that worker has cached."""
        prefixes, parts = path.prefixes, bool(path.new)  # A prompt that does not part from the known ones is a repeat.
        free = self._ranking.order[0]
        cached_on_free = self.cached_bytes(free, prefixes)
        for prefix, matched in reversed(prefixes.items()):
            if matched <= cached_on_free:
                break
            warm, doubtful = self._best_holder(prefix, now)
            if warm is None:
                continue
            saving = job.work_with(cached_on_free) - job.work_with(matched)
            wait = warm.backlog(now) - int(self._tolerance * free.backlog(now))
            if parts:
                prefix.rush = prefix.rush + 1 if choice - prefix.seen <= RUSH_GAP else 0
                if prefix.rush >= RUSH and self._can_spare_a_copy(saving, wait):
                    prefix.rush = 0
                    break
            load, least = warm.target.load, free.target.load
            if load - least > self._load_gap and load > least * self._load_ratio:
                break
            factor = 1 if matched < self._threshold * job.size else DOUBTFUL_AFFINITY if doubtful else self._factor
            # Prompts that share a prefix share its budget: once they have waited it out, another copy is cheaper.
            if wait + prefix.waited > factor * saving:
                prefix.waited = 0
                break
            if parts and wait > saving:
                prefix.waited += wait - saving
            return warm, self.cached_bytes(warm, prefixes) if doubtful else matched
        return free, cached_on_free

    def best_match(self, path: Path, now: float) -> int:
        """The most bytes of the prompt that any worker on offer has cached."""
        for prefix, matched in reversed(path.prefixes.items()):
            warm, doubtful = self._best_holder(prefix, now)
            if warm is not None and not doubtful:
                return matched
        return 0

    def _can_spare_a_copy(self, saving: int, wait: int) -> bool:
        """Tell whether enough workers are idle to copy a popular prefix to another one.

        One idle worker is enough while the wait is short. Otherwise half must be idle, so that a burst of questions
        about a document that is still being prefilled does not occupy a busy fleet.
        """
        order = self._ranking.order
        return not order[0 if wait < saving else (len(order) - 1) // 2].work

    def _best_holder(self, prefix: Prefix, now: float) -> tuple[Account | None, bool]:
        """Return the least busy holder of `prefix`, and whether it has probably evicted the prefix.

        Such a doubtful holder is returned only if there is no other.
        """
        cached_on = prefix.cached_on
        best, best_retention, least = None, LOST, 0
        for account in cached_on if len(cached_on) <= MAX_CANDIDATES else self._ranking.order[:MAX_CANDIDATES]:
            if account.place and account in cached_on:
                retention, backlog = self._index.retention(account, cached_on[account]), account.backlog(now)
                is_freer = best is not None and (backlog < least or (backlog == least and account.place < best.place))
                if retention < best_retention or (retention == best_retention and is_freer):
                    best, best_retention, least = account, retention, backlog
        return best, best_retention == DOUBTFUL

    def cached_bytes(self, account: Account, prefixes: dict[Prefix, int]) -> int:
        for prefix in reversed(prefixes):
            if account in prefix.cached_on and self._index.retention(account, prefix.cached_on[account]) == CACHED:
                return prefixes[prefix]
        return 0
