"""How long each role needs for the requests that wait, which tells an autoscaler whether to add workers."""

from collections import Counter, deque

from ..fleet.fleet import Fleet
from ..roles import Role
from .chooser import Chooser
from .lease import Lease
from .queue import Queue
from .scheduler import Scheduler
from .ticket import Ticket

_WINDOW_SECS = 30


class Backlog:
    """A role's backlog is the number of this router's requests that wait for it, over the rate at which those leave it.

    Every replica then has the same figure, except one that has no requests there, which has 0. For prefill the
    scheduler knows better, once it knows the workers' speed. While prefill only waits for decode's memory, all that
    waits counts as decode's.
    """

    def __init__(
        self,
        fleet: Fleet,
        choosers: dict[Role, Chooser],
        scheduler: Scheduler[Ticket],
        queue: Queue[Ticket],
        leases: dict[Lease, Ticket],
        now: float,
    ) -> None:
        self._fleet, self._choosers, self._scheduler, self._queue, self._leases = (
            fleet,
            choosers,
            scheduler,
            queue,
            leases,
        )
        self._past = deque([(now, self._left())], maxlen=_WINDOW_SECS)

    def sweep(self, now: float) -> None:
        if now - self._past[-1][0] >= 1:
            self._past.append((now, self._left()))

    def _left(self) -> dict[Role, int]:
        return {role: chooser.finishes for role, chooser in self._choosers.items()}

    def secs(self, now: float) -> dict[Role, float]:
        lineup = self._fleet.lineup
        reports = [each.report for each in lineup.workers("prefill") if each.is_up and each.report is not None]
        decode_is_full = any(each.waiting for each in lineup.workers("decode") if each.is_up)
        is_decodes = decode_is_full and sum(each.waiting_for_partner - each.waiting for each in reports) > 0
        count = self._queue.count
        in_router: Counter[Role] = Counter()
        in_router["decode" if is_decodes else "prefill" if lineup.paired else "regular"] = count("turn") + count(
            "memory"
        )
        # Requests also wait for capacity when those ahead of them, which wait for prefill, will take all that is left.
        behind_prefill = count("turn") > sum(worker.load for worker in lineup.workers("decode")) and not is_decodes
        in_router["regular" if not lineup.paired else "prefill" if behind_prefill else "decode"] += count("capacity")
        backlog = {role: self._secs_of(role, in_router[role], now) for role in self._choosers}
        if (
            not is_decodes
            and in_router["prefill"] == count("turn")
            and (secs := self._scheduler.backlog_secs()) is not None
        ):
            backlog["prefill"] = secs
        return backlog

    def _secs_of(self, role: Role, in_router: int, now: float) -> float:
        workers = [each for each in self._fleet.lineup.workers(role) if each.is_up]
        running = waiting = 0.0
        for worker in workers:
            if (report := worker.report) is not None and worker.load:
                ours = min(worker.load / max(report.usages[None].requests, 1), 1)  # Other replicas have the rest.
                running, waiting = running + ours * report.running, waiting + ours * report.waiting
        # What runs now is taken to need no longer than the oldest request has had so far.
        age = now - next((lease.since for lease in self._leases), now)
        since, earlier = self._past[0]
        rate = max((self._choosers[role].finishes - earlier[role]) / max(now - since, 1), max(running, 1) / max(age, 1))
        return (waiting + in_router) / rate
