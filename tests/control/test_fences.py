"""A worker whose weights may differ from the fleet's serves nothing."""

from functools import partial

import pytest

from tests.standin import FailInside, Hold, Refuse, Reset
from tests.support import GENERATE, error_message, is_whole, request_bytes, sampling, until

from .trainer import BASE, BEGIN, DESTROY, DISK, END, UPDATE, Trainer, failed, succeeded

CHECKED = {"health_check_interval_secs": 0.01}


@pytest.mark.parametrize("path", [DISK, UPDATE])
async def test_worker_that_missed_an_update_is_fenced(train, path):
    fleet, trainer = await train(**CHECKED)
    fleet.decode.inject(FailInside(400, "out of memory"), path)
    reply = await (trainer.from_disk() if path == DISK else trainer.batch("a"))
    assert failed(reply, fleet.decode.url, "out of memory")
    assert fleet.decode not in await trainer.serving(fleet.prefill.weights)
    assert await fleet.is_out(fleet.decode, "weight")


async def test_worker_that_missed_one_batch_stays_fenced_after_the_last(train):
    fleet, trainer = await train()
    fleet.decode.inject(FailInside(400), UPDATE)
    await trainer.batch("a", flush_cache=False, weight_version="v1")
    await trainer.batch("b", weight_version="v1")
    assert fleet.decode not in await trainer.serving(f"{BASE}+a+b")


async def test_fenced_worker_is_not_tried_even_when_it_is_the_last(train):
    fleet, trainer = await train(1, 1)
    fleet.decode.inject(FailInside(400), DISK)
    await trainer.from_disk()
    reply = await fleet.generate()
    assert reply.status == 503 and "weight" in error_message(reply)
    assert (await fleet.get("/readiness")).status == 503
    assert not fleet.decode.generations


@pytest.mark.parametrize("way", ["fleet update", "own update", "readmission"])
async def test_fenced_worker_comes_back(train, way):
    fleet, trainer = await train()
    fleet.decode.inject(FailInside(400), DISK)
    await trainer.from_disk()
    own_path = f"/workers/{(await fleet.worker(fleet.decode))['id']}"
    if way == "readmission":
        fleet.decode.weights = "/new"
        await trainer.must(f"{own_path}/readmit")
    else:
        await trainer.must(DISK if way == "fleet update" else own_path + DISK, model_path="/new")
    assert await trainer.serving("/new") == fleet.engines


@pytest.mark.parametrize("way", ["add again", "remove and add"])
async def test_adding_a_fenced_worker_again_does_not_readmit_it(train, way):
    fleet, trainer = await train()
    fleet.decode.inject(FailInside(400), DISK)
    await trainer.from_disk()
    if way == "remove and add":
        await fleet.remove(fleet.decode)
    await fleet.add(fleet.decode)
    assert fleet.decode not in await trainer.serving("/new")


@pytest.mark.parametrize("options", [CHECKED, {}, {"disable_health_check": True}], ids=["checked", "default", "off"])
@pytest.mark.parametrize("route", ["disk", "distributed"])
async def test_worker_that_restarts_after_an_update_is_fenced(train, route, options):
    fleet, trainer = await train(**options)
    await (trainer.from_disk() if route == "disk" else trainer.batch("a"))
    await fleet.decode.restart()
    assert fleet.decode not in await trainer.serving(fleet.prefill.weights)
    await until(lambda: fleet.is_out(fleet.decode, "weight"))


async def test_worker_that_only_lost_its_connections_is_not_fenced(train):
    fleet, trainer = await train()
    await trainer.from_disk()
    for connection in list(fleet.decode.connections):
        connection.reset()

    async def back():
        return fleet.decode in await trainer.serving("/new")

    await until(back)


async def test_worker_that_was_down_during_an_update_is_fenced(train):
    fleet, trainer = await train(**CHECKED)
    await fleet.decode.kill()
    await trainer.from_disk()
    await fleet.decode.start()
    await until(lambda: fleet.is_out(fleet.decode, "weight"))
    assert fleet.decode not in await trainer.serving("/new")


@pytest.mark.parametrize("moment", ["during", "after"])
async def test_worker_that_joins_late_is_fenced_until_it_is_updated(train, cluster, moment):
    fleet, trainer = await train()
    late, hold = await cluster.start("decode"), fleet.decode.inject(Hold(), DISK)
    update = trainer.from_disk()
    await hold.hit.wait()
    if moment == "during":
        await fleet.add(late)
    hold.release()
    await update
    await fleet.add(late)
    assert late not in await trainer.serving("/new")
    assert await fleet.is_out(late, "weight")
    await trainer.from_disk("/newer")
    assert late in await trainer.serving("/newer")


async def test_worker_that_restarts_in_the_middle_of_a_sync_is_fenced(train):
    fleet, trainer = await train()
    await trainer.must(BEGIN)
    await trainer.batch("a")
    await fleet.decode.restart()
    await trainer.call(END)
    assert fleet.decode not in await trainer.serving(f"{BASE}+a")


async def test_restart_before_any_update_fences_nobody(train):
    fleet, trainer = await train(**CHECKED)
    await fleet.decode.restart()

    async def back():
        return fleet.decode in await trainer.serving(BASE)

    await until(back)


@pytest.mark.parametrize("refusal", ["missing folder", "wrong key", "bad body"])
async def test_update_that_every_worker_refused_fences_nobody(train, cluster, refusal):
    fleet, trainer = await train()
    for engine in fleet.engines if refusal == "wrong key" else ():
        engine.inject(Refuse(401, {"error": "Unauthorized"}), DISK)
    assert failed(await (trainer.call(DISK) if refusal == "bad body" else trainer.from_disk("/missing")))
    await fleet.add(late := await cluster.start("decode"))
    assert await trainer.serving(BASE) == [*fleet.engines, late]


async def test_refused_flush_means_that_the_weights_did_change(train):
    """SGLang reports failure though it has loaded the weights, so the old ones cannot be assumed."""
    fleet, trainer = await train(1, 2)
    message = "Weights were updated, but the cache was not flushed because requests are still running or queued."
    fleet.decode.inject(Refuse(400, {"success": False, "message": message}), DISK)
    fleet.decode.weights = "/new"
    for engine in (fleet.prefill, fleet.decodes[1]):
        engine.inject(FailInside(400), DISK)
    assert not succeeded(await trainer.from_disk())
    for _ in range(4):
        assert is_whole(await fleet.generate())
    assert not fleet.decode.generations


@pytest.mark.parametrize("n", [1, 3])
async def test_held_request_that_finds_every_decode_fenced_is_answered_once(train, n):
    fleet, trainer = await train(1, 1, disable_retries=True)
    hold = fleet.prefill.inject(Hold(), DISK)
    fleet.decode.inject(FailInside(400), DISK)
    update = trainer.from_disk()
    await hold.hit.wait()
    connection = await fleet.send("/generate", GENERATE | sampling(n=n))
    await fleet.get("/health")
    hold.release()
    assert failed(await update, fleet.decode.url)
    assert (await connection.reply()).status == 503
    connection.send(request_bytes("GET", "/health"))
    assert (await connection.reply()).status == 200


async def test_worker_that_missed_some_tensors_stays_fenced_until_they_are_sent_again(train):
    fleet, trainer = await train()
    fleet.decode.inject(FailInside(400), UPDATE)
    await trainer.batch("a")
    await trainer.batch("b")
    assert await fleet.is_out(fleet.decode, "weight")
    await trainer.batch("a", flush_cache=False)
    await trainer.batch("b")
    assert (await fleet.worker(fleet.decode))["is_healthy"]


@pytest.mark.parametrize("how", ["missed a new path", "missed the same path", "restarted"])
async def test_broadcasts_do_not_make_up_for_a_checkpoint(deploy, how):
    fleet = await deploy(2, 2)
    trainer, behind = Trainer(fleet), [fleet.prefill, fleet.decode]
    await trainer.from_disk("/new" if how == "missed the same path" else "/old")
    for engine in behind if how != "restarted" else ():
        engine.inject(FailInside(400), DISK)
    await trainer.from_disk("/new")
    for engine in behind if how == "restarted" else ():
        await engine.kill()
        await fleet.health_becomes(engine, False)
        await engine.start()
        await until(partial(trainer.is_fenced, engine))
    await trainer.init()
    for count in (1, 2):
        await trainer.batch("a")
        assert await trainer.serving("/new" + "+a" * count) == [each for each in fleet.engines if each not in behind]
        assert all([await trainer.is_fenced(each) for each in behind])
    await trainer.from_disk("/newer")
    assert await trainer.serving("/newer") == fleet.engines


async def test_restart_is_noticed_without_a_start_time_and_with_a_fixed_seed(train, cluster):
    decode = await cluster.start("decode", version="0.5.0")
    fleet, trainer = await train(1, [decode])
    await trainer.from_disk()
    seed = decode.random_seed
    await decode.kill()
    await until(lambda: fleet.is_out(decode, "connect"))
    await decode.start()
    decode.random_seed = seed
    await until(lambda: trainer.is_fenced(decode))


async def test_one_failed_reading_of_the_start_time_is_no_restart(train):
    fleet, trainer = await train(1, 1)
    await trainer.from_disk()
    fleet.decode.inject(Refuse(503), "/v1/loads")
    for _ in range(2):
        await fleet.add(fleet.decode)
    assert await trainer.serving("/new")


async def test_half_updated_worker_stays_fenced_when_added_again(train):
    fleet, trainer = await train(1, 1, hold_timeout_secs=0.05)
    await trainer.batch("a", flush_cache=False)
    await until(lambda: trainer.is_fenced(fleet.decode))
    await fleet.remove(fleet.decode)
    await fleet.add(fleet.decode)
    assert await trainer.is_fenced(fleet.decode)


@pytest.mark.parametrize("refused_by", ["workers", "router"])
@pytest.mark.parametrize("lost", ["a", "b"], ids=["first", "middle"])
async def test_sync_that_lacks_a_refused_batch_is_never_served(train, lost, refused_by):
    """Rollout clients go on after a failed batch."""
    fleet, trainer = await train(1, 1)
    for name in "abc":
        if name == lost and refused_by == "router":
            fleet.decode.inject(Reset(), "/ping")
        for engine in fleet.engines if name == lost and refused_by == "workers" else ():
            engine.inject(Refuse(400), UPDATE)
        reply = await trainer.batch(name, flush_cache=name == "c")
        assert name != lost or failed(reply)
    assert (await fleet.generate()).status == 503


async def test_restarted_worker_is_not_readmitted_by_a_sync_of_other_tensors(train):
    fleet, trainer = await train(1, 2)
    await trainer.batch("a")
    await fleet.decode.restart()
    await until(lambda: trainer.is_fenced(fleet.decode))
    await trainer.call(DESTROY, group_name="g")
    assert succeeded(await trainer.init()) and succeeded(await trainer.batch("b"))
    assert fleet.decode not in await trainer.serving(f"{BASE}+a+b")


async def test_worker_that_restarts_while_a_slower_one_still_loads_is_fenced(train):
    fleet, trainer = await train(1, 2)
    hold = fleet.prefill.inject(Hold(), DISK)
    update = trainer.from_disk()
    await until(lambda: fleet.decode.weights == "/new" and fleet.decode.calls_to(DISK)[0].answered)
    await fleet.decode.restart()
    await fleet.add(fleet.decode)
    hold.release()
    await update
    assert fleet.decode not in await trainer.serving("/new")
