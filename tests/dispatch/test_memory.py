"""What becomes of turns that wait for memory. test_thrashing.py and the simulation test when they do."""

import asyncio
from math import inf

import pytest

import fastlb
from tests.standin import Hold
from tests.support import until

from .support import is_aborted, is_finished, prompt, release

SMALL_CACHE = {"extra_info": {"max_total_num_tokens": 1200}}  # Two of these tests' prompts fit.
either_fleet = pytest.mark.parametrize("roles", [(0, 0, 1), (1, 1, 0)], ids=["plain", "pair"])


def waiting(fleet):
    return fleet.router._dispatchers.base.queue.count("memory")


def begin_hold(fleet):
    for memory in fleet.router._dispatchers.base.matcher.memories.values():
        memory.thrashing.is_holding, memory.thrashing._next_change = True, inf


@pytest.fixture
def full(deploy):
    """A fleet that thrashes, in which two turns run and some wait. This gives it, its faults and the tasks."""

    async def fill(roles=(0, 0, 1), count=2, headers=lambda at: None, **options):
        fleet = await deploy(*roles, engine=SMALL_CACHE, prometheus_port=0, **options)
        begin_hold(fleet)
        engines = fleet.decodes or fleet.plains
        holds, tasks = [each.inject(Hold(after=1), times=2) for each in engines], []
        for at in range(2 * len(engines) + count):
            tasks.append(fleet.generate(headers(at), text=prompt(at), rid=f"r{at}."))
            await until(lambda: waiting(fleet) + sum(len(each.jobs) for each in engines) == len(tasks))
        await until(lambda: not any(each.jobs for each in fleet.prefills))
        assert waiting(fleet) == count
        return fleet, holds, tasks

    return fill


@either_fleet
async def test_cold_turn_waits_for_room_and_the_log_says_so(full, roles, caplog):
    caplog.set_level("INFO")
    fleet, holds, tasks = await full(roles)
    assert await fleet.metric("fastlb_waiting", wait="memory") == 2
    release(holds)
    assert all(map(is_finished, await asyncio.gather(*tasks)))
    await until(lambda: caplog.text.count("waited_for=memory") == 2)


@either_fleet
async def test_warm_turn_passes_those_that_wait(deploy, roles):
    fleet = await deploy(*roles, engine=SMALL_CACHE)
    assert is_finished(await fleet.generate(text=prompt("warm", 300)))
    begin_hold(fleet)
    hold = (fleet.decode or fleet.plain).inject(Hold())
    running = fleet.generate(text=prompt("running", 2400))
    await hold.hit.wait()
    cold = fleet.generate(text=prompt("cold", 3000))
    await until(lambda: waiting(fleet))
    assert is_finished(await fleet.generate(text=prompt("warm", 300) + " and more")) and waiting(fleet)
    hold.release()
    assert is_finished(await running) and is_finished(await cold)


@pytest.mark.parametrize("policy", ["consistent_hashing", "manual"])
async def test_routing_key_still_picks_the_worker(deploy, policy):
    fleet = await deploy(0, 0, 3, engine=SMALL_CACHE, policy=policy)
    key = {"x-smg-routing-key": "agent"}
    home = await fleet.served_by(headers=key)
    begin_hold(fleet)
    hold, tasks = home.inject(Hold(), times=None), []
    for at in range(3):
        tasks.append(fleet.generate(key, text=prompt(at)))
        await until(lambda: waiting(fleet) + len(home.jobs) == len(tasks))
    assert waiting(fleet)
    hold.release()
    assert all(map(is_finished, await asyncio.gather(*tasks))) and len(home.generations) == 4


class First(fastlb.Policy):
    def choose(self, targets, prompt):
        return targets[0]


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        (SMALL_CACHE, {"policy": First()}),
        (SMALL_CACHE, {"memory_hold_secs": 0}),
        (SMALL_CACHE, {"disable_prefill_queue": True}),
        ({"extra_info": SMALL_CACHE["extra_info"] | {"disable_radix_cache": True}}, {}),
        ({"extra_info": SMALL_CACHE["extra_info"] | {"enable_hierarchical_cache": True, "hicache_ratio": 4}}, {}),
    ],
    ids=["own policy", "off", "no queue", "no radix cache", "room on the host"],
)
async def test_nothing_waits(deploy, engine, options):
    fleet = await deploy(0, 0, 1, engine=engine, **options)
    begin_hold(fleet)
    hold, tasks = fleet.plain.inject(Hold(), times=None), [fleet.generate(text=prompt(at)) for at in range(6)]
    await until(lambda: len(fleet.plain.jobs) == 6)
    hold.release()
    await asyncio.gather(*tasks)


async def test_turn_goes_anyway_after_the_limit(full):
    _, holds, tasks = await full(memory_hold_secs=1)
    assert all(map(is_finished, await asyncio.gather(*tasks[2:])))
    release(holds)
    await asyncio.gather(*tasks)


@either_fleet
@pytest.mark.parametrize("how", ["rid", "all", "at the engines"])
async def test_waiting_turn_can_be_aborted(full, roles, how):
    fleet, holds, tasks = await full(roles, count=1)
    if how == "at the engines":
        for engine in fleet.engines:
            engine.abort_all()
    else:
        await fleet.post("/abort_request", {"rid": "r2."} if how == "rid" else {"abort_all": True})
    assert is_aborted(await tasks[2]) and all(len(engine.generations) == 2 for engine in fleet.engines)
    release(holds)
    await asyncio.gather(*tasks)


@either_fleet
async def test_waiting_turn_survives_an_update_and_a_flush(full, roles):
    fleet, holds, tasks = await full(roles)
    update = fleet.post("/update_weights_from_disk", {"model_path": "/new"})
    await until(lambda: fleet.router._fleet.gate.draining)
    release(holds)
    assert (await update).status == 200 and (await fleet.post("/flush_cache", {})).status == 200
    assert all(map(is_finished, await asyncio.gather(*tasks)))


@pytest.mark.parametrize("call", ["remove", "cordon"])
async def test_waiting_turn_moves_when_its_worker_leaves(full, cluster, call):
    fleet, holds, tasks = await full(headers=lambda at: {"x-smg-routing-key": str(at)}, policy="consistent_hashing")
    await fleet.add(other := await cluster.start(**SMALL_CACHE))
    await getattr(fleet, call)(fleet.plain)
    assert all(map(is_finished, await asyncio.gather(*tasks[2:]))) and len(other.generations) == 2
    release(holds)
    await asyncio.gather(*tasks)


@pytest.mark.parametrize(
    "load",
    [{"num_total_tokens": 990, "max_total_num_tokens": 1000}, {"num_running_reqs": 8, "max_running_requests": 8}],
)
async def test_decode_worker_with_no_room_is_passed_over_unless_all_are_full(deploy, brisk, load):
    fleet = await deploy(1, 2)
    fleet.decode.extra_load = load

    async def gets(count):
        return await fleet.share(fleet.decode) == count

    await until(lambda: gets(0))
    fleet.decodes[1].extra_load = load
    await until(lambda: gets(4))
