"""Two workers that may be paired hold the same weights, whatever happens to them and to the router."""

import itertools
import random

import pytest

from fastlb.fleet.ledger import DEFAULT, Label, Ledger, Process

TENSORS = ["a", "b"]
CHECKPOINT = "/base"


class Engine:
    """Its true weights are the step from which it has each tensor."""

    def __init__(self, url, serial):
        self.url, self.label, self.tensors = url, Label(DEFAULT, CHECKPOINT), dict.fromkeys(TENSORS, 0)
        self.process = Process(url, serial, self.label, serial)

    def load(self, step, names, version, path=None):
        self.tensors |= dict.fromkeys(names, step)
        self.label = Label(version or self.label.version, path or self.label.path)


class World:
    """Plays the engines, the trainer and the router's own calls. Only the ledger is real."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), itertools.count(1)
        self.labels_updates = self.rng.random() < 0.6
        self.engines = {url: Engine(url, next(self.numbers)) for url in "pqde"}
        self.last = None  # This is the last update, which a trainer may repeat on a worker that lacks it.
        self.restart_router()

    def some(self):
        return self.rng.choice(list(self.engines.values()))

    def poll(self, engine):
        self.ledger.observe(engine.process, engine.label, self.ledger.clock)

    def relabel(self):
        for engine in self.engines.values():
            if version := self.ledger.owed_version(engine.process):
                engine.label = engine.label._replace(version=version)
                self.ledger.relabelled(engine.process, version)

    # Each of these is one random event.

    def restart_router(self):
        self.ledger = Ledger()
        for engine in self.rng.sample(list(self.engines.values()), len(self.engines)):
            self.ledger.join(engine.process, engine.label)

    def restart_engine(self):
        url = self.some().url
        engine = self.engines[url] = Engine(url, next(self.numbers))
        self.ledger.join(engine.process, engine.label)

    def rejoin(self):
        engine = self.some()
        self.ledger.leave(engine.process.url)
        self.ledger.join(engine.process, engine.label)

    def update_directly(self):
        step = next(self.numbers)
        self.last = step, str(step), self.rng.choice([None, f"/step{step}"])
        for engine in self.engines.values():
            if self.rng.random() < 0.8:
                engine.load(step, TENSORS, *self.last[1:])
                self.poll(engine)

    def update_fleet(self):
        self.relay(None, self.new_update())

    def update_one_by_one(self):
        update = self.new_update()
        for url in self.rng.sample(list(self.engines), self.rng.randint(1, 4)):
            self.relay(url, update)

    def repeat_last_update(self):
        if self.last is not None and self.last[1]:
            self.relay(self.some().url, self.last)

    def new_update(self):
        step = next(self.numbers)
        path = self.rng.choice([None, "/latest", f"/step{step}"])
        self.last = step, str(step) if self.labels_updates else None, path
        return self.last

    def relay(self, url, update):
        (step, version, path), ledger, rng = update, self.ledger, self.rng
        sync, label = ledger.begin(url and self.engines[url].process), Label(version, path)
        batches = [TENSORS] if path else [[name] for name in TENSORS]
        for names in batches:
            sent, results = [] if path else names, {}
            for engine in [self.engines[url]] if url else self.engines.values():
                given = ledger.version_for(sync, engine.process, sent, label, names is batches[-1])
                fate = rng.choices(["took", "refused", "reply lost", "request lost", "broke"], [30, 1, 1, 1, 1])[0]
                if fate in ("took", "reply lost"):
                    engine.load(step, names, given, path)
                elif fate == "broke":
                    engine.tensors[names[0]] = next(self.numbers)
                results[engine.process] = (fate if fate in ("took", "refused") else "unsure", given)
            if rng.random() < 0.05:
                self.restart_engine()
            ledger.take_batch(sync, results, sent, label)
            fates = {fate for fate, _ in results.values()}
            if rng.random() < 0.05 and fates == {"took"}:
                return self.restart_router()
            if "took" not in fates or rng.random() < 0.03:
                ledger.abandon(sync)
                break
        else:
            ledger.finish(sync, complete=True)
        for process, peers in list(ledger.unproven()):
            if self.engines[process.url].tensors == self.engines[peers[0].url].tensors:
                ledger.readmit(process, like=peers[0])
        for engine in self.engines.values():
            if rng.random() < 0.5:
                self.poll(engine)
        self.relabel()


EVENTS = ["restart_router", "restart_engine", "rejoin", "update_directly", "update_fleet", "update_one_by_one"]


@pytest.mark.parametrize("seeds", range(0, 1200, 300))
def test_workers_that_may_be_paired_hold_the_same_weights(seeds):
    pairs = 0
    for seed in range(seeds, seeds + 300):
        world, history = World(seed), []
        for _ in range(25):
            history.append(world.rng.choice([*EVENTS, "repeat_last_update"]))
            getattr(world, history[-1])()
            ledger = world.ledger
            serving = [each for each in world.engines.values() if not ledger.fence(each.process)]
            for one, other in itertools.combinations(serving, 2):
                if ledger.weights(one.process) == ledger.weights(other.process):
                    assert one.tensors == other.tensors, (seed, history)
                    pairs += 1
    assert pairs > 300 * 25  # A ledger that fenced everybody would hold the invariant too.


@pytest.mark.parametrize("seed", range(50))
def test_one_good_update_from_disk_lifts_every_fence(seed):
    world = World(seed)
    for _ in range(10):
        getattr(world, world.rng.choice(EVENTS))()
    ledger, label = world.ledger, Label(None, "/final")
    sync, processes = ledger.begin(None), [engine.process for engine in world.engines.values()]
    ledger.take_batch(
        sync, {each: ("took", ledger.version_for(sync, each, [], label, True)) for each in processes}, [], label
    )
    ledger.finish(sync, complete=True)
    assert not any(ledger.fence(each) for each in processes)
    assert len({ledger.weights(each) for each in processes}) == 1


def test_label_that_was_asked_for_before_an_update_is_dropped():
    ledger, engine, label = Ledger(), Engine("p", 1), Label("v1", "/new")
    ledger.join(engine.process, engine.label)
    asked_at, sync = ledger.clock, ledger.begin(None)
    ledger.take_batch(sync, {engine.process: ("took", "v1")}, [], label)
    ledger.finish(sync, complete=True)
    assert not ledger.observe(engine.process, engine.label, asked_at)
    assert ledger.label(engine.process) == label
