"""The tickets that wait in the router for a prefill worker."""

import asyncio
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Final

from ..policies import Prompt
from .scheduler import TICK_SECS, Scheduler
from .ticket import Ticket

_PER_LOOP_TURN: Final = 64  # More would hold up the running streams.


class Turns:
    """Joins the scheduler, which knows prompts and no I/O, to tickets and to the loop.

    A ticket keeps its prompt from `hold` until `leave`, which the queue calls whenever the wait ends. So however a
    ticket is granted, denied or moved to another wait, the scheduler does not keep it.
    """

    def __init__(self, scheduler: Scheduler, submit: Callable[[Ticket], None]) -> None:
        self.scheduler = scheduler
        self.prompts: dict[Ticket, Prompt] = {}
        self._tickets: dict[Prompt, Ticket] = {}
        self._submit = submit
        self._is_waking = False
        self._still_until = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf

    def hold(self, ticket: Ticket, prompt: Prompt) -> None:
        self.prompts[ticket], self._tickets[prompt] = prompt, ticket
        self.wake()

    def leave(self, ticket: Ticket) -> None:
        prompt = self.prompts.pop(ticket)
        del self._tickets[prompt]
        self.scheduler.withdraw(prompt)
        self.wake()

    def stand_still(self, seconds: float) -> None:
        """For this time, no ticket gets its turn."""
        self._still_until = monotonic() + seconds

    def send_all(self) -> None:
        self.scheduler.send_all()
        self._still_until = 0.0
        self.wake()

    def wake(self) -> None:
        """Call this after anything that may have given a ticket its turn."""
        if self.prompts and not self._is_waking:
            self._is_waking = True
            asyncio.get_running_loop().call_soon(self._serve)

    def _serve(self) -> None:
        self._is_waking = False
        if self._still_until > monotonic():
            self._set_timer(self._still_until)
            return
        for _ in range(_PER_LOOP_TURN):
            prompt = self.scheduler.due()
            if prompt is None:
                self._set_timer(self.scheduler.wake_at)
                return
            self._submit(self._tickets[prompt])
        self.wake()

    def _set_timer(self, at: float) -> None:
        if at < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = at
            self._timer = asyncio.get_running_loop().call_later(max(at - monotonic(), TICK_SECS), self._time_is_up)

    def _time_is_up(self) -> None:
        self._timer, self._timer_at = None, inf
        self.wake()
