"""Finding workers that have work and produce nothing."""

from collections import defaultdict

from ..fleet.breaker import OPEN
from ..fleet.registry import Fleet
from ..fleet.state import PASSING, Reason
from ..fleet.worker import Worker
from .failures import EVICTED, Failure
from .lease import Lease
from .ticket import Ticket

SILENT_SECS = 10.0
_SLOWEST_PREFILL = 2000  # A prompt may take a second for each this many bytes, which is far slower than any GPU.
_FAILED_PROBES = frozenset((Reason.UNHEALTHY, Reason.UNRESPONSIVE))


class Silence:
    """Takes a worker out if it owes output and is silent while a peer is not, and then moves its waiting streams.

    Silence proves nothing: a long answer, a long prefill and a pause all sound the same. So only a stream that has no
    first token is ever moved, and only to a fleet that is producing.
    """

    def __init__(self, fleet: Fleet, leases: dict[Lease, Ticket]) -> None:
        self._fleet, self._leases = fleet, leases
        self._excused_at: dict[Worker, float] = {}
        self._next_sweep = 0.0

    def sweep(self, now: float) -> None:
        fleet = self._fleet
        if fleet.args.disable_health_check or now < self._next_sweep:
            return
        self._next_sweep = now + min(SILENT_SECS / 10, fleet.args.health_check_interval_secs)
        self._excused_at = {
            worker: now
            if fleet.gate.idle or not PASSING.isdisjoint(worker.reasons)
            else self._excused_at.get(worker, 0)
            for worker in fleet.workers.values()
        }
        quiet = {
            worker
            for worker, excused_at in self._excused_at.items()
            if worker.load and excused_at < now
            if now - max(worker.heard_at, excused_at) > SILENT_SECS or not _FAILED_PROBES.isdisjoint(worker.reasons)
        }
        if quiet:
            self._judge(self._owed_by(quiet), now)

    def _owed_by(self, workers: set[Worker]) -> dict[Worker, list[Lease]]:
        """The leases for which each worker has produced nothing yet, oldest first."""
        owed: defaultdict[Worker, list[Lease]] = defaultdict(list)
        for lease in self._leases:
            for claim in lease.claims:
                if claim.worker in workers and claim.active and not lease.main.has_output:
                    owed[claim.worker].append(lease)
        return dict(owed)

    def _judge(self, owed: dict[Worker, list[Lease]], now: float) -> None:
        stalled = {worker: leases for worker, leases in owed.items() if now - leases[0].since > SILENT_SECS}
        culprits = [
            worker
            for worker, leases in stalled.items()
            if now - max(worker.heard_at, self._excused_at[worker]) > SILENT_SECS
            if any(now - each.since > SILENT_SECS and not _waits_for_partner(worker, each, stalled) for each in leases)
            if self._has_producing_peer(worker, max(worker.heard_at, leases[0].since), stalled, now)
        ]
        for worker in culprits:
            if worker.breaker.state != OPEN:
                why = f"it has produced nothing for {SILENT_SECS:g} s, while its peers have"
                worker.breaker.open(Reason.SILENT, why)
        for worker, leases in owed.items():
            fails_probes = not _FAILED_PROBES.isdisjoint(worker.reasons)
            is_out = worker.breaker.reason is Reason.SILENT and worker.breaker.state == OPEN
            if (fails_probes or is_out) and self._has_producing_peer(worker, 0, stalled, now):
                self._move_streams(worker, leases, now)

    def _has_producing_peer(self, worker: Worker, since: float, stalled: dict[Worker, list[Lease]], now: float) -> bool:
        """An idle peer counts if it has produced since this worker fell silent."""
        return any(
            peer not in stalled and peer.heard_at >= since and (not peer.load or now - peer.heard_at < SILENT_SECS)
            for peer in self._fleet.lineup.peers(worker)
        )

    def _move_streams(self, worker: Worker, leases: list[Lease], now: float) -> None:
        failure = Failure(EVICTED, 504, "The worker has produced nothing, and was taken out.", None, worker.role)
        for lease in leases:
            if (ticket := self._leases.get(lease)) is not None:
                demand = ticket.demand
                can_move = demand.info.stream and demand.named is None and not demand.info.needs.affinity
                if can_move and now - lease.since > len(demand.prompt().content) / _SLOWEST_PREFILL:
                    ticket.on_evicted(failure)


def _waits_for_partner(worker: Worker, lease: Lease, stalled: dict[Worker, list[Lease]]) -> bool:
    """Until the transfer, either leg can stall the other. The worker common to more stalled pairs is blamed."""
    if lease.prefill is None or not lease.prefill.active:
        return False
    partner = lease.main.worker if lease.prefill.worker is worker else lease.prefill.worker
    return bool(partner.reasons) or len(stalled.get(partner, ())) > len(stalled[worker])
