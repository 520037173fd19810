"""What a ticket remembers of its failed attempts."""

import random
from collections import Counter
from time import monotonic

from ..fleet.fleet import Fleet
from ..fleet.lineup import Lineup, Targets
from ..fleet.worker import Worker
from .failures import BUSY, DUPLICATE, ERROR, LATE_ABORT, MOVED, REFUSED, STALE, UNREACHED, Failure, Kind, is_timeout
from .lease import Claim

# The router brought these failures on itself, so they use up no try. Each has the wait that follows it.
_FREE_WAITS = {STALE: 0.0, LATE_ABORT: 0.0, MOVED: 0.0, DUPLICATE: 0.25}
# An engine polls a connection that is not streaming every 4 s, and holds the rid until it finds it closed.
_FREE_SECS = 10
_BUSY_SECS = 1.0  # A request that has lost its place in an engine asks a full one again this often.

# A retry goes to the workers with the fewest strikes. One that failed this very request is the worst bet, then one
# whose last leg went wrong for someone else, and then one that was only the partner in a failed transfer.
_CULPRIT_STRIKES, _SETBACK_STRIKES, _PARTNER_STRIKES = 3, 2, 1


class Retries:
    """Decides whether and when a ticket is tried again, and which workers it avoids. It tells the judge of failures."""

    def __init__(self, fleet: Fleet) -> None:
        self.fresh = False  # Workers close their idle connections all at once, so a retry takes no second one.
        self.exhausted = False  # The last failure would have been retried, had a try been left.
        self.moved_from: Worker | None = None  # This worker was silent on the request.
        self._fleet, self._outliers, self._args = fleet, fleet.outliers, fleet.args
        self._tries = 0
        self._is_displaced = False
        self._last_failure = monotonic()
        self._strikes: Counter[Worker] = Counter()
        self._refuser: Claim | None = None
        self._excused: Claim | None = None  # Its error was put down to the request.

    @property
    def contested(self) -> bool:
        """Whether a refusal has been put to another worker, which happens once."""
        return self._refuser is not None

    def note(self, failure: Failure, claim: Claim, partner: Claim | None, may_retry: bool) -> bool:
        """`claim` is that of the leg that failed. Returns whether its worker is new to this ticket."""
        kind, worker, outliers, now = failure.kind, claim.worker, self._outliers, monotonic()
        if kind in _FREE_WAITS:
            return False
        is_new = worker not in self._strikes
        if kind.blame == "both" and partner is not None:
            self._note_transfer(failure, claim, partner)
            return is_new
        self._strikes[worker] += _CULPRIT_STRIKES
        if partner is not None and kind is ERROR:
            self._strikes[partner.worker] += _PARTNER_STRIKES
        if kind.blame != "never":
            outliers.set_back(worker)
        if kind.blame == "always":
            outliers.failed(worker, claim.sent_at, now)
        elif kind.blame == "unless repeated":
            is_retried = may_retry and self._args.retries_enabled
            if outliers.erred(worker, claim.prompt.likeness(), failure.message, is_retried, claim.sent_at, now):
                self._excused = claim
        elif kind.blame == "if accepted":
            self._refuser = claim
        if kind is REFUSED and self.contested:  # Two workers agree, so the request is at fault.
            for each in self._strikes:
                outliers.excuse(each)
        if kind is UNREACHED:
            worker.wanted.set()
        return is_new

    def _note_transfer(self, failure: Failure, claim: Claim, partner: Claim) -> None:
        """The retry changes the side that has missed more transfers and keeps the other, which shows who is right."""
        if is_timeout(failure) and partner.worker.waiting:  # The partner is only full.
            self._strikes[partner.worker] += _CULPRIT_STRIKES
            return
        prefill, decode = (claim.worker, partner.worker) if claim.role == "prefill" else (partner.worker, claim.worker)
        self._outliers.missed_transfer(prefill, decode, claim.sent_at, monotonic())
        lead = len(decode.engine.legs.unmet) - len(prefill.engine.legs.unmet)
        changes_decode = lead > 0 or (lead == 0 and self._fleet.lineup.peers(decode))  # Prefill may be warm by now.
        changed, kept = (decode, prefill) if changes_decode else (prefill, decode)
        self._strikes[changed] += _CULPRIT_STRIKES
        self._strikes[kept] -= _PARTNER_STRIKES

    def note_resume(self, warm: Claim | None) -> None:
        self._is_displaced = True
        if warm is not None:
            self._strikes[warm.worker] -= _PARTNER_STRIKES

    def note_move(self, worker: Worker) -> None:
        self.moved_from = worker

    def next_wait(self, kind: Kind, culprit_is_new: bool) -> float | None:
        """The seconds until the next attempt, or None if there is none."""
        args = self._args
        if not (kind.retried and args.retries_enabled):
            return None
        self.fresh = self.fresh or kind is STALE
        self._is_displaced = self._is_displaced or kind is MOVED
        if kind is BUSY and self._is_displaced:
            return _BUSY_SECS
        if kind is not DUPLICATE:
            self._last_failure = monotonic()
        if kind in _FREE_WAITS:
            return _FREE_WAITS[kind] if monotonic() - self._last_failure < _FREE_SECS else None
        # What never arrived can harm nobody. Other tries stay few, so that a harmful request cannot visit all workers.
        if not (kind is UNREACHED and culprit_is_new):
            self._tries += 1
        if self._tries >= args.retry_max_retries:
            self.exhausted = True
            return None
        grown = args.retry_initial_backoff_ms * args.retry_backoff_multiplier ** min(max(self._tries - 1, 0), 100)
        jitter = 1 + args.retry_jitter_factor * (2 * random.SystemRandom().random() - 1)
        return min(grown, args.retry_max_backoff_ms) * jitter / 1000

    def candidates(self, targets: Targets, lineup: Lineup) -> Targets:
        workers = [lineup.candidates[target].endpoint.worker for target in targets]
        troubled = {each for each in workers if each.engine.legs.setbacks or each.engine.legs.cannot_transfer}
        strikes = [self._strikes[each] + _SETBACK_STRIKES * (each in troubled) for each in workers]
        fewest = min(strikes)
        return tuple(target for target, count in zip(targets, strikes, strict=True) if count == fewest)

    def served(self, workers: list[Worker]) -> None:
        """What seemed the request's fault was the worker's, if others have now served it."""
        for claim in (self._refuser, self._excused):
            if claim is not None and claim.worker not in workers:
                self._outliers.failed(claim.worker, claim.sent_at, monotonic())
