"""Weight updates reach the whole fleet, and no answer mixes two versions."""

import asyncio
import itertools

import pytest

from tests.standin import FailInside, Hold, Refuse
from tests.support import STREAMED, error_message, is_whole, sampling, stays_pending, tell, until

from .trainer import BASE, BEGIN, DISK, END, UPDATE, Trainer, failed, succeeded


def sync_calls(engine):
    return [call.path for call in engine.calls if call.path in (BEGIN, UPDATE, END)]


async def test_bracket_is_added_around_a_sync_of_several_batches(train):
    fleet, trainer = await train()
    await trainer.serving(BASE)
    for sync in range(1, 3):
        assert succeeded(await trainer.batch("a", flush_cache=False, weight_version="v"))
        assert succeeded(await trainer.batch("b", flush_cache=True, weight_version="v"))
        assert await trainer.serving(BASE + "+a+b" * sync) == fleet.engines
    assert all(sync_calls(engine) == [BEGIN, UPDATE, UPDATE, END] * 2 for engine in fleet.engines)


async def test_engine_without_brackets_needs_none(train):
    fleet, trainer = await train(engine={"version": "0.5.20"})
    assert succeeded(await trainer.batch("a"))
    assert await trainer.serving(f"{BASE}+a") == fleet.engines


async def test_requests_are_held_until_the_batch_that_flushes(train):
    fleet, trainer = await train()
    await trainer.batch("a", flush_cache=False)
    held = fleet.generate()
    assert await stays_pending(held)
    await trainer.batch("b")
    assert is_whole(await held, weights=f"{BASE}+a+b")


async def test_clients_own_bracket_lasts_until_its_end_call(train):
    fleet, trainer = await train()
    await trainer.must(BEGIN)
    await trainer.batch("a", flush_cache=True)
    held = fleet.generate()
    assert await stays_pending(held)
    await trainer.batch("b", flush_cache=True)
    await trainer.must(END)
    assert is_whole(await held, weights=f"{BASE}+a+b")
    assert all(sync_calls(engine) == [BEGIN, UPDATE, UPDATE, END] for engine in fleet.engines)


async def test_second_begin_and_stray_end_are_refused_and_harm_nothing(train):
    fleet, trainer = await train()
    assert failed(await trainer.call(END))
    await trainer.must(BEGIN)
    assert failed(await trainer.call(BEGIN))
    await trainer.batch("a")
    held = fleet.generate()
    assert await stays_pending(held)
    await trainer.must(END)
    assert is_whole(await held, weights=f"{BASE}+a")


@pytest.mark.parametrize("counts", [(2, 2, 0), (0, 0, 2)], ids=["pairs", "plain"])
async def test_requests_during_syncs_get_one_version_or_another_never_a_mix(train, counts):
    fleet, trainer = await train(*counts, engine={"token_delay": 0.001})
    versions, answered = [BASE + "+a+b" * syncs for syncs in range(6)], []

    async def sample(user):
        for turn in itertools.count():
            prompt = f"{user} {turn % 3}"
            reply = await fleet.generate(text=prompt, stream=turn % 2 == 0)
            answered.append([weights for weights in versions if is_whole(reply, prompt, weights)])

    samplers = [asyncio.create_task(sample(user)) for user in range(8)]
    for weights in versions[1:]:
        assert succeeded(await trainer.batch("a", flush_cache=False))
        assert succeeded(await trainer.batch("b"))
        await until(lambda weights=weights: [weights] in answered)
    for sampler in samplers:
        assert sampler.cancel()
    assert all(answered)


@pytest.mark.parametrize("route", ["disk", "distributed"])
async def test_running_requests_are_drained_before_any_worker_is_updated(train, route):
    fleet, trainer = await train(1, 1)
    hold = fleet.decode.inject(Hold(after=3))
    running = await fleet.stream("/generate", STREAMED)
    update = trainer.from_disk() if route == "disk" else trainer.batch("a")
    assert await stays_pending(update)
    held = fleet.generate()
    assert await stays_pending(held)
    assert fleet.prefill.weights == BASE
    hold.release()
    assert is_whole(await running.read()) and succeeded(await update)
    assert is_whole(await held, weights=fleet.decode.weights) and fleet.decode.weights != BASE


@pytest.mark.parametrize("route", ["disk", "distributed"])
@pytest.mark.parametrize(("leg", "after"), [("prefill", 0), ("decode", 3)])
async def test_running_requests_are_aborted_if_the_call_asks(train, route, leg, after):
    fleet, trainer = await train(1, 1)
    hold = getattr(fleet, leg).inject(Hold(after))
    running = fleet.generate()
    await hold.hit.wait()
    update = trainer.from_disk if route == "disk" else trainer.batch
    assert succeeded(await update("/a", abort_all_requests=True))
    assert "abort" in (await running).text.lower()
    assert len(fleet.decode.generations) == 1


async def test_request_that_backs_off_across_an_update_waits_for_it(train):
    fleet, trainer = await train(1, 1, retry_initial_backoff_ms=300, retry_jitter_factor=0, prometheus_port=0)
    refusal = fleet.decode.inject(Refuse(503))
    answer = fleet.generate()
    await refusal.hit.wait()
    await trainer.batch("a", flush_cache=False)
    await until(lambda: fleet.metric("fastlb_requests_held"))
    await trainer.batch("b")
    assert is_whole(await answer, weights=f"{BASE}+a+b")


async def test_update_is_never_sent_twice(train):
    fleet, trainer = await train()
    hold = fleet.decode.inject(Hold(), DISK)
    update = trainer.from_disk()
    await hold.hit.wait()
    fleet.decode.calls_to(DISK)[0].connection.reset()
    assert failed(await update, fleet.decode.url)
    assert len(fleet.decode.calls_to(DISK)) == 1


async def test_trainer_that_dies_half_way_leaves_503s_until_a_sync_completes(train):
    fleet, trainer = await train(hold_timeout_secs=0.6)
    await trainer.batch("a", flush_cache=False)
    for _ in range(2):
        reply = await fleet.generate()
        assert reply.status == 503 and "weight" in error_message(reply)
    assert succeeded(await trainer.batch("a", flush_cache=False)) and succeeded(await trainer.batch("b"))
    assert await trainer.serving(f"{BASE}+a+a+b") == fleet.engines


async def test_disk_update_recovers_from_a_dead_trainer(train):
    fleet, trainer = await train(hold_timeout_secs=0.2)
    await trainer.batch("a", flush_cache=False)
    assert (await fleet.generate()).status == 503
    assert succeeded(await trainer.from_disk())
    assert await trainer.serving("/new") == fleet.engines


async def test_trainer_that_dies_before_its_first_batch_changes_nothing(train):
    fleet, trainer = await train(hold_timeout_secs=0.2)
    await trainer.must(BEGIN)

    async def served():
        return is_whole(await fleet.generate())

    await until(served)
    assert succeeded(await trainer.batch("a"))


async def test_update_is_finished_even_if_its_caller_leaves(train):
    fleet, trainer = await train()
    hold = fleet.decode.inject(Hold(), DISK)
    update = trainer.from_disk()
    await hold.hit.wait()
    update.cancel()
    await fleet.get("/health")
    hold.release()
    assert await trainer.serving("/new") == fleet.engines


async def test_concurrent_updates_reach_every_worker_in_one_order(train):
    fleet, trainer = await train()
    hold = fleet.decode.inject(Hold(), DISK)
    first = trainer.from_disk("/one")
    await hold.hit.wait()
    second = trainer.from_disk("/two")
    assert await stays_pending(second)
    assert fleet.prefill.weights == "/one"
    hold.release()
    assert succeeded(await first) and succeeded(await second)
    assert await trainer.serving("/two") == fleet.engines


async def test_disk_update_sums_the_paused_requests(pair):
    for engine, count in zip(pair.engines, (2, 3), strict=True):
        engine.inject(Refuse(200, {"success": True, "message": "ok", "num_paused_requests": count}), DISK)
    assert (await Trainer(pair).from_disk()).json["num_paused_requests"] == 5


async def test_disk_update_without_a_flush_is_served_at_once(train):
    """As on one server, the caller has chosen to keep the cache, so only new prompts show the new weights alone."""
    fleet, trainer = await train()
    await trainer.serving(BASE)
    assert succeeded(await trainer.from_disk(flush_cache=False))
    assert all(engine.cache for engine in fleet.prefills)
    assert is_whole(await fleet.generate(text="new"), "new", "/new")


async def test_failed_batch_in_the_middle_is_never_served(train):
    fleet, trainer = await train(hold_timeout_secs=0.2)
    await trainer.batch("a", flush_cache=False)
    for engine in fleet.engines:
        engine.inject(FailInside(400, "bad shape"), UPDATE)
    assert failed(await trainer.batch("b"), "bad shape")
    assert (await fleet.generate()).status == 503


async def test_probes_missed_during_an_update_eject_nobody(train):
    checks = {"health_check_interval_secs": 0.01, "health_check_timeout_secs": 0.1, "health_failure_threshold": 2}
    fleet, trainer = await train(1, 1, health_success_threshold=99, **checks)
    hold = fleet.decode.inject(Hold(), DISK)
    update = trainer.from_disk()
    await asyncio.sleep(0.4)
    hold.release()
    assert succeeded(await update)
    assert (await fleet.worker(fleet.decode))["is_healthy"]


async def test_update_weight_version_reaches_the_fleet(train):
    fleet, trainer = await train()
    assert (await trainer.must("/update_weight_version", new_version="v7")).json["new_version"] == "v7"
    assert {engine.weight_version for engine in fleet.engines} == {"v7"}


@pytest.mark.parametrize("is_direct", [False, True], ids=["through the router", "directly"])
async def test_samples_of_one_request_share_one_version(train, is_direct):
    fleet, trainer = await train(1, 1, retry_initial_backoff_ms=600)
    fleet.decode.inject(Refuse(503))
    answer = fleet.generate(**sampling(n=2))
    await until(lambda: sum(call.answered for call in fleet.decode.generations) >= 2)  # one done, one backing off
    if is_direct:
        await tell(fleet.engines, "/update_weights_from_disk", model_path="/new", weight_version="2")
        await fleet.generate()  # Its label tells the router of the update.
        assert "the weights that began this answer" in error_message(await answer)
    else:
        await trainer.batch("a")
        assert [sample["meta_info"]["weight_version"] for sample in (await answer).json] == ["default"] * 2


async def test_disk_update_inside_the_clients_own_bracket(train):
    fleet, trainer = await train()
    await trainer.must(BEGIN)
    assert succeeded(await trainer.from_disk()) and succeeded(await trainer.call(END))
    assert await trainer.serving("/new") == fleet.engines


async def test_update_that_meets_a_bug_in_the_router_still_opens_the_gate(train, monkeypatch, caplog):
    fleet, trainer = await train()
    monkeypatch.setattr("fastlb.fleet.ledger.Ledger.unproven", lambda ledger: {}["a worker that was removed"])
    assert (await trainer.from_disk()).status == 500
    caplog.clear()
    assert is_whole(await fleet.generate(), weights="/new")
