"""One client's request, from its arrival to its one exit."""

import asyncio
from time import monotonic
from typing import Final, Protocol

from ..dispatch.dispatcher import Dispatcher
from ..dispatch.failures import CANCELLED, Failure
from ..dispatch.queue import Wait
from ..dispatch.ticket import Demand
from ..front.admission import Applicant
from ..front.entry import RouteHandler
from ..http.client import ClientConnection
from ..http.errors import RETRY_AFTER
from ..http.fetch import EVENT_STREAM, JSON, Reply
from ..http.upstream import WorkerConnection
from ..protocol import samples
from ..protocol.dialects import DIALECTS, id_in
from ..protocol.faults import fault_in
from ..telemetry.counters import ENDED_BY, Cause, Phase
from ..telemetry.timeline import Timeline
from .aborts import SentAborts
from .bill import Bill
from .joiner import Joiner
from .request import Request
from .sample import Listener as SampleListener
from .sample import Sample

_ABORT_SECS = 5.0  # Workers get this long to end an aborted request themselves, with its partial output.
_STARTS_AT_ONCE: Final = 32
_MISSHAPEN = "A worker's answer is not SGLang's."
_FAILED: Final = ("refused", "worker_failed", "rejected")
_COMMENT = b": keep-alive\n\n"


class Owner(Protocol):
    def offer(self, exchange: "Exchange") -> None: ...
    def identified(self, exchange: "Exchange") -> None: ...
    def ended(self, exchange: "Exchange") -> None: ...


class Exchange(Applicant, SampleListener):
    """Owns the client's side of a request: it starts the samples, joins their output and writes it.

    `_exit` is the only way out, and runs once. It closes the samples, tells the owner, and logs who
    ended the request and in which phase. A stream that does not end well never gets its last chunk.
    """

    def __init__(
        self,
        owner: Owner,
        dispatcher: Dispatcher,
        sent_aborts: SentAborts,
        handler: RouteHandler,
        client: ClientConnection,
        request: Request,
        demand: Demand,
        bill: Bill | None,
    ) -> None:
        super().__init__(handler.share)
        self.model = dispatcher.model
        self.request = request
        self.engine_id = ""  # Its stream has no rid, and has shown this id, which its engine made up.
        self._bill = bill
        self.started = request.timeline.started
        self.samples: list[Sample] = []  # This is emptied at the exit, which also frees everything by reference count.
        self._owner, self._dispatcher, self._handler, self.client = owner, dispatcher, handler, client
        self._sent_aborts, self._demand = sent_aborts, demand
        self._stream_headers = b""  # These are set once the client has the head of a stream, and so its status.
        self._has_output = False
        self._has_written = False  # The router has written to the stream since `keep_alive` last looked.
        self._quiet_since = self.started
        self._comes_in_parts = False  # What streams is one large answer, and not events.
        self._may_pipe = False
        self._was_offered = False
        self._aborted_in: Phase | None = None
        self._abort_timer: asyncio.TimerHandle | None = None
        self._joiner: Joiner | None = None
        self._silent = 0  # The client may lack any output of this many samples.
        self._is_queued = False

    # Admission

    def on_wait(self, wait: Wait) -> None:
        self._is_queued = True

    def _end_wait(self) -> None:
        if self._is_queued:
            self._is_queued, seconds = False, monotonic() - self.started
            self.request.timeline.waited("queue", seconds, seconds)

    def on_refused(self, failure: Failure) -> None:
        self.end_with_error(failure.status, failure.message, failure.kind.cause)

    def on_admitted(self) -> None:
        self._end_wait()
        self.make_samples()
        self._start(0)

    def make_samples(self) -> None:
        """A request gets its samples once it is admitted, or earlier if it is aborted, since each has an answer."""
        if self.samples:
            return
        request, demand, info, dispatcher = self.request, self._demand, self.request.info, self._dispatcher
        if not demand.split:
            rids = info.engine_rids if info.rids else ()
            self.samples.append(Sample(self, dispatcher, self._sent_aborts, request, demand, 0, b"", rids))
        else:
            self._joiner = Joiner(self, request.dialect.join(info), info.samples)
            first, second = [request.dialect.sample_edits(request.body.fields, index) for index in range(2)]
            for index in range(info.samples):  # Only a seed makes the edits differ.
                rid_edits, rids = samples.own_rids(info)
                edits = (
                    first if first == second else request.dialect.sample_edits(request.body.fields, index)
                ) + rid_edits
                self.samples.append(Sample(self, dispatcher, self._sent_aborts, request, demand, index, edits, rids))
        self._silent = len(self.samples)

    def _start(self, first: int) -> None:
        end = min(first + _STARTS_AT_ONCE, len(self.samples))
        listed = self.samples  # A start may end the request, which replaces the list.
        for index in range(first, end):
            listed[index].start()
        if end < len(self.samples):
            asyncio.get_running_loop().call_soon(self._start, end)

    # Output

    def on_answer(self, sample: Sample, headers: bytes, body: bytes) -> None:
        if self._joiner is None:
            self.respond(sample, headers, body)
        else:
            self._joiner.add_answer(sample, headers, body)

    def respond(self, sample: Sample, headers: bytes, body: bytes) -> None:
        if self._stream_headers:
            self.misshapen()
            return
        self._note_home(sample, body)
        if self._bill is not None and self.request.info.is_renamed:
            body = self._bill.namespace.restored(body)
        self._log_id(body)
        self.client.respond(200, headers + self._handler.headers_for(self.request.id), body)
        self._finish()

    def misshapen(self) -> None:
        self.end_with_error(502, _MISSHAPEN, "worker_failed")

    def on_events(self, sample: Sample, headers: bytes, events: bytes, last: bool) -> None:
        if events or last:
            if self._joiner is None:
                self.send_events(sample, headers, events, last)
            else:
                self._joiner.add_events(sample, headers, events, last)
        if self._comes_in_parts:  # Each answer gets one part in a turn of the loop, which would otherwise read 32.
            asyncio.get_running_loop().call_soon(self.client_pressure_changed)
        self._follow_client(sample, self._comes_in_parts)
        if not self._was_offered and self.piped() is not None:
            self._was_offered = True
            self._owner.offer(self)

    def send_events(self, sample: Sample, headers: bytes, events: bytes, last: bool) -> None:
        head, is_first = b"", not self._has_output
        if is_first:
            if self._stream_headers and sample.comes_in_parts:
                self.misshapen()
                return
            self._begin_output(sample, events)
            head = self._head_if_due(headers, sample.length)
        if self._silent and not last:
            self._free_body_if_unneeded()
        self._has_written = True
        if self._bill is not None and self.request.info.is_renamed:
            events = self._bill.namespace.restored(events)
        if is_first:
            self._log_id(events)
        self.client.stream(head, events, last)
        if last:
            self._finish()

    def _begin_output(self, sample: Sample, events: bytes) -> None:
        self._has_output, self._comes_in_parts = True, sample.comes_in_parts
        if not self._comes_in_parts:
            self.request.timeline.began_stream()
        self._may_pipe = not (self.client.head.http10 or self.request.info.is_renamed)
        if self.share.tenant and self.request.dialect.shows_rid:
            self.note_id(id_in(events) or "")
        self._note_home(sample, events)

    def note_id(self, id: str) -> None:
        """The client has seen this id, and only the router can tell what an abort of it means."""
        if id and not (self.engine_id or self.request.info.rids):
            self.engine_id = id
            self._owner.identified(self)

    def _head_if_due(self, headers: bytes, length: int) -> bytes:
        if self._stream_headers:
            return b""
        self._stream_headers = headers + self._handler.headers_for(self.request.id)
        return self.client.stream_head(self._stream_headers, length)

    def _free_body_if_unneeded(self) -> None:
        """Samples start in order, so the search for one that may still be retried goes on where it stopped."""
        while self._silent:
            sample = self.samples[self._silent - 1]
            if not (sample.has_output or sample.stage == "ended"):
                return
            self._silent -= 1
        self.client.release_body()
        if self.request.resumption is None:
            self.request.body.free()

    def keep_within(self, room: int) -> int:
        """Give up resuming if what is kept for that takes more than `room`. Returns the bytes that it still takes."""
        request = self.request
        if not (self._has_output and (request.resumption is not None or len(request.body.prefix))):
            return 0
        size = len(request.body.prefix) + request.body.copied_prompt + sum([each.kept_bytes for each in self.samples])
        if size > room:
            request.resume_with(None)
            for sample in self.samples:
                sample.stop_keeping()
        if any(sample.needs_body for sample in self.samples):
            return size
        request.resume_with(None)
        request.body.free()
        return 0

    def _log_id(self, answer: bytes) -> None:
        if self._handler.is_logged and self._handler.served_by == "pair":
            self.request.timeline.answered_as(id_in(answer) or "")

    def _note_home(self, sample: Sample, answer: bytes) -> None:
        lease = sample.lease
        if lease is not None and lease.prefill is None and (name := self.request.dialect.stored_id(answer)):
            self._demand.note_home(name, lease)

    def client_pressure_changed(self) -> None:
        for sample in self.samples:
            if sample.has_output:
                self._follow_client(sample, False)

    def _follow_client(self, sample: Sample, pauses: bool) -> None:
        joiner = self._joiner
        paused = pauses or self.client.full or (joiner is not None and joiner.is_busy)
        sample.follow_client(self.client if self._may_pipe else None, None if joiner is None else joiner.join, paused)

    # Keeping a silent stream alive

    def keep_alive(self, now: float, secs: float) -> None:
        """Send a comment if the client has had nothing for `secs`. Before any output, that commits to the status 200.

        Tokens that take the pipe go unseen. So half way the pipe is ended, and the next token, if any, restores it.
        """
        if self._has_written:
            self._has_written, self._quiet_since = False, now
        if now - self._quiet_since < secs / 2 or not self._takes_comments():
            return
        if self._may_pipe and sum([sample.end_pipe() for sample in self.samples]):
            self._was_offered = False
        elif now - self._quiet_since >= secs and not self.client.full:
            self._quiet_since = now
            self.client.stream(self._head_if_due(EVENT_STREAM, 0), _COMMENT, False)

    def _takes_comments(self) -> bool:
        if self._stream_headers:
            return b"text/event-stream" in self._stream_headers.lower()
        # SageMaker's route also takes embeddings, which ignore `stream`.
        generates = self._handler.served_by == "pair" and self.request.dialect is not DIALECTS["openai"]
        return generates and self.request.info.stream

    # For the stream processes

    def piped(self) -> tuple[WorkerConnection, ClientConnection] | None:
        connection = self.samples[0].piped() if self._may_pipe and self.samples else None
        return None if connection is None else (connection, self.client)

    def stream_lost(self) -> None:
        if self.samples:
            self.end_with_error(500, "The router's process that forwarded this stream has died.", "stream_lost")

    # Ending

    def client_left(self) -> None:
        if self._has_output and self._joiner is None and self.samples[0].finish_if_whole():
            self._finish()
        else:
            self._exit(200 if self._stream_headers else 499, "client_left", self._phase())

    def abort(self, at_once: bool = False) -> None:
        """What no worker has ends now. The caller tells the workers about the rest, unless that ends `at_once` too."""
        self.make_samples()
        if self._abort_timer is None:
            self._aborted_in = self._phase()
            self._abort_timer = asyncio.get_running_loop().call_later(_ABORT_SECS, self._abort_samples, True)
        self._abort_samples(at_once)

    def _abort_samples(self, at_once: bool) -> None:
        for sample in self.samples:
            sample.abort(
                at_once and not sample.comes_in_parts
            )  # An answer that comes in parts has no generation left to end.

    def on_failure(self, sample: Sample, failure: Failure) -> None:
        info = self.request.info
        if failure.kind is CANCELLED:
            self._aborted_in = self._aborted_in or sample.phase
            answer = sample.aborted()
            if answer is None:
                self.end_with_error(499, "The request was aborted.", "aborted", sample.phase)
            elif info.stream:
                self.on_events(sample, EVENT_STREAM, answer, True)
            else:
                self.on_answer(sample, JSON, answer)
        elif failure.reply is None or self._stream_headers:
            self.end_with_error(failure.status, _words_of(failure), failure.kind.cause, sample.phase)
        else:
            self.end_with(failure.reply, failure.kind.cause, sample.phase)

    def end_with_error(self, status: int, message: str, cause: Cause, phase: Phase | None = None) -> None:
        dialect, phase = self.request.dialect, phase or self._phase()
        if self._stream_headers:
            if self._comes_in_parts:
                self.client.cut()
            else:
                self.client.cut_after(dialect.error_event(status, message))
            self._exit(200, cause, phase, status)
        else:
            headers = JSON + RETRY_AFTER if status in (429, 503) else JSON
            self.end_with(Reply(status, dialect.error_body(status, message), headers), cause, phase)

    def end_with(self, reply: Reply, cause: Cause, phase: Phase) -> None:
        self.client.respond(reply.status, reply.headers + self._handler.headers_for(self.request.id), reply.body)
        self._exit(reply.status, cause, phase, reply.status)

    def _finish(self) -> None:
        """The client has a whole answer, though that may hold a worker's error or tell of an abort."""
        for sample in self.samples:
            sample.close()
            if sample.failure is not None and self._aborted_in is None:
                self._exit(200, sample.failure.kind.cause, sample.phase, sample.failure.status)
                return
        self._exit(200, "aborted" if self._aborted_in else "completed", self._aborted_in or "done")

    def _phase(self) -> Phase:
        if self._has_output:
            return "stream"
        if not self.samples:
            return "queue"
        return next((sample for sample in self.samples if sample.stage != "ended"), self.samples[0]).phase

    def _exit(self, status: int, cause: Cause, phase: Phase, error: int = 0) -> None:
        """`error` is the status of an error, which may have come inside a 200."""
        closing, self.samples = self.samples, []
        self._owner.ended(self)
        self._end_wait()
        if self._abort_timer is not None:
            self._abort_timer.cancel()
        if self._joiner is not None:
            self._joiner.close()
            self._joiner = None
        for sample in closing:
            sample.close()
        timeline = self.request.timeline
        if error and ENDED_BY[cause] != "client":
            timeline.route.count_error(error)
        if self._bill is not None:
            self._bill.settle(closing, cause in _FAILED, timeline)
        if cause == "completed":
            _count_tokens(closing, self._demand.answers == 1, self._bill is None, timeline)
        workers = _served_by(closing) if self._handler.is_logged else ""
        self._handler.account_for(self.request.id, status, self.started, cause, phase, workers, timeline)


class RankCheckingExchange(Exchange):
    """For --test-external-dp-routing: an answer from another rank than was chosen is an error."""

    def on_answer(self, sample: Sample, headers: bytes, body: bytes) -> None:
        wanted = sample.lease.main.endpoint.rank if sample.lease is not None else None
        got = Reply(body=body).fields().get("meta_info", {}).get("dp_rank", wanted)
        if wanted is None or got == wanted:
            super().on_answer(sample, headers, body)
        else:
            error = {"error": f"DP rank mismatch: expected {wanted}, got {got}"}
            self.end_with(Reply.of(error, 500), "rejected", "decode")


def _words_of(failure: Failure) -> str:
    """A worker's reply cannot follow the head of a stream, but the message in it can."""
    fault = None if failure.reply is None else fault_in(failure.reply.body, False)
    return failure.message if fault is None else fault.message


def _count_tokens(ended: list[Sample], are_single: bool, is_unbilled: bool, timeline: Timeline) -> None:
    """A leg that gave several answers has no counts that are known to cover them all."""
    prompt, cached, output = 0, -1, 0
    for sample in ended if are_single else ():
        if (lease := sample.lease) is not None:
            counts = lease.main.counts
            prompt, output = prompt or counts.prompt, output + counts.output
            if sample is ended[0]:
                cached = counts.cached if lease.prefill is None else max(lease.prefill.counts.cached, counts.cached)
    if len(ended) == 1:
        timeline.generated(output)
    if prompt and is_unbilled:
        timeline.used(prompt, cached, output)


def _served_by(ended: list[Sample]) -> str:
    if len(ended) == 1:
        return "" if ended[0].lease is None else ended[0].lease.logged
    claims = [claim for sample in ended if sample.lease is not None for claim in sample.lease.claims]
    return "".join(dict.fromkeys([claim.endpoint.logged for claim in claims]))
