"""Telling the judge what silent workers owe, and moving requests off workers that are silent or fenced."""

import re
from collections import defaultdict
from math import inf
from time import monotonic

from xxhash import xxh3_64_intdigest

from ..fleet.fleet import Fleet
from ..fleet.gate import PAUSE
from ..fleet.health import outliers
from ..fleet.health.breaker import OPEN
from ..fleet.lineup import Lineup
from ..fleet.reasons import WAIT, Reason
from ..fleet.worker import Worker
from ..policies import Prompt
from ..policies.cache_aware.work import TEXT_BYTES_PER_TOKEN
from .failures import EVICTED, Failure
from .lease import Lease
from .moves import Moves
from .ticket import Demand, Ticket

_SLOWEST_PREFILL = 2000  # A prompt may take a second for each this many bytes, which is far slower than any GPU.
_MOST_DEBTS = 8  # This many prompts of each worker are read in one sweep.
_LARGEST_READ = 2**20
_MEDIA = re.compile(rb'"type"\s*:\s*"(?:input_)?(?:image|video|audio|file|document)(?:_url)?"')


class Rescue:
    """Silence proves nothing: a long answer, a long prefill and a pause all sound the same.

    So a request moves only if its worker is out and would have told of a pause, and only to peers that produce. A
    stream that has no first token moves once. An unstreamed request may be almost done, so it moves only from a
    scheduler that is hung. A stream that has begun moves if it can be resumed.
    """

    def __init__(self, fleet: Fleet, leases: dict[Lease, Ticket], moves: Moves) -> None:
        self._fleet, self._leases, self._moves = fleet, leases, moves
        self._next_sweep = 0.0
        self._left_paused: dict[Worker, float] = {}  # Each of these has failed to continue with its peers since then.

    def sweep(self, now: float) -> None:
        fleet, beat = self._fleet, outliers.SILENT_SECS / 10
        if fleet.args.disable_health_check or now < self._next_sweep:
            return
        self._next_sweep = now + beat / 2
        fleet.outliers.unasked.clear()
        self._move_from_paused(now)
        silent = {
            worker for worker in fleet.workers.values() if worker.load and now - worker.engine.silence.since > beat
        }
        for worker, leases in self._owed_by(silent).items():
            overdue = [lease for lease in leases if now - lease.since > beat and lease in self._leases]
            fleet.outliers.owes(worker, self._debts(overdue, now), self._step_secs(worker, leases), now)
            self._clear_earlier_workers(worker, overdue, now)
            if worker.reasons and worker.engine.silence.tells_pauses and fleet.outliers.has_producing_peer(worker, now):
                self._move(worker, leases, now)
        for worker in silent if fleet.args.resume_streams else ():
            if self._is_given_up(worker, now) and worker.engine.silence.tells_pauses:
                streams = [each for each in self._leases if each.main.worker is worker and each.main.has_output]
                self._moves.move_from(worker, _silence_of(worker), streams)

    def _move_from_paused(self, now: float) -> None:
        """A worker that has failed to continue runs nothing until an admin acts, who gets as long as a hang would."""
        fleet, earlier = self._fleet, self._left_paused
        paused = [
            each for each in fleet.workers.values() if Reason.REFUSED_CALL in each.reasons and PAUSE in each.suspended
        ]
        self._left_paused = {} if fleet.gate.reasons else {each: earlier.get(each, now) for each in paused}
        overdue = {each for each, since in self._left_paused.items() if now - since > outliers.HUNG_SECS}
        for worker, leases in self._owed_by(overdue if fleet.args.retries_enabled else set()).items():
            if fleet.lineup.peers(worker) and worker.engine.silence.heard_at < self._left_paused[worker]:
                failure = Failure(EVICTED, 504, "The worker has failed to continue.", None, worker.role)
                for ticket in map(self._leases.get, leases):
                    if ticket is not None and ticket.demand.is_free:
                        ticket.on_evicted(failure)

    def abandoned(self, lease: Lease) -> None:
        """A client has left before prefill answered. If prefill idled while decode awaited it, their handshake hung.

        An engine says so itself only after a timeout, which impatient clients never wait for. A prefill worker that is
        busy proves nothing, since its report dates from the start of its step.
        """
        fleet, prompt, beat = self._fleet, lease.main.prompt, outliers.SILENT_SECS / 10
        if lease.prefill is None or fleet.args.disable_health_check or fleet.gate.reasons:
            return
        prefill, decode, since = lease.prefill.worker, lease.main.worker, lease.since + beat
        has_idled = prefill.report is not None and prefill.report.idle_at > since
        if has_idled and _only_waits(prefill, since) and _only_waits(decode, since) and not _may_be_loading(prompt):
            fleet.outliers.missed_transfer(prefill, decode, lease.since, monotonic())

    def evict_from_fenced(self, workers: list[Worker]) -> None:
        """End what runs on those of `workers` that are fenced, since it would go on with the wrong weights."""
        fleet = self._fleet
        for worker in [each for each in workers if fleet.standing(each).is_fenced and each.load]:
            message = f"The worker was fenced: {fleet.standing(worker).why}."
            for lease in [each for each in self._leases if each.uses(worker)]:
                ticket = self._leases.get(lease)
                if ticket is not None and ticket.demand.named is None:
                    ticket.on_evicted(Failure(EVICTED, 503, message, None, worker.role))

    def narrowed(self, lineup: Lineup, demand: Demand, paired: bool) -> Lineup:
        """The lineup for a stream, which goes to a worker that is silent on too few requests to be judged.

        A policy may never choose that worker again. The stream must be new to it, and able to move if it hangs.
        """
        worker, role, prompt = self._fleet.outliers.unasked.popitem()[0], demand.role, demand.prompt()
        can_move = worker.engine.silence.tells_pauses and self._fleet.args.retries_enabled and demand.is_free
        if not can_move or _may_be_loading(prompt) or xxh3_64_intdigest(prompt.content) in worker.engine.silence.debts:
            return lineup
        only = lineup.only((worker,), lambda each: each.worker is worker or each.worker.role != worker.role)
        is_usable = only.paired == lineup.paired and (only.prefill if paired else only.alone[role or "regular"])
        return only if is_usable and not worker.reasons else lineup

    def _owed_by(self, workers: set[Worker]) -> dict[Worker, list[Lease]]:
        """The leases that have had no output, for each worker, oldest first."""
        owed: defaultdict[Worker, list[Lease]] = defaultdict(list)
        for lease in self._leases if workers else ():
            for claim in lease.claims if not lease.main.has_output else ():
                if claim.active and claim.worker in workers:
                    owed[claim.worker].append(lease)
        return owed

    def _debts(self, leases: list[Lease], now: float) -> list[int]:
        """The oldest requests start the worker's clock, and the latest show that it goes on."""
        some = leases if len(leases) <= _MOST_DEBTS else leases[: _MOST_DEBTS // 2] + leases[-_MOST_DEBTS // 2 :]
        begun = [
            each for each in some if now - each.since > outliers.HUNG_SECS or not _may_be_loading(each.main.prompt)
        ]
        return [xxh3_64_intdigest(lease.main.prompt.content) for lease in begun if not self._moved_from(lease)]

    def _step_secs(self, worker: Worker, leases: list[Lease]) -> float:
        """The time that the step may take which began when the worker fell silent."""
        if worker.role == "decode":
            return 0
        begun = worker.engine.silence.since + outliers.SILENT_SECS / 10
        size = sum(len(lease.main.prompt.content) for lease in leases if lease.since <= begun)
        return _prefill_secs(min(size, worker.info.traits.chunk * TEXT_BYTES_PER_TOKEN))

    def _moved_from(self, lease: Lease) -> Worker | None:
        ticket = self._leases.get(lease)
        return None if ticket is None or ticket.retries is None else ticket.retries.moved_from

    def _clear_earlier_workers(self, worker: Worker, leases: list[Lease], now: float) -> None:
        """A request that its second worker is silent on too is the cause, and the first was not."""
        if worker.report is not None and not worker.report.has_queue:
            for lease in leases:
                earlier = self._moved_from(lease)
                is_long = now - max(lease.since, worker.engine.silence.since) > outliers.SILENT_SECS
                if earlier is not None and earlier.role == worker.role and earlier is not worker and is_long:
                    self._fleet.outliers.clear(earlier, now)

    def _is_given_up(self, worker: Worker, now: float) -> bool:
        is_silent = worker.breaker.reason is Reason.SILENT and worker.breaker.state == OPEN
        is_out = is_silent or Reason.HUNG in worker.reasons or Reason.UNRESPONSIVE in worker.reasons
        return is_out and self._fleet.args.retries_enabled and now - worker.engine.silence.since >= outliers.SILENT_SECS

    def _move(self, worker: Worker, leases: list[Lease], now: float) -> None:
        if not self._is_given_up(worker, now):
            return
        silent_for, is_hung = now - worker.engine.silence.since, Reason.HUNG in worker.reasons
        failure = _silence_of(worker)
        for lease in leases:
            ticket = self._leases.get(lease)
            if ticket is None or not ticket.demand.is_free:
                continue
            is_late = now - lease.since > _prefill_secs(len(lease.main.prompt.content))
            is_first_move = ticket.demand.info.stream and is_late and not self._moved_from(lease)
            if is_first_move or (is_hung and silent_for > outliers.HUNG_SECS):
                ticket.history().note_move(worker)
                ticket.on_evicted(failure)


def _silence_of(worker: Worker) -> Failure:
    return Failure(EVICTED, 504, "The worker has produced nothing, and was taken out.", None, worker.role)


def _only_waits(worker: Worker, since: float) -> bool:
    """Whether it has said since this time that requests wait there for its partners, and none for the worker itself."""
    report = worker.report
    if report is None or report.at < since or report.stalled_at < inf or not WAIT.isdisjoint(worker.reasons):
        return False
    return report.waiting_for_partner > 0 and not report.waiting


def _prefill_secs(size: int) -> float:
    return min(size / _SLOWEST_PREFILL, outliers.HUNG_SECS)


def _may_be_loading(prompt: Prompt) -> bool:
    """An engine loads media, and tokenizes a huge prompt, before its scheduler sees the request."""
    return bool(prompt.attachments) or len(prompt.content) > _LARGEST_READ or bool(_MEDIA.search(prompt.content))
