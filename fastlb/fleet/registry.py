"""Which workers there are, and which of them may serve."""

import asyncio
import logging
from collections import OrderedDict
from dataclasses import fields

from ..args import RouterArgs
from ..http.address import Address
from ..policies import Policy, PolicyOptions, Role, make_policy
from .card import Card
from .connect import Connector
from .gate import Gate
from .monitor import Monitor, UnfitError
from .worker import NO_LABEL, Seat, Worker

log = logging.getLogger("fastlb.fleet")

Pod = tuple[Role, int | None]  # its role and bootstrap port
_MAX_HOMES = 2**18


class Group:
    """The workers of one role."""

    def __init__(self, role: Role, policy: str | Policy, args: RouterArgs) -> None:
        options = PolicyOptions(**{each.name: getattr(args, each.name) for each in fields(PolicyOptions)})
        self.role = role
        self.policy = make_policy(policy, role, options) if isinstance(policy, str) else policy
        self.policy_name = policy if isinstance(policy, str) else type(policy).__name__
        self.choices = 0
        self.workers: list[Worker] = []
        self.seats: tuple[Seat, ...] = ()  # to choose from
        self.healthy = False  # if not, `seats` are a last resort

    def refresh(self, workers: list[Worker]) -> None:
        self.workers = workers
        usable = [worker for worker in workers if not worker.barred]
        healthy = [worker for worker in usable if not worker.ejected]
        seats = tuple(seat for worker in healthy or usable for seat in worker.seats)
        self.healthy = bool(healthy)
        if seats != self.seats:
            self.seats = seats

    @property
    def state(self) -> tuple[bool, bool]:
        """Greater is better."""
        return self.healthy, bool(self.seats)

    def shortage(self) -> str:
        """Why there is no seat."""
        name = "plain" if self.role == "regular" else self.role
        reasons = dict.fromkeys(worker.barred or "" for worker in self.workers)
        return f"No {name} worker can serve: {'; '.join(list(reasons)[:3]) or 'none has been added'}."


class Fleet:
    def __init__(self, args: RouterArgs) -> None:
        self.args = args
        self.workers: dict[str, Worker] = {}  # by URL
        self.prefill = Group("prefill", args.prefill_policy or args.policy, args)
        self.decode = Group("decode", args.decode_policy or args.policy, args)
        self.regular = Group("regular", args.policy, args)
        self.groups = {group.role: group for group in (self.prefill, self.decode, self.regular)}
        self.paired = False  # whether generation goes to pairs
        self.was_ready = False
        self.gate = Gate()
        self.weights = 0  # updates so far
        self.label = NO_LABEL  # of the last one
        self.trained: set[str] = set()  # tensors that were sent since the last load from disk
        self.spoiled: dict[str, Card] = {}  # half-updated workers, which leaving and joining must not clear
        self.adapters: dict[str, tuple[bytes, bytes]] = {}  # the body and the key that loaded each LoRA adapter
        self.homes: OrderedDict[str, Seat] = OrderedDict()  # where each session and stored response lives
        self._connector = Connector(args)
        self._monitors: dict[Worker, Monitor] = {}
        self._discovered: dict[str, tuple[Pod, Worker]] = {}
        self._leaving: set[Worker] = set()  # removed, but still running requests
        self.refresh()

    @property
    def ready(self) -> bool:
        return self.prefill.healthy and self.decode.healthy if self.paired else self.regular.healthy

    @property
    def known(self) -> list[Worker]:
        """The workers that have ever answered, whether or not they may serve now."""
        return [worker for worker in self.workers.values() if worker.life]

    @property
    def running(self) -> list[Worker]:
        """Those, and removed ones that still run requests."""
        return [*self.known, *(worker for worker in self._leaving if worker.load)]

    @property
    def load(self) -> int:
        return sum(worker.load for worker in (*self.workers.values(), *self._leaving))

    def refresh(self) -> None:
        for role, group in self.groups.items():
            group.refresh([worker for worker in self.workers.values() if worker.role == role])
        self.paired = self.args.pd_disaggregation and min(self.prefill.state, self.decode.state) >= self.regular.state
        self.locked = [worker for worker in self.workers.values() if worker.locked]
        self.was_ready = self.was_ready or self.ready

    def create(self, url: str, role: Role, bootstrap_port: int | None = None) -> Worker:
        """A worker that is no member yet. Raises ValueError."""
        if role != "regular" and not self.args.pd_disaggregation:
            raise ValueError(f"a {role} worker needs a router that runs with --pd-disaggregation")
        address = Address.parse(url)
        return Worker(address, role, bootstrap_port, self._connector.to(address), self.args, self.refresh)

    def enrol(self, worker: Worker) -> Monitor:
        """Make it a member, which serves as soon as it has been read."""
        self.workers[worker.url] = worker
        monitor = self._monitors[worker] = Monitor(worker, self)
        self.refresh()
        return monitor

    async def add(self, worker: Worker) -> Worker:
        """Enrol it, and read it if it is up. Returns the member of that URL. Raises UnfitError."""
        member = self.workers.get(worker.url)
        if member is None:
            member = worker
            self.enrol(worker)
        elif member.role != worker.role:
            raise UnfitError(f"{member.url} is already a {member.role} worker; remove it first")
        elif worker.given_port:
            member.given_port = worker.given_port
        try:
            await self._monitors[member].look()
        except UnfitError:
            if member is worker:
                self.remove(worker)
            raise
        return member

    async def look_at(self, worker: Worker) -> None:
        """Read a member again now. Raises UnfitError."""
        if monitor := self._monitors.get(worker):
            await monitor.look()

    def remove(self, worker: Worker) -> None:
        """It finishes what it runs."""
        if self.workers.get(worker.url) is worker:
            del self.workers[worker.url]
            self._monitors.pop(worker).stop()
            self._leaving.add(worker)
            self.forget(worker)
            self.refresh()
            if not worker.healthy:  # nothing watches it any more, and it may never finish
                worker.close("the worker was removed")
            log.info("Removed %s", worker.url)

    def doubt(self, worker: Worker) -> None:
        """Keep requests from it until it has been read again."""
        worker.doubted = not worker.absent
        worker.pool.epoch += 1
        worker.suspect.set()
        self.refresh()

    def lend_key(self, authorization: bytes) -> bool:
        """Read the workers that want a key with this client's: without their bootstrap ports, requests would hang.

        Returns whether a reading is under way.
        """
        for worker in self.locked:
            if not worker.doubted and worker.lent_key != authorization:
                worker.lent_key = authorization
                self.doubt(worker)
        return any(worker.doubted for worker in self.locked)

    def reconcile(self, wanted: dict[str, Pod]) -> None:
        """Make the discovered workers those in `wanted`."""
        for url, (pod, worker) in list(self._discovered.items()):
            if wanted.get(url) != pod:
                del self._discovered[url]
                self.remove(worker)
        for url in [url for url in wanted if url not in self._discovered]:
            worker = self.create(url, *wanted[url])
            if worker.url not in self.workers:
                self._discovered[url] = wanted[url], worker
                self.enrol(worker)

    def forget(self, worker: Worker) -> None:
        """Its cache is gone."""
        for seat in worker.seats:
            self.groups[worker.role].policy.forget(seat)

    def fence(self, worker: Worker, why: str) -> None:
        if worker.fence is None:
            log.warning("%s serves nothing until it is updated or readmitted: %s", worker.url, why)
        worker.fence = why
        self.refresh()

    def readmit(self, worker: Worker) -> None:
        worker.fence, worker.weights, worker.ahead = None, self.weights, NO_LABEL
        self.spoiled.pop(worker.url, None)
        self.refresh()

    def settle(self, name: str, seat: Seat) -> None:
        """Remember where a session or a stored response lives."""
        self.homes[name] = seat
        self.homes.move_to_end(name)
        if len(self.homes) > _MAX_HOMES:
            self.homes.popitem(last=False)

    def home_of(self, name: str) -> Seat | None:
        seat = self.homes.get(name)
        if seat is None or self.workers.get(seat.url) is not seat.worker:
            return None
        self.homes.move_to_end(name)
        return seat

    def sweep(self, now: float) -> None:
        for worker in (*self.workers.values(), *self._leaving):
            worker.pool.sweep(now)
        for worker in [each for each in self._leaving if not (each.load or each.control.connections)]:
            self._leaving.remove(worker)
            worker.close("the worker was removed")

    async def close(self) -> None:
        await asyncio.gather(*(monitor.stop() for monitor in self._monitors.values()), return_exceptions=True)
        for worker in (*self.workers.values(), *self._leaving):
            worker.close("the router is stopping")
        await self._connector.close()
