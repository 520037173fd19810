"""/pd_role_switch."""

import pytest

from tests.standin import NO_CACHE, FailInside, Hold, Refuse, Reset
from tests.support import STREAMED, is_whole, stays_pending, tell, until

PATH = "/pd_role_switch"
NOT_IDLE = {"success": False, "message": "instance is Not Idle; drain it", "safe_to_restore": True}


@pytest.fixture
async def fleet(deploy):
    return await deploy(2, 2, engine=NO_CACHE, policy="round_robin", disable_retries=True)


def switch(router, engine, path=PATH, **fields):
    role = "decode" if engine.role == "prefill" else "prefill"
    return router.post(path, {"worker_url": engine.url, "new_role": role, "decode_cuda_graph_memory_gb": 0, **fields})


async def serves(router, engine):
    seen = len(engine.generations)
    for _ in range(6):
        assert is_whole(await router.generate())
    return len(engine.generations) > seen


@pytest.mark.parametrize(("old", "new"), [("prefill", "decode"), ("decode", "prefill")])
async def test_worker_serves_in_its_new_role(fleet, old, new):
    engine = getattr(fleet, old)
    reply = await switch(fleet, engine)
    assert (reply.status, reply.json["success"], reply.json["new_role"]) == (200, True, new)
    assert (await fleet.worker(engine))["worker_type"] == new
    assert await serves(fleet, engine)


async def test_switch_outlasts_health_checks_and_a_repeated_add(deploy):
    """The top level of /server_info keeps the role that the worker was launched with."""
    fleet = await deploy(2, 1, engine=NO_CACHE, policy="round_robin", health_check_interval_secs=0.01)
    await switch(fleet, fleet.prefill)
    await fleet.add(fleet.prefill)
    probes = len(fleet.prefill.calls_to("/health"))
    await until(lambda: len(fleet.prefill.calls_to("/health")) > probes + 2)
    assert await serves(fleet, fleet.prefill)


async def test_switched_worker_that_restarts_serves_in_its_launch_role(deploy):
    fleet = await deploy(2, 1, engine=NO_CACHE, policy="round_robin", health_check_interval_secs=0.01)
    await switch(fleet, fleet.prefill)
    await fleet.prefill.restart()

    async def is_prefill_again():
        worker = await fleet.worker(fleet.prefill)
        return worker["worker_type"] == "prefill" and worker["is_healthy"]

    await until(is_prefill_again)
    assert await serves(fleet, fleet.prefill)


async def test_given_bootstrap_port_is_used(fleet):
    await switch(fleet, fleet.decode, bootstrap_port=4321)
    fleet.decode.bootstrap_port = 4321
    assert await serves(fleet, fleet.decode)


async def test_worker_gets_the_role_and_the_graph_fields_that_are_set(fleet):
    await switch(fleet, fleet.decode, decode_cuda_graph_bs=[1, 2], decode_cuda_graph_memory_gb=None, drain=True)
    assert fleet.decode.calls_to(PATH)[0].json == {"new_role": "prefill", "decode_cuda_graph_bs": [1, 2]}


async def test_running_stream_is_drained_first_while_new_requests_go_elsewhere(fleet):
    holds = [decode.inject(Hold(after=3)) for decode in fleet.decodes]
    running = await fleet.stream("/generate", STREAMED)
    busy, idle = sorted(fleet.decodes, key=lambda decode: not decode.generations)
    idle.heal()
    switching = switch(fleet, busy)
    assert await stays_pending(switching)
    assert not await serves(fleet, busy)
    holds[fleet.decodes.index(busy)].release()
    assert is_whole(await running.read())
    assert (await switching).status == 200


async def test_switch_is_retried_while_the_worker_is_not_idle(fleet):
    fleet.decode.inject(Refuse(400, NOT_IDLE), PATH)
    assert (await switch(fleet, fleet.decode)).status == 200


@pytest.mark.parametrize("fields", [{"drain_timeout_secs": 0.05}, {"drain": False}])
async def test_worker_that_stays_busy_is_restored(fleet, fields):
    fleet.decode.inject(Refuse(400, NOT_IDLE), PATH, times=None)
    reply = await switch(fleet, fleet.decode, **fields)
    assert (reply.status, reply.json) == (400, NOT_IDLE)
    assert await serves(fleet, fleet.decode)


@pytest.mark.parametrize("status", [401, 403, 404])
async def test_refusal_that_changed_nothing_keeps_the_worker(fleet, status):
    fleet.decode.inject(Refuse(status, {"error": "Unauthorized"}), PATH)
    assert (await switch(fleet, fleet.decode)).status == status
    assert await serves(fleet, fleet.decode)


async def test_worker_that_is_not_safe_to_restore_stays_out_until_it_restarts(deploy):
    fleet = await deploy(1, 2, engine=NO_CACHE, policy="round_robin", health_check_interval_secs=0.01)
    fleet.decode.inject(FailInside(), PATH)
    reply = await switch(fleet, fleet.decode)
    assert (reply.status, reply.json["safe_to_restore"]) == (400, False)
    assert not await serves(fleet, fleet.decode)
    await fleet.decode.restart()
    await until(lambda: serves(fleet, fleet.decode))


async def test_broken_call_is_a_502(fleet):
    fleet.decode.inject(Reset(), PATH, times=None)
    reply = await switch(fleet, fleet.decode)
    assert (reply.status, reply.json["success"]) == (502, False)


async def test_one_switch_at_a_time(fleet):
    hold = fleet.decode.inject(Hold(), PATH)
    first = switch(fleet, fleet.decode)
    await hold.hit.wait()
    second = switch(fleet, fleet.prefill)
    assert await stays_pending(second)
    assert not fleet.prefill.calls_to(PATH)
    hold.release()
    assert (await first).status == 200 and (await second).status == 200


async def test_switch_is_finished_even_if_its_caller_leaves(fleet):
    hold = fleet.decode.inject(Hold(), PATH)
    switching = switch(fleet, fleet.decode)
    await hold.hit.wait()
    switching.cancel()
    await fleet.get("/health")
    hold.release()
    await until(lambda: serves(fleet, fleet.decode))
    assert fleet.decode.role == (await fleet.worker(fleet.decode))["worker_type"] == "prefill"


async def test_unknown_worker_is_added_on_success(fleet, cluster):
    stranger = await cluster.start("decode")
    assert (await switch(fleet, stranger)).status == 200
    assert await serves(fleet, stranger)


async def test_url_with_a_slip_names_the_known_worker(fleet):
    assert (await switch(fleet, fleet.decode, worker_url=f"{fleet.decode.url}/")).status == 200
    assert len(await fleet.workers()) == 4


@pytest.mark.parametrize(
    "fields",
    [
        {"worker_url": None},
        {"new_role": None},
        {"new_role": "oracle"},
        {"bootstrap_port": "x"},
        {"drain_timeout_secs": []},
    ],
)
async def test_senseless_switch_is_a_400(fleet, fields):
    assert (await switch(fleet, fleet.decode, **fields)).status == 400
    assert not fleet.decode.calls_to(PATH)


HARMS = {
    "last decode worker": ((2, 1), "decode", NO_CACHE),
    "last prefill worker": ((1, 2), "prefill", NO_CACHE),
    "--disable-radix-cache": ((2, 2), "prefill", {}),
    "HiCache": ((2, 2), "decode", {"extra_info": {"hicache_storage_backend": "mooncake"}}),
}


@pytest.mark.parametrize("is_named", [False, True], ids=["the router's route", "the worker's route"])
@pytest.mark.parametrize("cause", HARMS)
async def test_harmful_switch_is_refused_with_its_cause_unless_it_is_forced(deploy, cause, is_named):
    counts, role, settings = HARMS[cause]
    fleet = await deploy(*counts, engine=settings)
    engine = getattr(fleet, role)
    path = f"/workers/{(await fleet.worker(engine))['id']}{PATH}" if is_named else PATH
    reply = await switch(fleet, engine, path)
    assert reply.status == 409 and cause in reply.text
    assert not engine.calls_to(PATH) and await fleet.healthy() == fleet.engines
    assert (await switch(fleet, engine, path, force=True)).status == 200 and engine.role != role


async def test_worker_whose_only_peer_is_out_is_the_last_of_its_role(fleet):
    await fleet.cordon(fleet.decodes[1])
    assert (await switch(fleet, fleet.decode)).status == 409
    assert (await switch(fleet, fleet.decodes[1])).status == 200


async def test_worker_that_is_no_member_is_read_before_it_is_switched(fleet, cluster):
    reply = await switch(fleet, await cluster.start("prefill"))
    assert reply.status == 409 and "--disable-radix-cache" in reply.text


async def test_engine_before_1_0_is_switched_with_its_radix_cache(deploy):
    fleet = await deploy(2, 1, engine={"version": "0.5.23"})
    assert (await switch(fleet, fleet.prefill)).status == 200


@pytest.mark.parametrize("case", ["its peer is hung", "all are paused"])
async def test_last_worker_of_a_role_is_kept_whatever_else_is_wrong(deploy, brisk, case):
    options = {"engine": NO_CACHE, "health_check_interval_secs": 0.05, "health_check_timeout_secs": 0.15}
    fleet = await deploy(2 if case == "its peer is hung" else 1, 1, **options)
    if case == "its peer is hung":
        fleet.prefills[1].hang()
        await until(lambda: fleet.is_out(fleet.prefills[1], "hung"))
    else:
        await tell(fleet.engines, "/pause_generation", mode="in_place")
        await until(lambda: fleet.is_out(fleet.prefill, "paused"))
    reply = await switch(fleet, fleet.prefill)
    assert reply.status == 409 and "the last prefill worker" in reply.text
