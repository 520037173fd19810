"""One attempt: turning what its legs say into events."""

import asyncio
from functools import partial
from time import monotonic

from ..dispatch import failures
from ..dispatch.failures import Failure
from ..dispatch.labels import LabelCheck
from ..dispatch.lease import Claim, Lease
from ..http.fetch import Reply
from ..http.response import Response
from ..http.upstream import Message, Transfer
from ..protocol import counts, events
from ..protocol.faults import Fault, abort_in, fault_in
from ..protocol.merge import Merge
from .output import MISSHAPEN, Listener, Output
from .pump import Pump
from .request import Request

# A leg that reports its partner's failure waits for the partner's own word, which may come a whole forward pass later.
# It waits this long, and a quarter of the attempt's age, since a long prompt has long passes.
HEARSAY_SECS = 2.0


class Leg(Transfer):
    """The request to one worker."""

    def __init__(self, attempt: "Attempt", claim: Claim, message: Message, is_main: bool) -> None:
        super().__init__(message, is_main)  # Prefill's stream is short, and is read whole.
        self.claim = claim
        self._attempt = attempt

    def on_response(self, response: Response, body: bytes) -> None:
        if self.streams:
            self._attempt.main_answered(response, body)
        else:
            self._attempt.prefill_answered(self.claim, response, body)

    def takes_parts(self) -> bool:
        return self.streams and self._attempt.output.may_come_in_parts

    def on_part(self, response: Response, part: bytes) -> None:
        self._attempt.main_sent_part(response, part)

    def on_stream(self, response: Response, payload: bytes, piped: bytes) -> None:
        self._attempt.main_streamed(response, payload, piped)

    def on_failure(self, error: Exception) -> None:
        self._attempt.lost(self.claim, error)


class Attempt:
    """Owns the legs of one lease. It gives its `output` only what is known not to begin with an error.

    An attempt only reports: its listener looks each event up in the table, and closes it. After `close` it reports
    nothing more.
    """

    def __init__(self, listener: Listener, request: Request, lease: Lease, labels: LabelCheck) -> None:
        self.lease = lease
        self.output = Output(listener, request, lease, labels)
        self.was_aborted = False  # The main leg's first output says so.
        self._listener = listener
        self._request = request
        self._prefill: Leg | None = None  # Each leg is set from `send` until it is closed.
        self._main: Leg | None = None
        self._reading: Pump | None = None  # This is set while a merge reads prefill's answer.
        self._hearsay: Failure | None = None  # One leg has reported this of its partner, whose own word is awaited.
        self._timer: asyncio.TimerHandle | None = None

    # Orders from the sample

    def send(self, edits: bytes, fresh: bool, tries: int) -> None:
        request, lease = self._request, self.lease
        prefill, main = lease.prefill, lease.main
        if prefill is not None:
            edits += request.body.pair_edits
            self._prefill = Leg(
                self,
                prefill,
                request.message(
                    prefill, edits + lease.prefill_edits + counts.ASKING[prefill.asks_among(request.info.asks)], tries
                ),
                False,
            )
            prefill.send(self._prefill, fresh)
        self._main = Leg(
            self, main, request.message(main, edits + lease.main_edits + counts.ASKING[self.output.asks], tries), True
        )
        self.output.read_from(self._main)
        main.send(self._main, fresh)

    def close_prefill(self, drain: bool = False) -> None:
        prefill, self._prefill = self._prefill, None
        if prefill is not None:
            prefill.cancel(drain)
        if self._reading is not None:
            self._reading.cancel()
            self._reading = None

    def close(self, drain: bool) -> None:
        """With `drain`, prefill may finish its answer unread, so that its connection is kept."""
        self.close_prefill(drain)
        self.output.close()
        main, self._main = self._main, None
        if main is not None:
            main.cancel()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    # The prefill leg

    def prefill_answered(self, claim: Claim, response: Response, body: bytes) -> None:
        streamed = bool(response.delimiter)
        if response.status != 200:
            self._fail(self._refusal(claim, response, body))
            return
        fault = fault_in(body, streamed)
        # If decode has refused some prompts of a batch, prefill refuses the same ones, and the others go on.
        if fault is not None and not (self.output.failure is not None and 400 <= fault.status < 500):
            reply = None
            if streamed and not self._speaks_of_items(body):
                reply = Reply(
                    200,
                    counts.stream_as_asked(body, claim.asks_among(self._request.info.asks)),
                    response.headers,
                )
            self._fail(self._listener.judge(fault.status, fault.message, reply, claim))
            return
        info = self._request.info
        claim.read_counts(body, info.tells_misses and claim.asks_among(info.asks) == info.asks)
        if self.output.labels is not None:
            self.output.labels.hear_prefill(body)
        if self.output.awaits_merge:
            self._read_prefill(claim, body, streamed)
        else:
            self._prefill_done(claim)

    def _read_prefill(self, claim: Claim, body: bytes, streamed: bool) -> None:
        merge = self._request.dialect.merge(self._request.info, self.lease.main.repeats_prompt_rows)
        done, fail = partial(self._prefill_read, claim, merge), partial(self.lost, claim, MISSHAPEN)
        self._reading = Pump(merge.read_prefill(body, streamed), False, done, fail)
        self._reading.start(len(body))

    def _prefill_read(self, claim: Claim, merge: Merge, output: bytes, ended: bool) -> None:
        self._reading = None
        self.output.take_merge(merge)
        self._prefill_done(claim)

    def _prefill_done(self, claim: Claim) -> None:
        claim.hear()
        self._listener.on_event("prefill_done", None)
        if self._hearsay is not None:
            self._report(self._hearsay)
        elif self.lease.main.has_output:
            self.output.pass_on()

    # The main leg

    def main_answered(self, response: Response, body: bytes) -> None:
        if response.status != 200:
            self._fail(self._refusal(self.lease.main, response, body))
        elif self.output.comes_in_parts:
            self.main_sent_part(response, body)
        else:
            self._take_answer(response, body, fault_in(body, False))

    def main_sent_part(self, response: Response, part: bytes) -> None:
        body = self.output.with_part(part)
        self._take_answer(response, body, abort_in(body))

    def _take_answer(self, response: Response, body: bytes, fault: Fault | None) -> None:
        if fault is not None and not self._is_own_abort(fault, b'"completion_tokens":0' in body):
            self._fail(self._listener.judge(fault.status, fault.message, None, self.lease.main))
            return
        self.output.take_answer(response, body)
        self._accept(body)
        self.output.pass_on()

    def main_streamed(self, response: Response, payload: bytes, piped: bytes) -> None:
        if not self.output.take_events(response, payload):
            return
        if self.lease.main.has_output:
            self.lease.main.hear()
            if piped:
                self.output.note_piped(piped)
        else:
            first = self.output.pending
            if events.is_preamble(first):
                if response.done:
                    self.lost(self.lease.main, ValueError("its stream ended before any output"))
                return
            if not self._may_pass_on_first(response, first):
                return
            self._accept(first)
        self.output.pass_on()

    def _may_pass_on_first(self, response: Response, first: bytes) -> bool:
        """A 200 can hold an error. A refusal looks as a plain server's does, so it is passed on."""
        fault = fault_in(first, True)
        if fault is None or self._is_own_abort(fault, True):
            return True
        last_event, is_partial = self._request.dialect.last_event, self._speaks_of_items(first)
        first = counts.stream_as_asked(first, self.output.asks)
        reply = None if is_partial else Reply(200, first.removesuffix(last_event) + last_event, response.headers)
        failure = self._listener.judge(fault.status, fault.message, reply, self.lease.main)
        if failure.kind is not failures.REFUSED:
            self._fail(failure)
            return False
        self.output.note_failure(failure)
        if self._prefill is not None and not is_partial:
            self.output.take_merge(None)
            self._listener.on_event("refusal", None)
        return True

    def _is_own_abort(self, fault: Fault, is_empty: bool) -> bool:
        """Whether this is a worker's answer to an abort, which the client gets, with whatever output it has."""
        self.was_aborted = failures.is_abort(fault) and not (is_empty and self._listener.expects_late_abort())
        return self.was_aborted

    def _accept(self, first: bytes) -> None:
        self.lease.main.hear()
        if self.output.labels is not None:
            self.output.labels.hear_main(first)

    # Failures

    def lost(self, claim: Claim, error: Exception) -> None:
        self._fail(failures.of_error(error, claim.role))

    def _refusal(self, claim: Claim, response: Response, body: bytes) -> Failure:
        reply = Reply(response.status, body, response.headers)
        return self._listener.judge(reply.status, body[:2048].decode(errors="replace"), reply, claim)

    def _fail(self, failure: Failure) -> None:
        if self._hearsay is not None:
            self._report(failures.weigh(self._hearsay, failure))
        elif self._prefill is not None and not self.lease.main.has_output and failures.is_hearsay(failure):
            self._hearsay = failure
            if failure.role != "prefill" and self._main is not None:
                self._main.cancel()
            wait = HEARSAY_SECS + min((monotonic() - self.lease.since) / 4, 2 * HEARSAY_SECS)
            self._timer = asyncio.get_running_loop().call_later(wait, self._report, failure)
        else:
            self._report(failure)

    def _report(self, failure: Failure) -> None:
        self._hearsay = None
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._prefill is None or failure.role != "prefill":
            self._listener.on_event("failed", failure)
            return
        # Prefill often fails just because decode was aborted, and an aborted request is never retried.
        self._listener.on_event("prefill_failed", failures.ABORT if self.was_aborted else failure)
        if self._main is not None:  # The table has let the stream go on without prefill, whose label will not come.
            self.output.pass_on()

    def _speaks_of_items(self, stream: bytes) -> bool:
        """Whether a failed stream speaks of some prompts of a batch, and so cannot stand for the whole."""
        return self._request.info.batch and (b'"meta_info"' in stream or b'"choices"' in stream)
