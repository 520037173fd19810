"""Updates and pauses of one worker, through /workers/{id}/..."""

import asyncio

import pytest

from tests.standin import FailInside, Hold, Refuse
from tests.support import STREAMED, is_whole, until

from .trainer import BASE, DISK, succeeded


@pytest.mark.parametrize("path", [DISK, "/update_weights_from_tensor"])
async def test_workers_updated_one_by_one_serve_only_with_their_equals(train, path):
    fleet, trainer = await train(2, 1)
    body = {"model_path": "/new", "serialized_named_tensors": ["a"]}
    for count, engine in enumerate(reversed(fleet.engines), 1):
        assert succeeded(await trainer.to_one(engine, path, **body))
        if count == 1:
            assert (await fleet.generate()).status == 503
        else:
            assert await trainer.serving(engine.weights) == fleet.engines[-count:]


async def test_fenced_worker_that_loads_another_checkpoint_stays_fenced(train):
    fleet, trainer = await train()
    fleet.decode.inject(FailInside(400), DISK)
    await trainer.from_disk()
    assert succeeded(await trainer.to_one(fleet.decode, DISK, model_path="/another"))
    assert fleet.decode not in await trainer.serving("/new")


async def test_worker_that_restarted_between_rounds_pairs_only_on_the_same_checkpoint(train):
    fleet, trainer = await train(1, 1)
    for engine in fleet.engines:
        await trainer.to_one(engine, DISK, model_path="/v1")
    await fleet.prefill.restart()
    await until(lambda: trainer.is_fenced(fleet.prefill))
    for checkpoint in ("/v2", "/v3"):
        await trainer.to_one(fleet.prefill, DISK, model_path=checkpoint)
        assert (await fleet.generate()).status == 503
        await trainer.to_one(fleet.decode, DISK, model_path=checkpoint)
        assert is_whole(await fleet.generate(), weights=checkpoint)


async def test_update_of_one_worker_cannot_overlap_one_of_the_fleet(train):
    fleet, trainer = await train(1, 1)
    hold = fleet.decode.inject(Hold(), DISK)
    update = trainer.from_disk()
    await hold.hit.wait()
    assert (await trainer.to_one(fleet.prefill, DISK, model_path="/another")).status == 409
    hold.release()
    assert succeeded(await update) and await trainer.serving("/new")


@pytest.mark.parametrize(
    ("stop", "go"),
    [("/pause_generation", "/continue_generation"), ("/release_memory_occupation", "/resume_memory_occupation")],
)
async def test_worker_that_rests_alone_gets_no_traffic_meanwhile(train, stop, go):
    fleet, trainer = await train(1, 2)
    await trainer.to_one(fleet.decode, stop)
    assert fleet.decode not in await trainer.serving(BASE)
    await trainer.to_one(fleet.decode, go)
    assert fleet.decode in await trainer.serving(BASE)


async def test_update_of_a_fenced_worker_neither_holds_nor_aborts_the_others(train):
    fleet, trainer = await train(1, 2)
    fleet.decode.inject(FailInside(400), DISK)
    await trainer.from_disk(weight_version="v1")
    stream_hold, update_hold = fleet.decodes[1].inject(Hold(after=3)), fleet.decode.inject(Hold(), DISK)
    running = await fleet.stream("/generate", STREAMED)
    body = {"model_path": "/new", "weight_version": "v1", "abort_all_requests": True}
    update = asyncio.create_task(trainer.to_one(fleet.decode, DISK, **body))
    await update_hold.hit.wait()
    assert is_whole(await fleet.generate(), weights="/new")
    update_hold.release()
    stream_hold.release()
    assert succeeded(await update) and is_whole(await running.read(), weights="/new")
    assert await trainer.serving("/new") == fleet.engines


@pytest.mark.parametrize("proof", ["other files", "no checksum"])
async def test_the_same_path_alone_lifts_no_fence(train, cluster, proof):
    fleet, trainer = await train(1, 2)
    fleet.decode.inject(FailInside(400), DISK)
    await trainer.from_disk()
    if proof == "other files":
        cluster.files["/new"] = "the next step"
    else:
        fleet.decode.inject(Refuse(404), "/weights_checker")
    assert succeeded(await trainer.to_one(fleet.decode, DISK, model_path="/new"))
    assert fleet.decode not in await trainer.serving("/new")
    assert await fleet.is_out(fleet.decode, "weight_version")
