"""One sample of a request: its tries, each on a pair or on one worker, until one of them answers."""

import asyncio
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from ..fleet.registry import Group
from ..fleet.worker import Seat, Worker
from ..http.fetch import JSON, Reply
from ..http.response import Response
from ..policies import Prompt
from ..protocol import events
from ..protocol.errors import ABORTED, aborted_answer, fault_in
from ..protocol.fields import is_true
from ..protocol.job import Job
from ..protocol.merge import MISSHAPEN, Merge, merge_for
from ..telemetry.counters import Phase
from . import failures
from .failures import Failure
from .leg import Leg, PrefillLeg
from .retry import Retries
from .rooms import rank_edits

if TYPE_CHECKING:
    from .exchange import Exchange

log = logging.getLogger("fastlb.relay")

_MAX_HELD = 2**20  # of decode's output, while a merge waits for prefill
_EVENT_STREAM = b"content-type: text/event-stream; charset=utf-8\r\n"


class Call:
    __slots__ = (
        "_edits", "_held", "_merge", "_merging", "_refused", "_response", "_retries", "_seen", "_timer", "_waiting",
        "decode", "exchange", "prefill", "prefill_seat", "rids", "sample", "seat", "written",
    )  # fmt: skip

    def __init__(self, exchange: "Exchange", sample: int, edits: bytes, rids: tuple[str, ...]) -> None:
        self.exchange = exchange
        self.sample = sample
        self.rids = rids
        self.prefill: Leg | None = None
        self.decode: Leg | None = None  # or the only leg
        self.prefill_seat: Seat | None = None  # of the last try
        self.seat: Seat | None = None
        self.written = False  # the client has some of its output, so there is no way back
        self._edits = edits
        self._waiting: Phase | None = "queue"
        self._timer: asyncio.TimerHandle | None = None
        self._retries: Retries | None = None

    @property
    def phase(self) -> Phase:
        if self._waiting or self.written:
            return self._waiting or "stream"
        return "prefill" if self.prefill else "decode" if self.seat else "queue"

    @property
    def legs(self) -> list[Leg]:
        return [leg for leg in (self.prefill, self.decode) if leg is not None]

    # Sending

    def start(self) -> None:
        exchange = self.exchange
        job, fleet = exchange.job, exchange.relay.fleet
        if self._timer is not None:
            self._stop_waiting()
        if fleet.gate.reasons and not exchange.named:
            self._hold()
            return
        if self._retries is not None and exchange.outdated:
            exchange.end_with_error(503, "The weights changed before a failed sample could be retried.", "rejected")
            return
        if fleet.locked and fleet.lend_key(exchange.entry.authorization):
            self.fail(Failure(failures.DOUBTED, 503, "The workers could not be read with this key in time."))
            return
        self._waiting = None
        self._response: Response | None = None
        self._merge: Merge | None = None
        self._held: bytes | bytearray = b""
        self._seen = self._refused = False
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
        self.prefill_seat = first = self._choose(prefills, prompt)
        self.prefill = prefill = PrefillLeg(self, prefills, first, prompt)
        self.seat = second = self._choose(decodes, prompt)
        self.decode = decode = Leg(self, decodes, second, prompt)
        self._merging = exchange.job.merges
        prefill.streams = False
        to_prefill, to_decode = exchange.relay.rooms.edits(exchange.job, first, second)
        tail = exchange.job.tail(self._edits + to_prefill)
        fresh = self._retries is not None and self._retries.fresh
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
        self.decode = leg = Leg(self, group, self.seat, prompt)
        if home is not None:
            leg.unchosen()
        self._merging = False
        fresh = self._retries is not None and self._retries.fresh
        exchange.send(leg, exchange.job.tail(self._edits + rank_edits(self.seat)), fresh)

    def _choose(self, group: Group, prompt: Prompt) -> Seat:
        seats: Sequence[Seat] = group.seats if self._retries is None else self._retries.best_bets(group.seats)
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

    # Receiving

    def prefilled(self, leg: Leg, response: Response, body: bytes) -> None:
        job, streamed = self.exchange.job, bool(response.delimiter)
        if response.status != 200:
            self._prefill_failed(leg, self._refusal(response, body))
            return
        fault = fault_in(body, streamed)
        if fault is not None and not (self._refused and 400 <= fault.status < 500):
            reply = Reply(200, body, response.headers) if streamed and not _holds_items(job, body) else None
            self._prefill_failed(leg, self._judge(*fault, reply))
            return
        if self._merging:
            assert self.seat is not None
            try:
                self._merge = merge_for(job, body, streamed, self.seat.worker.card.older_than(1))
            except MISSHAPEN:
                self.lost(leg, ValueError("its answer is not SGLang's"))
                return
        self.prefill = None
        leg.release()
        leg.succeeded()
        if self._merging and self._seen:
            self._pass_on()

    def _prefill_failed(self, leg: Leg, failure: Failure) -> None:
        if self._seen and not (self._merging or self.exchange.job.batch):  # decode has what it needs
            self.prefill = None
            leg.release()
        else:
            self.fail(failure, leg)

    def lost(self, leg: Leg, error: Exception) -> None:
        worker = leg.seat.worker
        failure = failures.of_error(error, worker.role)
        if failure.kind is not failures.STALE:
            log.warning("%s failed request %r: %s", worker.url, self.exchange.id.decode("latin-1"), error)
        if failure.kind is failures.UNREACHED:
            worker.suspect.set()
        if leg is self.prefill:
            self._prefill_failed(leg, failure)
        else:
            self.fail(failure, leg)

    def _refusal(self, response: Response, body: bytes) -> Failure:
        reply = Reply(response.status, body, response.headers)
        return self._judge(reply.status, body[:2048].decode(errors="replace"), reply)

    def _judge(self, status: int, message: str, reply: Reply | None) -> Failure:
        return failures.of_answer(status, message, reply, retrying=self._retries is not None)

    def answered(self, leg: Leg, response: Response, body: bytes) -> None:
        if response.status != 200:
            self.fail(self._refusal(response, body), leg)
        elif (fault := fault_in(body, False)) is not None and fault.status != ABORTED:
            self.fail(self._judge(*fault, None), leg)
        else:
            self._response, self._held = response, body
            self._accept(leg)
            self._pass_on()

    def streamed(self, leg: Leg, response: Response, payload: bytes) -> None:
        held, self._response = self._held, response
        if held:
            if isinstance(held, bytes):
                held = bytearray(held)
            held += payload
        self._held = held = held or payload
        if not self._seen:
            first = bytes(held if response.done else held[: events.whole_events_end(held, response.delimiter)])
            if events.is_preamble(first):
                if response.done:
                    self.lost(leg, ValueError("its stream ended before any output"))
                return
            if not self._first_events_are_good(leg, response, first):
                return
            self._accept(leg)
        self._pass_on()

    def _first_events_are_good(self, leg: Leg, response: Response, first: bytes) -> bool:
        fault = fault_in(first, True)
        if fault is None or fault.status == ABORTED:
            return True
        job = self.exchange.job
        if job.dialect not in ("responses", "messages") and not first.endswith(events.DONE_EVENT):
            first += events.DONE_EVENT
        reply = None if _holds_items(job, first) else Reply(200, first, response.headers)
        failure = self._judge(*fault, reply)
        if failure.kind is not failures.REFUSED:
            self.fail(failure, leg)
            return False
        # A plain server's refusal looks the same, and the other items of a batch go on.
        self._refused, self.exchange.cause, self.exchange.phase = True, "refused", self.phase
        if self.prefill is not None and not _holds_items(job, first):
            self.prefill.release()
            self.prefill, self._merging = None, False
        return True

    def _accept(self, leg: Leg) -> None:
        self._seen = True
        if self._retries is not None:
            self._retries.settle(succeeded=True)
        leg.succeeded()

    def _pass_on(self) -> None:
        """Hand what decode has sent to the exchange, unless a merge still waits for prefill."""
        leg, response, merge, held = self.decode, self._response, self._merge, self._held
        assert leg is not None and response is not None
        if self._merging and merge is None:
            if leg.connection is not None and len(held) > _MAX_HELD:
                leg.connection.pause(True)
            return
        try:
            if response.delimiter:
                end = len(held) if response.done else events.whole_events_end(held, response.delimiter)
                self._held = held[end:] if end else held
                output = bytes(held[:end]) if merge is None else merge.events(bytes(held[:end]))
            else:
                output = bytes(held) if merge is None else merge.whole(bytes(held))
        except MISSHAPEN:
            self.lost(leg, ValueError("its answer is not SGLang's"))
            return
        if response.done:
            self.close(drain=True)
            if self.written and (fault := fault_in(response.ending, True)):  # passed on, but the log should know
                self.exchange.cause = self._judge(*fault, None).kind.cause
                self.exchange.phase = "stream"
        if not response.delimiter:
            self.exchange.answered(self, response.headers, output)
            return
        if output and not self.written:
            leg.began()
        self.exchange.streamed(self, response.headers, output, response.done)
        if (connection := leg.connection) is not None:
            connection.pause(self.exchange.client.full)
            if merge is None and not self._held and response.between_chunks:
                connection.pipe = self.exchange.pipe

    # Ending

    def close(self, drain: bool = False) -> None:
        """Release all that this try holds. With `drain`, prefill may finish its answer, so that its socket is kept."""
        prefill, decode = self.prefill, self.decode
        self.prefill = self.decode = None
        if self._timer is not None:
            self._stop_waiting()
        if prefill is not None:
            prefill.release(drain)
        if decode is not None:
            decode.release()

    def fail(self, failure: Failure, leg: Leg | None = None) -> None:
        exchange = self.exchange
        relay, phase = exchange.relay, self.phase
        partner = next((other.seat.worker for other in self.legs if other is not leg), None)
        self.close()
        if failure.kind is failures.CANCELLED or exchange.aborted:
            self.abort()
            return
        retries = self._retries = self._retries or Retries(relay.fleet)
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
            exchange.streamed(self, _EVENT_STREAM, aborted_answer(job, self.rids, streamed=True), True)
        else:
            exchange.answered(self, JSON, aborted_answer(job, self.rids, streamed=False))


def _holds_items(job: Job, stream: bytes) -> bool:
    """Whether a failed stream speaks of some items of a batch, and so cannot stand for the whole."""
    return job.batch and (b'"meta_info"' in stream or b'"choices"' in stream)
