"""LoRA adapters across the fleet."""

import pytest

from tests.standin import Refuse, Stall
from tests.support import CHAT, GENERATE, error_message, until

from .trainer import BASE

LOAD, UNLOAD = "/load_lora_adapter", "/unload_lora_adapter"
ADAPTER = {"lora_name": "poet", "lora_path": "/adapters/poet"}


async def test_adapter_is_loaded_and_unloaded_everywhere(train):
    fleet, trainer = await train()
    assert (await trainer.must(LOAD, **ADAPTER)).json["loaded_adapters"] == {"poet": "/adapters/poet"}
    assert all("poet" in engine.adapters for engine in fleet.engines)
    await trainer.must(UNLOAD, lora_name="poet")
    assert not any(engine.adapters for engine in fleet.engines)


async def test_late_joiner_gets_the_loaded_adapters_before_any_traffic(train, cluster):
    fleet, trainer = await train()
    for name in ("poet", "gone"):
        await trainer.must(LOAD, lora_name=name, lora_path=f"/adapters/{name}")
    await trainer.must(UNLOAD, lora_name="gone")
    assert (await trainer.call(LOAD, lora_name="broken", lora_path="/missing")).status == 400
    late = await cluster.start("decode")
    await fleet.add(late)
    assert late.adapters == {"poet": "/adapters/poet"}
    assert late in await trainer.serving(BASE)


async def test_restarted_worker_gets_its_adapters_back(train):
    fleet, trainer = await train()
    await trainer.must(LOAD, **ADAPTER)
    await fleet.decode.restart()
    for _ in range(4):
        assert (await fleet.generate(lora_path="poet")).status == 200
    await until(lambda: fleet.decode.adapters)


async def test_adapter_failure_keeps_the_engines_shape_and_names_the_worker(train):
    fleet, trainer = await train()
    fleet.decode.inject(Refuse(400, {"success": False, "error_message": "no room"}), LOAD)
    reply = await trainer.call(LOAD, **ADAPTER)
    assert (reply.status, reply.json["success"]) == (400, False)
    assert fleet.decode.url in reply.json["error_message"] and "no room" in reply.json["error_message"]


async def test_adapter_that_some_workers_refuse_is_kept_by_none_and_costs_no_worker(train):
    fleet, trainer = await train()
    for decode in fleet.decodes:
        decode.inject(Refuse(400), LOAD, times=None)
    assert (await trainer.call(LOAD, **ADAPTER)).status == 400
    assert not any(engine.adapters for engine in fleet.engines)
    assert await trainer.serving(BASE) == fleet.engines


@pytest.mark.parametrize("then", ["loaded anew", "gone"])
async def test_worker_that_was_away_does_not_keep_a_stale_adapter(train, then):
    fleet, trainer = await train()
    await trainer.must(LOAD, **ADAPTER)
    await fleet.remove(fleet.decode)
    await trainer.must(UNLOAD, lora_name="poet")
    if then == "loaded anew":
        await trainer.must(LOAD, lora_name="poet", lora_path="/adapters/newer")
    await fleet.add(fleet.decode)
    assert fleet.decode.adapters == fleet.prefill.adapters


async def test_failed_unload_is_repeated(train):
    fleet, trainer = await train()
    await trainer.must(LOAD, **ADAPTER)
    fleet.decode.inject(Refuse(500), UNLOAD)
    assert (await trainer.call(UNLOAD, lora_name="poet")).status == 500
    await until(lambda: not fleet.decode.adapters)


async def test_load_with_a_worker_down_succeeds_and_that_worker_gets_it_later(train):
    fleet, trainer = await train()
    await fleet.decode.kill()
    await trainer.must(LOAD, **ADAPTER)
    await fleet.decode.start()
    await until(lambda: fleet.decode.adapters)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", GENERATE | {"lora_path": "poet"}),
        ("/generate", {"text": ["a", "b"], "lora_path": [None, "poet"]}),
        ("/v1/chat/completions", CHAT | {"model": "standin/model:poet"}),
    ],
)
@pytest.mark.parametrize("roles", [("prefill", "decode"), ("plain",)], ids=["pairs", "plain"])
async def test_request_goes_to_the_workers_that_were_launched_with_its_adapter(deploy, cluster, roles, path, body):
    engines = {role: [await cluster.start(role, lora_paths=names) for names in ((), ("poet",))] for role in roles}
    fleet = await deploy(**{"prefill": 0, "decode": 0} | engines, policy="round_robin")
    for _ in range(4):
        assert (await fleet.post(path, body)).status == 200
    for _ in range(4):
        await fleet.generate()
    assert all(engine.generations for engine in fleet.engines)


async def test_adapter_that_only_one_leg_has_goes_to_a_plain_worker_or_is_refused(deploy, cluster):
    prefill = await cluster.start("prefill", lora_paths=("poet",))
    pair = await deploy([prefill])
    assert "no decode worker has" in error_message(await pair.generate(lora_path="poet"))
    await pair.add(await cluster.start(lora_paths=("poet",)))
    assert (await pair.generate(lora_path="poet")).status == 200
    assert "never been loaded" in error_message(await pair.generate(lora_path="unknown"))


async def test_adapter_that_no_longer_loads_costs_only_its_own_requests_and_can_be_unloaded(deploy):
    fleet = await deploy(0, 0, 2, policy="round_robin")
    assert (await fleet.post(LOAD, ADAPTER)).status == 200
    for restarted, engine in enumerate(fleet.plains, 1):
        engine.inject(Refuse(400), LOAD, times=None)
        await engine.restart()
        await until(lambda engine=engine: fleet.share(engine))
        statuses = {(await fleet.generate(lora_path="poet")).status for _ in range(4)}
        assert statuses == {200 if restarted == 1 else 400}
    assert (await fleet.post(UNLOAD, {"lora_name": "poet"})).status == 200
    assert (await fleet.post(UNLOAD, {"lora_name": "poet"})).status == 400
    loads = len(fleet.plain.calls_to(LOAD))
    await fleet.plain.restart()
    await until(lambda: fleet.share(fleet.plain))
    assert len(fleet.plain.calls_to(LOAD)) == loads


async def test_load_that_a_restarted_worker_refused_is_repeated(deploy, brisk, monkeypatch):
    monkeypatch.setattr("fastlb.fleet.reader._ADAPTER_RETRY_SECS", 0.1)
    fleet = await deploy(0, 0, 1)
    await fleet.post(LOAD, ADAPTER)
    fleet.plain.inject(Refuse(400), LOAD, times=2)
    await fleet.plain.restart()
    await until(lambda: fleet.plain.adapters)


async def test_load_that_hangs_costs_only_that_adapter(deploy, monkeypatch):
    monkeypatch.setattr("fastlb.fleet.adapters._CALL_SECS", 0.2)
    fleet = await deploy(0, 0, 1)
    await fleet.post(LOAD, ADAPTER)
    fleet.plain.inject(Stall(), LOAD, times=None)
    await fleet.plain.restart()
    await until(lambda: fleet.share(fleet.plain))
