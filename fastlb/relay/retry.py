"""What a request remembers of its failed tries."""

import random
from collections import Counter
from collections.abc import Sequence
from time import monotonic

from ..args import RouterArgs
from ..fleet.worker import Seat, Worker
from .failures import DUPLICATE, ERROR, Failure

# An engine polls a connection that is not streaming every 4 s, and holds the rid until it finds it closed.
_DUPLICATE_SECS = 10
_DUPLICATE_WAIT_SECS = 0.25


class Retries:
    def __init__(self, args: RouterArgs) -> None:
        self._args = args
        self._tries = 0
        self._last_failure = 0.0
        self._strikes: Counter[Worker] = Counter()
        self._suspects: set[Worker] = set()

    def note(self, failure: Failure, culprit: Worker | None, partner: Worker | None) -> None:
        if culprit is None:
            return
        self._strikes[culprit] += 2
        if partner is not None and failure.kind is ERROR:  # a failed transfer can be either side's fault
            self._strikes[partner] += 1
        if failure.kind.blame == "always":
            culprit.breaker.failed()
        elif failure.kind.blame == "unless repeated":
            self._suspects.add(culprit)

    def wait_after(self, failure: Failure) -> float | None:
        """Seconds until the next try, or None if there is none."""
        args = self._args
        if failure.kind is DUPLICATE:
            return _DUPLICATE_WAIT_SECS if monotonic() - self._last_failure < _DUPLICATE_SECS else None
        self._tries += 1
        self._last_failure = monotonic()
        if not failure.kind.retried or args.disable_retries or self._tries >= args.retry_max_retries:
            return None
        grown = args.retry_initial_backoff_ms * args.retry_backoff_multiplier ** min(self._tries - 1, 100)
        jitter = 1 + args.retry_jitter_factor * (2 * random.SystemRandom().random() - 1)
        return min(grown, args.retry_max_backoff_ms) * jitter / 1000

    def least_tried(self, seats: Sequence[Seat]) -> Sequence[Seat]:
        fewest = min(self._strikes[seat.worker] for seat in seats)
        return [seat for seat in seats if self._strikes[seat.worker] == fewest]

    def settle(self, succeeded: bool) -> None:
        """Blame the workers that answered with errors, unless the request fails wherever it goes."""
        suspects, self._suspects = self._suspects, set()
        if succeeded or len(suspects) == 1:
            for worker in suspects:
                worker.breaker.failed()
