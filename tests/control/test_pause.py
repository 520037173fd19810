"""Pause and memory release across the fleet."""

import asyncio

import pytest

from tests.standin import FailInside, Hold, Refuse, Stall
from tests.support import GENERATE, STREAMED, is_whole, stays_pending, until

from .trainer import BASE, DISK, failed, succeeded

PAUSE, CONTINUE = "/pause_generation", "/continue_generation"
RELEASE, RESUME = "/release_memory_occupation", "/resume_memory_occupation"


@pytest.mark.parametrize(("stop", "go"), [(PAUSE, CONTINUE), (RELEASE, RESUME)])
async def test_requests_are_held_in_the_router_in_between(train, reference, stop, go):
    fleet, trainer = await train()
    assert (await trainer.must(stop)).json == (await reference.post(stop, {})).json
    assert all(engine.calls_to(stop) for engine in fleet.engines)
    held = fleet.generate()
    assert await stays_pending(held)
    assert not any(engine.generations for engine in fleet.engines)
    await trainer.must(go)
    assert is_whole(await held)


@pytest.mark.parametrize("path", [PAUSE, CONTINUE])
async def test_old_clients_may_send_no_body(pair, path):
    assert (await pair.post(path)).status == 200


@pytest.mark.parametrize("stop", [PAUSE, RELEASE])
async def test_call_that_every_worker_refused_holds_nothing(train, stop):
    fleet, trainer = await train()
    for engine in fleet.engines:
        engine.inject(Refuse(403), stop)
    assert (await trainer.call(stop)).status == 403
    assert await trainer.serving(BASE)


async def test_more_held_requests_than_one_turn_of_the_loop_sends_are_all_answered(deploy):
    fleet = await deploy(0, 0, 1)
    await fleet.post("/pause_generation", {})
    held = asyncio.gather(*(fleet.generate(text=str(number)) for number in range(300)))

    async def all_are_held():
        return (await fleet.get("/get_load")).json["load"] == 300

    await until(all_are_held)
    await fleet.post("/continue_generation", {})
    assert all(is_whole(reply, str(number)) for number, reply in enumerate(await held))


async def test_held_request_times_out_with_a_503(train):
    fleet, trainer = await train(hold_timeout_secs=0.1)
    await trainer.must(PAUSE)
    reply = await fleet.generate()
    assert reply.status == 503 and "pause" in reply.text


async def test_client_that_leaves_while_held_is_forgotten(train):
    fleet, trainer = await train(1, 1)
    await trainer.must(PAUSE)
    held = fleet.generate(text="leaves")
    assert await stays_pending(held)
    held.cancel()
    await fleet.get("/health")
    await trainer.must(CONTINUE)
    assert is_whole(await fleet.generate())
    assert len(fleet.decode.generations) == 1


@pytest.mark.parametrize(("leg", "after"), [("prefill", 0), ("decode", 3)])
async def test_pause_aborts_running_requests_by_default_and_none_is_retried(train, leg, after):
    fleet, trainer = await train(1, 1)
    hold = getattr(fleet, leg).inject(Hold(after))
    running = fleet.generate()
    await hold.hit.wait()
    await trainer.must(PAUSE)
    assert "abort" in (await running).text.lower()


@pytest.mark.parametrize("mode", ["in_place", "retract"])
async def test_other_pause_modes_let_a_stream_go_on_afterwards(train, mode):
    fleet, trainer = await train(1, 1)
    hold = fleet.decode.inject(Hold(after=3))
    running = await fleet.stream("/generate", STREAMED)
    await trainer.must(PAUSE, mode=mode)
    hold.release()
    await trainer.must(CONTINUE)
    assert is_whole(await running.read())


async def test_paused_fleet_is_updated_without_a_drain_and_stays_paused(train):
    fleet, trainer = await train(1, 1)
    hold = fleet.decode.inject(Hold(after=3))
    await fleet.stream("/generate", STREAMED)
    await trainer.must(PAUSE, mode="retract")
    assert succeeded(await trainer.batch("a"))
    held = fleet.generate()
    assert await stays_pending(held)
    hold.release()
    await trainer.must(CONTINUE)
    assert is_whole(await held, weights=f"{BASE}+a")


async def test_continue_does_not_open_a_half_updated_fleet(train):
    fleet, trainer = await train()
    await trainer.must(PAUSE)
    await trainer.batch("a", flush_cache=False)
    await trainer.must(CONTINUE)
    held = fleet.generate()
    assert await stays_pending(held)
    await trainer.batch("b")
    assert is_whole(await held, weights=f"{BASE}+a+b")


async def test_probes_missed_during_a_pause_eject_nobody(train):
    checks = {"health_check_interval_secs": 0.01, "health_check_timeout_secs": 0.1, "health_failure_threshold": 2}
    fleet, trainer = await train(1, 1, health_success_threshold=99, **checks)
    await trainer.must(PAUSE)
    await asyncio.sleep(0.4)
    assert (await fleet.get("/health")).status == 200
    await trainer.must(CONTINUE)
    assert all(worker["is_healthy"] for worker in (await fleet.workers()).values())


async def test_fleet_goes_on_when_a_worker_died_during_the_pause(train):
    fleet, trainer = await train()
    await trainer.must(PAUSE)
    await fleet.decode.kill()
    await trainer.call(CONTINUE)
    assert await trainer.serving(BASE)


async def test_memory_is_released_only_once_the_fleet_is_idle(train):
    fleet, trainer = await train(1, 1)
    hold = fleet.decode.inject(Hold(after=3))
    running = await fleet.stream("/generate", STREAMED)
    release = trainer.call(RELEASE)
    assert await stays_pending(release)
    hold.release()
    assert is_whole(await running.read()) and (await release).status == 200


async def test_requests_wait_until_every_released_part_is_back(train):
    fleet, trainer = await train()
    await trainer.must(RELEASE)
    await trainer.must(RESUME, tags=["weights"])
    held = fleet.generate()
    assert await stays_pending(held)
    await trainer.batch("a")
    await trainer.must(RESUME, tags=["kv_cache", "cuda_graph"])
    assert is_whole(await held, weights=f"{BASE}+a")


async def test_worker_that_failed_to_resume_gets_no_traffic(train):
    fleet, trainer = await train()
    await trainer.must(RELEASE)
    fleet.decode.inject(Refuse(400, {"error": {"message": "out of memory"}}), RESUME)
    assert fleet.decode.url in (await trainer.call(RESUME)).text
    assert fleet.decode not in await trainer.serving(BASE)
    assert await fleet.is_out(fleet.decode, "out of memory")
    await trainer.must(RESUME)
    assert await trainer.serving(BASE) == fleet.engines


async def test_worker_removed_during_a_pause_still_finishes_its_stream(train):
    fleet, trainer = await train(1, 1)
    hold = fleet.decode.inject(Hold(after=3))
    running = await fleet.stream("/generate", STREAMED)
    await trainer.must(PAUSE, mode="in_place")
    hold.release()
    await fleet.remove(fleet.decode)
    await trainer.must(CONTINUE)
    assert is_whole(await running.read())


async def test_pause_ends_the_requests_that_a_release_waits_for(train):
    fleet, trainer = await train(1, 1)
    fleet.decode.inject(Hold(after=3))
    await fleet.stream("/generate", STREAMED)
    release = trainer.call(RELEASE)
    assert await stays_pending(release)
    await trainer.must(PAUSE)
    assert (await release).status == 200


async def test_paused_stream_cannot_go_on_with_half_updated_weights(train):
    fleet, trainer = await train(1, 1)
    hold = fleet.decode.inject(Hold(after=3))
    await fleet.stream("/generate", STREAMED)
    await trainer.must(PAUSE, mode="retract")
    hold.release()
    await trainer.batch("a", flush_cache=False)
    assert (await trainer.call(CONTINUE)).status == 409
    await trainer.batch("b")
    await trainer.must(CONTINUE)


async def test_held_session_does_not_go_to_its_worker_once_that_is_removed(train):
    fleet, trainer = await train(0, 0, 2)
    await fleet.post("/open_session", {"session_id": "mine"})
    (home,) = (engine for engine in fleet.plains if engine.sessions)
    await trainer.must(PAUSE)
    held = fleet.generate(session_params={"id": "mine"})
    assert await stays_pending(held)
    await fleet.remove(home)
    await trainer.must(CONTINUE)
    assert (await held).status == 400 and not home.generations


@pytest.mark.parametrize("fault", [lambda: Refuse(500), Stall], ids=["refuses", "hangs"])
@pytest.mark.parametrize(("stop", "go"), [(PAUSE, CONTINUE), (RELEASE, RESUME)])
@pytest.mark.parametrize("which", ["stop", "go"])
async def test_worker_that_fails_one_of_these_calls_is_out_and_the_rest_go_on(
    train, monkeypatch, fault, stop, go, which
):
    monkeypatch.setattr("fastlb.control.suspension.LAGGARD_SECS", 0.2)
    fleet, trainer = await train()
    fleet.decode.inject(fault(), stop if which == "stop" else go)
    assert ((await trainer.call(stop)).status == 200) is (which == "go")
    held = fleet.generate()
    if which == "stop":
        assert await fleet.is_out(fleet.decode, stop)
        fleet.decode.inject(fault(), go)
    assert fleet.decode.url in (await trainer.call(go)).text
    assert is_whole(await held)
    assert fleet.decode not in await trainer.serving(BASE)
    await trainer.must(go)
    assert fleet.decode in await trainer.serving(BASE)


@pytest.mark.parametrize("why", ["abandoned", "refused by decode"])
async def test_paused_stream_ends_when_its_worker_is_fenced(train, why):
    fleet, trainer = await train(1, 1)
    hold = fleet.decode.inject(Hold(after=3))
    running = await fleet.stream("/generate", STREAMED)
    await trainer.must(PAUSE, mode="retract")
    hold.release()
    if why == "abandoned":
        await trainer.batch("a", flush_cache=False)
        await trainer.init(group_name="other")
    else:
        fleet.decode.inject(FailInside(400), DISK)
        await trainer.from_disk()
    await trainer.must(CONTINUE)
    await running.read()
    assert not running.complete and "fenced" in running.events[-1]["error"]["message"]


async def test_paused_stream_goes_on_after_an_update_in_the_trainers_own_bracket(train):
    fleet, trainer = await train(1, 1)
    hold = fleet.decode.inject(Hold(after=3))
    running = await fleet.stream("/generate", STREAMED)
    await trainer.must(PAUSE, mode="retract")
    hold.release()
    await trainer.must("/begin_weight_update")
    await trainer.batch("a", weight_version="v1")
    await trainer.must("/end_weight_update")
    await trainer.must(CONTINUE)
    assert (await running.read()).complete and running.events[-2]["meta_info"]["weight_version"] == "v1"


async def test_one_worker_serves_again_only_when_all_its_memory_is_back(train):
    fleet, trainer = await train(1, 2)
    stall = fleet.decode.inject(Stall(), RELEASE)
    release = asyncio.create_task(trainer.to_one(fleet.decode, RELEASE))
    await stall.hit.wait()
    assert fleet.decode not in await trainer.serving(BASE)
    stall.release()
    await release
    await trainer.to_one(fleet.decode, RESUME, tags=["weights"])
    assert fleet.decode not in await trainer.serving(BASE)
    await trainer.to_one(fleet.decode, RESUME, tags=["kv_cache", "cuda_graph"])
    assert fleet.decode in await trainer.serving(BASE)


async def test_memory_is_not_released_under_a_request_whose_client_has_just_left(train):
    fleet, trainer = await train(1, 1, engine={"version": "0.5.23", "notice_secs": 4})
    hold = fleet.decode.inject(Hold(after=3))
    connection = await fleet.send("/generate", GENERATE)
    await hold.hit.wait()
    connection.close()
    await until(lambda: fleet.decode.generations[0].closed)
    await trainer.must(RELEASE)


@pytest.mark.parametrize("path", [DISK, RELEASE, "/begin_weight_update"])
async def test_drain_that_takes_too_long_fails_the_call_and_not_the_held_requests(train, path):
    fleet, trainer = await train(1, 1, hold_timeout_secs=0.3)
    hold = fleet.decode.inject(Hold(after=3))
    running = await fleet.stream("/generate", STREAMED)
    call, held = trainer.call(path, model_path="/new"), [fleet.generate() for _ in range(3)]
    assert failed(await call, "--hold-timeout-secs", fleet.decode.url)
    hold.release()
    assert all(map(is_whole, [await running.read(), *await asyncio.gather(*held)]))


OLD = {"version": "0.5.23"}


@pytest.mark.parametrize("newcomer", ["restarts", "joins"])
async def test_resume_skips_a_process_that_never_released(deploy, cluster, newcomer):
    fleet = await deploy(0, 0, 2, engine=OLD, policy="round_robin")
    await fleet.post("/release_memory_occupation", {})
    if newcomer == "restarts":
        await (engine := fleet.plain).restart()
        await until(lambda: len(engine.calls_to("/v1/models")) > 1)
    else:
        await fleet.add(engine := await cluster.start(**OLD))
    assert (await fleet.post("/resume_memory_occupation", {})).status == 200
    assert not engine.calls_to("/resume_memory_occupation") and not fleet.plains[1].memory_released
    await until(lambda: fleet.share(engine))


async def test_each_process_resumes_only_the_tags_that_it_released(deploy, cluster):
    fleet = await deploy(0, 0, 1, engine=OLD)
    await fleet.post("/release_memory_occupation", {"tags": ["kv_cache"]})
    await fleet.add(late := await cluster.start(**OLD))
    await fleet.post("/release_memory_occupation", {"tags": ["weights"]})
    assert (await fleet.post("/resume_memory_occupation", {})).status == 200
    sent = [engine.calls_to("/resume_memory_occupation")[0].json["tags"] for engine in (fleet.plain, late)]
    assert sent == [["kv_cache", "weights"], ["weights"]]
    assert (await fleet.generate()).status == 200


async def test_resume_of_memory_that_the_router_did_not_release_must_be_forced_on_old_engines(deploy):
    fleet = await deploy(0, 0, 1, engine=OLD)
    fleet.plain.memory_released.add("weights")
    reply = await fleet.post("/resume_memory_occupation", {"tags": ["weights"]})
    assert reply.status == 409 and "force" in reply.text
    assert (await fleet.post("/resume_memory_occupation?force=true", {"tags": ["weights"]})).status == 200
    assert not fleet.plain.memory_released


@pytest.mark.parametrize("status", [400, 503])
async def test_old_engine_that_refused_a_release_gets_no_resume_and_stays_out(deploy, status):
    fleet = await deploy(0, 0, 2, engine={"version": "0.5.23"})
    fleet.plain.inject(Refuse(status), "/release_memory_occupation")
    await fleet.post("/release_memory_occupation", {})
    assert (await fleet.post("/resume_memory_occupation", {})).status == 200
    assert not fleet.plain.calls_to("/resume_memory_occupation") and await fleet.healthy() == fleet.plains[1:]


@pytest.mark.parametrize("alone", ["resume", "release"])
async def test_worker_that_is_removed_and_added_again_resumes_exactly_what_it_released(deploy, alone):
    fleet = await deploy(0, 0, 2, engine=OLD)
    path = f"/workers/{(await fleet.worker(fleet.plain))['id']}"
    if alone == "resume":
        await fleet.post("/release_memory_occupation", {})
    assert (await fleet.post(f"{path}/{alone}_memory_occupation", {})).status == 200
    await fleet.remove(fleet.plain)
    await fleet.add(fleet.plain)
    assert (await fleet.post("/resume_memory_occupation", {})).status == 200
    assert len(fleet.plain.calls_to("/resume_memory_occupation")) == 1 and not fleet.plain.memory_released
