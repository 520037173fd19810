"""Taking one sample's stream from a broken attempt to the next."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from time import monotonic
from typing import Protocol

from ..dispatch import failures
from ..dispatch.failures import Failure
from ..dispatch.tokenizer import RefusedError
from ..http.fetch import EVENT_STREAM
from ..http.transcript import Transcript
from ..protocol.dialects import id_in
from ..protocol.merge import MISSHAPEN
from ..protocol.splice import members
from ..protocol.style import Style
from ..resume import SEAMS
from ..resume.rules import UnresumableError
from ..resume.seam import Seam, Tokenizer
from ..telemetry.lines import Report, text_of
from .request import Request

log = logging.getLogger("fastlb.relay")

_CANNOT = (UnresumableError, OSError, AttributeError, *MISSHAPEN)
_RETRY_SECS = 1.0  # A tokenizer that has not answered is asked again after this time.


class Listener(Protocol):
    """The sample whose stream it is."""

    def send_events(self, headers: bytes, events: bytes, last: bool) -> None: ...
    def go_on(self, failure: Failure) -> None: ...
    def give_up(self, failure: Failure) -> None: ...
    def on_evicted(self, failure: Failure) -> None: ...


class Resumer:
    """All events of the sample pass through it, or through its transcript. After `close` the listener hears nothing.

    After `resume`, the listener gets one of `go_on`, `give_up` and the last events.
    """

    def __init__(self, listener: Listener, request: Request, edits: bytes, style: Style, turns: asyncio.Semaphore):
        """`edits` make the request this sample. Only the holders of `turns` prepare a seam."""
        self.transcript = Transcript(request.dialect.is_cumulative and not style.is_incremental)
        self.seam: Seam | None = None  # The running attempt's events go through this.
        self._listener, self._request, self._edits, self._style, self._turns = listener, request, edits, style, turns
        self._task: asyncio.Task[None] | None = None
        self._broken: tuple[Failure, Tokenizer] | None = None
        self._held, self._holds_last = b"", False
        self._is_waiting = False  # The client has nothing that came after the seam.
        self._may_move = True
        self.id = ""  # The client knows the answer by this name. It is read when the stream first breaks.

    @property
    def is_preparing(self) -> bool:
        return self._broken is not None and self.seam is None

    def may_resume(self, failure: Failure) -> bool:
        """Judge what needs no worker's help."""
        if not (self.transcript.is_kept and failure.kind.retried) or failure.kind is failures.MIXED:
            return False
        try:
            self._new_seam()
        except _CANNOT as error:
            self._refuse(error)
            return False
        return True

    def _new_seam(self) -> Seam:
        body = self._request.body
        return SEAMS[self._request.dialect](members(b"".join((body.prefix, body.tail(self._edits)))), self._style)

    async def _prepared(self, tokenizer: Tokenizer) -> Seam:
        async with self._turns:
            await asyncio.sleep(0)  # A seam that calls no worker would otherwise never give the loop a turn.
            if not self.transcript.is_kept:
                raise UnresumableError("its transcript was given up")
            seam = self._new_seam()
            await seam.prepare(self.transcript.events(), tokenizer)
            return seam

    def resume(self, failure: Failure, tokenizer: Tokenizer) -> None:
        self.seam, self._broken, self._held, self._holds_last = None, (failure, tokenizer), b"", False
        self.id = self.id or id_in(self.transcript.events()) or ""
        self._start(self._resume(failure, tokenizer))

    async def _patiently_prepared(self, tokenizer: Tokenizer) -> Seam:
        until = monotonic() + tokenizer.patience
        while monotonic() < until:
            with suppress(OSError):
                return await self._prepared(tokenizer)
            await asyncio.sleep(_RETRY_SECS)
        return await self._prepared(tokenizer)

    async def _resume(self, failure: Failure, tokenizer: Tokenizer) -> None:
        while self.transcript.is_lent:  # Closing the leg has recalled it.
            await asyncio.sleep(0.005)
        try:
            self.seam = seam = await self._patiently_prepared(tokenizer)
        except _CANNOT as error:
            self._refuse(error)
            self._listener.give_up(failure)
            return
        self._task, self._is_waiting = None, True
        if seam.is_over:
            self._listener.send_events(EVENT_STREAM, b"" if self.transcript.has_ended else seam.ending(), True)
        else:
            self._listener.go_on(failure)

    def move(self, failure: Failure, tokenizer: Tokenizer) -> bool:
        """Evict a stream that still works, but only once a rehearsal has shown that it can go on."""
        if self._task is not None or self._held or not (self._may_move and self.may_resume(failure)):
            return False
        self._start(self._rehearse(failure, tokenizer))
        return True

    async def _rehearse(self, failure: Failure, tokenizer: Tokenizer) -> None:
        try:
            await self._prepared(tokenizer)
        except OSError:  # A later sweep tries again.
            await asyncio.sleep(_RETRY_SECS)
            self._task = None
        except _CANNOT as error:
            self._task, self._may_move = None, False
            self._log(error)
        else:
            self._task = None
            if self.transcript.is_kept:
                self._listener.on_evicted(failure)

    def pass_on(self, headers: bytes, events: bytes, last: bool) -> None:
        if self.seam is not None:
            try:
                if self.seam.is_torn:
                    self._hold(self.seam, events, last)
                    return
                events, self._is_waiting = self.seam.mend(events), False
            except _CANNOT as error:
                self._fail(error)
                return
        if last:
            self.transcript.discard()
        else:
            self.transcript.add(events)
        self._listener.send_events(headers, events, last)

    def _hold(self, seam: Seam, events: bytes, last: bool) -> None:
        self._held, self._holds_last = self._held + events, last
        if self._task is None and (last or seam.shows_text(events)):
            self._start(self._repair(seam))

    async def _repair(self, seam: Seam) -> None:
        assert self._broken is not None
        try:
            await seam.repair(self._held, self._broken[1])
        except _CANNOT as error:
            self._fail(error)
        else:
            self._task, held, self._held = None, self._held, b""
            self.pass_on(EVENT_STREAM, held, self._holds_last)

    def aborted(self) -> bytes | None:
        """The end that an engine would give the stream after an abort, if it is between two attempts."""
        with suppress(*_CANNOT):
            return self.seam.ending("abort") if self.seam is not None and self._is_waiting else None
        return None

    def _fail(self, error: Exception) -> None:
        assert self._broken is not None
        self._refuse(error)
        self._listener.give_up(self._broken[0])

    def _refuse(self, error: Exception) -> None:
        self.transcript.discard()
        self._log(error)

    def _log(self, error: Exception) -> None:
        why = (
            str(error)
            if isinstance(error, UnresumableError | RefusedError | OSError)
            else "it is not in SGLang's shape"
        )
        log.info(Report("A stream cannot be resumed", {"id": text_of(self._request.id), "detail": why}))

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self.close()
        self._task = asyncio.create_task(work)

    def close(self) -> None:
        task, self._task = self._task, None
        if task is not None and task is not asyncio.current_task():
            task.cancel()
