"""Which workers there are, of all models, and the one place where records take effect."""

import logging
import secrets
from typing import NamedTuple

from ..args import RouterArgs
from ..formats.records import Adapter, Added, Condition, Cordoned, Pause, Removed, StaleAdapters, Switching, Updating
from ..http.address import Address
from ..roles import Role
from .connect import Connector
from .fleet import Fleet
from .gate import MEMORY_TAGS
from .homes import Homes
from .reader import UnfitError
from .reasons import Reason
from .records import Key, Records
from .restarts import Restarts
from .worker import Worker

log = logging.getLogger("fastlb.fleet")


class Pod(NamedTuple):
    role: Role
    bootstrap_port: int | None
    ready: bool


class Registry:
    """Has the workers that are listed, discovered or added, less those that admins have removed.

    An admin's call changes nothing here by itself. It writes a record, and `_apply` acts on that as it does on a record
    that another router wrote, or that was loaded. So routers that have the same records agree, in whatever order those
    came. Applying a record never calls a worker, and never lets one serve: only a reading does.
    """

    def __init__(self, args: RouterArgs) -> None:
        self.args = args
        self.records, self.homes = Records(), Homes()
        self.fleet = Fleet(args, self.records, self.homes)  # There is one model, and so every worker joins this fleet.
        self.workers: dict[str, Worker] = {}  # The key is the URL.
        self.replica = f"{(args.state_format - 1) << 60 | secrets.randbits(60):x}"  # See `format_of`.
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

    def relist(self) -> None:
        """Follow the listed workers of the router's options, which may have changed."""
        earlier, self._listed = self._listed, _listed_in(self.args)
        for url in {**earlier, **self._listed}:
            if earlier.get(url) != self._listed.get(url):
                self._apply_member(url, just_now=False)

    def create(self, url: str, role: Role) -> Worker:
        """A worker that is no member. Raises ValueError."""
        if role != "regular" and not self.args.pd_disaggregation:
            raise ValueError(f"a {role} worker needs a router that runs with --pd-disaggregation")
        address = Address.parse(url)
        return Worker(address, role, self._connector.to(address), self.args, self.fleet)

    async def close(self) -> None:
        await self.fleet.close()
        await self._connector.close()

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
        added = self._on_trial[url] = Added(member.listed_role, host, port, given.api_key or member.api_key)
        if member is stranger:
            self.fleet.adapters.doubt(url)
        self._apply_member(url, just_now=True)
        worker = self.workers[url]
        try:
            await self.fleet.look_at(worker)
            why = self.fleet.standing(worker).reasons.get(Reason.UNFIT)
            if why is None and self.workers.get(url) is worker:
                self.records.write((Removed, url), None)  # Another replica may be removing it at this moment.
                self.records.write((Added, url), added)
        finally:
            self._on_trial.pop(url, None)
        self._apply_member(url, just_now=True)
        if why is None:
            return worker
        if url in self.workers:
            await self.fleet.look_at(worker)  # It has its earlier key again.
        else:
            self.records.delete(url, StaleAdapters)
        raise UnfitError(f"{url} cannot join: {why}")

    def remove(self, url: str) -> None:
        """An admin's word outweighs the command line and pod discovery."""
        self._on_trial.pop(url, None)
        worker = self.workers.get(url)
        # Its process may be added again, and must then be told to resume exactly what it has released.
        if not (worker and (self.fleet.released(worker) or self.fleet.gate.suspended & MEMORY_TAGS)):
            self.records.delete(url, Condition)
        if url in self._listed or url in self._pods:
            self.records.write((Removed, url), Removed())
        self.records.write((Added, url), None)  # Another replica may be adding it at this moment.
        self.records.delete(url, Cordoned, StaleAdapters)

    @property
    def removed(self) -> list[str]:
        """The URLs of the workers that admins have lately removed."""
        return [*self.records.all(Removed), *self.records.deleted(Added)]

    def cordon(self, url: str, cordoned: bool) -> None:
        self.records.write((Cordoned, url), Cordoned() if cordoned else None)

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
        fleet, records = self.fleet, self.records
        for kind, name in keys:
            worker = self.workers.get(name)
            if kind is Added or kind is Removed:
                self._apply_member(name, just_now)
            elif kind is Cordoned and worker:
                worker.cordon(records.get(Cordoned, name) is not None)
            elif kind is Condition and worker:
                _apply_condition(worker, records.get(Condition, name))
            elif kind is Adapter:
                fleet.adapters.apply(name, fleet.known, just_now)
            elif kind is Pause:
                fleet.apply_pause(just_now)
        self._apply_switches()
        if self._other_replicas.isdisjoint(records.all(Updating)):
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
        given = self._listed.get(url) or (pod and Added(pod.role, None, pod.bootstrap_port, None))
        # Where the roles differ, the command line may have been changed since an old record was written.
        return given if added is None or (given and given.role != added.role and not just_now) else added

    def _apply_member(self, url: str, just_now: bool) -> None:
        wanted, worker = self._wanted_at(url, just_now), self.workers.get(url)
        if wanted is None or (worker and worker.listed_role != wanted.role):
            self._drop(url)
        if wanted is None:
            return
        if (worker := self.workers.get(url)) is None:
            try:
                worker = self.workers[url] = self.create(url, wanted.role)
            except ValueError as error:
                if wanted is self._listed.get(url):
                    raise
                log.warning("%s is in the state, but this router cannot use it: %s", url, error)
                return
            worker.cordon(self.records.get(Cordoned, url) is not None)
            self.fleet.join(worker, self._restarts)
        worker.give_key(wanted.api_key)
        worker.give_bootstrap(wanted.bootstrap_host, wanted.bootstrap_port)
        worker.wanted.set()
        if url in self._pods:
            self._apply_readiness(worker, self._pods[url].ready)

    def _drop(self, url: str) -> None:
        if worker := self.workers.pop(url, None):
            self.fleet.leave(worker)
            log.info("Removed %s", url)

    def _apply_readiness(self, worker: Worker, ready: bool) -> None:
        """A paused engine fails its pod's probe, and passes it again only some seconds after it has continued."""
        if ready:
            worker.mark(Reason.POD_UNREADY, None)
            worker.mark(Reason.POD_PAUSED, None)
        elif Reason.POD_UNREADY not in worker.reasons and Reason.POD_PAUSED not in worker.reasons:
            paused = self.fleet.gate.reasons or worker.suspended or Reason.PAUSED in worker.reasons
            worker.mark(Reason.POD_PAUSED if paused and worker.is_up else Reason.POD_UNREADY, "its pod is not ready")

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


def _apply_condition(worker: Worker, condition: Condition | None) -> None:
    if condition is None or not worker.assume(condition, on_trust=True):
        worker.recheck()  # The router that wrote it has seen another process there.
    elif condition.role != worker.role:
        worker.take_role(condition.role)
        worker.recheck()
    else:
        worker.wanted.set()
