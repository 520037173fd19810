import random
from collections import Counter

import pytest

from fastlb.policies import POLICY_NAMES, PolicyOptions, make_policy
from fastlb.policies.cache_aware.least_context import ANSWER_BYTES

from .rig import Rig, text


def rig_for(name, role="prefill", workers=4):
    return Rig(make_policy(name, role, PolicyOptions()), workers, caches=role != "decode")


@pytest.mark.parametrize("role", ["prefill", "decode", "regular"])
@pytest.mark.parametrize("name", POLICY_NAMES)
def test_only_offered_targets_are_chosen(name, role):
    rig = rig_for(name, role)
    for _ in range(20):
        first = rig.send(text(0, 5000), routing_key=b"key")
        assert rig.send(text(0, 5000), rig.but(first), routing_key=b"key") is not first
        assert rig.send(b"", [first]) is first


@pytest.mark.parametrize("role", ["prefill", "decode", "regular"])
@pytest.mark.parametrize("name", POLICY_NAMES)
def test_unrelated_requests_reach_every_worker_of_an_idle_fleet(name, role):
    rig = rig_for(name, role)
    assert {rig.send(text(seed, 300)) for seed in range(200)} == set(rig.targets)


def test_an_unknown_name_is_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"'bucket'.*round_robin"):
        rig_for("bucket")


def test_round_robin_takes_turns():
    rig = rig_for("round_robin")
    assert tuple(rig.send() for _ in range(8)) == rig.targets * 2


@pytest.mark.parametrize("workers", [2, 5])
def test_power_of_two_never_picks_the_busiest(workers):
    rig = rig_for("power_of_two", workers=workers)
    rig.targets[1].load = 10
    assert {rig.send() for _ in range(300)} == set(rig.but(rig.targets[1]))


def test_decode_balances_context_not_requests():
    rig = rig_for("cache_aware", "decode", workers=2)
    long = rig.start(text(0, 100_000))
    rig.policy.prefilled(*long)
    assert long[0] not in {rig.hold(text(0, 3000)) for _ in range(10)}
    rig.policy.finished(*long)
    assert rig.send() is long[0]


def test_decode_spreads_identical_prompts():
    rig = rig_for("cache_aware", "decode")
    assert set(Counter(rig.hold(text(0, 3000)) for _ in range(12)).values()) == {3}


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_token_ids_count_as_their_tokens(role):
    rig = rig_for("cache_aware", role, workers=2)
    rig.hold(text(0, 50_000))
    fewer_tokens = rig.hold(b"12345," * 10_000, token_ids=True)
    assert rig.send() is fewer_tokens


@pytest.mark.parametrize("workers", [2, 8, 64])
def test_decode_stays_even_under_mixed_sizes(workers):
    rng, rig, running, held = random.Random(0), rig_for("cache_aware", "decode", workers), [], Counter()
    largest = text(0, 100_000)
    for _ in range(100 * workers):
        size = int(len(largest) ** rng.uniform(0.6, 1))
        running.append((*rig.start(largest[:size]), size + ANSWER_BYTES))
        held[running[-1][0]] += running[-1][2]
        if len(running) > 30 * workers:
            target, prompt, size = running.pop(rng.randrange(len(running)))
            rig.end(target, prompt)
            held[target] -= size
    assert max(held.values()) < held.total() / workers + 1.5 * len(largest)
