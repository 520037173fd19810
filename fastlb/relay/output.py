"""What an attempt has read of the answer, and when the client may have it."""

from typing import Final, Protocol

from ..dispatch import failures
from ..dispatch.failures import Failure
from ..dispatch.labels import LabelCheck, Labels
from ..dispatch.labels import Listener as LabelListener
from ..dispatch.lease import Claim, Lease
from ..http.bypass import bypass
from ..http.client import ClientConnection
from ..http.fetch import Reply
from ..http.pipe import Patches, Pipe
from ..http.response import Response
from ..http.transcript import Transcript
from ..http.upstream import Transfer, WorkerConnection
from ..protocol import counts
from ..protocol.faults import WINDOW, fault_in, has_reason
from ..protocol.merge import Merge
from .buffers import Buffer, appended, content_of, cut_at_event, size_of
from .lifecycle import Event
from .pump import Pump
from .request import Request

_MAX_PENDING: Final = 2**20  # Past this many bytes of withheld output, the main leg is no longer read.
_KEPT: Final = 1024
_MIXED: Final = Failure(failures.MIXED, 503, "The weights changed on one of this request's workers and not the other.")
MISSHAPEN: Final = ValueError("its answer is not SGLang's")


class Listener(Protocol):
    """The sample that an attempt and its output belong to."""

    def on_event(self, event: Event, failure: Failure | None) -> None: ...
    def on_answer(self, headers: bytes, body: bytes) -> None: ...
    def on_events(self, headers: bytes, events: bytes, last: bool) -> None: ...
    def judge(self, status: int, message: str, reply: Reply | None, claim: Claim) -> Failure: ...
    def expects_late_abort(self) -> bool: ...
    def resume_if_possible(self, failure: Failure) -> bool: ...
    def would_mix_weights(self, lease: Lease, is_stream: bool) -> bool: ...


class Output(LabelListener):
    """Owns the main leg's output on its way to the listener. The attempt adds to it, and then calls `pass_on`.

    Output is withheld                                     until
    while a merge lacks prefill's part                     `take_merge`
    while earlier output is being merged                   that has been delivered
    while the legs' labels are in doubt                    `Labels` allows it
    if it is the start of an event                         the event is whole, so an error event can always follow
    if it is the end of a part of one large answer         the next part has been searched together with it

    While none of these applies, tokens take a `Pipe`, and the middle of a large answer may take a `Bypass`.
    """

    def __init__(self, listener: Listener, request: Request, lease: Lease, labels: LabelCheck) -> None:
        self.committed = False  # The client has some of it.
        self.comes_in_parts = False  # It is one large answer, and not events.
        self.length = 0  # That answer has this many bytes, if the worker has said so and the router takes none out.
        self.failure: Failure | None = None  # It had this error in it, which the client got as it was.
        self.awaits_merge = lease.prefill is not None and request.info.merges
        self._listener, self._request, self._lease, self._main = listener, request, lease, lease.main
        self._leg: Transfer | None = None  # This is set until `close`.
        self._response: Response | None = None
        self._pending: Buffer = b""  # Of a stream, this has only whole events, and `_unfinished` the start of the next.
        self._unfinished: Buffer = b""
        self._merge: Merge | None = None
        self._merging: Pump | None = None
        self._merges_last = False
        self._pipe: Pipe | None = None
        self._has_reason = False  # Its parts so far have had the only reason to finish, so the others need no search.
        self._quiet_since = 0.0  # This is 0 if the worker has been heard since `quiet_secs` last looked, or may have.
        self.asks = lease.main.asks_among(request.info.asks)  # The client must not see what these add.
        self._counted = b""  # The counts of a stream are among these latest events.
        self._start = b""  # Anthropic's streams count their prompt in this first event.
        self.labels: Labels | None = None  # This is set for as long as the legs' labels have yet to be compared.
        if request.dialect.carries_label and lease.label is not None:
            self.labels = Labels(lease, labels)

    def read_from(self, leg: Transfer) -> None:
        self._leg = leg

    def commit(self) -> None:
        self.committed = True
        self._main.begin_stream()
        if self._leg is not None:
            self._leg.forget_message()

    def close(self) -> None:
        self._leg = self._pipe = None
        self._close_labels()
        if self._merging is not None:
            self._merging.cancel()
            self._merging = None

    # What comes in

    @property
    def pending(self) -> bytes:
        return content_of(self._pending)

    @property
    def may_come_in_parts(self) -> bool:
        return not (self.awaits_merge or self._merge or self._request.joined)

    def with_part(self, part: bytes) -> bytes:
        """The next part of a large answer, after the end of the last, so no label or failure can hide between them."""
        self.comes_in_parts = True
        return self.pending + part

    def take_answer(self, response: Response, body: bytes) -> None:
        self._response, self._pending = response, body
        if response.left and not (self.committed or self.asks):
            self.length = len(body) + response.left

    def take_events(self, response: Response, payload: bytes) -> bool:
        """Returns False if the payload has not made any event whole."""
        self._response, self._quiet_since = response, 0.0
        if response.done:
            payload, self._unfinished = content_of(appended(self._unfinished, payload)), b""
        elif self._unfinished or not payload.endswith(response.delimiter):
            payload, self._unfinished = cut_at_event(self._unfinished, payload, response.delimiter)
            if not payload:
                return False
        self._pending = appended(self._pending, payload)
        return True

    def take_merge(self, merge: Merge | None) -> None:
        """None means that prefill's part will never come, and is not needed."""
        self._merge, self.awaits_merge = merge, False

    def note_failure(self, failure: Failure) -> None:
        self.failure = failure

    def note_piped(self, piped: bytes) -> None:
        """These were the last reads that took the pipe."""
        if counts.NO_CHOICES not in self._counted:
            self._counted = counts.ends_of(piped)
        self.look_for_error(piped)

    def look_for_error(self, stream: bytes) -> Failure | None:
        """Returns the answer's first failure, if it is in these events."""
        if self.failure is None and (fault := fault_in(stream, True)) is not None:
            self.failure = self._listener.judge(fault.status, fault.message, None, self._main)
            return self.failure
        return None

    # What goes out

    def pass_on(self) -> None:
        response, merge, labels = self._response, self._merge, self.labels
        assert response is not None
        if self.awaits_merge or self._merging or not (labels is None or self._labels_allow(labels, response.done)):
            if (connection := self._connection) is not None:
                connection.pipe_to(None)
                if size_of(self._pending) > _MAX_PENDING:
                    connection.pause(True)
            return
        if not self.committed and self._listener.would_mix_weights(self._lease, bool(response.delimiter)):
            self._listener.on_event("failed", _MIXED)
            return
        output, self._pending = content_of(self._pending), b""
        if self.committed and not self.comes_in_parts and self._is_taken_over(output):
            return
        output = self._without_counts(output, response)
        if self.comes_in_parts and not response.done:
            self._has_reason = self._has_reason or (self._request.answers == 1 and has_reason(output))
            if not self._has_reason or self.labels is not None:
                output, self._pending = output[:-WINDOW], output[-WINDOW:]
        if merge is None:
            self._deliver(response, output, response.done)
        else:
            self._merges_last = response.done
            steps = merge.events(output) if response.delimiter else merge.whole(output)
            self._merging = Pump(steps, bool(response.delimiter), self._merged, self._misshapen)
            self._merging.start(len(output))

    def _is_taken_over(self, events: bytes) -> bool:
        """Whether these events hold a failure that the client will not see, since its stream goes on elsewhere."""
        failure = self.look_for_error(events)
        return failure is not None and self._listener.resume_if_possible(failure)

    def _without_counts(self, output: bytes, response: Response) -> bytes:
        """Read the counts once the answer is whole, and take out those that the client has not asked for."""
        if not response.delimiter:
            if response.done:
                self._read_counts(output, not self.comes_in_parts)
            return counts.answer_as_asked(output) if self.asks & counts.ASK_CACHED else output
        has_counts = output.find(counts.NO_CHOICES) >= 0
        if not self._counted and output.startswith(b"event: message_start"):
            self._start = output[:_KEPT]
        if response.done:
            self._read_counts(self._start + self._counted + counts.ends_of(output), False)
        else:
            self._counted = self._counted[-_KEPT:] + counts.ends_of(output)
        return counts.stream_as_asked(output, self.asks) if has_counts and self.asks else output

    def _read_counts(self, answer: bytes, is_whole: bool) -> None:
        main, request = self._main, self._request
        main.read_counts(
            answer, self._tells_misses, counts.output_in(answer) if request.answers > 1 and is_whole else 0
        )
        if request.is_billed:
            main.note_totals(counts.totals_in(answer, main.counts, is_whole, request.info.size, request.answers))

    @property
    def _tells_misses(self) -> bool:
        info = self._request.info
        return info.tells_misses and (info.asks & ~self.asks & counts.ASK_CACHED == 0)

    def finish_if_whole(self) -> bool:
        """The client has left. OpenAI's SDK does so at the last event, which may come before the last chunk."""
        connection, last_event = self._connection, self._request.dialect.last_event
        if connection is None or not (self.committed and last_event) or self._pending or self._merging is not None:
            return False
        piped = connection.take_piped()
        if last_event not in piped and not self._counted.endswith(last_event):
            return False
        if last_event in piped:
            self.note_piped(piped)
        self._read_counts(self._counted, False)
        self._listener.on_event("done", None)
        return True

    def _merged(self, output: bytes, ended: bool) -> None:
        response = self._response
        assert response is not None
        if ended:
            self._merging = None
        self._deliver(response, output, ended and self._merges_last)
        if ended and self._leg is not None and (response.done or self._pending):  # More came meanwhile.
            self.pass_on()

    def _misshapen(self) -> None:
        self._listener.on_event("failed", failures.of_error(MISSHAPEN, self._main.role))

    def _deliver(self, response: Response, output: bytes, last: bool) -> None:
        if last:
            self._listener.on_event("done", None)
        elif output and not self.committed:
            self._listener.on_event("batch_output" if self._request.info.batch else "output", None)
        if response.delimiter or self.committed or not last:
            self._listener.on_events(response.headers, output, last)
        else:
            self._listener.on_answer(response.headers, output)

    def _labels_allow(self, labels: Labels, is_last: bool) -> bool:
        allowed = labels.allow(self, is_last, self.comes_in_parts, self.committed and not self.comes_in_parts)
        if labels.are_settled:
            self._close_labels()
        return allowed

    def labels_checked(self, agree: bool) -> None:
        self._close_labels()
        if self._leg is None:
            return
        if agree:
            self.pass_on()
        else:
            self._listener.on_event("failed", _MIXED)

    def _close_labels(self) -> None:
        if self.labels is not None:
            self.labels.close()
            self.labels = None

    # The pipe

    @property
    def _connection(self) -> WorkerConnection | None:
        return None if self._leg is None else self._leg.connection

    def follow_client(self, paused: bool) -> bool:
        """Read no faster than the client does. Returns whether the next read may go to it unseen."""
        if self._merging is not None:
            self._merging.pause(paused)
            paused = paused or size_of(self._pending) > _MAX_PENDING
        if (connection := self._connection) is None or self._response is None:
            return False
        connection.pause(paused)
        in_doubt = self.labels is not None and self.labels.are_in_doubt
        if self._pending or self._unfinished or self._merging is not None or self.awaits_merge or in_doubt:
            return False
        if self.comes_in_parts:
            return not (paused or connection.is_lent) and self._has_reason and self.labels is None
        return self._response.between_chunks

    def send_unseen_to(self, client: ClientConnection, transcript: Transcript | None, patches: Patches | None) -> None:
        """`patches` are those of a join. A transcript needs merged events, which a pipe never has."""
        connection, response = self._connection, self._response
        assert connection is not None and response is not None
        if self.comes_in_parts:
            bypass(connection, response, client)
            return
        if self._pipe is None and self._merge is None:
            self._pipe = Pipe(client, transcript, patches)
        elif self._pipe is None and self._merge is not None and transcript is None:
            own = self._merge.patches()
            self._pipe = None if own is None else Pipe(client, None, (patches or []) + own)
        connection.pipe_to(self._pipe)

    def end_pipe(self) -> bool:
        """Returns whether tokens could reach the client unseen until now, or still can."""
        was_piped = (connection := self._connection) is not None and connection.end_pipe()
        if was_piped:
            self._quiet_since = 0.0
        return was_piped

    def quiet_secs(self, now: float, grain: float, is_excused: bool) -> float:
        """Tokens that take the pipe go unseen. So after `grain` the pipe is ended, and the next token restores it."""
        if self._quiet_since and now - self._quiet_since > grain:
            self.end_pipe()
        connection = self._connection
        if is_excused or not self._quiet_since or connection is None or connection.is_paused:
            self._quiet_since = now
        return now - self._quiet_since

    def piped(self) -> WorkerConnection | None:
        """The main leg's connection, if it has a pipe that no doubt about the labels can take away any more."""
        connection, response = self._connection, self._response
        if connection is None or response is None or self.labels is not None or not connection.can_be_lent:
            return None
        return connection if response.delimiter == b"\n\n" else None
