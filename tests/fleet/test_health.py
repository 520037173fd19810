"""Health checks, the circuit breaker, and workers that restart."""

import asyncio

import pytest

from tests.standin import FailInside, Hold, Refuse, Reset, Stall
from tests.support import STREAMED, is_whole, until

CHECKED = {"health_check_interval_secs": 0.01}
BREAKER = {"policy": "round_robin", "disable_health_check": True, "disable_retries": True, "cb_failure_threshold": 3}


async def probed(engine, times, path="/health"):
    seen = len(engine.calls_to(path))
    await until(lambda: len(engine.calls_to(path)) >= seen + times)


async def gets_traffic(fleet, engine):
    await until(lambda: fleet.share(engine, 2))


@pytest.mark.parametrize("fault", [lambda: Refuse(503), Reset, Stall], ids=["503", "reset", "silence"])
async def test_worker_that_fails_its_checks_is_ejected_and_comes_back(deploy, fault):
    fleet = await deploy(
        1, 2, policy="round_robin", health_check_timeout_secs=0.15, health_failure_threshold=2, **CHECKED
    )
    fleet.decode.inject(fault(), "/health", times=None)
    await fleet.health_becomes(fleet.decode, False)
    assert await fleet.share(fleet.decode) == 0
    assert (await fleet.get("/readiness")).json == {"status": "ready", "healthy_workers": 2, "total_workers": 3}
    fleet.decode.heal()
    await gets_traffic(fleet, fleet.decode)


@pytest.mark.parametrize(("failures", "healthy"), [(3, True), (4, False)])
async def test_failure_threshold(deploy, failures, healthy):
    router = await deploy(0, 0, 1, health_failure_threshold=4, **CHECKED)
    router.plain.inject(Refuse(503), "/health", times=failures)
    await router.plain.inject(Stall(), "/health").hit.wait()
    assert (await router.worker(router.plain))["is_healthy"] is healthy


async def test_only_consecutive_failures_count(deploy):
    router = await deploy(0, 0, 1, health_failure_threshold=2, health_success_threshold=9, **CHECKED)
    for status in (503, 200, 503, 200, 503):
        router.plain.inject(Refuse(status), "/health")
    await router.plain.inject(Stall(), "/health").hit.wait()
    assert (await router.worker(router.plain))["is_healthy"]


@pytest.mark.parametrize(("successes", "healthy"), [(2, False), (3, True)])
async def test_success_threshold(deploy, successes, healthy):
    router = await deploy(0, 0, 1, health_failure_threshold=1, health_success_threshold=3, **CHECKED)
    router.plain.inject(Refuse(503), "/health")
    router.plain.inject(Refuse(200), "/health", times=successes)
    await router.plain.inject(Stall(), "/health").hit.wait()
    assert (await router.worker(router.plain))["is_healthy"] is healthy


async def test_health_check_endpoint(deploy):
    router = await deploy(0, 0, 1, health_check_endpoint="/ping", **CHECKED)
    await probed(router.plain, 2, "/ping")
    assert not router.plain.calls_to("/health")


@pytest.mark.parametrize("options", [{"disable_health_check": True, **CHECKED}, {"health_check_interval_secs": 60}])
async def test_checks_can_be_rare_or_off(deploy, options):
    spared, checked = await deploy(0, 0, 1, **options), await deploy(0, 0, 1, **CHECKED)
    await probed(checked.plain, 8)
    assert len(spared.plain.calls_to("/health")) <= 1


async def test_silent_worker_does_not_delay_the_checks_of_others(deploy):
    fleet = await deploy(0, 0, 2, health_check_timeout_secs=60, **CHECKED)
    await fleet.plains[0].inject(Stall(), "/health").hit.wait()
    await probed(fleet.plains[1], 3)


async def test_live_traffic_is_proof_of_health(deploy):
    router = await deploy(0, 0, 1, health_check_interval_secs=0.1, health_check_timeout_secs=0.02)
    router.plain.inject(Stall(), "/health", times=None)  # too busy to answer the probe
    deadline = asyncio.get_running_loop().time() + 0.6
    while asyncio.get_running_loop().time() < deadline:
        await router.generate()
        assert (await router.worker(router.plain))["is_healthy"]


async def test_checks_leave_the_load_alone(deploy):
    pair = await deploy(**CHECKED)
    pair.decode.inject(Hold(after=3))
    await pair.stream("/generate", STREAMED)
    await probed(pair.decode, 3)
    assert (await pair.worker(pair.decode))["load"] == 1


async def test_with_every_worker_ejected_they_are_still_tried(deploy):
    pair = await deploy(**CHECKED)
    pair.decode.inject(Refuse(503), "/health", times=None)
    await pair.health_becomes(pair.decode, False)
    assert (await pair.get("/readiness")).status == 503
    assert is_whole(await pair.generate())


@pytest.mark.parametrize("fault", [lambda: Refuse(500), Reset, FailInside], ids=["500", "reset", "inside"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_breaker_opens_at_the_threshold_for_the_failing_worker_only(deploy, role, fault):
    fleet = await deploy(*((2, 1) if role == "prefill" else (1, 2)), **BREAKER)
    getattr(fleet, role).inject(fault(), times=None)
    statuses = [(await fleet.generate()).status for _ in range(14)]
    assert len(statuses) - statuses.count(200) == 3


@pytest.mark.parametrize(
    "fault",
    [lambda: Refuse(400), lambda: Refuse(429), lambda: Refuse(503), lambda: FailInside(400, "too long")],
    ids=["bad prompt", "429", "503", "bad prompt inside"],
)
async def test_bad_prompts_and_busy_replies_eject_nobody(deploy, fault):
    fleet = await deploy(1, 2, **BREAKER | {"disable_health_check": False})
    fleet.decode.inject(fault(), times=None)
    assert await fleet.share(fleet.decode, 20) == 10


async def test_clients_that_leave_eject_nobody(deploy):
    fleet = await deploy(1, 2, **BREAKER)
    for decode in fleet.decodes:
        decode.inject(Hold(after=3), times=4)
    for _ in range(8):
        (await fleet.stream("/generate", STREAMED)).close()
    await fleet.settled()
    assert all(worker["is_healthy"] for worker in (await fleet.workers()).values())


async def test_breaker_can_be_off(deploy):
    fleet = await deploy(1, 2, disable_circuit_breaker=True, **BREAKER)
    fleet.decode.inject(Refuse(500), times=None)
    assert await fleet.share(fleet.decode, 20) == 10


async def test_failures_outside_the_window_do_not_add_up(deploy):
    fleet = await deploy(1, 2, cb_window_duration_secs=0.02, **BREAKER)
    fleet.decode.inject(Refuse(500), times=None)
    for _ in range(5):
        assert await fleet.share(fleet.decode, 2) == 1
        await asyncio.sleep(0.03)


@pytest.mark.parametrize(("successes", "closed"), [(1, False), (2, True)])
async def test_breaker_tries_again_after_its_timeout_and_closes_on_enough_successes(deploy, successes, closed):
    fleet = await deploy(1, 2, cb_timeout_duration_secs=0.1, cb_success_threshold=2, prometheus_port=0, **BREAKER)
    fleet.decode.inject(Refuse(500), times=3)
    for _ in range(3 + successes):
        await until(lambda: fleet.share(fleet.decode, 1))
    assert (await fleet.metric("smg_worker_cb_state", worker=fleet.decode.url) == 0) is closed


async def test_one_failed_trial_opens_the_breaker_again(deploy):
    fleet = await deploy(1, 2, cb_timeout_duration_secs=0.4, **BREAKER)
    fleet.decode.inject(Refuse(500), times=None)
    while len(fleet.decode.generations) < 5:
        await until(lambda: fleet.share(fleet.decode, 1))
    third, fourth, fifth = (call.time for call in fleet.decode.generations[2:5])
    assert fourth - third > 0.35 and fifth - fourth > 0.35


async def test_with_every_breaker_open_workers_are_still_tried(deploy):
    pair = await deploy(**BREAKER)
    pair.decode.inject(Refuse(500), times=3)
    await pair.share(pair.decode, 3)
    assert is_whole(await pair.generate())


@pytest.mark.parametrize("options", [CHECKED, {}, {"disable_health_check": True}], ids=["checked", "default", "off"])
async def test_restarted_prefill_is_read_afresh_before_it_gets_traffic(deploy, options):
    """With its old bootstrap port both legs would wait for each other until the engine's timeout."""
    pair = await deploy(**options)
    await pair.generate()
    await pair.settled()
    await pair.prefill.restart(bootstrap_port=7777)
    assert is_whole(await pair.generate())


@pytest.mark.parametrize("change", [{"model": "other/model"}, {"role": "prefill"}])
async def test_worker_that_restarts_as_something_else_serves_nothing(deploy, change):
    fleet = await deploy(1, 2, policy="round_robin", **CHECKED)
    await fleet.decode.restart(**change)

    async def explained():
        return next(iter(change.values())) in str(await fleet.worker(fleet.decode))

    await until(explained)
    for _ in range(4):
        assert is_whole(await fleet.generate())


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_requests_stuck_on_a_frozen_worker_move_to_a_healthy_one(deploy, brisk, monkeypatch, role):
    monkeypatch.setattr("fastlb.fleet.worker.ASK_SECS", 0.3)
    checks = {"health_check_timeout_secs": 0.15, "health_failure_threshold": 2, **CHECKED}
    fleet = await deploy(2, 2, policy="round_robin", **checks)
    getattr(fleet, role).inject(Stall(), "*", times=None)
    assert all(map(is_whole, await asyncio.gather(*(fleet.generate(stream=True) for _ in range(4)))))


async def test_request_that_fails_wherever_it_goes_ejects_nobody(deploy):
    fleet = await deploy(2, 2, cb_failure_threshold=2)
    for decode in fleet.decodes:
        decode.inject(FailInside(500, "cannot load the image"), times=None)
    for _ in range(3):
        assert (await fleet.generate()).status == 500
    assert all(worker["is_healthy"] for worker in (await fleet.workers()).values())


async def test_bad_requests_do_not_eject_the_only_worker(pair):
    pair.prefill.inject(FailInside(500, "cannot load the image"), times=None)
    for _ in range(10):
        await pair.generate()
    assert (await pair.get("/readiness")).status == 200
