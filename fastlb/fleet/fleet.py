"""One model's workers, and what they share."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any, Protocol

from msgspec.structs import replace

from ..args import RouterArgs
from ..formats.records import Added, Condition, Pause, Tensors, Weights
from ..roles import Role
from .adapters import Adapters
from .gate import MEMORY_TAGS, Gate, awaited_calls
from .health.outliers import Outliers
from .health.probes import Probes
from .homes import Homes
from .info import ServerInfo
from .ledger import Ledger, is_made_up
from .lineup import Lineup, Standing, line_up, serving
from .monitor import Monitor
from .reader import Reader
from .reasons import FAILS_PROBES, WAIT, Reason
from .records import ModelRecords, Records
from .restarts import Restarts
from .sessions import Sessions
from .worker import Worker

log = logging.getLogger("fastlb.fleet")

_ASKED_PEERS, _ASKING_SECS = 4, 1
_DERIVED = (Reason.FENCED, Reason.BEHIND, Reason.UNPAIRED, Reason.MISMATCHED, Reason.UNFIT)


class Watcher(Protocol):
    """Acts on the fleet's changes. Only `search_ended` may start requests, since the others run during a change."""

    def fleet_changed(self) -> None: ...
    def search_ended(self, name: str) -> None: ...
    def cache_lost(self, worker: Worker) -> None: ...


class Owner(Protocol):
    """The registry."""

    strays: dict[str, Worker]  # These have yet to say which model they serve.

    def changed(self) -> None: ...
    def check_model(self, worker: Worker, info: ServerInfo) -> None: ...


class Fleet:
    """The members of one model, each with its monitor, and their ledger, gate, adapters and judge.

    Every change to any of these ends in `changed`, which drops the lineup. So `lineup` is never out of date, and a
    burst of changes costs one rebuild. A removed worker stays in `leaving` until its last request has ended.
    """

    def __init__(self, args: RouterArgs, name: str, policy: str | None, records: Records, homes: Homes, owner: Owner):
        self.name = name  # This is empty for a router's only fleet, and for that of the workers whose model is unknown.
        self.policy = policy  # This takes the place of the router's policies.
        self.is_disaggregated = args.pd_disaggregation and not args.enable_igw
        self.args, self.records = args, ModelRecords(records, name if args.enable_igw else None)
        self._owner = owner
        self.workers: dict[str, Worker] = {}  # The key is the URL, and the order is that in which they joined.
        self.leaving: set[Worker] = set()
        self.ledger = Ledger(self.changed)
        self.gate = Gate(self.changed)
        self.adapters = Adapters(self.records, args)
        self.sessions = Sessions(homes, self.workers, self._search_ended)
        self.outliers = Outliers(args, lambda: self.lineup, self.changed)
        self.health_checks: Counter[tuple[Role, bool]] = Counter()  # This counts the verdicts of probes, by role.
        self.revision = 0  # This grows with every change.
        self.model = name or None
        self._model_is_settled = False
        self._monitors: dict[Worker, Monitor] = {}
        self._watcher: Watcher | None = None
        self._started = time.time()
        self._lineup = line_up((), None, self.ledger, args, self.is_disaggregated, None)
        self._is_current = True
        self._stored_weights: Weights | None = None  # The ledger last wrote or took this record.
        self._pause_is_inherited = False  # Another router began the pause, and knew the processes by its own serials.
        self._pause_is_in_doubt = False  # The workers have not yet shown whether that pause still holds.

    # What follows from the members' states

    def watch(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def changed(self) -> None:
        self.revision += 1
        self._is_current = False
        self._owner.changed()
        if self._watcher is not None:
            self._watcher.fleet_changed()

    def _search_ended(self, name: str) -> None:
        """Any client can start a search, so its end must not cost a new lineup."""
        if self._watcher is not None:
            self._watcher.search_ended(name)

    def cache_lost(self, worker: Worker) -> None:
        if self._watcher is not None:
            self._watcher.cache_lost(worker)

    @property
    def lineup(self) -> Lineup:
        if not self._is_current:
            earlier, model = self._lineup, None  # Among several models, only the right workers join a fleet.
            if not self.args.enable_igw:
                self._name_model()
                model = self.model
            self._lineup = line_up(self.workers.values(), model, self.ledger, self.args, self.is_disaggregated, earlier)
            self._is_current = True
            for worker, standing in self._lineup.standings.items():
                standing.follow(earlier.standings.get(worker), time.time())
                _log_derived_reasons(standing, earlier.standings.get(worker))
        return self._lineup

    def _name_model(self) -> None:
        """The first live worker names the model. Once all before it were read, the name stays while any serves it."""
        members = self.workers.values()
        first = next((each for each in members if each.is_up and each.info.model), None)
        if first is None or (self._model_is_settled and any(each.is_up for each in serving(members, self.model))):
            return
        if self._model_is_settled:
            log.warning("No live worker serves %r, so the fleet now serves %r", self.model, first.info.model)
        before = takewhile(lambda each: each is not first, members)
        self.model = first.info.model
        self._model_is_settled = all(self._monitors[each].looked.is_set() for each in before)

    def standing(self, worker: Worker) -> Standing:
        return self.lineup.standings.get(worker) or Standing(worker, self.ledger)

    def weight_version(self, worker: Worker) -> str | None:
        return worker.process and self.ledger.reported(worker.process).version

    @property
    def is_ready(self) -> bool:
        return self.lineup.ready and not self.gate.is_unready

    @property
    def known(self) -> list[Worker]:
        """The members that have ever been read, whether or not they may serve now."""
        return [worker for worker in self.workers.values() if worker.process is not None]

    @property
    def running(self) -> list[Worker]:
        """The known members, and the removed workers that still run requests."""
        return [*self.known, *(worker for worker in self.leaving if worker.load)]

    @property
    def unpaused(self) -> list[Worker]:
        """The running workers, less those that the router has paused, which may be updated before they continue."""
        return [worker for worker in self.running if not self.gate.has_paused(worker.suspended)]

    # Joining and leaving, which only the registry decides

    def join(self, worker: Worker, restarts: Restarts) -> None:
        """The worker serves as soon as it has been read."""
        args, self.workers[worker.url] = self.args, worker
        self.is_disaggregated |= worker.role != "regular"
        asks = self._fetch_some_labels, self._owner.check_model
        reader = Reader(worker, args, self.ledger, self.adapters, restarts, self._started, *asks)
        probes = Probes(worker, args, self.gate, self.health_checks)

        def is_awaited() -> bool:
            return not WAIT.isdisjoint(self.standing(worker).reasons) or Reason.NOT_READY in worker.reasons

        self._monitors[worker] = Monitor(worker, args, reader, probes, restarts, is_awaited)
        self.changed()

    def leave(self, worker: Worker) -> None:
        """The worker finishes what it runs."""
        del self.workers[worker.url]
        self._monitors.pop(worker).stop()
        self.leaving.add(worker)
        self.ledger.leave(worker.url)
        worker.lose_cache()
        self.changed()
        if not FAILS_PROBES.isdisjoint(worker.reasons):
            worker.close("the worker was removed")  # Nothing watches it any more, and it may never finish.

    # Writing down what admins' calls do. The registry then applies each record, as it would another router's.

    def amend(self, worker: Worker, **changes: Any) -> None:
        """Change these fields of the `Condition` of the worker's process."""
        if worker.process is not None and self.workers.get(worker.url) is worker:
            earlier = replace(worker.engine.condition, serial=worker.process.serial)
            condition = replace(earlier, **{"role": worker.role} | changes)
            if condition != earlier:
                self.records.put(
                    worker.url, condition if condition.suspended else replace(condition, refused_call=None)
                )

    def suspend(self, parts: frozenset[str]) -> None:
        """From now on exactly these parts of the fleet are suspended. Every known member is taken to obey."""
        earlier, released = self.gate.suspended, {worker: self.released(worker) for worker in self.known}
        serials = frozenset(worker.process.serial for worker in released if worker.process)
        self.records.write((Pause, ""), Pause(parts, serials) if parts else None)
        for worker, tags in released.items():
            self.note_released(worker, (tags | (parts - earlier)) - (earlier - parts))

    def released(self, worker: Worker) -> frozenset[str]:
        """The memory tags that the worker's process has released."""
        if (own := worker.engine.condition.released) is not None:
            return own
        pause, on_trust = self.records.get(Pause), self._pause_is_inherited and worker.engine.is_first
        return pause.parts & MEMORY_TAGS if pause and worker.engine.is_among(pause.serials, on_trust) else frozenset()

    def note_released(self, worker: Worker, parts: frozenset[str]) -> None:
        if parts & MEMORY_TAGS != self.released(worker):
            self.amend(worker, released=parts & MEMORY_TAGS)

    def note_ledger(self) -> None:
        if self.args.enable_igw and not self.name:  # No process joins that ledger.
            return
        if self.records.get(Weights) == self._stored_weights:  # Otherwise another router's ledger has yet to be taken.
            self.records.put("", Tensors(frozenset(self.ledger.trained)))
            self._stored_weights = Weights(self.ledger.save())
            self.records.put("", self._stored_weights)

    # Applying records

    def begun(self, worker: Worker) -> None:
        """A process has been read for the first time. An earlier router may have left a condition for it."""
        condition = self.records.get(Condition, worker.url)
        if condition and not worker.assume(condition, on_trust=worker.engine.is_first):
            self.records.delete(worker.url, Condition)
        if self.gate.suspended & MEMORY_TAGS and not self.released(worker):
            self.amend(worker, released=frozenset())  # A later router might take it for one that was told.

    def apply_pause(self, just_now: bool) -> None:
        pause = self.records.get(Pause)
        self.gate.suspend(pause.parts if pause else frozenset())
        self._pause_is_inherited = self._pause_is_in_doubt = pause is not None and not just_now
        if self._pause_is_inherited:
            log.warning("Requests are held until %s", awaited_calls(self.gate.suspended))
        for worker in self.known if pause is None else ():
            worker.wanted.set()

    def apply_weights(self) -> None:
        weights, tensors = self.records.get(Weights), self.records.get(Tensors)
        if weights is not None and weights != self._stored_weights and not self.ledger.is_syncing:
            self._stored_weights = weights
            joining = {*self._owner.strays, *self.records.all(Added)} if self.name else set()
            self.ledger.restore(weights.ledger, tensors.names if tensors else (), joining.union(self.workers))
            for worker in self.known:
                worker.wanted.set()

    def _check_inherited_pause(self, pause: Pause) -> None:
        """A pause from before the router's start is over if every worker has restarted since."""
        serials = [worker.process.serial for worker in self.workers.values() if worker.process]
        earlier = self._stored_weights.ledger.processes if self._stored_weights else ()
        is_whole = not any(each.process[0] in self._owner.strays for each in earlier)
        if serials and len(serials) == len(self.workers) and is_whole:
            self._pause_is_in_doubt = False
            if pause.serials.isdisjoint(serials) and not any(map(is_made_up, serials)):
                log.info("Requests are no longer held, because every worker has restarted since the pause")
                self.records.delete("", Pause)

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
        asked = list(islice((each for each in self.workers.values() if each.is_up), _ASKED_PEERS))
        with suppress(TimeoutError):
            async with asyncio.timeout(_ASKING_SECS):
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

    # Time

    def sweep(self, now: float, was_absent: bool) -> None:
        self.outliers.sweep(self.workers.values(), was_absent or self.gate.idle, now)
        if self._pause_is_in_doubt and (pause := self.records.get(Pause)):
            self._check_inherited_pause(pause)
        for worker in (*self.workers.values(), *self.leaving):
            worker.sweep(now)
        for worker in [each for each in self.leaving if not (each.load or each.control.connections)]:
            self.leaving.remove(worker)
            worker.close("the worker was removed")

    async def close(self) -> None:
        await self.sessions.close()
        await asyncio.gather(*(monitor.stop() for monitor in self._monitors.values()), return_exceptions=True)
        for worker in (*self.workers.values(), *self.leaving):
            worker.close("the router is stopping")


def _log_derived_reasons(standing: Standing, earlier: Standing | None) -> None:
    for reason in _DERIVED:
        why, before = standing.reasons.get(reason), earlier and earlier.reasons.get(reason)
        if why and why not in (before, standing.worker.reasons.get(reason)):
            # Workers that are updated one by one lack a partner for a moment, which is no cause for alarm.
            level = logging.INFO if reason is Reason.UNPAIRED else logging.WARNING
            log.log(level, "%s is out: %s", standing.worker.url, why)
