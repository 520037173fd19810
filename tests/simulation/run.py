"""One scenario, played through routers with given options."""

import asyncio
import logging
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial
from random import Random

import orjson

import fastlb
from perf.engine.engine import Network
from perf.engine.server import MODEL
from perf.engine.spec import Spec

from . import events
from .clients import Call, Record
from .resuming import ResumingProcess
from .scenario import NEIGHBOUR
from .workers import Process, Worker
from .world import World

HORIZON = 4000  # A run that takes this many seconds has hung.
FORWARDING = {"disable_prefill_queue": True, "disable_health_check": True, "disable_circuit_breaker": True}


class Run(logging.Handler):
    def __init__(self, scenario, options, shows_log=False, horizon=HORIZON):
        super().__init__()
        self._horizon = horizon
        self.scenario, self.rng, self._shows_log = scenario, Random(scenario.seed), shows_log
        self.world = World(scenario.seed)
        self.network = Network(self.world.timeline)
        self.process_class = ResumingProcess if scenario.resumes else Process
        self.zero = self.world.time()
        elastic = {number for _, name, number in scenario.calls if name == "lose a rank"}
        self.workers = [
            Worker(self, 30000 + number, role, spec, elastic_ep_backend="mooncake" if number in elastic else None)
            for number, (role, spec) in enumerate(scenario.workers)
        ]
        self.neighbours = [
            Worker(self, 30080 + number, "plain", Spec(), served_model_name=NEIGHBOUR)
            for number in range(scenario.neighbours)
        ]
        self.sick = scenario.fault and self.workers[scenario.fault[2]]
        self.ports = [29000 + number for number in range(scenario.replicas)]
        self.records, self.open, self.misfits, self.rollout_ends, self.disturbances = [], _Ordered(), [], [], []
        self.drained = []  # These workers had a cordon with a deadline.
        self.weights = self.running_calls = self._planned = 0
        self.excuses = Counter()  # Each of these workers may be out for this reason.
        self.wrongly_out, self.errors, self.loads = {}, [], []
        self.out_at = self.recovered_at = None  # Some router had the sick worker out at the first time.
        self._play(options)

    def _play(self, options):
        logger = logging.getLogger("fastlb")
        logger.handlers, logger.propagate = [self], False
        logger.setLevel(logging.INFO if self._shows_log else logging.ERROR)
        self.world.set_exception_handler(lambda _, context: self.errors.append(repr(context)))
        self.world.run_until_complete(self._serve(options))
        self.world.close()
        World.current = None

    def emit(self, record):
        if record.exc_info:
            self.errors.append(self.format(record))
        if self._shows_log:
            print(f"{self.world.time() - self.zero:9.3f} {self.format(record)}")

    async def _serve(self, options):
        urls = {
            role: [each.url for each in self.workers if each.role == role] for role in ("prefill", "decode", "plain")
        }
        urls["plain"] += [each.url for each in self.neighbours]
        listed = {"prefill_urls": urls["prefill"], "decode_urls": urls["decode"], "worker_urls": urls["plain"]}
        shared = {"stream_processes": 0, "state": "memory" if len(self.ports) > 1 else None} | listed
        shared |= self.scenario.options | options
        async with AsyncExitStack() as stack:
            routers = [fastlb.Router(fastlb.RouterArgs(port=port, **shared)) for port in self.ports]
            for router in routers:
                await stack.enter_async_context(router)
            await asyncio.sleep(1)
            self.zero = self.world.time()
            for ask in [*self.scenario.asks, *self.scenario.neighbours_asks]:
                self.plan(ask)
            self._start(self._calls())
            if self.sick:
                self._start(self._fault())
            while (self._planned or self.open) and self.world.time() < self.zero + self._horizon:
                await asyncio.sleep(0.5)
                for fleet in [each for router in routers for each in router._registry.fleets.values()]:
                    self._look_at(fleet)
            await asyncio.sleep(5)
            self.loads = [worker.load for router in routers for worker in router._registry.workers.values()]
            self.loads += [len(router._relay.live) for router in routers]
            self.unended = list(self.open)
            for router in routers:
                router.args.shutdown_grace_period_secs = 0

    def _look_at(self, fleet):
        for worker, standing in fleet.lineup.standings.items():
            if self.sick and self.sick.url == worker.url and (self.sick.fault or self.recovered_at):
                self.out_at = self.out_at or (self.world.time() if standing.reasons else None)
            elif all(worker.url != misfit.url for misfit in self.misfits):
                for reason, why in standing.reasons.items():
                    if self.excuses[worker.url, reason.name] <= 0:
                        self.wrongly_out.setdefault(worker.url, f"at {self.world.time() - self.zero:.1f} s: {why}")

    def plan(self, ask):
        def send():
            yield ask.request.at
            Record(self, ask)

        self._start(send())

    def _start(self, script):
        def counted():
            yield from script
            self._planned -= 1

        self._planned += 1
        self.world.spawn(counted())

    def _calls(self):
        for at, name, number in self.scenario.calls:
            yield max(self.zero + at - self.world.time(), 0)
            self.running_calls += 1
            yield from events.call(self, name, self.workers[number])
            self.running_calls -= 1
            yield 4

    def _fault(self):
        yield self.scenario.fault[0]
        yield from events.fault(self, self.scenario.fault[1], self.sick)

    def admin(self, path, method="POST", **body):
        """A step of a script, which goes on with the finished call."""
        path += f"?model={MODEL}" * bool(self.neighbours)
        return partial(Call, self.world, self.ports[0], method, path, orjson.dumps(body))


class _Ordered(dict):
    """A set whose order is the same in each run."""

    def add(self, member):
        self[member] = None

    def remove(self, member):
        del self[member]
