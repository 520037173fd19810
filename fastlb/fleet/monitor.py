"""Watching one worker: reading it, noticing that it went away or restarted, and probing its health."""

import asyncio
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from ..http.fetch import Reply
from ..http.upstream import CONNECT_SECS
from .card import Card
from .tripwire import Tripwire
from .worker import NO_LABEL, OUT_OF_STEP, Worker

if TYPE_CHECKING:
    from .registry import Fleet

log = logging.getLogger("fastlb.fleet")

_READ_SECS = 10
_FIRST_WAIT_SECS = 0.05
_WAIT_GROWTH = 1.25
_NAMES = {"regular": "plain", "prefill": "prefill", "decode": "decode"}


class UnfitError(ValueError):
    """A worker that answers, but does not belong in this fleet."""


class Monitor:
    def __init__(self, worker: Worker, fleet: "Fleet") -> None:
        self.looked = False  # at least once
        self._worker, self._fleet, self._args = worker, fleet, fleet.args
        self._reading = asyncio.Lock()
        self._tripwire: Tripwire | None = None
        self._was_down = False
        self._task = asyncio.gather(self._watch(), self._check_health())

    def stop(self) -> "asyncio.Future[tuple[None, None]]":
        self._task.cancel()
        self._task.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._drop_tripwire()
        return self._task

    async def look(self) -> None:
        """Read the worker, if it is up. Raises UnfitError."""
        worker = self._worker
        async with self._reading:
            try:
                await self._read()
            except UnfitError as error:
                self._set_absent(str(error))
                raise
            except OSError as error:
                self._was_down = self._was_down or not isinstance(error, TimeoutError)
                # A slow answer from a worker that never went away means only that it is busy.
                if self._was_down or worker.absent or (worker.doubted and self._fleet.weights):
                    self._set_absent(f"it does not answer ({str(error) or 'timed out'})")
            finally:
                self.looked = True
                worker.doubted = False
                self._fleet.refresh()
                if self._fleet.workers.get(worker.url) is not worker:
                    self._drop_tripwire()

    async def _watch(self) -> None:
        worker, wait = self._worker, _FIRST_WAIT_SECS
        while True:
            worker.suspect.clear()
            with suppress(UnfitError):
                await self.look()
            settled = not worker.absent and self._tripwire is not None
            wait = _FIRST_WAIT_SECS if settled else min(wait * _WAIT_GROWTH, self._args.worker_startup_check_interval)
            await asyncio.sleep(min(wait, _FIRST_WAIT_SECS))  # requests that find no worker ask all the time
            with suppress(TimeoutError):
                async with asyncio.timeout(None if settled else max(wait - _FIRST_WAIT_SECS, 0)):
                    await worker.suspect.wait()

    def _tripped(self, tripwire: Tripwire) -> None:
        if tripwire is self._tripwire:
            self._tripwire = None
            self._fleet.doubt(self._worker)  # a restart can change its port, and brings the old weights back

    def _drop_tripwire(self) -> None:
        tripwire, self._tripwire = self._tripwire, None
        if tripwire is not None:
            tripwire.close()

    async def _read(self) -> None:
        worker = self._worker
        if self._tripwire is None:
            self._tripwire = tripwire = Tripwire(self._tripped)
            try:
                async with asyncio.timeout(CONNECT_SECS):
                    await worker.connect(lambda: tripwire)
            except (OSError, UnicodeError) as error:
                self._tripwire = None
                raise ConnectionError(f"cannot connect: {str(error) or 'timed out'}") from None
        started = (await self._get(b"/v1/loads?include=core")).fields().get("process_start_time")
        if worker.doubted and started is not None and started == worker.card.started:
            worker.doubted = self._tripwire is None  # serve again now: /server_info waits for a busy scheduler
            self._fleet.refresh()
        card = await self._read_card(started)
        self._check_fit(card)
        if not worker.life or card.restarted_since(worker.card, self._was_down):
            self._begin_life(card)
        self._was_down, worker.card = False, card
        worker.seat_ranks()
        await self._load_adapters()
        if self._tripwire is None:
            raise ConnectionError("it closed a connection while it was being read")
        if worker.absent:
            log.info("%s is up, as a %s worker for %s", worker.url, _NAMES[worker.role], card.model or "its model")
        worker.absent = None

    async def _get(self, target: bytes) -> Reply:
        return await self._worker.call("GET", target, authorization=self._worker.lent_key, timeout=_READ_SECS)

    async def _read_card(self, started: object) -> Card:
        worker = self._worker
        reply = await self._get(b"/server_info")
        if reply.status == 404:
            reply = await self._get(b"/get_server_info")
        if reply.status >= 500:
            raise ConnectionError(f"/server_info gives {reply.status}")
        if reply.status == 401 and self._args.api_key:
            raise UnfitError(f"{worker.url} refuses the router's --api-key")
        worker.locked = reply.status == 401
        if reply.status != 200 and not worker.life:
            log.warning("%s gives %d for /server_info, so it is taken as listed", worker.url, reply.status)
        try:
            return Card.of(reply.fields() if reply.status == 200 else {}, started)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UnfitError(f"{worker.url} does not answer /server_info as SGLang does") from None

    def _check_fit(self, card: Card) -> None:
        worker = self._worker
        if card.role not in (None, worker.role) and not worker.switching:
            if card.role != worker.given_role:
                role, listed = _NAMES[card.role], _NAMES[worker.role]
                raise UnfitError(f"{worker.url} runs as a {role} worker, but was given as a {listed} worker")
            self._fleet.forget(worker)
            worker.role = worker.given_role  # a restart undid its switch
        for other in self._fleet.workers.values():
            theirs = other.card.model
            if other is not worker and not other.absent and card.model and theirs not in (None, card.model):
                raise UnfitError(
                    f"{worker.url} serves the model {card.model!r}, but the fleet serves {theirs!r};"
                    " if they are the same, give the workers one --served-model-name"
                )

    def _begin_life(self, card: Card) -> None:
        worker, fleet = self._worker, self._fleet
        event = "restarted" if worker.life else "joined"
        fleet.forget(worker)
        worker.life += 1
        worker.healthy, worker.stuck, worker.adapters = True, None, {}
        worker.breaker.reset()
        worker.resting.clear()
        spoiled = fleet.spoiled.get(worker.url) if event == "joined" else None
        if fleet.weights or (spoiled and not card.restarted_since(spoiled, was_down=False)):
            worker.weights, worker.ahead = OUT_OF_STEP, NO_LABEL
            fleet.fence(worker, f"it {event} after a weight update")
        else:
            fleet.readmit(worker)

    async def _load_adapters(self) -> None:
        worker = self._worker
        for name, (body, key) in list(self._fleet.adapters.items()):
            if worker.adapters.get(name) != body:
                reply = await worker.call("POST", b"/load_lora_adapter", body, access="admin", authorization=key)
                if reply.status != 200 and b"already" not in reply.body:
                    raise UnfitError(f"{worker.url} cannot load the LoRA adapter {name!r} ({reply.status})")
                worker.adapters[name] = body

    def _set_absent(self, why: str) -> None:
        if why != self._worker.absent:
            log.warning("%s is out: %s", self._worker.url, why)
        self._worker.absent = why

    async def _check_health(self) -> None:
        worker, args, gate = self._worker, self._args, self._fleet.gate
        streak = 0  # results in a row that contradict worker.healthy
        while not args.disable_health_check:
            worker.pool.heard = False
            await asyncio.sleep(args.health_check_interval_secs)
            if not worker.life or worker.switching or worker.resting or gate.idle:  # a paused worker does not answer
                continue
            closings = gate.closings
            good = worker.pool.heard or await self._probe() or worker.pool.heard
            if gate.closings != closings or gate.idle or worker.switching:
                continue
            streak = 0 if good == worker.healthy else streak + 1
            if streak >= (args.health_success_threshold if good else args.health_failure_threshold):
                worker.healthy, streak = good, 0
                log.warning("%s %s its health checks", worker.url, "passes" if good else "fails")
                self._fleet.refresh()
            if not (good or worker.healthy) and self._fleet.groups[worker.role].healthy:
                worker.pool.fail_all(TimeoutError("it is silent and fails its health checks"))

    async def _probe(self) -> bool:
        path = self._args.health_check_endpoint.encode()
        try:
            return (await self._worker.call("GET", path, timeout=self._args.health_check_timeout_secs)).status == 200
        except OSError:
            return False
