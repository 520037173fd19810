"""Routing quality on the replay's simulated workers, in virtual time."""

import random

import pytest

from fastlb.policies import PolicyOptions, make_policy
from perf.replay.clients import Clients
from perf.replay.model import DecodeWorker, Engine, Job, PrefillWorker
from perf.replay.result import Result
from perf.replay.timeline import Timeline
from perf.replay.trace import Request, prompt_text
from perf.replay.workloads import Workload, agent_sessions, at_load

from .rig import Rig

WORKERS, ENGINE = 8, Engine()


def simulate(policy, workload, sticky_key=lambda request: None, engine=ENGINE):
    rig = Rig(make_policy(policy, "prefill", PolicyOptions(assignment_mode="min_load")), WORKERS, engine.cache_tokens)
    timeline, jobs = Timeline(), {}
    prefills = {target: PrefillWorker(engine, timeline) for target in rig.targets}
    decodes = {target: DecodeWorker(engine, timeline) for target in rig.targets}

    def send(number):
        request = clients.requests[number]
        target, prompt = rig.start(prompt_text(request), routing_key=sticky_key(request))
        answers = lambda: rig.end(target, prompt), lambda: clients.answered(number), lambda: None
        jobs[number] = Job(request, prefills[target], decodes[target], *answers)
        jobs[number].start()

    clients = Clients(workload, timeline, send)
    clients.start()
    timeline.run()
    return Result.of(clients, jobs)


def test_agent_sessions_hit_the_cache_and_wait_little():
    workload = at_load(agent_sessions(users=40, turns=20), 0.6, WORKERS, ENGINE)
    ours, blind = simulate("cache_aware", workload), simulate("power_of_two", workload)
    assert ours.hit_rate > 0.9
    assert ours.mean < blind.mean / 5


@pytest.mark.parametrize("gap", [0.05, 0.5])
def test_bursts_on_documents_do_about_as_well_as_pinning_each_document(gap):
    rng, requests = random.Random(0), []
    for document in range(100):
        blocks = tuple(range(document * 100, document * 100 + rng.randint(4, 60)))
        for question in range(rng.randint(4, 24)):
            at = document * 4 + question * gap
            requests.append(Request(at, len(blocks) * 512 + 100, (*blocks, blocks[-1] + 1 + question)))
    workload = at_load(Workload([], sorted(requests)), 0.6, WORKERS, ENGINE)
    pinned = simulate("manual", workload, lambda request: b"%d" % request.blocks[0])
    assert simulate("cache_aware", workload).mean < 1.7 * pinned.mean
