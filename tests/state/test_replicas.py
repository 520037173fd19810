"""Two routers on one store: replicas on Redis, or the old and the new router of a restart on a file."""

import asyncio
import random

import pytest

from tests.control.trainer import BASE, BEGIN, DISK, END, INIT, UPDATE, Trainer, succeeded
from tests.standin import Stall
from tests.support import GENERATE, error_message, is_whole, stays_pending, until

from .support import ADAPTER, CONTINUE, LOAD, PAUSE, UNLOAD, becomes, field_becomes, meet, urls


@pytest.fixture
async def both(run):
    async with run(2, 2) as first, run(like=first) as second:
        await meet(first, second)
        yield first, second


async def test_workers_and_cordons(both, cluster):
    first, second = both
    late = await cluster.start("decode", api_key="own")
    await first.add(late, api_key="own")
    await until(lambda: second.share(late))
    await second.cordon(late)
    await field_becomes(first, late, cordoned=True)
    await first.cordon(late, "uncordon")
    await field_becomes(second, late, is_healthy=True)
    for engine in (late, first.decode):
        await second.remove(engine)
    await becomes(lambda: urls(first), {each.url for each in [*first.prefills, first.decodes[1]]})


async def test_worker_gets_nothing_from_either_while_it_switches_roles(both):
    first, second = both
    stall = first.prefill.inject(Stall(), "/pd_role_switch")
    switch = first.post(
        "/pd_role_switch?force=true",
        {"worker_url": first.prefill.url, "new_role": "decode", "decode_cuda_graph_memory_gb": 0},
    )
    await until(lambda: second.is_out(first.prefill, "switching"))
    assert await second.share(first.prefill) == 0
    stall.release()
    assert (await switch).status == 200
    await field_becomes(second, first.prefill, worker_type="decode", is_healthy=True)
    assert await second.share(first.prefill)


async def test_adapter_is_loaded_once_and_comes_back_after_a_workers_restart(run):
    async with run(plain=2) as first:
        async with run(like=first) as second:
            await Trainer(second).must(LOAD, **ADAPTER)
            await second.cordon(first.plains[1])
            await field_becomes(first, first.plains[1], cordoned=True)
            assert [len(each.calls_to(LOAD)) for each in first.plains] == [1, 1]
            await first.plain.restart()
            for router in (first, second):
                assert (await router.generate(lora_path="poet")).status == 200
        await first.plain.restart()
        assert (await first.generate(lora_path="poet")).status == 200
        assert not first.plain.calls_to(UNLOAD)


async def test_homes(run):
    keys = [{"x-smg-routing-key": f"user-{number}"} for number in range(12)]
    async with run(plain=3, policy="manual") as first, run(like=first, policy="manual") as second:
        await asyncio.gather(*(router.generate(key) for key in keys[:6] for router in (first, second)))
        for key in keys[6:]:
            await first.generate(key)
        session = (await first.post("/open_session", {"capacity_of_str_len": 99})).json

        async def agree():
            return all([await second.served_by(headers=key) is await first.served_by(headers=key) for key in keys])

        await until(agree)
        assert is_whole(await second.post("/generate", GENERATE | {"session_params": {"id": session}}))


async def test_calls_that_must_hold_every_request_are_refused_and_reach_no_worker(both):
    first, second = both
    paths = [PAUSE, "/release_memory_occupation", INIT, BEGIN, UPDATE, END, DISK, "/update_weight_version"]
    worker = f"/workers/{(await first.worker(first.decode))['id']}"
    for router in both:
        for path in (*paths, *(worker + each for each in (*paths, "/update_weights_from_tensor"))):
            reply = await router.post(path, {"model_path": "/new", "new_version": "v1"})
            assert reply.status == 409 and "2 routers" in error_message(reply), path
    assert not any(engine.calls_to(path) for engine in first.engines for path in paths)
    assert is_whole(await second.generate())


async def test_update_works_again_as_soon_as_the_other_has_stopped(run):
    async with run(1, 1) as first:
        async with run(like=first):
            assert (await Trainer(first).from_disk()).status == 409
        assert succeeded(await Trainer(first).from_disk())


@pytest.mark.parametrize("store", ["redis"], indirect=True)  # With --reuse-port, it would not listen until then.
async def test_router_that_starts_during_an_update_holds_its_requests_until_that_is_whole(run):
    async with run(1, 2) as first:
        trainer = Trainer(first)
        await trainer.init()
        assert succeeded(await trainer.batch("a", flush_cache=False))
        async with run(like=first) as second:
            held = second.generate()
            assert await stays_pending(held)
            assert succeeded(await trainer.batch("b"))
            assert is_whole(await held, weights=BASE + "+a+b")
            await until(lambda: second.share(first.decode))
            assert await Trainer(second).serving(BASE + "+a+b") == first.engines


async def test_pause_from_before_the_second_router_ends_for_both(run):
    async with run(1, 1) as first:
        await Trainer(first).must(PAUSE)
        async with run(like=first) as second:
            held = [router.generate() for router in (first, second)]
            assert await stays_pending(*held)
            await Trainer(second).must(CONTINUE)
            assert all(map(is_whole, await asyncio.gather(*held)))


async def test_readmission_holds_for_both(run):
    async with run(plain=2) as first:
        assert succeeded(await Trainer(first).from_disk(weight_version="v1"))
        async with run(like=first) as second:
            await first.plain.restart()
            for router in (first, second):
                await field_becomes(router, first.plain, fenced=True)
            await Trainer(first).to_one(first.plain, "/readmit")
            await field_becomes(second, first.plain, is_healthy=True)


@pytest.mark.parametrize("store", ["redis"], indirect=True)
async def test_replicas_agree_on_a_listed_worker_that_is_added_and_removed_at_once(run):
    async with run(plain=2) as first, run(like=first) as second:
        await meet(first, second)
        path, rng = f"/workers/{(await first.worker(first.plain))['id']}", random.Random(0)

        async def soon(call, *arguments):
            await asyncio.sleep(rng.random() / 200)
            await call(*arguments)

        async def agree():
            return await urls(first) == await urls(second)

        for _ in range(40):
            await asyncio.gather(soon(first.add, first.plain), soon(second.delete, path))
            await until(agree, patience=5)
