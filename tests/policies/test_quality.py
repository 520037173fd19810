"""Routing quality on the replay's simulated workers, in virtual time."""

import heapq
import random

import pytest

from fastlb.policies import PolicyOptions, make_policy
from perf.replay.model import PrefillModel, speed_for
from perf.replay.run import Result
from perf.replay.trace import Request, agent_sessions, prompt_text

from .rig import Rig

WORKERS, CACHE_TOKENS = 8, 1_000_000


def simulate(policy, requests, sticky_key=lambda request: None):
    rig = Rig(make_policy(policy, "prefill", PolicyOptions(assignment_mode="min_load")), WORKERS, CACHE_TOKENS)
    speed = speed_for(0.6, requests, WORKERS, CACHE_TOKENS)
    models = {target: PrefillModel(speed, CACHE_TOKENS) for target in rig.targets}
    running, prefills = [], []
    for number, request in enumerate(requests):
        while running and running[0][0] <= request.at:
            rig.end(*heapq.heappop(running)[2])
        choice = rig.start(prompt_text(request), routing_key=sticky_key(request))
        prefills.append(models[choice[0]].admit(request, request.at))
        heapq.heappush(running, (prefills[-1].done, number, choice))
    return Result.of(prefills)


def test_agent_sessions_hit_the_cache_and_wait_little():
    requests = agent_sessions(seconds=500)
    ours, blind = simulate("cache_aware", requests), simulate("power_of_two", requests)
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
    requests.sort()
    pinned = simulate("manual", requests, lambda request: b"%d" % request.blocks[0])
    assert simulate("cache_aware", requests).mean < 1.25 * pinned.mean
