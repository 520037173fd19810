"""Who goes first. The simulation measures what that gains."""

import asyncio

import pytest

from tests.dispatch.support import SMALL_STEPS, is_aborted, prompt, queueing
from tests.standin import Hold, Refuse
from tests.support import error_message, is_whole, stays_pending, until

from .support import ONE_SLOT, A, B, decoder, enqueue, occupy, of_class, order_of, two_tenants, waiting

BULK = of_class("bulk")
PRIORITIES = {"extra_info": {"enable_priority_scheduling": True}}
either_fleet = pytest.mark.parametrize("roles", [(0, 0, 1), (1, 1, 0)], ids=["plain", "pair"])


async def test_higher_class_is_admitted_first_and_has_its_own_places(deploy):
    fleet = await deploy(max_concurrent_requests=1, queue_size=1)
    hold, running = await occupy(fleet)
    tasks = [running]
    for name in ("bulk", "default", "Interactive", "SYSTEM"):
        tasks += await enqueue(fleet, name.lower(), of_class(name))
    assert (await fleet.generate(BULK)).status == 429
    hold.release()
    await asyncio.gather(*tasks)
    assert order_of(fleet) == ["system", "interactive", "default", "bulk"]


async def test_admission_follows_the_engines_priority_and_refuses_the_least_urgent(deploy):
    fleet = await deploy(max_concurrent_requests=1, queue_size=2, engine=PRIORITIES)
    hold, running = await occupy(fleet)
    first, second = [*await enqueue(fleet, "first", priority=-100), *await enqueue(fleet, "second", priority=-100)]
    chat = fleet.generate(text="chat", priority=100)
    assert (await second).status == 429
    hold.release()
    await asyncio.gather(running, first, chat)
    assert order_of(fleet) == ["chat", "first"]
    assert fleet.decode.generations[1].json["priority"] == 100


async def test_higher_class_goes_to_prefill_before_shorter_work(deploy, monkeypatch):
    monkeypatch.setattr("fastlb.policies.cache_aware.pace.BLIND_SECS", 60.0)
    fleet = await deploy(engine=SMALL_STEPS)
    hold, running, others = await queueing(fleet, 3)
    chat = await enqueue(fleet, prompt("chat", 8000), of_class("interactive"))
    hold.release()
    await asyncio.gather(running, *others, *chat)
    assert fleet.prefill.generations[1].json["text"] == prompt("chat", 8000)


async def test_unknown_class_is_refused_with_the_names(pair):
    reply = await pair.generate(of_class("urgent"))
    assert reply.status == 400 and "system, interactive, default, bulk" in error_message(reply)
    assert (await pair.get("/health", of_class("urgent"))).status == 200


@either_fleet
@pytest.mark.parametrize("policy", ["cache_aware", "round_robin", "consistent_hashing"])
async def test_bulk_waits_while_the_workers_are_full_and_others_do_not(deploy, roles, policy, caplog):
    caplog.set_level("INFO")
    fleet = await deploy(*roles, engine=ONE_SLOT, policy=policy, prometheus_port=0)
    hold, running = await occupy(fleet, BULK)
    [bulk] = await enqueue(fleet, "bulk", BULK | {"x-smg-routing-key": "k"})
    assert is_whole(await fleet.generate(text="chat"), "chat")
    assert await stays_pending(bulk) and await fleet.metric("fastlb_waiting", wait="capacity") == 1
    hold.release()
    assert is_whole(await bulk, "bulk") and is_whole(await running, "runs")
    await until(lambda: "waited_for=capacity class=bulk" in caplog.text)


@pytest.mark.parametrize("options", [{"engine": ONE_SLOT, "disable_prefill_queue": True}, {}], ids=["off", "unknown"])
async def test_bulk_goes_at_once_without_the_queue_or_a_known_limit(deploy, options):
    fleet = await deploy(**options)
    hold, running = await occupy(fleet, BULK)
    assert is_whole(await fleet.generate(BULK))
    hold.release()
    await running


async def test_a_full_worker_does_not_hold_up_the_keys_of_another(deploy):
    fleet = await deploy(0, 0, 2, engine=ONE_SLOT, policy="consistent_hashing")
    keys = {await fleet.served_by(headers={"x-smg-routing-key": key}): key for key in "abcdefghijklmnop"}
    full, free = (BULK | {"x-smg-routing-key": keys[engine]} for engine in fleet.plains)
    hold, running = await occupy(fleet, full)
    stuck = await enqueue(fleet, "stuck", full)
    assert await fleet.served_by(headers=free) is fleet.plains[1]
    hold.release()
    await asyncio.gather(running, *stuck)


@either_fleet
async def test_bulk_is_not_starved_by_a_higher_class(deploy, roles, monkeypatch):
    monkeypatch.setattr("fastlb.dispatch.queue._STARVED_SECS", 0.1)
    fleet = await deploy(*roles, engine=ONE_SLOT)
    hold, running = await occupy(fleet)
    assert is_whole(await fleet.generate(BULK)) and not running.done()
    hold.release()
    await running


@either_fleet
async def test_waiting_bulk_can_be_aborted_and_goes_to_a_new_worker(deploy, cluster, roles):
    fleet = await deploy(*roles, engine=ONE_SLOT)
    hold, running = await occupy(fleet, BULK)
    aborted, moved = [*await enqueue(fleet, "aborted", BULK, rid="x"), *await enqueue(fleet, "moved", BULK)]
    await fleet.post("/abort_request", {"rid": "x"})
    assert is_aborted(await aborted)
    await fleet.add(await cluster.start(decoder(fleet).role, **ONE_SLOT))
    assert is_whole(await moved, "moved")
    hold.release()
    await running


@either_fleet
async def test_busy_tenants_are_served_by_weight_and_idleness_earns_nothing(deploy, roles):
    fleet = await deploy(*roles, engine=ONE_SLOT, **two_tenants(a={"weight": 3}))
    for headers in [A] * 30 + [B] * 60:
        await fleet.generate(headers, text="past")
    for headers, fields in ((B, {"text": "long" * 50_000}), (A, {"sampling_params": {"n": 10**21}})):
        decoder(fleet).inject(Refuse(400))  # What was refused earns nothing, and costs nothing.
        assert (await fleet.generate(headers, **fields)).status == 400
        decoder(fleet).heal()
    hold, running = await occupy(fleet, B)
    decoder(fleet).calls.clear()
    tasks = [fleet.generate(headers, text=name * 4) for name, headers in (("b", B), ("a", A)) for _ in range(60)]
    await until(lambda: waiting(fleet) == 120)
    hold.release()
    await asyncio.gather(running, *tasks)
    assert 13 <= order_of(fleet)[:60].count("bbbb") <= 17


@pytest.mark.parametrize(
    ("table", "asked", "priority"),
    [
        ({}, "system", 0),
        ({}, "bulk", -1),
        ({"max_class": "Interactive"}, "system", 1),
        ({"max_class": "system"}, "", 0),
        ({"max_class": "bulk"}, "", -1),
    ],
)
async def test_with_tenants_the_router_sets_the_priority_up_to_the_highest_class(deploy, table, asked, priority):
    fleet = await deploy(engine=PRIORITIES, **two_tenants(a=table))
    assert is_whole(await fleet.generate(A | of_class(asked), priority=1000))
    assert [engine.generations[0].json["priority"] for engine in fleet.engines] == [priority, priority]


async def test_engines_that_take_low_values_first_get_those(deploy):
    info = PRIORITIES["extra_info"] | {"schedule_low_priority_values_first": True}
    fleet = await deploy(0, 0, 1, engine={"extra_info": info}, **two_tenants())
    await fleet.generate(A | BULK)
    assert fleet.plain.generations[0].json["priority"] == 1


async def test_aborts_at_the_engines_of_one_tenants_requests_end_none_of_another(deploy):
    fleet = await deploy(0, 0, 1, engine={"extra_load": {"max_running_requests": 2}}, **two_tenants())
    hold = fleet.plain.inject(Hold(after=2), times=2)
    running = [fleet.generate(A) for _ in range(2)]
    await until(lambda: len(fleet.plain.jobs) == 2)
    own, others = [*await enqueue(fleet, "own", A), *await enqueue(fleet, "other", B)]
    fleet.plain.abort_all()
    assert all(map(is_aborted, await asyncio.gather(*running, own))) and is_whole(await others, "other")
    hold.release()


async def test_a_turn_of_a_session_waits_for_its_own_worker(deploy):
    fleet = await deploy(0, 0, 1, engine=ONE_SLOT)
    name = (await fleet.post("/open_session", {})).json
    hold, running = await occupy(fleet, BULK)
    [turn] = await enqueue(fleet, "turn", BULK, session_params={"id": name})
    hold.release()
    assert is_whole(await turn, "turn") and is_whole(await running, "runs")
