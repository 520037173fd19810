"""Workers that answer, but say that they cannot serve, or are not what they were listed as."""

import asyncio
import socket

import pytest

from fastlb.fleet.lineup import line_up
from tests.standin import Refuse
from tests.support import STREAMED, error_message, is_whole, stays_pending, until

pytestmark = pytest.mark.usefixtures("brisk")

any_version = pytest.mark.parametrize("version", ["1.0.1", "0.5.16"], ids=["with /ready", "without"])


@any_version
async def test_engine_that_is_starting_gets_nothing_until_it_is_ready(deploy, cluster, version):
    engines = [await cluster.start(version=version, status=status) for status in ("starting", "up")]
    fleet = await deploy(0, 0, engines, policy="round_robin")
    assert await fleet.share(fleet.plain) == 0 and await fleet.is_out(fleet.plain, "not ready")
    fleet.plain.status = "up"
    await until(lambda: fleet.share(fleet.plain, 2))


@any_version
async def test_engine_that_drains_gets_nothing_new_and_finishes_its_streams(deploy, version):
    fleet = await deploy(0, 0, 2, policy="round_robin", engine={"version": version, "token_delay": 0.01})
    running = await fleet.stream("/generate", STREAMED | {"sampling_params": {"max_new_tokens": 100}})
    fleet.plain.status = "draining"
    await until(lambda: fleet.is_out(fleet.plain, "draining"))
    assert await fleet.share(fleet.plain, 4) == 0
    assert (await running.read()).complete


async def test_only_worker_that_is_not_ready_is_no_last_resort(deploy):
    router = await deploy(0, 0, 1, engine={"status": "starting"})
    assert "not ready" in error_message(await router.generate())
    assert (await router.get("/readiness")).status == 503


async def test_readiness_is_not_asked_without_health_checks(deploy):
    router = await deploy(0, 0, 1, disable_health_check=True)
    await until(lambda: len(router.plain.calls_to("/model_info")) > 3)
    assert not router.plain.calls_to("/ready") and not router.plain.calls_to("/health")


async def test_idle_engine_gets_no_probe_that_generates(deploy):
    """Its memory may have been released."""
    router = await deploy(0, 0, 1, engine={"version": "0.5.16"})
    await until(lambda: len(router.plain.calls_to("/model_info")) > 4)
    assert len(router.plain.calls_to("/health")) == 1


async def test_follower_node_is_unfit(deploy, cluster):
    follower = await cluster.start()
    follower.inject(Refuse(200), "/health", times=None)
    follower.inject(Refuse(404), "*", times=None)
    fleet = await deploy(0, 0, [follower, await cluster.start()], policy="round_robin")
    assert await fleet.share(follower) == 0 and await fleet.is_out(follower, "list only the first")


async def test_rust_front_end_with_several_ranks_is_refused_by_name(deploy, cluster):
    router, engine = await deploy(0, 0), await cluster.start(dp_size=2, extra_info={"frontend": "rust"})
    assert "SGLANG_RUST_SERVER" in error_message(await router.post("/workers", {"url": engine.url}))


@pytest.mark.parametrize("way", ["listed", "added again"])
async def test_prefill_that_is_back_too_soon_is_kept_out_and_requests_wait_for_it(deploy, monkeypatch, way):
    monkeypatch.setattr("fastlb.fleet.restarts.FORGETTING_SECS", 0.8)
    pair, loop = await deploy(), asyncio.get_running_loop()
    await pair.generate()
    await pair.settled()
    await pair.add(pair.prefill)
    died = loop.time()
    if way == "added again":
        await pair.remove(pair.prefill)
    await pair.prefill.restart()
    await pair.add(pair.prefill)
    assert await pair.is_out(pair.prefill, "restarted")
    assert is_whole(await pair.generate())
    assert pair.prefill.generations[-1].time - died > 0.7


async def test_decode_gets_a_restarted_prefill_under_a_new_name(pair):
    """Its heartbeats may never have failed, and then it keeps the old ports under the old name."""
    decode = pair.decode
    for _ in range(3):
        assert is_whole(await pair.generate())
        await pair.settled()
        await pair.prefill.restart()
        pair.prefill.start_time += len(decode.generations)
    first, *later = (call.json["bootstrap_host"] for call in decode.generations)
    assert first == "127.0.0.1" and len(set(later)) == 2 and all(host.endswith("@127.0.0.1") for host in later)


async def test_prefill_that_may_have_restarted_before_the_router_gets_a_new_name_too(deploy, cluster):
    decode = await cluster.start("decode")
    decode.start_time -= 60
    pair = await deploy(1, [decode])
    assert is_whole(await pair.generate())
    assert decode.generations[0].json["bootstrap_host"] == f"{int(pair.prefill.start_time)}@127.0.0.1"


class Names:
    """Stands for the name server. Each name has an address, or None while it does not resolve."""

    def __init__(self, monkeypatch, **addresses):
        self.addresses, self.lookups = addresses, 0
        monkeypatch.setattr("fastlb.fleet.connect.look_up", self.look_up)

    async def look_up(self, host, port):
        self.lookups += host in self.addresses
        if (found := self.addresses.get(host, [host])) is None:
            raise socket.gaierror("Name or service not known")
        return found


async def test_last_good_address_serves_while_a_name_does_not_resolve(deploy, cluster, monkeypatch):
    engine, names = await cluster.start(keep_alive=0.001), Names(monkeypatch, gpu=["127.0.0.9", "127.0.0.1"])
    router = await deploy(0, 0, worker_urls=[f"http://gpu:{engine.port}"])
    assert all(map(is_whole, await asyncio.gather(*(router.generate() for _ in range(8)))))
    assert names.lookups == 1
    names.addresses["gpu"] = None
    await engine.restart()
    assert all(map(is_whole, await asyncio.gather(*(router.generate() for _ in range(8)))))


async def test_worker_that_moved_is_found_at_its_new_address(deploy, cluster, monkeypatch):
    engine, names = await cluster.start(), Names(monkeypatch, gpu=["127.0.0.1"])
    router = await deploy(0, 0, worker_urls=[f"http://gpu:{engine.port}"])
    moved = await cluster.start(host="127.0.0.2", port=engine.port)
    names.addresses["gpu"] = ["127.0.0.2"]
    await engine.kill()
    assert is_whole(await router.generate()) and moved.generations


async def test_bootstrap_host_can_be_given(deploy, cluster):
    pair, prefill = await deploy(0, 1), await cluster.start("prefill")
    await pair.add(prefill, bootstrap_host="LocalHost")
    assert is_whole(await pair.generate())
    assert pair.decode.generations[0].json["bootstrap_host"] == "localhost"


async def test_request_waits_for_a_worker_that_was_paused_alone(deploy):
    router = await deploy(0, 0, 1)
    own_path = f"/workers/{(await router.worker(router.plain))['id']}"
    await router.post(f"{own_path}/pause_generation", {})
    answer = router.generate()
    assert await stays_pending(answer)
    await router.post(f"{own_path}/continue_generation", {})
    assert is_whole(await answer)


async def test_workers_that_come_up_together_do_not_cost_a_lineup_each(deploy, cluster, monkeypatch):
    """A lineup takes time for each worker, so one for each would stall a large fleet's router for seconds."""
    engines, built = [await cluster.start() for _ in range(48)], []
    monkeypatch.setattr("fastlb.fleet.fleet.line_up", lambda *args: built.append(1) or line_up(*args))
    await deploy(0, 0, engines)
    assert len(built) < 24


async def test_with_hold_for_workers_a_request_waits_while_the_only_decode_worker_restarts(deploy):
    pair = await deploy(hold_for_workers=True, retry_max_retries=2)
    await pair.decode.kill()
    await pair.health_becomes(pair.decode, False)
    reply = pair.generate()
    assert await stays_pending(reply)
    await pair.decode.start()
    assert is_whole(await reply)


async def test_that_wait_ends_with_the_reason(deploy):
    pair = await deploy(hold_for_workers=True, hold_timeout_secs=0.2)
    await pair.decode.kill()
    reply = await pair.generate()
    assert reply.status == 503 and "--hold-timeout-secs. No decode worker can serve" in reply.text


async def test_the_log_calls_a_starting_worker_starting_and_then_back(deploy, brisk, caplog):
    caplog.set_level("INFO", "fastlb.fleet")
    pair = await deploy()
    await pair.decode.restart(status="starting")
    await until(lambda: pair.is_out(pair.decode, "starting"))
    assert "paused" not in caplog.text
    pair.decode.status = "up"
    await pair.health_becomes(pair.decode, True)
    assert f"{pair.decode.url} is back (it was out because" in caplog.text
