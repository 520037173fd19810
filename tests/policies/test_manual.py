from collections import Counter

import pytest

from fastlb.policies import ASSIGNMENT_MODES, PolicyOptions, manual

from .rig import Clock, Rig


def rig_for(clock=None, **options):
    return Rig(manual.Manual(PolicyOptions(**options), clock or Clock()))


def homes(rig, keys):
    return [rig.send(routing_key=b"%d" % key) for key in keys]


@pytest.mark.parametrize("mode", ASSIGNMENT_MODES)
def test_a_key_stays_through_load_flushes_and_new_workers(mode):
    rig = rig_for(assignment_mode=mode)
    everyone, rig.targets = rig.targets, rig.targets[:3]
    before = homes(rig, range(100))
    assert set(before) == set(rig.targets)
    rig.targets = everyone
    everyone[0].load = 1000
    rig.policy.forget(everyone[1])
    assert homes(rig, range(100)) == before


def test_a_key_moves_once_when_its_worker_is_out():
    rig = rig_for()
    first = rig.send(routing_key=b"a")
    second = rig.send(among=rig.but(first), routing_key=b"a")
    assert {rig.send(routing_key=b"a") for _ in range(10)} == {second}


def test_min_load_assigns_to_the_worker_with_fewest_requests():
    rig = rig_for(assignment_mode="min_load")
    for target in rig.but(rig.targets[2]):
        target.load = 1
    assert {*homes(rig, range(10)), rig.send()} == {rig.targets[2]}


def test_min_group_evens_out_keys_whatever_the_load():
    rig = rig_for(assignment_mode="min_group")
    rig.targets[0].load = 50
    assert set(Counter(homes(rig, range(40))).values()) == {10}


def test_idle_keys_expire_and_used_ones_do_not():
    clock = Clock()
    rig = rig_for(clock, assignment_mode="min_load", max_idle_secs=10)
    for key in range(50):
        rig.send(among=rig.targets[:1], routing_key=b"%d" % key)
    rig.targets[0].load = 5
    clock.now = 8
    homes(rig, [0])
    clock.now = 16
    assert [home is rig.targets[0] for home in homes(rig, [49, 0])] == [False, True]


def test_expired_keys_stop_counting_for_min_group():
    clock = Clock()
    rig = rig_for(clock, assignment_mode="min_group", max_idle_secs=10)
    for key in range(3):
        rig.send(among=rig.targets[:1], routing_key=b"old%d" % key)
    clock.now = 11
    assert set(homes(rig, range(4))) == set(rig.targets)


def test_the_longest_idle_key_makes_room(monkeypatch):
    monkeypatch.setattr(manual, "MAX_KEYS", 3)
    rig = rig_for(assignment_mode="min_load")
    for key in (0, 1, 2, 0, 3):
        rig.send(among=rig.targets[:1], routing_key=b"%d" % key)
    rig.targets[0].load = 5
    assert [home is rig.targets[0] for home in homes(rig, [0, 2, 3, 1])] == [True, True, True, False]


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="min_group"):
        rig_for(assignment_mode="delegate")
