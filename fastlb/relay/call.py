"""One sample of a request: its tries, each on a pair or on one worker, until one of them answers."""

import asyncio
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from ..fleet.registry import Group
from ..fleet.worker import Seat, Worker
from ..http.fetch import EVENT_STREAM, JSON
from ..policies import Prompt
from ..protocol.errors import aborted_answer
from ..protocol.fields import is_true
from ..telemetry.counters import Phase
from . import failures
from .attempt import Attempt
from .failures import Failure
from .leg import Leg, PrefillLeg
from .retry import Retries
from .rooms import rank_edits

if TYPE_CHECKING:
    from .exchange import Exchange

log = logging.getLogger("fastlb.relay")


class Call:
    __slots__ = (
        "_edits", "_timer", "_waiting", "attempt", "exchange", "prefill_seat", "retries", "rids", "sample", "seat",
        "written",
    )  # fmt: skip

    def __init__(self, exchange: "Exchange", sample: int, edits: bytes, rids: tuple[str, ...]) -> None:
        self.exchange = exchange
        self.sample = sample
        self.rids = rids
        self.attempt: Attempt | None = None  # the try that runs
        self.prefill_seat: Seat | None = None  # of the last try
        self.seat: Seat | None = None
        self.written = False  # the client has some of its output, so there is no way back
        self._edits = edits
        self._waiting: Phase | None = "queue"
        self._timer: asyncio.TimerHandle | None = None
        self.retries: Retries | None = None

    @property
    def phase(self) -> Phase:
        if self._waiting or self.written:
            return self._waiting or "stream"
        return "prefill" if self.attempt and self.attempt.prefill else "decode" if self.seat else "queue"

    @property
    def legs(self) -> list[Leg]:
        return [leg for leg in (self.attempt.prefill, self.attempt.decode) if leg] if self.attempt else []

    # Sending

    def start(self) -> None:
        exchange = self.exchange
        job, fleet = exchange.job, exchange.relay.fleet
        if self._timer is not None:
            self._stop_waiting()
        if fleet.gate.reasons and not exchange.named:
            self._hold()
            return
        if self.retries is not None and exchange.outdated:
            exchange.end_with_error(503, "The weights changed before a failed sample could be retried.", "rejected")
            return
        if fleet.locked and fleet.lend_key(exchange.entry.authorization):
            self.fail(Failure(failures.DOUBTED, 503, "The workers could not be read with this key in time."))
            return
        self._waiting = None
        prompt = Prompt(job.content, job.scope, job.token_ids, exchange.entry.routing_key)
        try:
            if exchange.group is None and fleet.paired:
                self._start_pair(fleet.prefill, fleet.decode, prompt)
            else:
                self._start_alone(exchange.group or fleet.regular, prompt)
        except Exception:
            log.exception("Could not start a request")
            self.fail(Failure(failures.ROUTER, 500, "The router could not choose a worker; its log says why."))

    def _start_pair(self, prefills: Group, decodes: Group, prompt: Prompt) -> None:
        if not (prefills.seats and decodes.seats):
            group = decodes if prefills.seats else prefills
            self._lack(group.workers, group.shortage())
            return
        exchange = self.exchange
        self.attempt = attempt = Attempt(self, merging=exchange.job.merges)
        self.prefill_seat = first = self._choose(prefills, prompt)
        attempt.prefill = prefill = PrefillLeg(attempt, prefills, first, prompt)
        self.seat = second = self._choose(decodes, prompt)
        attempt.decode = decode = Leg(attempt, decodes, second, prompt)
        prefill.streams = False
        to_prefill, to_decode = exchange.relay.rooms.edits(exchange.job, first, second)
        tail = exchange.job.tail(self._edits + to_prefill)
        fresh = self.retries is not None and self.retries.fresh
        exchange.send(prefill, tail, fresh)
        exchange.send(decode, tail if to_decode is to_prefill else exchange.job.tail(self._edits + to_decode), fresh)

    def _start_alone(self, group: Group, prompt: Prompt) -> None:
        exchange, name = self.exchange, self.exchange.job.home
        home = exchange.relay.fleet.home_of(name) if name else exchange.named
        if home is not None and home.worker.barred and not exchange.named:
            self._lack([home.worker], f"The worker that holds it cannot serve: {home.worker.barred}.")
            return
        if home is None and not group.seats:
            self._lack(group.workers, group.shortage())
            return
        self.prefill_seat, self.seat = None, home or self._choose(group, prompt)
        self.attempt = attempt = Attempt(self, merging=False)
        attempt.decode = leg = Leg(attempt, group, self.seat, prompt)
        if home is not None:
            leg.unchosen()
        fresh = self.retries is not None and self.retries.fresh
        exchange.send(leg, exchange.job.tail(self._edits + rank_edits(self.seat)), fresh)

    def _choose(self, group: Group, prompt: Prompt) -> Seat:
        seats: Sequence[Seat] = group.seats if self.retries is None else self.retries.best_bets(group.seats)
        return cast(Seat, group.policy.choose(seats, prompt))

    def _lack(self, workers: list[Worker], why: str) -> None:
        for worker in workers:
            if worker.absent:
                worker.suspect.set()
        self.fail(Failure(failures.DOUBTED if any(each.doubted for each in workers) else failures.NO_WORKER, 503, why))

    def _hold(self) -> None:
        relay = self.exchange.relay
        self._waiting = "hold"
        relay.fleet.gate.waiting[self.start] = None
        self._timer = relay.loop.call_later(relay.args.hold_timeout_secs, self._held_too_long)

    def _held_too_long(self) -> None:
        why = self.exchange.relay.fleet.gate.why
        self.exchange.end_with_error(503, f"The request was held for --hold-timeout-secs, and {why}.", "timeout")

    def _stop_waiting(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
            self.exchange.relay.fleet.gate.waiting.pop(self.start, None)

    # Ending

    def close(self, drain: bool = False) -> None:
        """Release all that this try holds. With `drain`, prefill may finish its answer, so that its socket is kept."""
        attempt, self.attempt = self.attempt, None
        if self._timer is not None:
            self._stop_waiting()
        if attempt is not None:
            attempt.close(drain)

    def fail(self, failure: Failure, leg: Leg | None = None) -> None:
        exchange = self.exchange
        relay, phase = exchange.relay, self.phase
        partner = next((other.seat.worker for other in self.legs if other is not leg), None)
        self.close()
        if failure.kind is failures.CANCELLED or exchange.aborted:
            self.abort()
            return
        retries = self.retries = self.retries or Retries(relay.fleet)
        wait = retries.after(failure, leg.seat.worker if leg else None, partner)
        if wait is None or self.written:
            retries.settle(succeeded=False)
            exchange.failed(failure, phase)
        else:
            log.debug("Retrying request %r in %.3f s after: %r", exchange.id.decode("latin-1"), wait, failure.message)
            relay.counters.retries[failure.kind.name] += 1
            self._waiting, self._timer = "backoff", relay.loop.call_later(wait, self.start)

    def abort(self) -> None:
        """End it without its workers' word, as a plain server ends a request that has no output yet."""
        exchange = self.exchange
        job, phase = exchange.job, self.phase
        self.close()
        exchange.cause, exchange.phase = "aborted", phase
        if self.written or job.dialect not in ("generate", "vertex"):
            exchange.end_with_error(499, "The request was aborted.", "aborted", phase)
        elif is_true(job.fields.stream):
            exchange.streamed(self, EVENT_STREAM, aborted_answer(job, self.rids, streamed=True), True)
        else:
            exchange.answered(self, JSON, aborted_answer(job, self.rids, streamed=False))
