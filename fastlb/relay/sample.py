"""One sample of a request: its attempts, one after another, until one of them answers."""

import logging
from time import monotonic
from typing import Final, Protocol

from ..dispatch import failures
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.failures import Failure
from ..dispatch.lease import Claim, Lease
from ..dispatch.queue import Wait
from ..dispatch.ticket import Demand, Ticket
from ..http.client import ClientConnection
from ..http.fetch import Reply
from ..http.upstream import WorkerConnection
from ..protocol.join import Join
from ..protocol.samples import new_rid
from ..protocol.splice import encode
from ..roles import Role
from ..telemetry.counters import Phase
from .aborts import SendAbort, SentAborts
from .attempt import Attempt
from .lifecycle import STEPS, Event, Stage
from .output import Listener as AttemptListener
from .request import Request
from .resumer import Resumer

# A failed try is a warning, unless the client or the router itself has brought it about.
_LEVELS: Final = {
    **dict.fromkeys((failures.REFUSED, failures.CANCELLED), logging.DEBUG),
    **dict.fromkeys((failures.STALE, failures.LATE_ABORT, failures.DUPLICATE, failures.MOVED), logging.INFO),
}


class Listener(Protocol):
    """The exchange that a sample belongs to."""

    def on_answer(self, sample: "Sample", headers: bytes, body: bytes) -> None: ...
    def on_events(self, sample: "Sample", headers: bytes, events: bytes, last: bool) -> None: ...
    def on_failure(self, sample: "Sample", failure: Failure) -> None: ...
    def note_id(self, id: str) -> None: ...


class Sample(Ticket, AttemptListener):
    """Runs the table in lifecycle.py for one answer. A request has one sample, or n of them if its n > 1 is split.

    Only `on_event` changes `stage`. The sample has an attempt exactly while it holds a lease, which is in every stage
    but "waiting" and "ended". Unless it is closed first, it ends with one last output or with one failure.
    """

    def __init__(
        self,
        listener: Listener,
        dispatcher: Dispatcher,
        sent_aborts: SentAborts,
        request: Request,
        demand: Demand,
        index: int,
        edits: bytes,
        rids: tuple[str, ...],
    ) -> None:
        super().__init__(demand)
        self.index = index
        self.rids = rids  # The workers know this sample's prompts by these names.
        self.stage: Stage = "waiting"
        self.phase: Phase = "queue"
        self.has_output = False  # The client has some of its answer.
        self.lease: Lease | None = None  # This is the latest lease, which may have been released.
        self.failure: Failure | None = None  # The answer held this error, which the client got as it was.
        self._listener = listener
        self._dispatcher = dispatcher
        self._sent_aborts = sent_aborts
        self._request = request
        self._edits = edits
        self._attempt: Attempt | None = None
        self._resumer: Resumer | None = None  # A stream that may be resumed has this from its first output on.
        self._tries = 0
        self._failed_role: Role | None = None  # The latest attempt failed on a worker of this role.
        self._waiting_since = 0.0  # This is set while the ticket is in the queue, for the reason in `phase`.
        self._waited = request.timeline.queued
        self._is_aborting = False
        self._late_abort_waits = False
        self._item_aborts: dict[str, SendAbort] | None = None

    # The table

    def on_event(self, event: Event, failure: Failure | None) -> None:
        if event == "failed" and failure is not None and self.resume_if_possible(failure):
            return
        step = STEPS[self.stage][event]
        if self._waiting_since:
            self._end_wait()
        self.stage = step.stage
        if step.phase is not None:
            self.phase = step.phase
        action, attempt = step.action, self._attempt
        if action == "fail":
            assert failure is not None
            failure = failures.ABORT if self._is_aborting else failure
            self._give_up(failure)
            self._listener.on_failure(self, failure)
        elif action == "close":
            if attempt is not None and self.phase == "prefill" and self.index == 0:  # Its siblings prove no more.
                self._dispatcher.rescue.abandoned(attempt.lease)
            self._give_up(None)
        elif attempt is None:
            raise AssertionError(f"{action} needs an attempt")
        elif action == "send":
            self._tries += 1
            self._request.timeline.tried(self._tries)
            attempt.send(self._edits_for(attempt.lease), self.retries is not None and self.retries.fresh, self._tries)
        elif action == "finish_prefill" or action == "drop_prefill":
            self._release_prefill(attempt, action == "finish_prefill", failure)
        elif action == "commit":
            attempt.output.commit()
            if self._request.resumption is not None and not self.has_output:
                style = attempt.lease.main.style
                self._resumer = Resumer(self, self._request, self._edits, style, self._request.resumption)
            elif self._resumer is not None and self._resumer.seam is not None:
                self._resumer.seam.forget_request()
            # A stream that breaks workers may do so after some tokens, so only its end shows who was at fault.
            self.accept(attempt.lease, served=attempt.output.failure is None and not self.has_output)
            self.has_output = True
        elif action == "finish":
            self.accept(attempt.lease, served=attempt.output.failure is None)
            self._release(attempt, attempt.output.failure, answered=True)
        elif action == "retry":
            assert failure is not None
            failure = failures.ABORT if self._is_aborting else failure
            self._release(attempt, failure, answered=False, blames=False)
            if self.rids and self._request.info.stream and not self.has_output:
                self._sent_aborts.note_closed([claim.url for claim in attempt.lease.claims], self.rids)
            self._dispatcher.retry(self, attempt.lease, failure)
        elif action == "resume":
            assert failure is not None and self._resumer is not None
            self._release(attempt, failure, answered=False, blames=False)
            self.failure = None
            self.blame(attempt.lease, failure, may_retry=True)
            self.resume_after(attempt.lease)
            self._resumer.resume(failure, self._dispatcher.tokenizer_for(self.demand, attempt.lease))
            self._listener.note_id(self._resumer.id)
        if self._item_aborts and action in ("send", "finish_prefill"):
            self._send_item_aborts(self._item_aborts)

    def _release_prefill(self, attempt: Attempt, served: bool, failure: Failure | None) -> None:
        lease = attempt.lease
        attempt.close_prefill()
        if lease.prefill is not None:
            lease.prefill.release(served)
        if failure is not None:
            self._report(lease, failure)
            self.blame(lease, failure, may_retry=False)
        timeline = self._request.timeline
        if served and not self._request.info.stream:
            timeline.prefilled()
        if timeline.trace is not None:
            timeline.trace.end_leg(lease.prefill, None)

    def _give_up(self, failure: Failure | None) -> None:
        attempt = self._attempt
        if attempt is None:
            self._dispatcher.withdraw(self)
        else:
            self._release(attempt, attempt.output.failure or failure, answered=False)

    def _release(self, attempt: Attempt, failure: Failure | None, answered: bool, blames: bool = True) -> None:
        """This is where each leg is judged, once and at its end. Before a retry, the dispatcher does the blaming."""
        self._attempt, self.failure = None, attempt.output.failure
        attempt.close(drain=answered)
        was_aborted = attempt.was_aborted or (failure is not None and failure.kind is failures.CANCELLED)
        if was_aborted and not (self._is_aborting or self._item_aborts):
            self._dispatcher.direct_aborts.hear(self, attempt.lease)
        if failure is not None:
            self._report(attempt.lease, failure)
            if blames:
                self.blame(attempt.lease, failure, may_retry=False)
        self._dispatcher.release(attempt.lease, served=answered and failure is None)
        if (trace := self._request.timeline.trace) is not None:
            for claim in attempt.lease.claims:
                trace.end_leg(claim, None)

    # Resuming

    def resume_if_possible(self, failure: Failure) -> bool:
        resumer = self._resumer
        if resumer is None or self._is_aborting or "broke" not in STEPS[self.stage] or not resumer.may_resume(failure):
            return False
        self.on_event("broke", failure)
        return True

    def _edits_for(self, lease: Lease) -> bytes:
        resumer = self._resumer
        if resumer is None or resumer.seam is None:
            return self._edits
        # An engine aborts whatever has the rid of a stream 2 s after that has ended, so each attempt needs its own.
        self.rids = (new_rid(resumer.id),)
        for claim in lease.claims:
            claim.carry(resumer.seam.carried)
        edits: bytes = resumer.seam.edits
        return b'%b%b,"rid":%b' % (self._edits, edits, encode(self.rids[0]))

    def go_on(self, failure: Failure) -> None:
        if self._is_aborting:
            self.on_event("aborted", failures.ABORT)
        else:
            self._request.timeline.resumed()
            self._dispatcher.retry(self, None, failure)

    def give_up(self, failure: Failure) -> None:
        self._listener.on_failure(self, failure)

    def send_events(self, headers: bytes, events: bytes, last: bool) -> None:
        if last and self.stage == "waiting":  # The router has written the end itself.
            self.close()
        self._listener.on_events(self, headers, events, last)

    def aborted(self) -> bytes | None:
        """What an engine would still send after an abort that no worker has heard, unless that is an error."""
        if not self.has_output:
            return self._request.dialect.aborted(self._request.info, self.rids)
        return None if self._resumer is None else self._resumer.aborted()

    @property
    def kept_bytes(self) -> int:
        return 0 if self._resumer is None else self._resumer.transcript.size

    @property
    def needs_body(self) -> bool:
        is_resumable = self._resumer is not None and self._resumer.transcript.is_kept
        return self.stage != "ended" and (self.phase != "stream" or self.stage == "waiting" or is_resumable)

    def stop_keeping(self) -> None:
        if self._resumer is not None and self.stage != "waiting":
            self._resumer.transcript.discard()

    # For the timeline

    def _report(self, lease: Lease, failure: Failure) -> None:
        claim, kind, timeline = lease.sides(failure.role)[0], failure.kind, self._request.timeline
        self._failed_role, level = claim.role, _LEVELS.get(kind, logging.WARNING)
        timeline.try_failed(level, self._tries, claim.role, claim.url, kind.name, failure.status, failure.message)
        if timeline.trace is not None:
            timeline.trace.end_leg(claim, kind.name)

    def _end_wait(self) -> None:
        seconds, self._waiting_since = monotonic() - self._waiting_since, 0.0
        self._waited += seconds
        self._request.timeline.waited(self.phase, seconds, self._waited)

    @property
    def _retried_role(self) -> Role:
        """A retry for lack of workers counts under the role of the worker that would have given the answer."""
        return self._failed_role or self.demand.role or "decode"

    # From the dispatcher

    def on_wait(self, wait: Wait) -> None:
        if self._waiting_since:
            self._end_wait()
        self.phase, self._waiting_since = wait, monotonic()
        if wait == "backoff":
            self._request.timeline.retried(self._retried_role)

    def on_granted(self, lease: Lease) -> None:
        self.lease, self._attempt = lease, Attempt(self, self._request, lease, self._dispatcher.labels)
        if self.rids:
            self._late_abort_waits = self._sent_aborts.take([claim.url for claim in lease.claims], self.rids)
        self.on_event("alone" if lease.prefill is None else "pair", None)

    def on_denied(self, failure: Failure) -> None:
        if self.retries is not None and self.retries.exhausted:
            self._request.timeline.ran_out_of_tries(self._retried_role)
        self.on_event("denied", failure)

    def on_evicted(self, failure: Failure) -> None:
        if self._attempt is not None:  # A rehearsal may end after the attempt.
            self.on_event("failed", failure)

    def move(self, failure: Failure) -> bool:
        attempt, resumer = self._attempt, self._resumer
        if attempt is None or self._is_aborting:
            return False
        if self.phase != "stream":
            self.on_event("failed", failure)
            return True
        if resumer is None or failure.role == "prefill":  # Decode has all that it needs.
            return False
        return resumer.move(failure, self._dispatcher.tokenizer_for(self.demand, attempt.lease))

    def quiet_secs(self, now: float, grain: float, is_paused: bool) -> float:
        if self._attempt is None or self.phase != "stream" or self.comes_in_parts:
            return 0.0
        return self._attempt.output.quiet_secs(now, grain, is_paused)

    # From the attempt

    def on_answer(self, headers: bytes, body: bytes) -> None:
        self._listener.on_answer(self, headers, body)

    def on_events(self, headers: bytes, events: bytes, last: bool) -> None:
        if self._resumer is None:
            self._listener.on_events(self, headers, events, last)
        else:
            self._resumer.pass_on(headers, events, last)

    def judge(self, status: int, message: str, reply: Reply | None, claim: Claim) -> Failure:
        """Name what a worker said, in the light of this sample's past."""
        failure = failures.of_answer(status, message, reply, claim.role, retrying=self.retries is not None)
        if failure.kind is failures.CANCELLED and self.expects_late_abort():
            return failure._replace(kind=failures.LATE_ABORT, status=499, reply=None)
        if failure.kind is failures.REFUSED and reply is not None and self.contests(claim):
            return failure._replace(kind=failures.CONTESTED)
        return failure

    def expects_late_abort(self) -> bool:
        return self._late_abort_waits and not (self._is_aborting or self._item_aborts or self.phase == "stream")

    # From the exchange

    @property
    def comes_in_parts(self) -> bool:
        """Whether its output is the parts of one large answer, and not events."""
        return self._attempt is not None and self._attempt.output.comes_in_parts

    @property
    def running_urls(self) -> list[str]:
        """The workers that still have a leg of this sample."""
        return [claim.url for claim in self._attempt.lease.claims if claim.active] if self._attempt is not None else []

    def start(self) -> None:
        if self.stage == "waiting":  # An earlier sample may have ended the request.
            self._dispatcher.enter(self)

    @property
    def length(self) -> int:
        return 0 if self._attempt is None else self._attempt.output.length

    def follow_client(self, client: ClientConnection | None, join: Join | None, paused: bool) -> None:
        """`client` is given if the exchange need not see what it is sent."""
        attempt, resumer = self._attempt, self._resumer
        if attempt is None or not attempt.output.follow_client(paused) or client is None:
            return
        patches = None if join is None else join.patches(self.index)
        if (join is None or patches is not None) and (resumer is None or resumer.seam is None):
            attempt.output.send_unseen_to(client, None if resumer is None else resumer.transcript, patches)

    def finish_if_whole(self) -> bool:
        return self._attempt is not None and self._attempt.output.finish_if_whole()

    def end_pipe(self) -> bool:
        return self._attempt is not None and self._attempt.output.end_pipe()

    def piped(self) -> WorkerConnection | None:
        return self._attempt.output.piped() if self._attempt is not None else None

    def abort(self, at_once: bool) -> None:
        """Make no more attempts. A running one is left to its workers, who have its output, unless `at_once`."""
        self._is_aborting = True
        is_preparing = self._resumer is not None and self._resumer.is_preparing  # Then it can end as an engine's would.
        if (self.stage == "waiting" and not is_preparing) or (at_once and self.stage != "ended"):
            self.on_event("aborted", failures.ABORT)

    def abort_item(self, rid: str, send: SendAbort) -> None:
        """Abort one prompt of a batch, in this attempt and in any later one."""
        self._item_aborts = self._item_aborts or {}
        self._item_aborts[rid] = send
        self._send_item_aborts({rid: send})

    def _send_item_aborts(self, aborts: dict[str, SendAbort]) -> None:
        """An abort before the transfer would fail the whole batch, so it waits until only the main leg runs."""
        if self._attempt is not None and self.stage in ("decoding", "streaming"):
            for rid, send in aborts.items():
                send(self._attempt.lease.main.url, rid)

    def close(self) -> None:
        if self._resumer is not None:
            self._resumer.close()
            self._resumer = None
        if self.stage != "ended":
            self.on_event("closed", None)
