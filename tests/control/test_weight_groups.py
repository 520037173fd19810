"""Process groups: a collective call that lacks one member would hang for all."""

import pytest

from tests.standin import Hold, Refuse, Reset
from tests.support import STREAMED, stays_pending

from .trainer import BASE, BEGIN, DESTROY, INIT, UPDATE, Trainer, failed, succeeded


@pytest.fixture
def impatient(monkeypatch):
    """Shorten the wait for the other members after one has failed."""
    monkeypatch.setattr("fastlb.control.fanout._STRAGGLER_SECS", 0.05)


async def test_each_worker_gets_its_own_rank_offset(train, cluster):
    prefill, decode = await cluster.start("prefill", tp_size=4), await cluster.start("decode", tp_size=2)
    fleet, _ = await train([prefill], [decode], 1)
    assert sorted(rank for engine in fleet.engines for rank in engine.groups["g"][0]) == list(range(1, 8))
    assert all(engine.calls_to(INIT)[0].json["backend"] == "gloo" for engine in fleet.engines)


@pytest.mark.parametrize("world_size", [2, 4])
async def test_wrong_world_size_is_refused_before_anyone_can_hang(pair, world_size):
    assert failed(await Trainer(pair).init(world_size=world_size), "world_size", "3")
    assert not any(engine.calls_to(INIT) for engine in pair.engines)


@pytest.mark.parametrize("fields", [{"world_size": None}, {"rank_offset": "one"}, {"group_name": []}])
async def test_senseless_init_is_a_400(pair, fields):
    assert (await Trainer(pair).init(**fields)).status == 400


async def test_replicated_workers_are_refused_before_anyone_can_hang(deploy, cluster):
    pair = await deploy([await cluster.start("prefill", dp_size=2)])
    assert failed(await Trainer(pair).init(), pair.prefill.url)


async def test_init_with_a_dead_worker_is_refused_before_anyone_can_hang(pair):
    await pair.decode.kill()
    assert (await Trainer(pair).init()).status == 503
    assert not pair.prefill.calls_to(INIT)


async def test_init_that_one_worker_refuses_does_not_hang_on_the_others(pair, impatient):
    pair.decode.inject(Refuse(400, {"success": False, "message": "no such backend"}), INIT)
    assert failed(await Trainer(pair).init(), pair.decode.url, "no such backend")


async def test_collective_calls_ignore_the_concurrency_cap(train):
    fleet, trainer = await train(max_concurrent_requests=1, queue_size=0)
    assert succeeded(await trainer.batch("a"))
    assert await trainer.serving(f"{BASE}+a") == fleet.engines


async def test_update_and_destroy_go_to_exactly_the_members(train, cluster):
    fleet, trainer = await train()
    late = await cluster.start("decode")
    await fleet.add(late)
    assert succeeded(await trainer.batch("a"))
    assert succeeded(await trainer.call(DESTROY, group_name="g"))
    assert not any(engine.groups for engine in fleet.engines)
    assert not late.calls_to(UPDATE) and not late.calls_to(DESTROY)
    assert await trainer.serving(f"{BASE}+a") == fleet.engines


async def test_group_can_be_made_again_after_destroy(train):
    _, trainer = await train()
    await trainer.must(DESTROY, group_name="g")
    assert failed(await trainer.batch("a")) and failed(await trainer.call(DESTROY, group_name="g"))
    assert succeeded(await trainer.init()) and succeeded(await trainer.batch("a"))


async def test_update_of_an_unknown_group_holds_and_fences_nothing(train):
    fleet, trainer = await train()
    assert failed(await trainer.batch("a", group_name="other", flush_cache=False), "other")
    assert await trainer.serving(BASE) == fleet.engines


@pytest.mark.parametrize("fate", ["kill", "restart"])
async def test_update_with_a_dead_member_is_refused_before_anyone_can_hang(train, fate):
    fleet, trainer = await train()
    await getattr(fleet.decode, fate)()
    assert failed(await trainer.batch("a"), fleet.decode.url)
    assert not any(engine.calls_to(UPDATE) or engine.in_bracket for engine in fleet.engines)
    assert await trainer.serving(BASE)


async def test_group_with_a_dead_member_can_be_rebuilt(train):
    fleet, trainer = await train()
    await fleet.decode.restart()
    await trainer.call(DESTROY, group_name="g")
    assert succeeded(await trainer.init()) and succeeded(await trainer.batch("a"))
    assert await trainer.serving(f"{BASE}+a") == fleet.engines


async def test_member_that_dies_in_the_broadcast_does_not_hang_the_call(train, impatient):
    fleet, trainer = await train()
    fleet.decode.inject(Reset(), UPDATE, times=None)
    assert failed(await trainer.batch("a"), fleet.decode.url)


@pytest.mark.parametrize("explicit", [False, True])
async def test_begin_that_one_worker_refuses_leaves_no_bracket_open(train, explicit):
    fleet, trainer = await train()
    fleet.decode.inject(Refuse(400, {"success": False, "message": "not now"}), BEGIN)
    assert failed(await (trainer.call(BEGIN) if explicit else trainer.batch("a")), fleet.decode.url, "not now")
    assert not any(engine.in_bracket or engine.calls_to(UPDATE) for engine in fleet.engines)
    assert await trainer.serving(BASE) == fleet.engines


async def test_broadcast_is_not_started_for_a_trainer_that_left_during_the_drain(train):
    fleet, trainer = await train(1, 1)
    hold = fleet.decode.inject(Hold(after=3))
    await fleet.stream("/generate", STREAMED)
    update = trainer.batch("a")
    assert await stays_pending(update)
    update.cancel()
    await fleet.get("/health")
    hold.release()
    assert await trainer.serving(BASE)
    assert not fleet.decode.calls_to(UPDATE)


async def test_pipeline_stages_are_refused_before_their_ranks_can_collide(deploy, cluster):
    pair = await deploy(1, [await cluster.start("decode", extra_info={"pp_size": 2})])
    assert failed(await Trainer(pair).init(), pair.decode.url, "pipeline")


async def test_several_tokenizer_processes_are_not_taken_for_restarts(train):
    fleet, trainer = await train(engine={"extra_info": {"tokenizer_worker_num": 3}}, health_check_interval_secs=0.01)
    for syncs in range(1, 5):
        assert succeeded(await trainer.batch("a"))
        assert await trainer.serving(BASE + "+a" * syncs) == fleet.engines
    await fleet.decode.restart()
    assert fleet.decode not in await trainer.serving(BASE + "+a" * 4)
