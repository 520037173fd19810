"""One try's request to one worker, and the load that it stands for."""

from typing import TYPE_CHECKING

from ..fleet.registry import Group
from ..fleet.worker import Seat
from ..http.response import Response
from ..http.upstream import Transfer
from ..policies import Prompt

if TYPE_CHECKING:
    from .attempt import Attempt


class Leg(Transfer):
    """To the worker that gives the answer: a decode or a plain one."""

    __slots__ = ("_attempt", "_group", "_prompt", "_queued", "seat")

    def __init__(self, attempt: "Attempt", group: Group, seat: Seat, prompt: Prompt) -> None:
        self._attempt = attempt
        self.seat = seat
        self.streams = True
        self.connection = self.connecting = None
        self._group: Group | None = group  # None if no policy chose it
        self._prompt: Prompt | None = prompt  # None once released
        self._queued = True
        group.choices += 1
        seat.load += 1

    def on_response(self, response: Response, body: bytes) -> None:
        self._attempt.answered(self, response, body)

    def on_stream(self, response: Response, payload: bytes) -> None:
        self._attempt.streamed(self, response, payload)

    def on_failure(self, error: Exception) -> None:
        self._attempt.lost(self, error)

    def succeeded(self) -> None:
        if (breaker := self.seat.worker.breaker).wary:
            breaker.succeeded(last_resort=self._group is not None and not self._group.healthy)

    def unchosen(self) -> None:
        self._group = None

    def began(self) -> None:
        """Its first event is on the way to the client, so it will not be sent again."""
        group, prompt = self._group, self._prompt
        self.message = b""
        if prompt is not None:
            prompt.content = b""
            if group is not None and group.role == "regular":
                self._queued = False
                group.policy.prefilled(self.seat, prompt)

    def release(self, drain: bool = False) -> None:
        group, prompt = self._group, self._prompt
        if prompt is None:
            return
        self._prompt = None
        if self.connection is not None or self.connecting is not None:
            self.cancel(drain)
        seat = self.seat
        seat.load -= 1
        if group is not None:
            if self._queued:
                group.policy.prefilled(seat, prompt)
            group.policy.finished(seat, prompt)


class PrefillLeg(Leg):
    __slots__ = ()

    def on_response(self, response: Response, body: bytes) -> None:
        self._attempt.prefilled(self, response, body)
