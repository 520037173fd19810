"""A store with the records of several models."""

import pytest

from fastlb.formats.records import Adapter
from tests.support import is_whole, stays_pending, until

from .support import becomes, meet

IGW = {"enable_igw": True}


@pytest.fixture
async def engines(cluster):
    return [await cluster.start(model=name, extra_info={"enable_lora": True}) for name in "ab"]


async def test_each_models_records_outlive_the_router_and_need_the_flag(run, engines):
    a, b = engines
    async with run(plain=[a], **IGW) as first:
        await first.add(b, model_id="given", labels={"policy": "random"})
        await first.post("/load_lora_adapter?model=a", {"lora_name": "sql", "lora_path": "/sql"})
        assert (await first.post("/pause_generation?model=given", {})).status == 200
    await a.restart()
    async with run(plain=[a], **IGW) as second:
        held = second.generate(model="given")
        assert (await second.generate(model="sql")).status == 200 and await stays_pending(held) and not b.adapters
        await second.post("/continue_generation?model=given", {})
        assert is_whole(await held, weights="b")
        assert await second.metric("smg_worker_selection_total", model="given", policy="random") == 1
        await second.post("/load_lora_adapter?model=given", {"lora_name": "own", "lora_path": "/own"})
    with pytest.raises(ValueError, match="several models"):
        async with run(plain=[a]):
            pass


async def test_the_flag_can_be_turned_on_for_a_store_with_one_model(run, engines, monkeypatch):
    monkeypatch.setattr("fastlb.state.link.LIVE_SECS", 0.2)
    async with run(plain=engines[:1]) as before:
        await before.post("/pause_generation", {})
        await becomes(lambda: before.metric("fastlb_state_format"), 2)
    async with run(plain=engines, **IGW) as after:
        held = after.generate(model="a")
        assert is_whole(await after.generate(model="b"), weights="b") and await stays_pending(held)
        await after.post("/continue_generation?model=a", {})
        assert is_whole(await held, weights="a")


async def test_a_store_of_format_1_is_refused_with_the_way_on(run, engines):
    async with run(plain=engines[:1], state_format=1) as before:
        await before.post("/load_lora_adapter", {"lora_name": "sql", "lora_path": "/sql"})
    with pytest.raises(ValueError, match="run one without the flag"):
        async with run(plain=engines, **IGW):
            pass


async def test_replicas_share_each_models_caches(deploy, cluster, redis):
    engines = [await cluster.start(model=name) for name in "aaabbb"]
    first, second = [await deploy(0, 0, engines, state=redis.url, prometheus_port=0, **IGW) for _ in range(2)]
    await meet(first, second)
    for name in "ab":
        await first.generate(model=name)  # Without gossip, the second router would not choose the next worker in turn.
        body = {"model": name, "text": "A long prompt. " * 200}
        warm, placer = (
            await first.served_by(body),
            second.router._dispatchers.of[name].matcher.choosers["regular"].placer,
        )
        await until(lambda placer=placer: placer._choices == 2)
        assert await second.served_by(body) is warm


async def test_a_replica_without_the_flag_leaves_other_models_records_alone(deploy, engines, redis, monkeypatch):
    monkeypatch.setattr("fastlb.state.link.LIVE_SECS", 0.5)
    (a, b), options = engines, {"state": redis.url, "prometheus_port": 0}
    old = await deploy(0, 0, [a], **options)
    await becomes(lambda: old.metric("fastlb_state_format"), 2)
    new = await deploy(0, 0, engines, **options | IGW)
    await meet(old, new)
    for model in "ba":
        await new.post(f"/load_lora_adapter?model={model}", {"lora_name": f"of-{model}", "lora_path": "/x"})
    records = old.router._registry.records
    await until(lambda: records.all(Adapter))
    assert list(records.all(Adapter)) == ["of-a"] and list(b.adapters) == ["of-b"]


async def test_a_named_workers_fence_and_a_dead_models_name_outlive_the_router(run, engines):
    a, b = engines
    async with run(plain=[a], **IGW) as first:
        await first.add(b, model_id="given")
        for model in ("a", "given"):
            assert (await first.post(f"/update_weights_from_disk?model={model}", {"model_path": "new"})).status == 200
    await a.kill()
    await b.restart()
    async with run(plain=[a], **IGW) as second:
        assert (await second.worker(b))["fenced"]
        assert [(await second.generate(model=name)).status for name in ("a", None, "c")] == [503, 400, 404]
