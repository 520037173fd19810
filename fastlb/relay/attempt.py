"""One attempt: turning what its legs say into events, and passing the answer on."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Final, Protocol

from ..dispatch import failures
from ..dispatch.failures import Failure
from ..dispatch.labels import LabelCheck
from ..dispatch.lease import Claim, Lease
from ..http.fetch import Reply
from ..http.response import Response
from ..http.upstream import Message, Transfer, WorkerConnection
from ..protocol import counts, events
from ..protocol.faults import WINDOW, Fault, abort_in, fault_in
from ..protocol.merge import Merge
from .buffers import Buffer, appended, content_of, cut_at_event, size_of
from .labels import Labels
from .lifecycle import Event
from .pump import Pump
from .request import Request

_MAX_HELD: Final = 2**20  # Past this many bytes of held output, the main leg is no longer read.
# A leg that reports its partner's failure waits for the partner's own word, which may come a whole forward pass later.
# It waits this long, and a quarter of the attempt's age, since a long prompt has long passes.
HEARSAY_SECS = 2.0
_MIXED: Final = Failure(failures.MIXED, 503, "The weights changed on one of this request's workers and not the other.")


class Listener(Protocol):
    """The sample that an attempt belongs to."""

    def on_event(self, event: Event, failure: Failure | None) -> None: ...
    def on_answer(self, headers: bytes, body: bytes) -> None: ...
    def on_events(self, headers: bytes, events: bytes, last: bool) -> None: ...
    def judge(self, status: int, message: str, reply: Reply | None, claim: Claim) -> Failure: ...
    def expects_late_abort(self) -> bool: ...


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
        return self.streams and self._attempt.may_flow()

    def on_part(self, response: Response, part: bytes) -> None:
        self._attempt.main_flowed(response, part)

    def on_stream(self, response: Response, payload: bytes, piped: bytes) -> None:
        self._attempt.main_streamed(response, payload, piped)

    def on_failure(self, error: Exception) -> None:
        self._attempt.lost(self.claim, error)


class Attempt:
    """Owns the legs of one lease, and the output that the client cannot have yet.

    An attempt only reports: its listener looks each event up in the table, and closes it. After `close` it reports
    nothing more. It holds output back while the first events may still be an error, while a merge lacks prefill's
    part, and while the legs' labels are in doubt. It passes on only whole events, so an error event can always follow.
    A large answer that needs no merge flows in parts, and its last bytes are held back until all of it is found good.
    """

    def __init__(self, listener: Listener, request: Request, lease: Lease, labels: LabelCheck) -> None:
        self.lease = lease
        self.failure: Failure | None = None  # The answer held this error, which the client got as it was.
        self.committed = False  # The client has output.
        self.was_aborted = False  # The main leg's first output says so.
        self.is_flowing = False
        self._listener = listener
        self._request = request
        self._prefill: Leg | None = None  # Each leg is set from `send` until it is closed.
        self._main: Leg | None = None
        self._response: Response | None = None  # This is the main leg's.
        self._held: Buffer = b""  # Of a stream, this has only whole events, and the start of the next is kept apart.
        self._unfinished: Buffer = b""
        self._awaits_merge = lease.prefill is not None and request.info.merges
        self._merge: Merge | None = None
        self._reading: Pump | None = None  # This is set while the merge reads prefill's answer.
        self._merging: Pump | None = None  # This is set while output is on its way from `_held` to the listener.
        self._merges_last = False
        self._hearsay: Failure | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._labels: Labels | None = None  # This is set for as long as the legs' labels have yet to be compared.
        if request.dialect.carries_label and lease.label is not None:
            self._labels = Labels(lease, labels)

    # Orders from the sample

    def send(self, edits: bytes, fresh: bool, tries: int) -> None:
        request, lease = self._request, self.lease
        prefill, main = lease.prefill, lease.main
        if prefill is not None:
            edits += request.body.pair_edits
            self._prefill = Leg(self, prefill, request.message(prefill, edits + lease.prefill_edits, tries), False)
            prefill.send(self._prefill, fresh)
        self._main = Leg(self, main, request.message(main, edits + lease.main_edits, tries), True)
        main.send(self._main, fresh)

    def commit(self) -> None:
        self.committed = True
        self.lease.main.begin_stream()
        if self._main is not None:
            self._main.forget_message()

    def flow(self, pipe: Callable[[bytes], None] | None, paused: bool) -> None:
        """Follow the client's pace. If the stream needs only forwarding, its tokens now go straight to `pipe`."""
        connection = self._main.connection if self._main is not None else None
        if self._merging is not None:
            self._merging.pause(paused)
            paused = paused or size_of(self._held) > _MAX_HELD
        if connection is not None and self._response is not None:
            connection.pause(paused)
            in_doubt = self._labels is not None and self._labels.are_in_doubt
            forwards = self._merge is None and not (self._held or self._unfinished or in_doubt)
            if forwards and self._response.between_chunks:
                connection.pipe_to(pipe)

    def end_pipe(self) -> bool:
        """Returns whether tokens could reach the client unseen until now, or still can."""
        connection = self._main.connection if self._main is not None else None
        return connection is not None and connection.end_pipe()

    def piped(self) -> WorkerConnection | None:
        """The main leg's connection, if it has a pipe that no doubt about the labels can take away any more."""
        connection, response = self._main.connection if self._main is not None else None, self._response
        if connection is None or response is None or self._labels is not None or not connection.can_be_lent:
            return None
        return connection if response.delimiter == b"\n\n" else None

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
        self._close_labels()
        main, self._main = self._main, None
        if main is not None:
            main.cancel()
        if self._merging is not None:
            self._merging.cancel()
            self._merging = None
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
        if fault is not None and not (self.failure is not None and 400 <= fault.status < 500):
            reply = None
            if streamed and not self._speaks_of_items(body):
                reply = Reply(200, counts.as_client_asked(body, self._request.info.count_edits), response.headers)
            self._fail(self._listener.judge(fault.status, fault.message, reply, claim))
            return
        claim.read_counts(body)
        if self._labels is not None:
            self._labels.hear_prefill(body)
        if self._awaits_merge:
            self._read_prefill(claim, body, streamed)
        else:
            self._prefill_done(claim)

    def _read_prefill(self, claim: Claim, body: bytes, streamed: bool) -> None:
        merge = self._request.dialect.merge(self._request.info, self.lease.main.repeats_prompt_rows)
        done, fail = partial(self._prefill_read, claim, merge), partial(self._misshapen, claim)
        self._reading = Pump(merge.read_prefill(body, streamed), False, done, fail)
        self._reading.start(len(body))

    def _prefill_read(self, claim: Claim, merge: Merge, output: bytes, ended: bool) -> None:
        self._merge, self._awaits_merge, self._reading = merge, False, None
        self._prefill_done(claim)

    def _prefill_done(self, claim: Claim) -> None:
        claim.hear()
        self._listener.on_event("prefill_done", None)
        if self._hearsay is not None:
            self._report(self._hearsay)
        elif self.lease.main.has_output:
            self._pass_on()

    # The main leg

    def main_answered(self, response: Response, body: bytes) -> None:
        if response.status != 200:
            self._fail(self._refusal(self.lease.main, response, body))
        elif self.is_flowing:
            self.main_flowed(response, body)
        else:
            self._take_answer(response, body, fault_in(body, False))

    def may_flow(self) -> bool:
        return not (self._awaits_merge or self._merge or self._request.joined)

    def main_flowed(self, response: Response, part: bytes) -> None:
        """What is held overlaps with the last part, so no label or failure can hide between two parts."""
        self.is_flowing, body = True, content_of(self._held) + part
        self._take_answer(response, body, abort_in(body))

    def _take_answer(self, response: Response, body: bytes, fault: Fault | None) -> None:
        if fault is not None and not self._is_own_abort(fault, b'"completion_tokens":0' in body):
            self._fail(self._listener.judge(fault.status, fault.message, None, self.lease.main))
            return
        self._response, self._held = response, body
        self._accept(body)
        self._pass_on()

    def main_streamed(self, response: Response, payload: bytes, piped: bytes) -> None:
        self._response = response
        if response.done:
            payload, self._unfinished = content_of(appended(self._unfinished, payload)), b""
        elif self._unfinished or not payload.endswith(response.delimiter):
            payload, self._unfinished = cut_at_event(self._unfinished, payload, response.delimiter)
            if not payload:
                return
        self._held = appended(self._held, payload)
        if self.lease.main.has_output:
            self.lease.main.hear()
            if piped:
                self._look_for_error(piped)
        else:
            first = content_of(self._held)
            if events.is_preamble(first):
                if response.done:
                    self.lost(self.lease.main, ValueError("its stream ended before any output"))
                return
            if not self._may_pass_on_first(response, first):
                return
            self._accept(first)
        self._pass_on()

    def _may_pass_on_first(self, response: Response, first: bytes) -> bool:
        """A 200 can hold an error. A refusal looks as a plain server's does, so it is passed on."""
        fault = fault_in(first, True)
        if fault is None or self._is_own_abort(fault, True):
            return True
        last_event, is_partial = self._request.dialect.last_event, self._speaks_of_items(first)
        reply = None if is_partial else Reply(200, first.removesuffix(last_event) + last_event, response.headers)
        failure = self._listener.judge(fault.status, fault.message, reply, self.lease.main)
        if failure.kind is not failures.REFUSED:
            self._fail(failure)
            return False
        self.failure = failure
        if self._prefill is not None and not is_partial:
            self._awaits_merge = False
            self._listener.on_event("refusal", None)
        return True

    def _is_own_abort(self, fault: Fault, is_empty: bool) -> bool:
        """Whether this is a worker's answer to an abort, which the client gets, with whatever output it has."""
        self.was_aborted = failures.is_abort(fault) and not (is_empty and self._listener.expects_late_abort())
        return self.was_aborted

    def _accept(self, first: bytes) -> None:
        self.lease.main.hear()
        if self._labels is not None:
            self._labels.hear_main(first)

    def _look_for_error(self, stream: bytes) -> None:
        if self.failure is None and (fault := fault_in(stream, True)) is not None:
            self.failure = self._listener.judge(fault.status, fault.message, None, self.lease.main)

    def _pass_on(self) -> None:
        response, merge, labels = self._response, self._merge, self._labels
        assert response is not None
        if self._awaits_merge or self._merging or not (labels is None or self._labels_allow(labels, response.done)):
            if self._main is not None and self._main.connection is not None:
                self._main.connection.pipe_to(None)
                if size_of(self._held) > _MAX_HELD:
                    self._main.connection.pause(True)
            return
        output, self._held = content_of(self._held), b""
        if self.is_flowing:
            if not response.done:
                output, self._held = output[:-WINDOW], output[-WINDOW:]
        elif self.committed:
            self._look_for_error(output)
        if merge is None:
            self._deliver(response, output, response.done)
        else:
            self._merges_last = response.done
            steps = merge.events(output) if response.delimiter else merge.whole(output)
            self._merging = Pump(steps, bool(response.delimiter), self._pumped, self._main_misshapen)
            self._merging.start(len(output))

    def _pumped(self, output: bytes, ended: bool) -> None:
        response = self._response
        assert response is not None
        if ended:
            self._merging = None
        self._deliver(response, output, ended and self._merges_last)
        if ended and self._main is not None and (response.done or self._held):  # More came meanwhile.
            self._pass_on()

    def _deliver(self, response: Response, output: bytes, last: bool) -> None:
        if last:
            self._listener.on_event("done", None)
        elif output and not self.committed:
            self._listener.on_event("batch_output" if self._request.info.batch else "output", None)
        if response.delimiter or self.committed or not last:
            self._listener.on_events(response.headers, output, last)
        else:
            self._listener.on_answer(response.headers, output)

    # Labels

    def _labels_allow(self, labels: Labels, is_last: bool) -> bool:
        has_events = self.committed and not self.is_flowing
        allowed = labels.allow(self, is_last, self._prefill is not None, self.is_flowing, has_events)
        if labels.are_settled:
            self._close_labels()
        return allowed

    def labels_checked(self, agree: bool) -> None:
        self._close_labels()
        if self._main is None:
            return
        if agree:
            self._pass_on()
        else:
            self._listener.on_event("failed", _MIXED)

    def _close_labels(self) -> None:
        if self._labels is not None:
            self._labels.close()
            self._labels = None

    # Failures

    def lost(self, claim: Claim, error: Exception) -> None:
        self._fail(failures.of_error(error, claim.role))

    def _misshapen(self, claim: Claim) -> None:
        self.lost(claim, ValueError("its answer is not SGLang's"))

    def _main_misshapen(self) -> None:
        self._misshapen(self.lease.main)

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
            self._pass_on()

    def _speaks_of_items(self, stream: bytes) -> bool:
        """Whether a failed stream speaks of some prompts of a batch, and so cannot stand for the whole."""
        return self._request.info.batch and (b'"meta_info"' in stream or b'"choices"' in stream)
