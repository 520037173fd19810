"""The one place where requests wait."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from .ticket import Ticket, Wait


class Queue:
    """Holds each waiting ticket once, in order of arrival, with the reason for its wait and a timer.

    The queue decides nothing. It calls `expired` when a ticket's time is up, and leaves the ticket in place. A ticket
    that waits for its turn has no timer and no line here: `Turns` orders those, and hears `left` when one goes.
    """

    def __init__(self, expired: Callable[[Ticket, Wait], None], left: Callable[[Ticket], None]) -> None:
        self.waits: dict[Ticket, Wait] = {}
        self.lines: dict[Wait, OrderedDict[Ticket, asyncio.TimerHandle]] = {
            "queue": OrderedDict(),
            "hold": OrderedDict(),
            "backoff": OrderedDict(),
        }
        self._expired, self._left = expired, left

    def put(self, ticket: Ticket, wait: Wait, seconds: float) -> None:
        """A ticket that already waits for this reason keeps its place and its deadline."""
        if self.waits.get(ticket) != wait:
            self.remove(ticket)
            self.waits[ticket] = wait
            if wait != "turn":
                self.extend(ticket, seconds)
            ticket.on_wait(wait)

    def extend(self, ticket: Ticket, seconds: float) -> None:
        wait = self.waits[ticket]
        self.lines[wait][ticket] = asyncio.get_running_loop().call_later(seconds, self._expired, ticket, wait)

    def remove(self, ticket: Ticket) -> None:
        if self.waits and ticket in self.waits:
            wait = self.waits.pop(ticket)
            if wait == "turn":
                self._left(ticket)
            else:
                self.lines[wait].pop(ticket).cancel()
