"""Trainers update the engines themselves, and routers restart. The workers' labels keep the weights apart."""

import asyncio

import pytest

from tests.standin import FailInside, Hold, LateReply, Refuse
from tests.support import CHAT, error_message, is_whole, sampling, stays_pending, tell, until

from .trainer import BASE, BEGIN, DISK, END, UPDATE, Trainer, succeeded

AS_SLIME = {"disable_health_check": True, "disable_circuit_breaker": True, "policy": "round_robin"}
any_version = pytest.mark.parametrize("version", ["1.0.1", "0.5.23", "0.5.15"])
pairs_or_plain = pytest.mark.parametrize("counts", [(2, 2, 0), (0, 0, 2)], ids=["pairs", "plain"])


def update(engines, step, labelled=True):
    return tell(engines, DISK, model_path=f"/step{step}", weight_version=str(step) if labelled else None)


@pytest.fixture
def unaware(monkeypatch):
    """The router does not poll, so only the answers can tell it of an update."""
    monkeypatch.setattr("fastlb.fleet.monitor.POLL_SECS", 60)


@any_version
@pytest.mark.parametrize("labelled", [True, False], ids=["labelled", "by path"])
@pytest.mark.parametrize("first", ["prefill", "decode"])
async def test_requests_wait_while_no_pair_matches(deploy, brisk, first, labelled, version):
    pair = await deploy(engine={"version": version}, **AS_SLIME)
    await update([getattr(pair, first)], 1, labelled)
    await until(lambda: pair.is_out(pair.decode, "is like it"))
    held = pair.generate()
    assert await stays_pending(held) and (await pair.get("/readiness")).status == 200
    await update(pair.engines, 1, labelled)
    assert is_whole(await held, weights="/step1")
    assert len(pair.decode.generations) == 1


async def test_wait_for_a_matching_pair_ends_with_the_reason(deploy, brisk):
    pair = await deploy(hold_timeout_secs=0.1)
    await update([pair.prefill], 1)
    await until(lambda: pair.is_out(pair.decode, "is like it"))
    assert "weight_version 1" in error_message(await pair.generate())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("late", [False, True], ids=["prefill answers", "prefill is late"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_answer_of_a_pair_that_differs_is_never_whole(deploy, unaware, role, late, stream):
    fleet = await deploy(2, 2, engine={"token_delay": 0.002}, **AS_SLIME)
    await update([getattr(fleet, role)], 1)
    fleet.prefill.inject(LateReply(), times=int(late))
    reply = await fleet.generate(stream=stream)
    if stream and late and role == "prefill":  # The client had output before prefill's label could be known.
        assert not reply.complete and "weights changed" in reply.events[-1]["error"]["message"]
    else:
        assert is_whole(reply)
    assert getattr(fleet, role) not in await Trainer(fleet).serving(BASE)


async def test_labels_of_a_chat_are_compared_too(deploy, unaware, reference):
    fleet = await deploy(2, 2, **AS_SLIME)
    await update([fleet.prefill], 1)
    replies = [await each.post("/v1/chat/completions", CHAT) for each in (fleet, reference)]
    assert replies[0].json["choices"] == replies[1].json["choices"]


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_streamed_chat_that_waited_while_one_side_was_updated_is_sent_again(deploy, brisk, reference, role):
    fleet, chat = await deploy(2, 2, **AS_SLIME), CHAT | {"stream": True}
    hold = fleet.prefill.inject(Hold())
    answer = fleet.post("/v1/chat/completions", chat)
    await hold.hit.wait()
    updated = getattr(fleet, role)
    await tell([updated], "/pause_generation", mode="retract")
    await update([updated], 1)
    await tell([updated], "/continue_generation")
    await until(lambda: fleet.is_out(updated, "is like it"))
    hold.release()
    replies = await answer, await reference.post("/v1/chat/completions", chat)
    deltas = ([event["choices"][0]["delta"] for event in each.events[:-1]] for each in replies)
    ours, theirs = ("".join(delta.get("content") or "" for delta in each) for each in deltas)
    assert ours == theirs and sum(len(each.generations) for each in fleet.decodes) == 2


@pytest.mark.parametrize("stream", [False, True])
async def test_sample_that_is_sent_again_does_not_follow_an_update_away_from_its_sibling(deploy, stream):
    fleet = await deploy(1, 1, retry_initial_backoff_ms=600, **AS_SLIME)
    fleet.decode.inject(Refuse(503))
    answer = fleet.generate(stream=stream, **sampling(n=2))
    await until(lambda: sum(call.answered for call in fleet.decode.generations) == 2)
    hold = fleet.prefill.inject(Hold())
    await hold.hit.wait()
    await tell(fleet.engines, "/pause_generation", mode="retract")
    await update(fleet.engines, 1)
    await tell(fleet.engines, "/continue_generation")
    hold.release()
    body = (await answer).body
    assert b"the weights that began this answer" in body and b"/step1" not in body


async def test_answer_does_not_wait_for_a_prefill_that_never_replies(pair):
    pair.prefill.inject(LateReply())
    assert is_whole(await pair.generate())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("knows", [False, True], ids=["unaware", "aware"])
async def test_request_that_ran_across_a_pause_and_an_update_stands(deploy, request, stream, knows):
    request.getfixturevalue("brisk" if knows else "unaware")
    pair = await deploy(**AS_SLIME)
    hold = pair.decode.inject(Hold(after=3))
    answer = pair.generate(stream=stream)
    await hold.hit.wait()
    await tell(pair.engines, "/pause_generation", mode="retract")
    await update(pair.engines, 1)
    await asyncio.sleep(0.2 * knows)
    hold.release()
    await tell(pair.engines, "/continue_generation")
    reply = await answer
    assert reply.complete and (reply.events[-2] if stream else reply.json)["meta_info"]["weight_version"] == "1"
    assert len(pair.decode.generations) == 1


@any_version
@pairs_or_plain
@pytest.mark.parametrize("way", ["restarts", "joins"])
@pytest.mark.parametrize("through", ["directly", "through the router"])
async def test_worker_with_its_launch_weights_serves_nothing_until_it_is_updated(
    deploy, cluster, brisk, counts, way, through, version
):
    fleet = await deploy(*counts, engine={"version": version}, **AS_SLIME)
    trainer, late = Trainer(fleet), fleet.engines[-1]
    await update(fleet.engines, 1)
    await trainer.serving("/step1")
    if way == "restarts":
        await late.restart()
    else:
        await fleet.add(late := await cluster.start(late.role, version=version))
    assert late not in await trainer.serving("/step1")
    await until(lambda: fleet.is_out(late, "launch weights"))
    if through == "directly":
        await update([late], 1)
    else:
        await trainer.to_one(late, DISK, model_path="/step1", weight_version="1")
    await fleet.health_becomes(late, True)
    assert late in await trainer.serving("/step1")


async def test_restart_to_a_launch_label_other_than_default_is_fenced_too(deploy, brisk):
    fleet = await deploy(0, 0, 2, engine={"label": "0"}, **AS_SLIME)
    await update(fleet.engines, 1)
    await Trainer(fleet).serving("/step1")
    await fleet.plain.restart()
    assert await Trainer(fleet).serving("/step1") == fleet.plains[1:]


async def test_requests_wait_for_the_only_worker_to_get_its_update(deploy, brisk):
    router = await deploy(0, 0, 1, **AS_SLIME)
    await update(router.engines, 1)
    await Trainer(router).serving("/step1")
    await router.plain.restart()
    held = router.generate()
    assert await stays_pending(held)
    await update(router.engines, 2)
    assert is_whole(await held, weights="/step2")


@pytest.mark.parametrize("launch", [{"label": "v9"}, {"model": "/other", "served_name": BASE}], ids=["label", "path"])
@pytest.mark.parametrize("updated", [False, True])
async def test_worker_with_its_own_label_or_checkpoint_is_a_new_cohort(deploy, cluster, launch, updated):
    fleet = await deploy(0, 0, 1)
    if updated:
        await Trainer(fleet).from_disk(weight_version="v1")
    await fleet.add(new := await cluster.start(**launch))
    assert [each["is_healthy"] for each in (await fleet.workers()).values()] == [True, True]
    again = await deploy(0, 0, [fleet.plain, new])
    assert await again.healthy() == again.engines


@any_version
@pytest.mark.parametrize("labelled", [True, False], ids=["labelled", "unlabelled"])
@pytest.mark.parametrize("why", ["missed the first", "missed a later one", "restarted", "missed a batch"])
async def test_restart_of_the_router_lifts_no_fence(train, deploy, why, labelled, version):
    fleet, trainer = await train(0, 0, 2, engine={"version": version})
    label = (lambda step: {"weight_version": f"v{step}"}) if labelled else lambda step: {}
    if why != "missed the first":
        await trainer.batch("a", **label(1))
    if why == "restarted":
        await fleet.plain.restart()
    else:
        fleet.plain.inject(FailInside(400), UPDATE)
        if why == "missed a batch":
            await trainer.batch("b", flush_cache=False, **label(2))
        await trainer.batch("c", **label(2))
    again = await deploy(0, 0, fleet.plains, policy="round_robin")
    assert await Trainer(again).serving(fleet.plains[1].weights) == fleet.plains[1:]
    assert await Trainer(again).is_fenced(fleet.plain)
    assert succeeded(await Trainer(again).from_disk())
    assert await Trainer(again).serving("/new") == fleet.plains


async def test_router_that_dies_in_the_middle_of_a_sync_leaves_the_workers_fenced(train, deploy):
    fleet, trainer = await train(1, 1)
    await trainer.batch("a", flush_cache=False, weight_version="v1")
    again = await deploy(fleet.prefills, fleet.decodes)
    assert "weight update" in error_message(await again.generate())
    for engine in fleet.engines:
        await Trainer(again).to_one(engine, "/readmit")
    assert is_whole(await again.generate(), weights=f"{BASE}+a")


async def test_new_router_holds_requests_for_a_paused_fleet(train, deploy, brisk):
    fleet, trainer = await train(1, 1)
    await trainer.must("/pause_generation")
    again = await deploy(fleet.prefills, fleet.decodes)
    held = again.generate()
    assert await stays_pending(held) and not fleet.decode.generations
    await Trainer(again).must("/continue_generation")
    assert is_whole(await held)


@pytest.mark.parametrize("bracket", [False, True])
async def test_workers_end_with_the_trainers_label_and_keep_it_through_an_update_with_none(train, bracket):
    fleet, trainer = await train(1, 1)
    for label in ({"weight_version": "v1"}, {}):
        if bracket:
            await trainer.must(BEGIN)
        await trainer.batch("a", flush_cache=False, **label)
        await trainer.batch("b", **label)
        if bracket:
            await trainer.must(END)
        assert {engine.weight_version for engine in fleet.engines} == {"v1"}


async def test_label_that_is_set_inside_a_bracket_is_given_at_its_end(train):
    fleet, trainer = await train(1, 1)
    await trainer.must(BEGIN)
    await trainer.batch("a")
    await trainer.must("/update_weight_version", new_version="v7", abort_all_requests=False)
    await trainer.must(END)
    assert (await fleet.generate()).json["meta_info"]["weight_version"] == "v7"


async def test_a_new_label_lifts_no_fence(train):
    fleet, trainer = await train()
    fleet.decode.inject(FailInside(400), DISK)
    await trainer.from_disk()
    await trainer.must("/update_weight_version", new_version="v7")
    assert fleet.decode.weight_version != "v7" and fleet.decode not in await trainer.serving("/new")


@any_version
@pytest.mark.parametrize("outage", [False, True], ids=["at once", "after 503s"])
async def test_restart_behind_a_proxy_is_seen(deploy, brisk, version, outage):
    """The proxy keeps the router's connections open, and the trainer has fixed the seed."""
    fleet = await deploy(0, 0, 2, engine={"version": version}, **AS_SLIME)
    engine = fleet.plain
    await Trainer(fleet).from_disk()
    if outage:
        engine.inject(Refuse(503), "*", times=None)
        await fleet.health_becomes(engine, False)
        engine.heal()
    engine.weights, engine.model_path, engine.weight_version = BASE, BASE, "default"
    engine.start_time += 60
    await Trainer(fleet).serving("/new")  # The label in its answer gives it away even before the next poll.
    await until(lambda: fleet.is_out(engine, "launch weights"))


@pytest.mark.parametrize("way", ["a twin is dead", "before the next poll", "a node restarts"])
async def test_launch_weights_never_serve_once_the_others_have_moved_on(deploy, cluster, unaware, way):
    fleet = await deploy(0, 0, 3, **AS_SLIME)
    dead = fleet.plains[: {"a twin is dead": 1, "before the next poll": 0, "a node restarts": 2}[way]]
    for engine in dead:
        await engine.kill()
        await fleet.health_becomes(engine, False)
    await update(fleet.plains[len(dead) :], 1)
    late = dead if way == "a node restarts" else [await cluster.start()]
    for engine in late:
        await (engine.start() if engine in dead else fleet.add(engine))
    for engine in late:
        await until(lambda engine=engine: Trainer(fleet).is_fenced(engine))
    assert all([is_whole(await fleet.generate(), weights="/step1") for _ in range(6)])


async def test_one_label_is_refused_for_workers_that_differ(deploy, brisk):
    pair = await deploy()
    await update([pair.prefill], 1)
    await until(lambda: pair.is_out(pair.decode, "is like it"))
    reply = await Trainer(pair).call("/update_weight_version", new_version="2")
    assert reply.status == 409 and "different weights" in error_message(reply)


async def test_new_router_sees_a_path_that_has_moved_under_an_old_label(deploy, brisk):
    pair = await deploy()
    await update(pair.engines, 1)
    await update([pair.prefill], 2, labelled=False)
    later = await deploy(pair.prefills, pair.decodes, hold_timeout_secs=0.1)
    assert (await later.generate()).status == 503


async def test_death_does_not_pair_two_checkpoints(deploy, cluster, brisk):
    pair = await deploy(hold_timeout_secs=0.1)
    await pair.add(other := await cluster.start("decode", model="/other", served_name=BASE))
    await pair.decode.kill()
    await pair.health_becomes(pair.decode, False)
    assert (await pair.generate()).status == 503 and not other.generations


async def test_updating_workers_one_by_one_keeps_their_paused_streams(deploy):
    fleet = await deploy(0, 0, 2, policy="round_robin", engine={"version": "0.5.20"})
    trainer, route = Trainer(fleet), "/update_weights_from_tensor"
    holds = [engine.inject(Hold(after=3)) for engine in fleet.plains]
    answers = [fleet.generate(stream=True) for _ in holds]
    for hold in holds:
        await hold.hit.wait()
    await trainer.must("/pause_generation", mode="retract")
    asyncio.get_running_loop().call_later(0.1, fleet.plains[1].inject(Hold(), route).release)
    calls = [trainer.to_one(each, route, serialized_named_tensors=["a"], weight_version="1") for each in fleet.plains]
    assert [reply.status for reply in await asyncio.gather(*calls)] == [200, 200]
    for hold in holds:
        hold.release()
    await trainer.must("/continue_generation")
    assert all(reply.complete for reply in await asyncio.gather(*answers))


async def test_fence_ends_what_a_busy_worker_runs(deploy, brisk):
    fleet = await deploy(0, 0, 2, policy="round_robin")
    hold = fleet.plain.inject(Hold(after=3))
    answer = fleet.generate(stream=True)
    await hold.hit.wait()
    fleet.plain.weight_version = "fastlb-partial"
    while not answer.done():
        await asyncio.gather(*(fleet.generate() for _ in range(8)))
    assert not (await answer).complete


async def test_prefill_with_several_tokenizers_may_answer_late(deploy, cluster, brisk):
    prefill = await cluster.start("prefill", extra_info={"tokenizer_worker_num": 2})
    pair = await deploy([prefill], 1)
    prefill.inject(LateReply(), times=None)
    assert is_whole(await pair.generate()) and len(pair.decode.generations) == 1


async def test_answer_of_a_prefill_with_several_tokenizers_may_span_an_update(deploy, cluster, brisk):
    pair = await deploy([await cluster.start("prefill", extra_info={"tokenizer_worker_num": 2})], 1)
    hold = pair.decode.inject(Hold(after=3))
    answer = pair.generate()
    await hold.hit.wait()
    await tell(pair.engines, "/pause_generation", mode="retract")
    await update(pair.engines, 1)
    await asyncio.sleep(0.2)
    hold.release()
    await tell(pair.engines, "/continue_generation")
    assert ((await answer).status, len(pair.decode.generations)) == (200, 1)


async def test_engine_that_cannot_show_its_updates_is_named_in_the_log(deploy, caplog):
    await deploy(engine={"version": "0.5.16", "extra_info": {"tokenizer_worker_num": 2}})
    assert "its direct weight updates cannot be seen" in caplog.text


async def test_direct_abort_that_reaches_prefill_late_is_not_retried(deploy):
    pair = await deploy()
    hold = pair.decode.inject(Hold())
    answer = pair.generate()
    await hold.hit.wait()
    await tell(pair.decodes, "/abort_request", abort_all=True)
    await asyncio.sleep(0.15)
    await tell(pair.prefills, "/abort_request", abort_all=True)
    assert (await answer).json["meta_info"]["finish_reason"]["type"] == "abort"
    assert len(pair.decode.generations) == 1
