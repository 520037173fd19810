"""The judge of sickness: which workers do much worse than their peers. It does no I/O, and is told the time."""

import re
from collections.abc import Callable, Iterable
from math import inf
from typing import Final

from ...args import RouterArgs
from ..lineup import Lineup
from ..reasons import FAIL, WAIT, Reason
from ..worker import Worker
from .breaker import CLOSED, HALF_OPEN, OPEN
from .evidence import SHAKY, Lapse, count

SILENT_SECS = 10.0  # The shorter times of silence are parts of this one.
HUNG_SECS = 60.0  # No step takes this long, and no media take this long to load.
_FEWEST_FOR_A_RATE: Final = 10  # Fewer failures than this say too little, unless they come in a row.
_WORSE: Final = 4  # A worker is blamed only if it fails this many times as often as its peers.
_MOST_WITNESSES: Final = 4096
_HANDSHAKE_AGE_SECS: Final = 30  # A transfer that ends now is taken to have had its handshake within this time.
_WORDS: Final = 40  # Two errors are the same if they agree in this many first characters, apart from numbers and ids.
_NUMBERS: Final = re.compile(r"\w*\d\w*")


class Outliers:
    """Hears how legs end and what workers owe, and says whether a worker is well, shaky or out.

    A shaky worker has lately served nothing. It may be nobody's fault, so it only gets no more than its share. A worker
    is taken out on evidence: it fails, cannot transfer or stays silent, on several different requests, while its peers
    do well. No more than a third of a role is out for failures at once.
    """

    def __init__(self, args: RouterArgs, lineup: Callable[[], Lineup], changed: Callable[[], None]) -> None:
        self.unasked: dict[Worker, None] = {}  # These are silent on too few requests, and should get one more.
        self._args, self._lineup, self._changed = args, lineup, changed
        self._errors: dict[tuple[str, str], dict[Worker, float]] = {}  # Each worker last gave this error then.
        self._witnesses: dict[object, list[tuple[Worker, Lapse]]] = {}

    # Legs

    def served(self, worker: Worker, is_trial: bool, sent_at: float, now: float) -> None:
        legs = worker.engine.legs
        was_shaky = legs.setbacks >= SHAKY
        legs.serve(sent_at, now)
        if was_shaky:
            self._changed()
        if is_trial:
            worker.breaker.succeed(now)

    @property
    def awaits_witnesses(self) -> bool:
        return bool(self._witnesses)

    def served_prompt(self, worker: Worker, likeness: bytes, now: float) -> None:
        """Prompts like this one can be served, so other workers' failures on them are their own."""
        self._confirm((worker.role, likeness), worker, -inf, inf, now)

    def set_back(self, worker: Worker) -> None:
        """It did not serve a leg: it failed, was busy or refused."""
        worker.engine.legs.set_back()
        if worker.engine.legs.setbacks == SHAKY:
            self._changed()

    def excuse(self, worker: Worker) -> None:
        """Its last setback was the request's fault."""
        if worker.engine.legs.setbacks >= SHAKY:
            self._changed()
        worker.engine.legs.excuse()

    def failed(self, worker: Worker, sent_at: float, now: float) -> None:
        """It failed in a way that no request can cause."""
        self._count(worker, Lapse(sent_at, now, None, False), now)

    def erred(
        self, worker: Worker, likeness: bytes, message: str, is_retried: bool, sent_at: float, now: float
    ) -> bool:
        """It gave an error that may be the request's own. Returns whether several peers' like errors suggest so."""
        words = _NUMBERS.sub("", message[:_WORDS])
        givers = self._errors.pop((worker.role, words), {})
        oldest = now - self._args.cb_window_duration_secs
        givers = {giver: at for giver, at in givers.items() if at >= oldest} | {worker: now}
        self._errors[worker.role, words] = givers
        if len(self._errors) > _MOST_WITNESSES:
            del self._errors[next(iter(self._errors))]
        if len(givers) > 1 and len(givers) > min((len(self._lineup().peers(worker)) + 1) // 2, SHAKY):
            for giver in givers:
                giver.engine.legs.forget(oldest, words)
            return True
        self._count(worker, Lapse(sent_at, now, (worker.role, likeness), not is_retried, words), now)
        return False

    def _count(self, worker: Worker, lapse: Lapse, now: float) -> None:
        if worker.breaker.state == HALF_OPEN:
            self._eject(worker, Reason.FAILING, "it failed again on trial", now)
        elif worker.breaker.state == CLOSED:
            worker.engine.legs.lapses.append(lapse)
            self._await_witness(worker, lapse)
            self._judge_legs(worker, now)

    # Transfers

    def transferred(self, prefill: Worker, decode: Worker, sent_at: float, now: float) -> None:
        for worker in (prefill, decode):
            if worker.engine.legs.unmet:
                if worker.engine.legs.is_shaky:
                    self._changed()
                worker.engine.legs.meet(now)
        if self._witnesses:
            worked_at = max(sent_at, now - _HANDSHAKE_AGE_SECS)
            self._confirm(prefill, decode, prefill.engine.legs.mended_at, worked_at, now)
            self._confirm(decode, prefill, decode.engine.legs.mended_at, worked_at, now)

    def missed_transfer(self, prefill: Worker, decode: Worker, sent_at: float, now: float) -> None:
        """Either side reports it, whichever is broken. So it counts against both, and their other pairs decide."""
        for worker, partner in ((prefill, decode), (decode, prefill)):
            lapse = Lapse(sent_at, now, partner, True)
            worker.engine.legs.miss(lapse)
            self._await_witness(worker, lapse)
            if len(worker.engine.legs.unmet) == SHAKY:
                self._changed()
        for worker, partner in ((prefill, decode), (decode, prefill)):
            if worker.breaker.state == HALF_OPEN and len(worker.engine.legs.unmet) > len(partner.engine.legs.unmet):
                self._eject(worker, Reason.FAILING, "it failed again on trial", now)
            self._judge_legs(worker, now)

    def _await_witness(self, worker: Worker, lapse: Lapse) -> None:
        if lapse.witness is not None and len(self._witnesses) < _MOST_WITNESSES:
            waiting = self._witnesses.setdefault(lapse.witness, [])
            waiting.append((worker, lapse))
            del waiting[:-_MOST_WITNESSES]

    def _confirm(self, witness: object, good: Worker, since: float, until: float, now: float) -> None:
        """The witness has done well with the `good` worker, so it is not why others failed what was sent meanwhile."""
        waiting = self._witnesses.pop(witness, [])
        if later := [(worker, lapse) for worker, lapse in waiting if lapse.sent_at > until]:
            self._witnesses[witness] = later
        confirmed = [(each, lapse) for each, lapse in waiting if since <= lapse.sent_at <= until and each is not good]
        for _, lapse in confirmed:
            lapse.confirm()
        for worker in dict(confirmed):
            self._judge_legs(worker, now)

    # The verdict on legs

    def _judge_legs(self, worker: Worker, now: float) -> None:
        if worker.breaker.state != CLOSED or worker not in self._lineup().standings:
            return
        legs, threshold = worker.engine.legs, self._args.cb_failure_threshold
        legs.forget(now - self._args.cb_window_duration_secs)
        unmet, in_a_row, in_span = legs.unmet, legs.in_a_row(), legs.in_span()
        if (count(in_span) >= SHAKY) != legs.fails_often:  # With only its share, its bad clients reach its peers too.
            legs.note_rate(not legs.fails_often)
            self._changed()
        if count(unmet) >= min(threshold, SHAKY) and self._some_peer_transfers(worker, unmet[0].at):
            legs.convict_of_transfers()
            why = f"it failed {len(unmet)} handshakes or transfers in a row, while its partners worked with others"
        elif count(in_a_row) >= threshold and self._is_worse(worker, in_a_row):
            why = f"it failed {len(in_a_row)} requests in a row"
        elif count(in_span) >= max(threshold, _FEWEST_FOR_A_RATE) and self._is_worse(worker, in_span):
            why = f"it failed {len(in_span)} of its latest requests"
        else:
            return
        self._eject(worker, Reason.FAILING, why, now)

    def _some_peer_transfers(self, worker: Worker, since: float) -> bool:
        peers = self._lineup().peers(worker)
        return any(not peer.engine.legs.unmet and peer.engine.silence.heard_at >= since - SILENT_SECS for peer in peers)

    def _is_worse(self, worker: Worker, lapses: list[Lapse]) -> bool:
        """Whether the better half of its peers has done far better since the first of these failures.

        A burst of bad requests, or a blip of the network, fails many at once. So some must have been sent after others
        had failed, or they must go on for long.
        Where the requests may be at fault, the peers must have served as many from that same time.
        """
        first = min([lapse.at for lapse in lapses])
        doubted = min(len([lapse for lapse in lapses if lapse.is_untested]), _FEWEST_FOR_A_RATE)
        is_lasting = not doubted and lapses[-1].at - first > SILENT_SECS
        if len(lapses) > 1 and all(lapse.sent_at < first for lapse in lapses) and not is_lasting:
            return False
        rate = count(lapses) / worker.engine.legs.tally(first, False)[1]
        tallies = [peer.engine.legs.tally(first, bool(doubted)) for peer in self._lineup().peers(worker)]
        tallies = sorted([tally for tally in tallies if tally[1]], key=lambda tally: tally[0] / tally[1])
        better = tallies[: len(tallies) // 2 + 1]
        failed, ended = sum([tally[0] for tally in better]), sum([tally[1] for tally in better])
        return failed * _WORSE < ended * rate and ended * rate >= doubted - 1

    def _eject(self, worker: Worker, reason: Reason, why: str, now: float) -> None:
        if reason is Reason.FAILING and self._args.disable_circuit_breaker:
            return
        standings = self._lineup().needed(worker.role)
        role = [each.worker for each in standings if FAIL.isdisjoint(each.reasons) and each.worker is not worker]
        has_room = len([each for each in role if each.breaker.state == OPEN]) < max((len(role) + 1) // 3, 1)
        if has_room or reason is Reason.SILENT:  # A failure is retried, but a request on a silent worker would hang.
            worker.engine.legs.forget(inf)
            worker.breaker.open(reason, f"its circuit breaker is open: {why}" if reason is Reason.FAILING else why, now)

    # Silence

    def sweep(self, workers: Iterable[Worker], is_excused: bool, now: float) -> None:
        """With `is_excused`, the router itself is why nothing was heard: it has paused the fleet, or was stopped."""
        for worker in workers:
            silence, breaker = worker.engine.silence, worker.breaker
            has_progress = silence.follow(worker.pool.outputs, worker.load > 0, SILENT_SECS, now)
            if breaker.reason is Reason.SILENT and (has_progress or Reason.HUNG in worker.reasons):
                breaker.close(now)  # A hang explains the silence, and the probes will tell when it is over.
            if is_excused or not WAIT.isdisjoint(worker.reasons):
                silence.restart()
            elif worker.load and now - max(silence.since, silence.heard_at) > SILENT_SECS / 2:
                worker.needs_probe.set()
            breaker.sweep(now)
            if worker.engine.legs.lapses or worker.engine.legs.unmet or worker.engine.legs.fails_often:
                self._judge_legs(worker, now)  # Its peers may have done well in the meantime.
        oldest = now - self._args.cb_window_duration_secs
        for witness in [witness for witness, waiting in self._witnesses.items() if waiting[-1][1].at < oldest]:
            del self._witnesses[witness]

    def owes(self, worker: Worker, prompts: list[int], step_secs: float, now: float) -> None:
        """A worker that shows no progress has not begun to answer some requests.

        `prompts` are the hashes of those that an engine starts on at once. One step on them may take `step_secs`.
        The first row that fits decides. The times are those of SILENT_SECS and HUNG_SECS.

            The worker                                                     Verdict
            reports a queue, or reports nothing                            None: it may only be full.
            is out already, or has no peer that produces                   None: the whole role may be waiting.
            has owed one prompt for 60 s, or any while on trial            Out, as in the next row.
            has owed 3 prompts, the first and last sent 2.5 s apart        Out 10 s after the first, or after the step.
            has owed fewer, and has been silent for 5 s                    It is sent one more stream, as a test.
        """
        silence, report = worker.engine.silence, worker.report
        silence.allow_step(0.0 if report is not None and report.is_idling else silence.since + step_secs)
        if report is None or report.has_queue:
            silence.debts.clear()
            return
        for prompt in prompts:
            silence.debts.setdefault(prompt, now)
        times = list(silence.debts.values())
        is_enough = len(times) >= SHAKY and times[-1] - times[0] >= SILENT_SECS / 4
        if times and (worker.breaker.state == HALF_OPEN or now - times[0] > HUNG_SECS):
            is_enough = True
        if worker.breaker.state == OPEN or Reason.HUNG in worker.reasons or not self.has_producing_peer(worker, now):
            return
        if not is_enough:
            if now - silence.since >= SILENT_SECS / 2:
                self.unasked[worker] = None
        elif prompts and now - times[0] >= SILENT_SECS and now >= silence.step_ends:
            why = f"it has produced nothing for {SILENT_SECS:g} s and reports no queue, while its peers produce"
            self._eject(worker, Reason.SILENT, why, now)

    def has_producing_peer(self, worker: Worker, now: float) -> bool:
        """Whether some peer has been heard since this worker fell silent, or shows that it only waits for partners."""

        def produces(peer: Worker) -> bool:
            silence, report = peer.engine.silence, peer.report
            if report is not None and report.is_idling and report.has_queue and peer.role != "regular":
                return True
            return silence.heard_at > worker.engine.silence.since and now - silence.since < SILENT_SECS / 2

        return any(produces(peer) for peer in self._lineup().peers(worker))

    def clear(self, worker: Worker, now: float) -> None:
        """A request that it was silent on has met the same on another worker, and so is the cause."""
        if worker.breaker.reason is Reason.SILENT:
            worker.engine.silence.restart()
            worker.breaker.close(now)
