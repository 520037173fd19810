"""Which workers there are, of all models, and the one place where records take effect."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from ..args import RouterArgs
from ..formats.gossip import name_replica
from ..formats.records import Adapter, Added, Condition, Cordoned, Pause, Removed, StaleAdapters, Switching, Updating
from ..http.address import Address
from ..roles import Role
from .connect import Connector
from .fleet import Fleet
from .fleets import Fleets
from .gate import MEMORY_TAGS
from .homes import Homes
from .info import ServerInfo
from .reader import MovedError, UnfitError
from .reasons import Reason
from .records import Key, Records, split_name
from .restarts import Restarts
from .worker import Worker

log = logging.getLogger("fastlb.fleet")


class Pod(NamedTuple):
    role: Role
    bootstrap_port: int | None
    ready: bool
    model: str | None = None


class Registry:
    """Has the workers that are listed, discovered or added, less those that admins have removed.

    An admin's call changes nothing here by itself. It writes a record, and `_apply` acts on that as it does on a record
    that another router wrote, or that was loaded. So routers that have the same records agree, in whatever order those
    came. Applying a record never calls a worker, and never lets one serve: only a reading does.

    Without --enable-igw every worker joins `fleet`. With it, a worker stays there only until its model is known.
    """

    def __init__(self, args: RouterArgs) -> None:
        self.args = args
        self.records, self.homes = Records(), Homes()
        self.revision = 0  # This grows with every change in any fleet.
        self._has_changed = asyncio.Event()
        self.fleet = Fleet(args, "", None, self.records, self.homes, self)
        self.fleets = {"": self.fleet}  # The key is the model's name. A fleet stays when its last worker has left.
        self.models: set[str] = set()  # These have had a worker that was not refused.
        self.strays = self.fleet.workers if args.enable_igw else {}
        self.workers: dict[str, Worker] = {}  # The key is the URL.
        self.given: dict[str, Added] = {}  # Each member is listed, discovered or added with these settings.
        self._served: dict[str, str] = {}  # Each of these members has said that it serves this model.
        self._holds: dict[object, str] = {}
        self._watchers: list[Callable[[Fleet], None]] = []
        self.replica = name_replica(args.state_format, args.enable_igw)
        self._other_replicas: set[str] = set()
        self._listed = _listed_in(args)
        self._pods: dict[str, Pod] = {}
        self._on_trial: dict[str, Added] = {}  # These are being added, and get their records if they turn out to fit.
        self._switching: set[Worker] = set()
        self._restarts = Restarts()
        self._connector = Connector(args)

    def start(self) -> None:
        """Bring in the listed workers, and then those of the loaded records, each in their order. Raises ValueError."""
        for url in self._listed:
            self._apply_member(url, just_now=False)
            if url not in self.workers:
                log.warning("%s is listed, but an admin has removed it: POST /workers adds it again", url)
        self.records.apply_with(self._apply)

    def check_listed(self, newer: RouterArgs) -> None:
        """Raises ValueError if this router cannot use one of the workers that these options list."""
        for url, listed in _listed_in(newer).items():
            if listed != self._listed.get(url):
                self.create(url, listed.role)

    def relist(self) -> None:
        """Follow the listed workers of the router's options, which may have changed."""
        earlier, self._listed = self._listed, _listed_in(self.args)
        for url in {**earlier, **self._listed}:
            if earlier.get(url) != self._listed.get(url):
                self._apply_member(url, just_now=False)

    def create(self, url: str, role: Role, fleet: Fleet | None = None) -> Worker:
        """A worker that is no member. Raises ValueError."""
        if role != "regular" and not (self.args.pd_disaggregation or self.args.enable_igw):
            raise ValueError(f"a {role} worker needs a router that runs with --pd-disaggregation")
        address = Address.parse(url)
        return Worker(address, role, self._connector.to(address), self.args, fleet or self.fleet)

    async def close(self) -> None:
        await asyncio.gather(*(fleet.close() for fleet in self.fleets.values()))
        await self._connector.close()

    # Fleets

    @property
    def all(self) -> Fleets:
        return Fleets(list(self.fleets.values()))

    def watch(self, founded: Callable[[Fleet], None]) -> None:
        """`founded` hears of each fleet, those that there are included, before any worker joins it."""
        self._watchers.append(founded)
        for fleet in self.fleets.values():
            founded(fleet)

    def changed(self) -> None:
        self.revision += 1
        self._has_changed.set()

    async def next_change(self) -> None:
        self._has_changed.clear()
        await self._has_changed.wait()

    def hold(self, owner: object, why: str | None) -> None:
        """Close the gate of every fleet, those to come included, or with None open them again."""
        if why is None:
            self._holds.pop(owner, None)
        else:
            self._holds[owner] = why
        for fleet in self.fleets.values():
            fleet.gate.open(owner) if why is None else fleet.gate.close(owner, why)

    async def first_reading(self) -> None:
        while not self.all.is_read:  # A reading may move its worker to a new fleet.
            for fleet in self.all.each:
                await fleet.first_reading()

    def _fleet_for(self, model: str, policy: str | None) -> Fleet:
        if model not in self.fleets:
            policy = self.args.model_policies.get(model, policy)
            fleet = self.fleets[model] = Fleet(self.args, model, policy, self.records, self.homes, self)
            for founded in self._watchers:
                founded(fleet)
            for owner, why in self._holds.items():
                fleet.gate.close(owner, why)
            fleet.apply_pause(just_now=False)
            self._apply_updates(fleet)
        return self.fleets[model]

    def check_model(self, worker: Worker, info: ServerInfo) -> None:
        """A new process has said this of itself. Raises UnfitError and MovedError."""
        args, url = self.args, worker.url
        if not args.enable_igw:
            return
        if self.workers.get(url) is not worker:
            raise MovedError
        names = {info.model, info.launch.path} - {None}
        if worker.address.scheme == "grpc" and names.isdisjoint((args.model_path, args.tokenizer_path)):
            raise UnfitError("the router has one tokenizer, so a gRPC worker must serve the model of --model-path")
        if self.given[url].model:
            return
        if not (info.model and info.model.isprintable()):
            raise UnfitError("it does not say its model: add it with a model_id, or give the router its key")
        if info.model != self._served.get(url):
            self._served[url] = info.model
            self._seat(url, self.given[url])
            raise MovedError

    # Admins' calls

    async def add(self, url: str, given: Added) -> Worker:
        """Make a worker a member unless it is one, and read it if it is up. Raises ValueError, or its UnfitError."""
        stranger = self.create(url, given.role)
        url, member = stranger.url, self.workers.get(stranger.url, stranger)
        if given.role not in (member.role, member.listed_role):
            raise UnfitError(f"{url} is already a {member.role} worker; remove it first")
        host, port = (
            given.bootstrap_host or member.bootstrap.given_host,
            given.bootstrap_port or member.bootstrap.given_port,
        )
        added = Added(member.listed_role, host, port, given.api_key or member.api_key)
        if self.args.enable_igw:
            earlier, fleet = self.given.get(url, added), self.all.of(member)
            is_held = fleet.gate.reasons or member.suspended or fleet.standing(member).is_fenced
            if fleet.name and given.model not in (None, fleet.name) and is_held:
                raise UnfitError(f"{url} cannot leave the model {fleet.name!r} while it is paused, updated or fenced")
            model, aliases = given.model or earlier.model, given.aliases or earlier.aliases
            added = replace(added, model=model, aliases=aliases, policy=given.policy or earlier.policy)
        self._on_trial[url] = added
        for fleet in self.fleets.values() if member is stranger else ():
            fleet.adapters.doubt(url)
        self._apply_member(url, just_now=True)
        try:
            worker = await self._look_at(url)
            why = self.all.of(worker).standing(worker).reasons.get(Reason.UNFIT)
            if why is None and self.workers.get(url) is worker:
                self.records.write((Removed, url), None)  # Another replica may be removing it at this moment.
                self.records.write((Added, url), added)
        finally:
            self._on_trial.pop(url, None)
        self._apply_member(url, just_now=True)
        if why is None:
            return worker
        if url in self.workers:
            await self._look_at(url)  # It has its earlier key again.
        else:
            self.records.delete(url, StaleAdapters)
        raise UnfitError(f"{url} cannot join: {why}")

    async def _look_at(self, url: str) -> Worker:
        """Read a member afresh, and again if that has moved it to another fleet."""
        worker = self.workers[url]
        await self.all.of(worker).look_at(worker)
        return worker if self.workers.get(url, worker) is worker else await self._look_at(url)

    def remove(self, url: str) -> None:
        """An admin's word outweighs the command line and pod discovery."""
        self._on_trial.pop(url, None)
        worker = self.workers.get(url)
        # Its process may be added again, and must then be told to resume exactly what it has released.
        fleet = self.all.of(worker) if worker else self.fleet
        if not (worker and (fleet.released(worker) or fleet.gate.suspended & MEMORY_TAGS)):
            self.records.delete(url, Condition)
        if url in self._listed or url in self._pods:
            self.records.write((Removed, url), Removed())
        self.records.write((Added, url), None)  # Another replica may be adding it at this moment.
        self.records.delete(url, Cordoned, StaleAdapters)

    @property
    def removed(self) -> list[str]:
        """The URLs of the workers that admins have lately removed."""
        return [*self.records.all(Removed), *self.records.deleted(Added)]

    def cordon(self, url: str, cordon: Cordoned | None) -> None:
        self.records.write((Cordoned, url), cordon)

    # Pods and replicas

    def reconcile(self, pods: dict[str, Pod]) -> None:
        """These are all the pods that discovery has found."""
        earlier, self._pods = self._pods, {url: pod for url, pod in pods.items() if url not in self._listed}
        for url, pod in earlier.items():
            if url not in pods or pods[url][:2] != pod[:2]:
                self._drop(url)
                # Another pod may get its address.
                self.records.delete(url, Added, Removed, Cordoned, Condition, StaleAdapters)
        for url, pod in self._pods.items():
            if pod != earlier.get(url):
                self._apply_member(url, just_now=url in earlier)

    def see_replicas(self, others: set[str]) -> None:
        """These other routers live. The records of what a router is doing hold for only as long as it does."""
        self._other_replicas = others
        self._apply([], just_now=True)

    # Applying records

    def _apply(self, keys: list[Key], just_now: bool) -> None:
        """These records have changed: `just_now`, or while this router was not running or not listening."""
        records = self.records
        for kind, name in keys:
            worker = self.workers.get(name)
            if kind is Added or kind is Removed:
                self._apply_member(name, just_now)
            elif kind is Cordoned and worker:
                worker.cordon(records.get(Cordoned, name))
            elif kind is Condition and worker:
                _apply_condition(worker, records.get(Condition, name))
            elif kind is Adapter or kind is Pause:
                model, own = split_name(name) if self.args.enable_igw else ("", name)
                if (fleet := self.fleets.get(model)) is not None:  # Otherwise the fleet reads them when it is founded.
                    fleet.apply_pause(just_now) if kind is Pause else fleet.adapters.apply(own, fleet.known, just_now)
        self._apply_switches()
        for fleet in self.fleets.values():
            self._apply_updates(fleet)

    def _apply_updates(self, fleet: Fleet) -> None:
        if self._other_replicas.isdisjoint(fleet.records.all(Updating)):
            fleet.apply_weights()
            fleet.gate.open(self)
        elif self not in fleet.gate.reasons:
            fleet.gate.close(self, "another router is updating weights or pausing")

    def _wanted_at(self, url: str, just_now: bool) -> Added | None:
        """The member that should be at this URL, if any."""
        if url in self._on_trial:
            return self._on_trial[url]
        added, pod = self.records.get(Added, url), self._pods.get(url)
        if self.records.get(Removed, url) and not (added and self.records.is_later((Added, url), (Removed, url))):
            return None
        given = self._listed.get(url) or (pod and Added(pod.role, None, pod.bootstrap_port, None, pod.model))
        # Where the roles differ, the command line may have been changed since an old record was written.
        return given if added is None or (given and given.role != added.role and not just_now) else added

    def _apply_member(self, url: str, just_now: bool) -> None:
        wanted, worker = self._wanted_at(url, just_now), self.workers.get(url)
        if wanted is None or (worker and worker.listed_role != wanted.role):
            self._drop(url)
        if wanted is not None:
            self._seat(url, wanted)

    def _seat(self, url: str, wanted: Added) -> None:
        """Make sure that the fleet of its model has a worker with these settings."""
        model = wanted.model or self._served.get(url, "") if self.args.enable_igw else ""
        fleet, worker = self._fleet_for(model, wanted.policy), self.workers.get(url)
        if worker is not None and url not in fleet.workers:
            self.all.of(worker).leave(worker)
        if url not in fleet.workers:
            try:
                worker = self.workers[url] = self.create(url, wanted.role, fleet)
            except ValueError as error:
                if wanted is self._listed.get(url):
                    raise
                log.warning("%s is in the state, but this router cannot use it: %s", url, error)
                return
            worker.cordon(self.records.get(Cordoned, url))
            fleet.join(worker, self._restarts)
        worker, self.given[url] = self.workers[url], wanted
        if model and url not in self._on_trial:
            self.models.add(model)
        worker.give_key(wanted.api_key)
        worker.give_bootstrap(wanted.bootstrap_host, wanted.bootstrap_port)
        worker.wanted.set()
        if url in self._pods:
            _apply_readiness(fleet, worker, self._pods[url].ready)

    def _drop(self, url: str) -> None:
        if worker := self.workers.pop(url, None):
            self.all.of(worker).leave(worker)
            del self.given[url]
            self._served.pop(url, None)
            log.info("Removed %s", url)

    def _apply_switches(self) -> None:
        live = {self.replica, *self._other_replicas}
        urls = [url for url, each in self.records.all(Switching).items() if each.replica in live]
        earlier, self._switching = self._switching, {self.workers[url] for url in urls if url in self.workers}
        for worker in self._switching - earlier:
            worker.mark(Reason.SWITCHING, "it is switching roles")
        for worker in earlier - self._switching:
            worker.recheck()
            worker.mark(Reason.SWITCHING, None)


def _listed_in(args: RouterArgs) -> dict[str, Added]:
    listed = {url: Added("prefill", None, port, None) for url, port in args.prefill_urls}
    listed |= dict.fromkeys(args.decode_urls, Added("decode", None, None, None))
    return listed | dict.fromkeys(args.worker_urls, Added("regular", None, None, None))


def _apply_readiness(fleet: Fleet, worker: Worker, ready: bool) -> None:
    """A paused engine fails its pod's probe, and passes it again only some seconds after it has continued."""
    if ready:
        worker.mark(Reason.POD_UNREADY, None)
        worker.mark(Reason.POD_PAUSED, None)
    elif Reason.POD_UNREADY not in worker.reasons and Reason.POD_PAUSED not in worker.reasons:
        paused = fleet.gate.reasons or worker.suspended or Reason.PAUSED in worker.reasons
        worker.mark(Reason.POD_PAUSED if paused and worker.is_up else Reason.POD_UNREADY, "its pod is not ready")


def _apply_condition(worker: Worker, condition: Condition | None) -> None:
    if condition is None or not worker.assume(condition, on_trust=True):
        worker.recheck()  # The router that wrote it has seen another process there.
    elif condition.role != worker.role:
        worker.take_role(condition.role)
        worker.recheck()
    else:
        worker.wanted.set()
