"""Which workers there are."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, Protocol

from ..args import RouterArgs
from ..http.address import Address
from ..roles import Role
from .adapters import Adapters
from .connect import Connector
from .gate import Gate
from .health.outliers import Outliers
from .health.probes import Probes
from .homes import Home, Homes, key_of
from .ledger import Ledger
from .lineup import Lineup, Standing, line_up
from .monitor import Monitor
from .reader import Reader, UnfitError
from .reasons import FAILS_PROBES, WAIT, Reason
from .records import Added, Condition, Cordoned, Pause, Records, Removed, StaleAdapters
from .restarts import Restarts
from .search import Search
from .worker import Endpoint, Worker

log = logging.getLogger("fastlb.fleet")

_WITNESSES, _WITNESS_SECS = 4, 1
_DERIVED = (Reason.FENCED, Reason.BEHIND, Reason.UNPAIRED, Reason.MISMATCHED, Reason.UNFIT)


class Pod(NamedTuple):
    role: Role
    bootstrap_port: int | None
    ready: bool


class Watcher(Protocol):
    """Acts on the fleet's changes. Its methods may be called in the middle of one, so they must not start requests."""

    def fleet_changed(self) -> None: ...
    def cache_lost(self, worker: Worker) -> None: ...


class Fleet:
    """The members, each with its monitor, and what they share: the ledger, the gate, the records and homes.

    Every change to any of these ends in `changed`, which drops the lineup. So `lineup` is never out of date, and a
    burst of changes costs one rebuild. A removed worker stays in `leaving` until its last request has ended.
    """

    def __init__(self, args: RouterArgs) -> None:
        self.args = args
        self.workers: dict[str, Worker] = {}  # The key is the URL.
        self.leaving: set[Worker] = set()
        self.ledger = Ledger(self.changed)
        self.gate = Gate(self.changed)
        self.records = Records()
        self.adapters = Adapters(self.records, args)
        self.homes = Homes()
        self.outliers = Outliers(args, lambda: self.lineup, self.changed)
        self.health_checks: Counter[tuple[Role, bool]] = Counter()  # This counts the verdicts of probes, by role.
        self.revision = 0  # This grows with every change.
        self._restarts = Restarts()
        self._connector = Connector(args)
        self._monitors: dict[Worker, Monitor] = {}
        self._discovered: dict[str, tuple[Pod, Worker]] = {}
        self._search = Search(self._sought)
        self._watcher: Watcher | None = None
        self._started = time.time()
        self._lineup = line_up((), self.ledger, args, None)
        self._is_current = True

    # What follows from the members' states

    def watch(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def changed(self) -> None:
        self.revision += 1
        self._is_current = False
        if self._watcher is not None:
            self._watcher.fleet_changed()

    def cache_lost(self, worker: Worker) -> None:
        if self._watcher is not None:
            self._watcher.cache_lost(worker)

    def begun(self, worker: Worker, is_first: bool) -> None:
        if (condition := self.records.get(Condition, worker.url)) and not worker.assume(condition, on_trust=is_first):
            self.records.delete(worker.url, Condition)
        self.recall_release(worker, on_trust=is_first)

    def recall_release(self, worker: Worker, on_trust: bool) -> None:
        """Another router, or an earlier one, may have had this process release its memory."""
        if (pause := self.records.get(Pause)) and any(worker.is_process(each, on_trust) for each in pause.serials):
            worker.note_release(pause.parts)

    @property
    def lineup(self) -> Lineup:
        if not self._is_current:
            earlier = self._lineup
            self._lineup = line_up(self.workers.values(), self.ledger, self.args, earlier)
            self._is_current = True
            for worker, standing in self._lineup.standings.items():
                _log_derived_reasons(standing, earlier.standings.get(worker))
        return self._lineup

    def standing(self, worker: Worker) -> Standing:
        return self.lineup.standings.get(worker) or Standing(worker, self.ledger)

    @property
    def known(self) -> list[Worker]:
        """The members that have ever been read, whether or not they may serve now."""
        return [worker for worker in self.workers.values() if worker.process is not None]

    @property
    def running(self) -> list[Worker]:
        """The known members, and the removed workers that still run requests."""
        return [*self.known, *(worker for worker in self.leaving if worker.load)]

    # Membership

    def create(self, url: str, role: Role, bootstrap_port: int | None = None) -> Worker:
        """A worker that is no member yet. Raises ValueError."""
        if role != "regular" and not self.args.pd_disaggregation:
            raise ValueError(f"a {role} worker needs a router that runs with --pd-disaggregation")
        address = Address.parse(url)
        worker = Worker(address, role, self._connector.to(address), self.args, self)
        worker.give_bootstrap(None, bootstrap_port)
        return worker

    def enrol(self, worker: Worker) -> Monitor:
        """Make it a member, which serves as soon as it has been read."""
        self.workers[worker.url] = worker
        worker.cordon(self.records.get(Cordoned, worker.url) is not None)
        reader = Reader(
            worker, self.args, self.ledger, self.adapters, self._restarts, self._started, self._fetch_some_labels
        )
        probes = Probes(worker, self.args, self.gate, self.health_checks)

        def is_awaited() -> bool:
            return not WAIT.isdisjoint(self.standing(worker).reasons) or Reason.NOT_READY in worker.reasons

        monitor = self._monitors[worker] = Monitor(worker, self.args, reader, probes, self._restarts, is_awaited)
        self.changed()
        return monitor

    async def add(self, url: str, given: Added) -> Worker:
        """Enrol a worker unless it is a member, and read it if it is up. Raises ValueError, or its UnfitError."""
        worker = self.create(url, given.role)
        member = self.workers.get(worker.url, worker)
        if given.role not in (member.role, member.listed_role):
            raise UnfitError(f"{member.url} is already a {member.role} worker; remove it first")
        earlier_key = member.api_key
        member.give_key(given.api_key or earlier_key)
        member.give_bootstrap(given.bootstrap_host, given.bootstrap_port)
        if member is worker:
            self.adapters.doubt(worker)
            self.enrol(worker)
        await self.look_at(member)
        if why := self.standing(member).reasons.get(Reason.UNFIT):
            if member is worker:
                self.remove(worker)
                self.records.delete(worker.url, StaleAdapters)
            elif member.api_key != earlier_key:
                member.give_key(earlier_key)
                await self.look_at(member)
            raise UnfitError(f"{member.url} cannot join: {why}")
        if self.workers.get(member.url) is member:
            self.records.delete(member.url, Removed)
            self.records.put(
                member.url, Added(member.listed_role, member.given_host, member.given_port, member.api_key)
            )
        return member

    def cordon(self, worker: Worker, cordoned: bool) -> None:
        worker.cordon(cordoned)
        if cordoned:
            self.records.put(worker.url, Cordoned())
        else:
            self.records.delete(worker.url, Cordoned)

    def dismiss(self, worker: Worker) -> None:
        """Remove a worker on an admin's word, which outweighs the command line and pod discovery."""
        args, url = self.args, worker.url
        self.remove(worker)
        self.records.write((Added, url), None)  # The call that adds it may not have written its record yet.
        self._forget(url)
        if url in (*dict(args.prefill_urls), *args.decode_urls, *args.worker_urls) or url in self._discovered:
            self.records.put(url, Removed())

    @property
    def dismissed(self) -> list[str]:
        """The URLs of the workers that admins have lately removed."""
        return [*self.records.all(Removed), *self.records.deleted(Added)]

    def _forget(self, url: str) -> None:
        self.records.delete(url, Added, Removed, Cordoned, Condition, StaleAdapters)

    def remove(self, worker: Worker) -> None:
        """The worker finishes what it runs."""
        if self.workers.get(worker.url) is worker:
            del self.workers[worker.url]
            self._monitors.pop(worker).stop()
            self.leaving.add(worker)
            self.ledger.leave(worker.url)
            worker.lose_cache()
            self.changed()
            if not FAILS_PROBES.isdisjoint(worker.reasons):
                worker.close("the worker was removed")  # Nothing watches it any more, and it may never finish.
            log.info("Removed %s", worker.url)

    def reconcile(self, wanted: dict[str, Pod]) -> None:
        """Make the discovered workers those in `wanted`."""
        for url, (pod, worker) in list(self._discovered.items()):
            if url not in wanted or wanted[url][:2] != pod[:2]:
                del self._discovered[url]
                self.remove(worker)
                self._forget(url)  # Another pod may get its address.
        for url, pod in wanted.items():
            if url not in self._discovered and url not in self.workers:
                self._discovered[url] = pod, self.create(url, pod.role, pod.bootstrap_port)
                if self.records.get(Removed, url) is None:
                    self.enrol(self._discovered[url][1])
            if url in self._discovered:
                self._follow_readiness(self._discovered[url][1], pod.ready)

    def _follow_readiness(self, worker: Worker, ready: bool) -> None:
        """A paused engine fails its pod's probe, and passes it again only some seconds after it has continued."""
        marked = Reason.POD_UNREADY in worker.reasons or Reason.POD_PAUSED in worker.reasons
        if ready and marked:
            worker.mark(Reason.POD_UNREADY, None)
            worker.mark(Reason.POD_PAUSED, None)
            worker.wanted.set()
        elif not ready and not marked:
            paused = self.gate.reasons or worker.suspended or Reason.PAUSED in worker.reasons
            worker.mark(Reason.POD_PAUSED if paused and worker.is_up else Reason.POD_UNREADY, "its pod is not ready")

    # Asking the members

    @property
    def is_read(self) -> bool:
        """Whether each member has been read once, or has failed to answer."""
        return all(monitor.looked.is_set() for monitor in self._monitors.values())

    async def first_reading(self) -> None:
        for monitor in list(self._monitors.values()):
            await monitor.looked.wait()

    async def look_at(self, worker: Worker) -> None:
        """Read a member afresh."""
        if monitor := self._monitors.get(worker):
            await monitor.look()
            if worker.url not in self.workers:  # It was removed in the meantime.
                self.ledger.leave(worker.url)

    async def fetch_label(self, worker: Worker) -> bool:
        """Ask a member for its label. Returns whether the ledger now has it."""
        with suppress(OSError):
            return worker in self._monitors and await self._monitors[worker].reader.fetch_label()
        return False

    async def fetch_report(self, worker: Worker) -> None:
        if monitor := self._monitors.get(worker):
            await monitor.reader.fetch_report()

    async def _fetch_some_labels(self) -> None:
        """A trainer updates all workers together, so a few are enough to show that it has."""
        asked = list(islice((each for each in self.workers.values() if each.is_up), _WITNESSES))
        with suppress(TimeoutError):
            async with asyncio.timeout(_WITNESS_SECS):
                await asyncio.gather(*map(self.fetch_label, asked))

    async def relabel(self, workers: list[Worker], authorization: bytes) -> None:
        """Give these members the labels that the ledger owes them. Their monitors try again if they do not answer."""
        monitors = [self._monitors[worker] for worker in workers if worker in self._monitors and worker.is_up]
        await asyncio.gather(
            *(each.reader.relabel(authorization, again=True) for each in monitors), return_exceptions=True
        )

    def probe_with_client_key(self, authorization: bytes) -> bool:
        """Read the workers that want a key with this client's: without their bootstrap ports, requests would hang.

        Returns whether a reading is under way.
        """
        if not (workers := self.lineup.needs_auth):
            return False
        for worker in workers:
            if Reason.RECHECKING not in worker.reasons and worker.client_key != authorization:
                worker.borrow_key(authorization)
        return any(Reason.RECHECKING in worker.reasons for worker in workers)

    # Affinity

    def pin(self, name: str, endpoint: Endpoint) -> None:
        """Remember where a session or a stored response lives."""
        self.homes.settle(key_of(name), endpoint.worker.url, endpoint.rank)

    def unpin(self, name: str) -> None:
        self.homes.settle(key_of(name), None, None)

    def pinned(self, name: str) -> Endpoint | None:
        home = self.homes.find(key_of(name))
        return None if home is None else self.endpoint_at(home)

    def endpoint_at(self, home: Home) -> Endpoint | None:
        if (worker := self.workers.get(home.url or "")) is None:
            return None
        return next((each for each in worker.endpoints if each.rank == home.rank), worker.endpoints[0])

    def seek(self, name: str, authorization: bytes) -> "asyncio.Task[None] | None":
        """Ask the workers for a home that is unknown. Returns the search while it runs; its end counts as a change."""
        plain = [worker for worker in self.lineup.workers("regular") if worker.is_up]
        return self._search.start(name, plain, authorization)

    def _sought(self, name: str, holder: Worker | None) -> None:
        if holder is not None and self.pinned(name) is None:
            self.pin(name, holder.endpoints[0])
        self.changed()

    # Time

    def sweep(self, now: float, was_absent: bool) -> None:
        self.outliers.sweep(self.workers.values(), was_absent or self.gate.idle, now)
        for worker in (*self.workers.values(), *self.leaving):
            worker.sweep(now)
        for worker in [each for each in self.leaving if not (each.load or each.control.connections)]:
            self.leaving.remove(worker)
            worker.close("the worker was removed")

    async def close(self) -> None:
        await self._search.close()
        await asyncio.gather(*(monitor.stop() for monitor in self._monitors.values()), return_exceptions=True)
        for worker in (*self.workers.values(), *self.leaving):
            worker.close("the router is stopping")
        await self._connector.close()


def _log_derived_reasons(standing: Standing, earlier: Standing | None) -> None:
    for reason in _DERIVED:
        why, before = standing.reasons.get(reason), earlier and earlier.reasons.get(reason)
        if why and why not in (before, standing.worker.reasons.get(reason)):
            # Workers that are updated one by one lack a partner for a moment, which is no cause for alarm.
            level = logging.INFO if reason is Reason.UNPAIRED else logging.WARNING
            log.log(level, "%s is out: %s", standing.worker.url, why)
