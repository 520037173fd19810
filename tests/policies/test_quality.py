"""Routing quality on the replay's simulated workers, in virtual time."""

import random
from math import inf

import pytest

from fastlb.policies import PolicyOptions, Prompt, Target, Traits, make_policy
from perf.engine.engine import Engine, Network
from perf.engine.rank import Job
from perf.engine.spec import Request, Spec
from perf.engine.timeline import Timeline
from perf.prefill_queue import PrefillQueue
from perf.replay.clients import Clients
from perf.replay.result import Result
from perf.replay.trace import prompt_text
from perf.replay.workloads import Workload, agent_sessions, at_load, rl_burst

WORKERS, ENGINE = 4, Spec()


class Router:
    """Sends each request at once, to the pair that `policy` chooses."""

    def __init__(self, policy="cache_aware", engine=ENGINE):
        self.timeline, self.jobs, self.numbers = Timeline(), {}, {}
        options = PolicyOptions(assignment_mode="min_load")
        self.queue = PrefillQueue(lambda: self.timeline.now)
        self.scheduler = self.queue.scheduler
        self.policy = None if policy == "cache_aware" else make_policy(policy, "prefill", options)
        traits = Traits(chunk=engine.chunk_tokens)
        self.targets = [Target(f"w{at}", cache_tokens=engine.cache_tokens, traits=traits) for at in range(WORKERS)]
        network = Network(self.timeline)
        self.pairs = {each: [Engine(role, engine, network) for role in ("prefill", "decode")] for each in self.targets}

    def play(self, workload):
        self.clients = Clients(workload, self.timeline, self.arrive)
        self.clients.start()
        self.timeline.run()
        assert len(self.clients.answered_at) == len(self.clients.requests)
        return Result.of(self.clients, self.jobs)

    def arrive(self, number):
        request = self.clients.requests[number]
        prompt = Prompt(memoryview(prompt_text(request)), routing_key=b"%d" % request.blocks[0])
        self.numbers[prompt] = number
        self.route(prompt)

    def route(self, prompt):
        self.send(prompt, (self.policy or self.queue.placer).choose(self.targets, prompt))

    def send(self, prompt, target):
        number = self.numbers.pop(prompt)
        prompt.release_content()
        target.load += 1
        (prefill, decode), request = self.pairs[target], self.clients.requests[number]
        self.jobs[number] = Job(request, lambda _: self.prefilled(number, prompt, target), room=number)
        prefill.submit(self.jobs[number])
        decode.submit(Job(request, lambda job: job.ending or self.clients.answered(number), room=number))

    def prefilled(self, number, prompt, target):
        target.load -= 1
        if not self.policy:
            prompt.note_reply(self.jobs[number].request.tokens, self.jobs[number].cached)
            self.queue.placer.prefilled(prompt)


class QueueingRouter(Router):
    """Holds requests for as long as the scheduler says, as the dispatcher does."""

    def __init__(self, engine=ENGINE):
        super().__init__(engine=engine)
        self.scheduler.offer(self.targets)
        self.timer_at = inf

    def route(self, prompt):
        self.submit(prompt)
        self.serve()

    def submit(self, prompt):
        if target := self.queue.submit(self.targets, prompt):
            self.send(prompt, target)

    def prefilled(self, number, prompt, target):
        super().prefilled(number, prompt, target)
        self.serve()

    def serve(self):
        while prompt := self.queue.due():
            self.submit(prompt)
        if self.scheduler.wake_at < inf and not self.timeline.now < self.timer_at <= self.scheduler.wake_at:
            self.timer_at = self.scheduler.wake_at
            self.timeline.at(self.timer_at, self.serve)


def unrelated(count, mean_tokens, spread=0.5):
    """Prompts that share nothing come at random, one a second."""
    rng, at, requests = random.Random(0), 0, []
    for number in range(count):
        tokens = 1 + min(int(mean_tokens * rng.lognormvariate(-(spread**2) / 2, spread)), 120_000)
        requests.append(Request(at, tokens, tuple(range(number * 256, number * 256 - (-tokens // 512)))))
        at += rng.expovariate(1)
    return Workload([], requests)


def compare(workload, engine=ENGINE):
    return QueueingRouter(engine).play(workload), Router(engine=engine).play(workload)


def test_agent_sessions_hit_the_cache_and_wait_little():
    workload = at_load(agent_sessions(users=20, turns=20), 0.6, WORKERS, ENGINE)
    ours, blind = QueueingRouter().play(workload), Router("power_of_two").play(workload)
    assert ours.hit_rate > 0.9
    assert ours.mean < blind.mean / 5


@pytest.mark.parametrize(("load", "most"), [(0.3, 1.03), (0.9, 0.8)])
def test_the_queue_shortens_the_wait_of_a_busy_fleet_and_costs_an_idle_one_nothing(load, most):
    queued, direct = compare(at_load(unrelated(1000, 10_000, spread=1.2), load, WORKERS, ENGINE))
    assert queued.mean < most * direct.mean
    assert queued.worst < 2 * direct.worst


def test_the_samples_of_a_burst_are_computed_once():
    queued, direct = compare(rl_burst(prompts=256, samples=8, mean_tokens=2000))
    assert queued.hit_rate == pytest.approx(7 / 8, abs=0.01)
    assert queued.finish < 0.3 * direct.finish


@pytest.mark.parametrize(
    ("prompts", "tokens", "engine"),
    [
        (4000, 100, ENGINE),
        (1000, 4000, ENGINE),
        (1000, 4000, Spec(tokens_per_second=80_000, handshake_seconds=0.5)),
    ],
    ids=["tiny prompts", "long prompts", "a round trip of several steps"],
)
def test_the_queue_keeps_the_workers_busy(prompts, tokens, engine):
    queued, direct = compare(rl_burst(prompts, 1, tokens), engine)
    assert queued.finish < 1.03 * direct.finish


def test_a_burst_fills_workers_that_are_believed_to_be_slow():
    engine = Spec(tokens_per_second=80_000, handshake_seconds=0.5)
    light = [Request(0, 400, (-1 - number,)) for number in range(1000)]
    queued, direct = compare(rl_burst(2000, 1, 4000)._replace(warm_up=light), engine)
    assert queued.finish < 1.01 * direct.finish


@pytest.mark.parametrize("gap", [0.05, 0.5])
def test_bursts_on_documents_do_about_as_well_as_pinning_each_document(gap):
    rng, requests = random.Random(0), []
    for document in range(100):
        blocks = tuple(range(document * 100, document * 100 + rng.randint(4, 60)))
        for question in range(rng.randint(4, 24)):
            at = document * 4 + question * gap
            requests.append(Request(at, len(blocks) * 512 + 100, (*blocks, blocks[-1] + 1 + question)))
    workload = at_load(Workload([], sorted(requests)), 0.6, WORKERS, ENGINE)
    assert QueueingRouter().play(workload).mean < 1.25 * Router("manual").play(workload).mean


@pytest.mark.parametrize("clients", [8, 32])
def test_a_slow_warm_up_is_soon_forgotten(clients):
    """Each client sends its next prompt at its first token. The workers stand still for their first 20 s."""
    requests = [each._replace(at=0, session=at % clients) for at, each in enumerate(unrelated(700, 8000).requests)]
    warm_up = [
        each._replace(blocks=tuple(-1 - block for block in each.blocks)) for each in unrelated(16, 20_000).requests
    ]

    def play(router):
        for prefill, _ in router.pairs.values():
            prefill.schedulers[0].stop()
            router.timeline.at(20, prefill.schedulers[0].resume)
        return router.play(Workload(warm_up, requests))

    assert play(QueueingRouter()).finish < 1.05 * play(Router()).finish
