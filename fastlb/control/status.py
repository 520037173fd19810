"""GET /status: the whole fleet, with the load of all replicas."""

import asyncio
import secrets
import socket
from collections import Counter
from contextlib import suppress
from time import monotonic, time
from typing import Any

from ..dispatch.dispatchers import Dispatchers
from ..fleet.fleet import Fleet
from ..fleet.reasons import Reason
from ..fleet.registry import Registry
from ..fleet.worker import Worker
from ..formats.gossip import Load, LoadAsked
from ..http.fetch import Reply
from ..relay.relay import Relay
from ..state import State
from ..telemetry.counters import WAITS
from .membership import describe
from .pacing import paced
from .request import AdminRequest

ANSWER_SECS = 1.0


class Status:
    """Asks the replicas anew for each call, so a drain never goes by a figure from before its cordon."""

    def __init__(self, registry: Registry, dispatchers: Dispatchers, relay: Relay, state: State) -> None:
        self._registry, self._dispatchers, self._relay, self._state = registry, dispatchers, relay, state
        self._gossip = gossip = dispatchers.base.gossip
        self._answers: dict[str, asyncio.Queue[tuple[str, Load]]] = {}
        gossip.listen(LoadAsked, lambda replica, asked: gossip.give_notice(self._own_load(asked.name)))
        gossip.listen(Load, self._hear)

    def _own_load(self, name: str) -> Load:
        workers, queued = self._registry.all.running, Counter(each.model for each in self._relay.admission.queue.places)
        waiting: dict[str, dict[str, int]] = {
            model: {wait: queued[model] if wait == "queue" else each.queue.count(wait) for wait in WAITS}
            for model, each in self._dispatchers.of.items()
        }
        loads = {each.url: each.load for each in workers if each.load}
        cordoned = [each.url for each in workers if Reason.CORDONED in each.reasons]
        return Load(name, f"{socket.gethostname()}:{self._registry.args.port}", loads, cordoned, waiting)

    def _hear(self, replica: str, load: Load) -> None:
        if load.name in self._answers:
            self._answers[load.name].put_nowait((replica, load))

    async def _loads(self) -> dict[str, Load]:
        name, loads = secrets.token_hex(8), dict[str, Load]()
        self._answers[name] = answers = asyncio.Queue[tuple[str, Load]]()
        self._gossip.give_notice(LoadAsked(name))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_SECS):
                    while self._gossip.audience - loads.keys():
                        loads.update([await answers.get()])
        finally:
            del self._answers[name]
        return {self._registry.replica: self._own_load(name), **loads}

    async def status(self, request: AdminRequest) -> Reply:
        fleets = [each for each in request.fleets.each if each.name or each.workers or len(request.fleets.each) == 1]
        loads = await self._loads()
        replicas: list[dict[str, object]] = [
            {"id": name, "address": load.address, "load": sum(load.workers.values()), "answered": True}
            for name, load in loads.items()
        ]
        silent = sorted(self._state.replicas - loads.keys())
        replicas += [{"id": name, "address": None, "load": None, "answered": False} for name in silent]
        models = [await self._model(fleet, list(loads.values())) for fleet in fleets]
        return Reply.of({"time": time(), "store_up": self._state.is_up, "replicas": replicas, "models": models})

    async def _model(self, fleet: Fleet, loads: list[Load]) -> dict[str, Any]:
        cordoned = set.intersection(*(set(each.cordoned) for each in loads))

        def of(worker: Worker) -> dict[str, object]:
            standing, meter, report = fleet.standing(worker), worker.engine.meter, worker.report
            figures = {name: getattr(meter, name) if worker.is_up else None for name in ("busy", "kv_use", "hit_rate")}
            # A reading from before a cordon says nothing of what was sent since.
            is_fresh = worker.is_up and report is not None and monotonic() - report.at < time() - standing.since
            return {
                **describe(fleet, worker),
                **figures,
                "state": standing.lasting_state,
                "is_up": worker.is_up,
                "since": standing.since,
                "load": sum(each.workers.get(worker.url, 0) for each in loads),
                "cordoned": worker.url in cordoned,
                "engine_requests": report.usages[None].requests if report and is_fresh else None,
            }

        return {
            "name": fleet.model,
            "ready": fleet.is_ready,
            "held_because": fleet.gate.why if fleet.gate.reasons else None,
            "waiting": {wait: sum(each.waiting.get(fleet.name, {}).get(wait, 0) for each in loads) for wait in WAITS},
            "workers": [of(each) async for each in paced(list(fleet.workers.values())) if each.url in fleet.workers],
        }
