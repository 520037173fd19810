"""What a router finds in either store when it starts."""

import pytest

from tests.control.trainer import BASE, DESTROY, Trainer, failed, succeeded
from tests.standin import FailInside, Refuse
from tests.support import GENERATE, is_whole, stays_pending, tell, until

from .support import ADAPTER, CONTINUE, LOAD, PAUSE, UNLOAD, field_becomes, urls


async def test_added_removed_and_cordoned_workers(run, cluster, caplog):
    keyed, gone = await cluster.start("prefill", api_key="own"), await cluster.start("decode")
    async with run(1, 2) as first:
        await first.add(keyed, api_key="own", bootstrap_host="localhost")
        await first.add(gone)
        await first.remove(gone)
        await first.remove(first.decodes[1])
        await first.cordon(first.prefill)
    async with run(like=first) as second:
        assert await urls(second) == {first.prefill.url, first.decode.url, keyed.url}
        assert await second.is_out(first.prefill, "cordoned")
        assert is_whole(await second.generate())
        assert first.decode.generations[-1].json["bootstrap_host"] == "localhost"
        assert f"{first.decodes[1].url} is listed, but an admin has removed it" in caplog.text
        await second.add(first.decodes[1])
    async with run(first.prefills, [*first.decodes, gone]) as third:
        assert await urls(third) == {each.url for each in cluster.engines}


async def test_stored_worker_is_checked_before_it_serves(run, cluster):
    changed, dead = await cluster.start(), await cluster.start()
    async with run(plain=2) as first:
        await first.add(changed)
        await first.add(dead)
    await changed.restart(model="another/model")
    await dead.kill()
    async with run(like=first) as second:
        assert await second.is_out(changed, "another/model") and await second.is_out(dead, "does not answer")
        assert await second.share(changed) == 0


async def test_worker_that_this_router_cannot_use_stays_in_the_store(run, cluster, caplog):
    decode = await cluster.start("decode")
    async with run(1, 1) as first:
        await first.add(decode)
    async with run(plain=1) as second:
        assert decode.url not in await urls(second) and "--pd-disaggregation" in caplog.text
    async with run(like=first) as third:
        assert decode.url in await urls(third)


async def test_switched_roles_and_a_switch_that_failed_half_way(run):
    async with run(2, 3) as first:
        switched, broken = first.decodes[:2]
        switched.bootstrap_port = port = 9999
        switched.extra_info = {"disaggregation_bootstrap_port": 1}
        broken.inject(FailInside(), "/pd_role_switch")
        for engine in (switched, broken):
            await first.post(
                "/pd_role_switch", {"worker_url": engine.url, "new_role": "prefill", "bootstrap_port": port}
            )
    async with run(like=first) as second:
        await field_becomes(second, switched, worker_type="prefill", bootstrap_port=port, is_healthy=True)
        assert await second.is_out(broken, "half way")
    await broken.restart()
    async with run(like=first) as third:
        assert (await third.worker(broken))["is_healthy"]


async def test_adapters_reach_a_restarted_worker_and_are_not_reloaded_on_the_others(run):
    async with run(1, 1) as first:
        await Trainer(first).must(LOAD, **ADAPTER)
    await first.decode.restart()
    async with run(like=first) as second:
        assert (await second.generate(lora_path="poet")).status == 200
        assert first.decode.adapters and not first.prefill.calls_to(UNLOAD)


async def test_worker_that_missed_a_new_adapter_drops_the_old_one(run):
    async with run(plain=2) as first:
        await Trainer(first).must(LOAD, **ADAPTER)
        await first.remove(first.plain)
        await Trainer(first).must(UNLOAD, lora_name="poet")
        await Trainer(first).must(LOAD, lora_name="poet", lora_path="/adapters/newer")
        first.plain.inject(Refuse(503), "/server_info", times=None)
        await first.add(first.plain)
    first.plain.heal()
    async with run(like=first):
        assert first.plain.adapters == {"poet": "/adapters/newer"}


async def test_ledger_fences_workers_that_all_restarted_meanwhile(run):
    """No label is left to show that the fleet had been updated."""
    async with run(1, 1) as first:
        assert succeeded(await Trainer(first).from_disk(weight_version="v1"))
    for engine in first.engines:
        await engine.restart()
    async with run(like=first) as second:
        assert all([await second.is_out(engine, "launch weights") for engine in first.engines])
        assert succeeded(await Trainer(second).from_disk(weight_version="v2"))
        assert await Trainer(second).serving("/new") == first.engines


async def test_ledger_gives_way_to_a_direct_update(run):
    async with run(1, 1) as first:
        assert succeeded(await Trainer(first).from_disk(weight_version="v1"))
    await tell(first.engines, "/update_weights_from_disk", model_path="/newer", weight_version="v2")
    async with run(like=first) as second:
        assert await Trainer(second).serving("/newer") == first.engines
        assert {engine.weight_version for engine in first.engines} == {"v2"}


@pytest.mark.parametrize("version", ["1.0.1", "0.5.10"])
async def test_update_that_broke_off_fences_until_it_is_repeated(run, version):
    async with run(1, 1, engine={"version": version}) as first:
        await Trainer(first).init()
        assert succeeded(await Trainer(first).batch("a", flush_cache=False))
    async with run(like=first) as second:
        assert all([await Trainer(second).is_fenced(engine) for engine in first.engines])
        assert succeeded(await Trainer(second).from_disk())
        assert await Trainer(second).serving("/new") == first.engines


async def test_trainer_goes_on_with_its_group(run):
    async with run(1, 2) as first:
        await Trainer(first).init()
    async with run(like=first) as second:
        assert succeeded(await Trainer(second).batch("a"))
        assert await Trainer(second).serving(BASE + "+a") == first.engines
    await first.decode.restart()
    async with run(like=first) as third:
        assert failed(await Trainer(third).batch("b"), first.decode.url, "restarted")
        assert succeeded(await Trainer(third).call(DESTROY, group_name="g"))


@pytest.mark.parametrize(
    ("stop", "go"), [(PAUSE, CONTINUE), ("/release_memory_occupation", "/resume_memory_occupation")]
)
async def test_pause_holds_requests_until_it_ends(run, stop, go):
    async with run(1, 1) as first:
        await Trainer(first).must(stop)
    async with run(like=first) as second:
        held = second.generate()
        assert await stays_pending(held) and not first.prefill.generations
        await Trainer(second).must(go)
        assert is_whole(await held)
    async with run(like=first) as third:
        assert (await third.get("/ready")).status == 200


async def test_pause_is_over_if_every_worker_has_restarted(run):
    async with run(1, 1) as first:
        await Trainer(first).must(PAUSE)
    for engine in first.engines:
        await engine.restart()
    async with run(like=first) as second:
        assert is_whole(await second.generate())


async def test_worker_whose_memory_was_released_stays_out(run):
    async with run(plain=2) as first:
        await Trainer(first).to_one(first.plain, "/release_memory_occupation")
    async with run(like=first) as second:
        assert await second.share(first.plain) == 0
        await Trainer(second).to_one(first.plain, "/resume_memory_occupation")
        await until(lambda: second.share(first.plain))


async def test_homes_need_no_search(run):
    keys = [{"x-smg-routing-key": f"user-{number}"} for number in range(12)]
    async with run(plain=3, policy="manual") as first:
        homes = [await first.served_by(headers=key) for key in keys]
        session = (await first.post("/open_session", {"capacity_of_str_len": 99})).json
    async with run(like=first, policy="manual") as second:
        assert [await second.served_by(headers=key) for key in keys[::-1]] == homes[::-1]
        assert session in (await second.served_by(GENERATE | {"session_params": {"id": session}})).sessions


async def test_new_router_resumes_only_the_processes_that_released(run, cluster):
    engines = [await cluster.start(version="0.5.23", extra_info={"startup_time": time}) for time in (10, 11)]
    async with run(plain=engines) as first:
        await first.post("/release_memory_occupation", {})
    await first.plain.restart(extra_info={"startup_time": 2})
    async with run(like=first) as second:
        assert (await second.post("/resume_memory_occupation", {})).status == 200
        assert [len(engine.calls_to("/resume_memory_occupation")) for engine in first.plains] == [0, 1]
        assert is_whole(await second.generate())


async def test_later_router_resumes_no_process_that_came_after_the_release(run):
    async with run(plain=2, engine={"version": "0.5.21"}) as first:
        await first.post("/release_memory_occupation", {})
        await first.plain.restart()
        await until(lambda: len(first.plain.calls_to("/v1/models")) > 1)
    async with run(like=first) as second:
        assert (await second.post("/resume_memory_occupation", {})).status == 200
        assert [len(each.calls_to("/resume_memory_occupation")) for each in first.plains] == [0, 1]
