"""One client's request, from admission to its one exit."""

import asyncio
import re
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from ..fleet.registry import Group
from ..fleet.worker import Seat
from ..http.client import COPY_LIMIT, ClientConnection
from ..http.errors import RETRY_AFTER
from ..http.fetch import JSON, Reply
from ..protocol import samples
from ..protocol.errors import error_body, error_event
from ..protocol.job import Job
from ..protocol.join import Join
from ..protocol.merge import MISSHAPEN
from ..telemetry.counters import Cause, Phase
from .call import Call
from .entry import Entry
from .failures import Failure
from .leg import Leg

if TYPE_CHECKING:
    from .relay import Relay

_ABORT_SECS = 5.0  # that workers get to end an aborted request themselves, with its partial output
_RESPONSE_ID = re.compile(rb'"id": ?"([^"\\]{1,256})"')
_MISSHAPEN = "A worker's answer is not SGLang's."


class Exchange:
    __slots__ = (
        "_answers", "_join", "_open", "_prefix", "_streaming", "_timer", "_weights", "aborted", "admitted", "calls",
        "cause", "client", "entry", "group", "id", "job", "named", "phase", "pipe", "relay", "started",
    )  # fmt: skip

    def __init__(
        self, relay: "Relay", entry: Entry, client: ClientConnection, id: bytes, job: Job, group: Group | None
    ) -> None:
        self.relay, self.entry, self.client, self.id, self.job = relay, entry, client, id, job
        self.group = group  # whose one worker serves it; None for a pair, where there are pairs
        self.started = monotonic()
        self.cause: Cause = "completed"
        self.phase: Phase = "done"
        self.named: Seat | None = None  # an admin's choice, whatever its state
        self.aborted = self.admitted = self._streaming = False
        self.pipe: Callable[[bytes], None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._prefix = memoryview(job.body)[: job.end]  # one view for all legs and tries
        self._join: Join | None = None
        if job.samples == 1 or group is not None:
            self.calls = [Call(self, 0, b"", job.engine_rids if job.rids else ())]
        else:
            self._join = Join(job)
            self._answers = [b""] * job.samples
            self._weights: int | None = None  # that its output so far came from
            self._open = set(range(job.samples))
            self.calls = [Call(self, sample, *samples.edits(job, sample)) for sample in range(job.samples)]

    @property
    def outdated(self) -> bool:
        """Whether a sample that started now would have other weights than one that has output."""
        return self._join is not None and self._weights not in (None, self.relay.fleet.weights)

    def start(self) -> None:
        for call in self.calls:
            if self.calls:  # an earlier sample may have ended it
                call.start()

    def send(self, leg: Leg, tail: bytes, fresh: bool) -> None:
        worker, prefix = leg.seat.worker, self._prefix
        length = len(prefix) + len(tail)
        if length < COPY_LIMIT:
            form = b"%b%bx-request-id: %b\r\ncontent-length: %d\r\n\r\n%b%b"
            leg.message = form % (self.entry.upstream_head, worker.host_line, self.id, length, prefix, tail)
        else:
            form = b"%b%bx-request-id: %b\r\ncontent-length: %d\r\n\r\n"
            leg.message = (form % (self.entry.upstream_head, worker.host_line, self.id, length), prefix, tail)
        if fresh:
            worker.pool.send_fresh(leg)
        else:
            worker.pool.send(leg)

    # Output

    def answered(self, call: Call, headers: bytes, body: bytes) -> None:
        if self.relay.checks_ranks and (mismatch := self._rank_mismatch(call, body)):
            self._end(Reply.of({"error": mismatch}, 500), "rejected", "decode")
            return
        if self._join is not None:
            self._weights = self.relay.fleet.weights
            self._answers[call.sample] = body
            self._open.remove(call.sample)
            if self._open:
                return
            try:
                body = self._join.whole(self._answers)
            except MISSHAPEN:
                self.end_with_error(502, _MISSHAPEN, "worker_failed")
                return
        elif self.job.dialect == "responses":
            self._remember_response(call, body)
        self.client.respond(200, headers + self.entry.headers_for(self.id), body)
        self._exit(200, self.cause, self.phase)

    def streamed(self, call: Call, headers: bytes, events: bytes, last: bool) -> None:
        client, head = self.client, b""
        if not (events or last):
            return
        if (join := self._join) is not None:
            self._weights = self.relay.fleet.weights
            if last:
                self._open.remove(call.sample)
            try:
                events = join.events(call.sample, events)
                if last := join.failed or not self._open:
                    events += join.ending()
            except MISSHAPEN:
                self.end_with_error(502, _MISSHAPEN, "worker_failed")
                return
        if not self._streaming:
            head = self._begin_stream(call, headers, events)
        if not call.written:
            call.written = True
            if all(each.written for each in reversed(self.calls)):  # no try is left that would need it
                self._prefix = memoryview(b"")
                self.job.forget_body()
                client.release_body()
        client.stream(head, events, last)
        if last:
            self._exit(200, self.cause, self.phase)

    def _begin_stream(self, call: Call, headers: bytes, events: bytes) -> bytes:
        self._streaming = True
        self.relay.counters.first_token.observe(monotonic() - self.started)
        if self._join is None and not self.client.head.http10:
            self.pipe = self.client.transport.write
        if self.job.dialect == "responses":
            self._remember_response(call, events)
        return self.client.stream_head(headers + self.entry.headers_for(self.id))

    def _remember_response(self, call: Call, answer: bytes) -> None:
        if call.seat is not None and call.prefill_seat is None and (found := _RESPONSE_ID.search(answer)):
            self.relay.fleet.settle(found[1].decode(errors="replace"), call.seat)

    def _rank_mismatch(self, call: Call, body: bytes) -> str | None:
        meta, wanted = Reply(body=body).fields().get("meta_info", {}), call.seat and call.seat.rank
        if wanted is None or meta.get("dp_rank", wanted) == wanted:
            return None
        return f"DP rank mismatch: expected {wanted}, got {meta['dp_rank']}"

    def client_pressure_changed(self) -> None:
        for call in self.calls:
            leg = call.attempt.decode if call.written and call.attempt else None
            if leg is not None and leg.connection is not None:
                leg.connection.pause(self.client.full)

    # Ending

    def client_left(self) -> None:
        self._exit(200 if self._streaming else 499, "client_left", self._current_phase())

    def abort(self, whole: bool = True) -> None:
        """No more tries. What no worker has ends now; the caller tells the workers about the rest."""
        self.aborted = True
        if whole and self._timer is None:
            self.cause, self.phase = "aborted", self._current_phase()
            self._timer = self.relay.loop.call_later(_ABORT_SECS, self._abort_calls, True)
        self._abort_calls(False)

    def _abort_calls(self, running_too: bool) -> None:
        for call in self.calls:
            if self.calls and (self._join is None or call.sample in self._open) and (running_too or not call.legs):
                call.abort()

    def failed(self, failure: Failure, phase: Phase) -> None:
        if failure.reply is None or self._streaming:
            self.end_with_error(failure.status, failure.message, failure.kind.cause, phase)
        else:
            self._end(failure.reply, failure.kind.cause, phase)

    def end_with_error(self, status: int, message: str, cause: Cause, phase: Phase | None = None) -> None:
        phase = phase or self._current_phase()
        if self._streaming:  # only whole events are ever written, so one more can follow
            self.client.stream(b"", error_event(self.job.dialect, status, message), last=False)
            self.client.cut()
            self._exit(200, cause, phase)
        else:
            headers = JSON + RETRY_AFTER if status in (429, 503) else JSON
            self._end(Reply(status, error_body(self.job.dialect, status, message), headers), cause, phase)

    def _end(self, reply: Reply, cause: Cause, phase: Phase) -> None:
        self.client.respond(reply.status, reply.headers + self.entry.headers_for(self.id), reply.body)
        self._exit(reply.status, cause, phase)

    def _current_phase(self) -> Phase:
        if self._streaming:
            return "stream"
        return self.calls[min(self._open, default=0) if self._join else 0].phase

    def _exit(self, status: int, cause: Cause, phase: Phase) -> None:
        relay, calls = self.relay, self.calls
        self.calls = []  # also frees everything by reference count: calls point back here
        del relay.live[self]
        if self._timer is not None:
            self._timer.cancel()
        if relay.admission is not None:
            relay.admission.leave(self)
        for call in calls:
            call.close()
        workers = _served_by(calls) if relay.access_log.enabled else ""
        self.entry.record(self.id, status, self.started, cause, phase, workers)


def _served_by(calls: list[Call]) -> str:
    if len(calls) == 1:
        prefill, seat = calls[0].prefill_seat, calls[0].seat
        return (prefill.logged if prefill else "") + (seat.logged if seat else "")
    return "".join(dict.fromkeys(seat.logged for call in calls for seat in (call.prefill_seat, call.seat) if seat))
