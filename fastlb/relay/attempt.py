"""One try: judging what its legs say, and passing decode's answer on."""

import logging
from typing import TYPE_CHECKING

from ..http.fetch import Reply
from ..http.response import Response
from ..protocol import events
from ..protocol.errors import ABORTED, fault_in
from ..protocol.job import Job
from ..protocol.merge import MISSHAPEN, Merge, merge_for
from . import failures
from .failures import Failure
from .leg import Leg

if TYPE_CHECKING:
    from .call import Call

log = logging.getLogger("fastlb.relay")

_MAX_HELD = 2**20  # of decode's output, while a merge waits for prefill


class Attempt:
    __slots__ = (
        "_call", "_exchange", "_held", "_merge", "_merging", "_refused", "_response", "_seen", "decode", "prefill",
    )  # fmt: skip

    def __init__(self, call: "Call", merging: bool) -> None:
        self.prefill: Leg | None = None  # while it runs
        self.decode: Leg | None = None  # or the only leg
        self._call, self._exchange = call, call.exchange
        self._merging = merging
        self._merge: Merge | None = None
        self._response: Response | None = None  # decode's
        self._held: bytes | bytearray = b""  # what the client cannot have yet
        self._seen = False  # decode has produced output
        self._refused = False  # which was a refusal

    def close(self, drain: bool) -> None:
        prefill, decode = self.prefill, self.decode
        self.prefill = self.decode = None
        if prefill is not None:
            prefill.release(drain)
        if decode is not None:
            decode.release()

    def prefilled(self, leg: Leg, response: Response, body: bytes) -> None:
        job, streamed = self._exchange.job, bool(response.delimiter)
        if response.status != 200:
            self._prefill_failed(leg, self._refusal(response, body))
            return
        fault = fault_in(body, streamed)
        if fault is not None and not (self._refused and 400 <= fault.status < 500):
            reply = Reply(200, body, response.headers) if streamed and not _holds_items(job, body) else None
            self._prefill_failed(leg, self._judge(*fault, reply))
            return
        if self._merging and self.decode is not None:
            try:
                self._merge = merge_for(job, body, streamed, self.decode.seat.worker.card.older_than(1))
            except MISSHAPEN:
                self.lost(leg, ValueError("its answer is not SGLang's"))
                return
        self.prefill = None
        leg.release()
        leg.succeeded()
        if self._merging and self._seen:
            self._pass_on()

    def _prefill_failed(self, leg: Leg, failure: Failure) -> None:
        if self._seen and not (self._merging or self._exchange.job.batch):  # decode has what it needs
            self.prefill = None
            leg.release()
        else:
            self._call.fail(failure, leg)

    def lost(self, leg: Leg, error: Exception) -> None:
        worker = leg.seat.worker
        failure = failures.of_error(error, worker.role)
        if failure.kind is not failures.STALE:
            log.warning("%s failed request %r: %s", worker.url, self._exchange.id.decode("latin-1"), error)
        if failure.kind is failures.UNREACHED:
            worker.suspect.set()
        if leg is self.prefill:
            self._prefill_failed(leg, failure)
        else:
            self._call.fail(failure, leg)

    def _refusal(self, response: Response, body: bytes) -> Failure:
        reply = Reply(response.status, body, response.headers)
        return self._judge(reply.status, body[:2048].decode(errors="replace"), reply)

    def _judge(self, status: int, message: str, reply: Reply | None) -> Failure:
        return failures.of_answer(status, message, reply, retrying=self._call.retries is not None)

    def answered(self, leg: Leg, response: Response, body: bytes) -> None:
        if response.status != 200:
            self._call.fail(self._refusal(response, body), leg)
        elif (fault := fault_in(body, False)) is not None and fault.status != ABORTED:
            self._call.fail(self._judge(*fault, None), leg)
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
        if not (response.done or b"\n" in payload):  # the middle of a long event
            return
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
        job = self._exchange.job
        if job.dialect not in ("responses", "messages") and not first.endswith(events.DONE_EVENT):
            first += events.DONE_EVENT
        reply = None if _holds_items(job, first) else Reply(200, first, response.headers)
        failure = self._judge(*fault, reply)
        if failure.kind is not failures.REFUSED:
            self._call.fail(failure, leg)
            return False
        # A plain server's refusal looks the same, and the other items of a batch go on.
        self._refused, self._exchange.cause, self._exchange.phase = True, "refused", self._call.phase
        if self.prefill is not None and not _holds_items(job, first):
            self.prefill.release()
            self.prefill, self._merging = None, False
        return True

    def _accept(self, leg: Leg) -> None:
        self._seen = True
        if self._call.retries is not None:
            self._call.retries.settle(succeeded=True)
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
            self._call.close(drain=True)
            if self._call.written and (fault := fault_in(response.ending, True)):  # passed on, but the log should know
                self._exchange.cause = self._judge(*fault, None).kind.cause
                self._exchange.phase = "stream"
        if not response.delimiter:
            self._exchange.answered(self._call, response.headers, output)
            return
        if output and not self._call.written:
            leg.began()
        self._exchange.streamed(self._call, response.headers, output, response.done)
        if (connection := leg.connection) is not None:
            connection.pause(self._exchange.client.full)
            if merge is None and not self._held and response.between_chunks:
                connection.pipe = self._exchange.pipe


def _holds_items(job: Job, stream: bytes) -> bool:
    """Whether a failed stream speaks of some items of a batch, and so cannot stand for the whole."""
    return job.batch and (b'"meta_info"' in stream or b'"choices"' in stream)
