"""Taking running requests off their workers: at a cordon's deadline, and when a stream stalls."""

from time import time

from ..fleet.fleet import Fleet
from ..fleet.reasons import Reason
from ..fleet.worker import Worker
from .failures import EVICTED, EXPIRED, MOVED, Failure
from .lease import Lease
from .placement import usable
from .ticket import Ticket

_PAUSED = (Reason.PAUSED, Reason.POD_PAUSED, Reason.SUSPENDED)
_MOST_MOVED = 256  # More in one sweep would delay the other streams.


class Moves:
    def __init__(self, fleet: Fleet, leases: dict[Lease, Ticket]) -> None:
        self._fleet, self._leases = fleet, leases

    def sweep(self, now: float) -> None:
        fleet, clock = self._fleet, time()
        if fleet.args.stream_idle_timeout_secs:
            self._end_stalls(now, fleet.args.stream_idle_timeout_secs)
        for worker in [each for each in fleet.workers.values() if each.load and each.moves_at <= clock]:
            failure = Failure(MOVED, 503, "The worker's cordon has reached its deadline.", None, worker.role)
            self.move_from(worker, failure, [lease for lease in self._leases if lease.uses(worker)])

    def move_from(self, worker: Worker, failure: Failure, leases: list[Lease]) -> None:
        """Move those of the leases that can go on elsewhere now. The others stay."""
        if self._fleet.gate.reasons or not (self._fleet.args.retries_enabled and self._fleet.lineup.peers(worker)):
            return
        left = _MOST_MOVED
        for lease in leases:
            if left and (ticket := self._leases.get(lease)) is not None and self._has_a_place(ticket, lease):
                left -= ticket.move(failure)

    def _has_a_place(self, ticket: Ticket, lease: Lease) -> bool:
        demand = ticket.demand
        lineup = usable(self._fleet.lineup, demand.info.needs, demand.role)
        if lease.main.has_output or ticket.resumes is not None or demand.weights is not None:
            lineup = demand.alike_in(lineup, lease)
        targets = lineup.prefill if demand.role is None and lineup.paired else lineup.alone[demand.role or "regular"]
        return demand.is_free and bool(targets)

    def _end_stalls(self, now: float, secs: float) -> None:
        is_idle = self._fleet.gate.idle
        for lease, ticket in [each for each in self._leases.items() if each[0].main.has_output]:
            worker = lease.main.worker
            is_paused = is_idle or (bool(worker.reasons) and any(each in worker.reasons for each in _PAUSED))
            quiet = ticket.quiet_secs(now, secs / 4, is_paused) if lease in self._leases else 0
            if quiet > secs:
                message = "The worker has sent nothing for --stream-idle-timeout-secs."
                kind = EVICTED if self._fleet.lineup.peers(worker) else EXPIRED  # It would only stall there again.
                ticket.on_evicted(Failure(kind, 504, message, None, worker.role))
            elif secs / 2 < quiet < secs * 3 / 4:
                worker.wanted.set()  # A trainer may have paused it since its last poll.
