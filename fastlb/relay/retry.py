"""What a request remembers of its failed tries."""

import random
from collections import Counter
from collections.abc import Sequence
from time import monotonic

from ..fleet.registry import Fleet
from ..fleet.worker import Seat, Worker
from .failures import DOUBTED, DUPLICATE, ERROR, EXHAUSTED, STALE, UNREACHED, Failure, Kind

# Failures that the router brought on itself, which use up no try, and the wait after each.
_FREE_WAITS = {STALE: 0, DOUBTED: 0.01, DUPLICATE: 0.25}
# An engine polls a connection that is not streaming every 4 s, and holds the rid until it finds it closed.
_FREE_SECS = 10


class Retries:
    def __init__(self, fleet: Fleet) -> None:
        self.fresh = False  # workers close their idle connections all at once, so take no second one
        self._fleet, self._args = fleet, fleet.args
        self._tries = 0
        self._last_failure = monotonic()
        self._strikes: Counter[Worker] = Counter()
        self._suspects: set[Worker] = set()

    def after(self, failure: Failure, culprit: Worker | None, partner: Worker | None) -> float | None:
        """Note a failure. Returns the seconds until the next try, or None if there is none."""
        args, kind = self._args, failure.kind
        self.fresh = self.fresh or kind is STALE
        if kind is not DUPLICATE and kind is not DOUBTED:
            self._last_failure = monotonic()
        if kind in _FREE_WAITS:
            return _FREE_WAITS[kind] if monotonic() - self._last_failure < _FREE_SECS else None
        news = culprit not in self._strikes
        if culprit is not None:
            self._note(kind, culprit, partner)
        if not kind.retried or args.disable_retries or args.retry_max_retries <= 1:
            return None
        # What never arrived can harm nobody. Other tries stay few: a request that ends workers must not visit all.
        if not (kind is UNREACHED and news):
            self._tries += 1
        if self._tries >= args.retry_max_retries:
            return None
        grown = args.retry_initial_backoff_ms * args.retry_backoff_multiplier ** min(max(self._tries - 1, 0), 100)
        jitter = 1 + args.retry_jitter_factor * (2 * random.SystemRandom().random() - 1)
        return min(grown, args.retry_max_backoff_ms) * jitter / 1000

    def _note(self, kind: Kind, culprit: Worker, partner: Worker | None) -> None:
        self._strikes[culprit] += 3
        if partner is not None and kind is ERROR:  # a failed transfer can be either side's fault
            self._strikes[partner] += 1
        if kind.retried and kind is not EXHAUSTED:
            culprit.breaker.wary = True
        if kind.blame == "always":
            culprit.breaker.failed()
        elif kind.blame == "unless repeated":
            self._suspects.add(culprit)

    def best_bets(self, seats: Sequence[Seat]) -> Sequence[Seat]:
        """Those that have failed least: this request, or the last one that they got."""
        doubts = [self._strikes[seat.worker] + 2 * seat.worker.breaker.wary for seat in seats]
        least = min(doubts)
        return [seat for seat, doubt in zip(seats, doubts, strict=True) if doubt == least]

    def settle(self, succeeded: bool) -> None:
        """Blame the workers that answered with errors, unless the request failed wherever it could go."""
        suspects, self._suspects = self._suspects, set()
        for worker in suspects:
            if succeeded or (len(suspects) == 1 and len(self._fleet.groups[worker.role].workers) > 1):
                worker.breaker.failed()
