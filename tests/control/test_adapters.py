"""LoRA adapters across the fleet."""

from tests.standin import Refuse
from tests.support import until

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
