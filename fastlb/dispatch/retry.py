"""What a ticket remembers of its failed attempts."""

import random
from collections import Counter
from time import monotonic

from ..fleet.breaker import HALF_OPEN, SHAKY
from ..fleet.lineup import Lineup, Targets
from ..fleet.registry import Fleet
from ..fleet.worker import Worker
from .failures import DUPLICATE, ERROR, LATE_ABORT, REFUSED, STALE, UNREACHED, Failure, Kind

# The router brought these failures on itself, so they use up no try. Each has the wait that follows it.
_FREE_WAITS = {STALE: 0.0, LATE_ABORT: 0.0, DUPLICATE: 0.25}
# An engine polls a connection that is not streaming every 4 s, and holds the rid until it finds it closed.
_FREE_SECS = 10

# A retry goes to the workers with the fewest strikes. One that failed this very request is the worst bet, then one
# whose last leg went wrong for someone else, and then one that was only the partner in a failed transfer.
_CULPRIT_STRIKES, _SETBACK_STRIKES, _PARTNER_STRIKES = 3, 2, 1


class Retries:
    """Decides whether and when a ticket is tried again, which workers it avoids, and who is blamed.

    Blame that depends on how the request fares elsewhere is kept back until `conclude`.
    """

    def __init__(self, fleet: Fleet) -> None:
        self.fresh = False  # Workers close their idle connections all at once, so a retry takes no second one.
        self.contested = False  # A refusal has been put to another worker, which happens once.
        self.exhausted = False  # The last failure would have been retried, had a try been left.
        self._fleet, self._args = fleet, fleet.args
        self._tries = 0
        self._last_failure = monotonic()
        self._strikes: Counter[Worker] = Counter()
        self._suspects: dict[Worker, Kind] = {}
        self._unmet: list[tuple[Worker, Worker]] = []  # These pairs failed their handshakes.

    def note(self, failure: Failure, culprit: Worker, partner: Worker | None) -> bool:
        """Returns whether the culprit is new to this ticket."""
        kind = failure.kind
        if kind in _FREE_WAITS:
            return False
        if kind.blame == "if common" and partner is not None:
            culprit, partner = self._note_handshake(prefill=partner, decode=culprit)
        is_new = culprit not in self._strikes
        self._strikes[culprit] += _CULPRIT_STRIKES
        if partner is not None and kind is ERROR:
            self._strikes[partner] += _PARTNER_STRIKES
        if kind.blame != "never":
            culprit.record.set_back()
        if kind.blame == "always" or (kind.blame == "unless repeated" and culprit.breaker.state == HALF_OPEN):
            self._blame(culprit)
        elif kind.blame in ("unless repeated", "if accepted"):
            self._suspects[culprit] = kind
            self.contested = self.contested or kind.blame == "if accepted"
        if kind is REFUSED and self.contested:  # Two workers agree, so the request is at fault.
            for worker in self._strikes:
                worker.record.excuse()
        if kind is UNREACHED:
            culprit.wanted.set()
        return is_new

    def _note_handshake(self, prefill: Worker, decode: Worker) -> tuple[Worker, Worker]:
        prefill.record.fail_handshake()
        decode.record.fail_handshake()
        self._unmet.append((prefill, decode))
        if prefill.record.failed_handshakes != decode.record.failed_handshakes:
            return self._judge_handshakes(prefill, decode)
        # Nothing tells them apart yet, so the retry changes one of them and keeps the other.
        changed, kept = (prefill, decode) if self._fleet.lineup.peers(prefill) else (decode, prefill)
        self._strikes[kept] -= _PARTNER_STRIKES
        return changed, kept

    def _judge_handshakes(self, prefill: Worker, decode: Worker) -> tuple[Worker, Worker]:
        """Returns the likelier culprit and its partner. The innocent side meets other partners, which clears its count.

        Each of these failures has cost a request 15 s, so a few are enough to take the culprit out.
        """
        culprit, partner = sorted((prefill, decode), key=lambda worker: -worker.record.failed_handshakes)
        count = culprit.record.failed_handshakes
        is_common = count > partner.record.failed_handshakes and count >= min(self._args.cb_failure_threshold, SHAKY)
        if is_common and any(not peer.record.failed_handshakes for peer in self._fleet.lineup.peers(culprit)):
            culprit.eject(f"it failed {count} handshakes in a row with its partners")
        return culprit, partner

    def next_wait(self, kind: Kind, culprit_is_new: bool) -> float | None:
        """The seconds until the next attempt, or None if there is none."""
        args = self._args
        if not (kind.retried and args.retries_enabled):
            return None
        self.fresh = self.fresh or kind is STALE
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
        strikes = [self._strikes[each] + _SETBACK_STRIKES * bool(each.record.setbacks) for each in workers]
        fewest = min(strikes)
        return tuple(target for target, count in zip(targets, strikes, strict=True) if count == fewest)

    def conclude(self, served_by: list[Worker]) -> None:
        """Blame the suspects if the request was served after all, or if it had its error on one worker alone."""
        suspects, self._suspects, unmet, self._unmet = self._suspects, {}, self._unmet, []
        for worker, kind in suspects.items():
            if served_by or (len(suspects) == 1 and kind.blame == "unless repeated"):
                self._blame(worker)
        for worker in served_by if unmet else ():
            worker.record.meet()
        for prefill, decode in unmet:
            self._judge_handshakes(prefill, decode)

    def _blame(self, worker: Worker) -> None:
        worker.blame(self._fleet.lineup.peers(worker))
