"""Aborts that were sent straight to the engines, and so cannot reach what the router holds."""

import asyncio

from ..fleet.worker import Worker
from .lease import Lease
from .ticket import Ticket
from .turns import Turns

HEARING_SECS = 2.0  # Every engine tells of an abort within this time, unless one of its steps takes longer.


class DirectAborts:
    """Gives held requests the fate that they would have had on the engines. A trainer ends a rollout in this way.

    Nobody knows the name of a request that has neither a `rid` nor output, so its abort proves an `abort_all`. That
    opens a hearing, during which nothing held is sent. If every busy worker then tells of an abort, the held requests
    are aborted too. In any other case they are all sent at once, and the engines' next aborts find them there.
    """

    def __init__(self, turns: Turns, leases: dict[Lease, Ticket]) -> None:
        self._turns, self._leases = turns, leases
        self._ends_at = 0.0  # This is set during a hearing.
        self._unheard: set[Worker] = set()
        self._held: list[Ticket] = []
        self._running: list[Lease] = []

    def hear(self, ticket: Ticket, lease: Lease, has_output: bool, now: float) -> None:
        if not self._ends_at and self._turns.prompts and not has_output:
            if ticket.demand.info.rids:
                self._send_all()
            else:
                self._open(now)
        if self._unheard:
            self._unheard -= {claim.worker for claim in lease.claims}
            if not self._unheard:
                # An abort can end the caller's own request, which is in the middle of an event.
                asyncio.get_running_loop().call_soon(self._abort_held, self._held)

    def sweep(self, now: float) -> None:
        if self._ends_at and now > self._ends_at:
            if self._unheard:
                self._send_all()
            else:
                self._abort_stragglers()
            self._ends_at, self._unheard, self._held, self._running = 0.0, set(), [], []

    def _open(self, now: float) -> None:
        self._ends_at = now + HEARING_SECS
        self._held = list(self._turns.prompts)
        self._running = [lease for lease in self._leases if lease.prefill is not None]
        self._unheard = {claim.worker for lease in self._running for claim in lease.claims if claim.active}
        self._turns.stop(True)

    def _send_all(self) -> None:
        self._turns.scheduler.send_all()
        self._turns.stop(False)

    def _abort_held(self, held: list[Ticket]) -> None:
        for ticket in held:
            if ticket in self._turns.prompts:
                ticket.abort(True)
        self._turns.stop(False)

    def _abort_stragglers(self) -> None:
        """These were held when the engines aborted, and were sent before the router had heard of it."""
        for lease in self._running:
            if lease.was_held and lease in self._leases:
                self._leases[lease].abort(True)
