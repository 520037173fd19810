from collections import Counter

import pytest

from fastlb.policies import PolicyOptions, Target, make_policy

from .rig import Rig, text

KEYS = range(4000)


def rig_for(role="prefill", workers=8, name="consistent_hashing"):
    return Rig(make_policy(name, role, PolicyOptions()), workers, caches=role != "decode")


def homes(rig, among=None, keys=KEYS):
    chosen = (rig.send(among=among, routing_key=b"session-%d" % key) for key in keys)
    return [(target.url, target.rank) for target in chosen]


@pytest.mark.parametrize("role", ["prefill", "decode", "regular"])
def test_the_key_alone_picks_the_worker(role):
    rig = rig_for(role)
    home = rig.hold(text(0, 3000), routing_key=b"key")
    home.load = 1000
    rig.policy.forget(home)
    assert {rig.send(text(seed, 3000), routing_key=b"key") for seed in range(20)} == {home}


def test_routers_agree_whatever_the_order_of_their_workers_and_their_history():
    one, other = rig_for(), rig_for()
    homes(other, other.targets[:3])
    assert homes(one) == homes(other, other.targets[::-1])


def test_the_hashes_are_the_same_in_every_process_and_release():
    rig = rig_for()
    rig.targets = [Target(f"http://10.0.0.{number}:30000") for number in range(8)]
    chosen = [rig.targets.index(rig.send(routing_key=b"%d" % key)) for key in range(12)]
    assert chosen == [4, 2, 7, 3, 6, 0, 0, 2, 7, 4, 0, 3]


@pytest.mark.parametrize("ranks", [[None], [0, 1, 2, 3]])
def test_workers_and_their_ranks_get_equal_shares(ranks):
    targets = [Target(f"http://10.0.0.1:{30000 + n}", rank) for n in range(8 // len(ranks)) for rank in ranks]
    shares = Counter(homes(rig_for(), targets))
    assert list(shares.values()) == pytest.approx([len(KEYS) / 8] * 8, rel=0.15)


def test_only_the_keys_of_a_worker_that_leaves_move_and_they_return_with_it():
    rig = rig_for()
    before, gone = homes(rig), rig.targets[3]
    moves = [(old, new) for old, new in zip(before, homes(rig, rig.but(gone)), strict=True) if old != new]
    assert [old for old, _ in moves] == [home for home in before if home[0] == gone.url]
    assert len({new for _, new in moves}) == 7
    assert homes(rig) == before


@pytest.mark.parametrize("role", ["prefill", "decode", "regular"])
@pytest.mark.parametrize("key", [None, b""])
def test_without_a_key_it_routes_as_cache_aware(role, key):
    def choices(rig):
        running = []
        for number in range(200):
            running.append(rig.start(text(number % 7, 4000) + text(number, 100 * number), routing_key=key))
            yield running[-1][0].url
            if number % 3:
                rig.end(*running.pop(0))
            if number % 50 == 0:
                rig.policy.forget(running[-1][0])

    assert list(choices(rig_for(role))) == list(choices(rig_for(role, name="cache_aware")))
