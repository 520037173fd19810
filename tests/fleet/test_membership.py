"""Workers come and go while the router runs."""

import asyncio
from urllib.parse import quote

import pytest

from fastlb.fleet.registry import Pod
from tests.standin import Hold, Refuse, Stall
from tests.support import BODIES, STREAMED, error_message, is_whole, until


@pytest.fixture
async def empty(deploy):
    return await deploy(0, 0, pd_disaggregation=True)


async def is_ready(router):
    return (await router.get("/readiness")).status == 200


async def test_router_without_workers_is_alive_but_not_ready(empty):
    statuses = [(await empty.get(path)).status for path in ("/health", "/liveness", "/readiness")]
    assert statuses == [200, 200, 503]
    assert await empty.workers() == {}


@pytest.mark.parametrize("path", BODIES)
async def test_request_without_workers_is_a_503(empty, path):
    reply = await empty.post(path, BODIES[path])
    assert reply.status == 503 and "worker" in error_message(reply, path)


async def test_readiness_needs_both_roles(empty, cluster):
    await empty.add(await cluster.start("prefill"))
    assert not await is_ready(empty)
    assert "decode" in error_message(await empty.generate())
    await empty.add(await cluster.start("decode"))
    assert (await empty.get("/readiness")).json == {"status": "ready", "healthy_workers": 2, "total_workers": 2}


async def test_worker_that_is_down_at_the_start_serves_once_it_is_up(deploy, cluster):
    prefill = await cluster.start("prefill")
    await prefill.kill()
    pair = await deploy([prefill])
    assert not await is_ready(pair)
    assert not (await pair.worker(prefill))["is_healthy"]
    await prefill.start()
    await until(lambda: is_ready(pair))
    assert is_whole(await pair.generate())


async def test_startup_check_interval_paces_the_attempts(deploy, cluster):
    counts = []
    for interval in (0.01, 30):
        engine = await cluster.start()
        engine.inject(Refuse(503), "*", times=None)
        await deploy(0, 0, [engine], worker_startup_check_interval=interval)
        counts.append(engine.calls)
    await until(lambda: len(counts[0]) > 30)
    assert len(counts[1]) < 10


async def test_workers_that_are_up_serve_while_another_is_down(deploy, cluster):
    up, down = await cluster.start("decode"), await cluster.start("decode")
    await down.kill()
    fleet = await deploy(1, [down, up], disable_retries=True, policy="round_robin")
    for _ in range(4):
        assert is_whole(await fleet.generate())


async def test_add_holds_when_the_call_returns(empty, cluster):
    prefill, decode = await cluster.start("prefill"), await cluster.start("decode")
    await empty.add(prefill)
    reply = (await empty.add(decode)).json
    assert is_whole(await empty.generate())
    assert reply.keys() >= {"status", "worker_id", "url", "location", "message"}
    assert (reply["url"], reply["location"]) == (decode.url, f"/workers/{reply['worker_id']}")


async def test_worker_is_described_in_the_peers_shape(deploy):
    fleet = await deploy(1, 1, 1)
    for engine, kind in zip(fleet.engines, ("prefill", "decode", "regular"), strict=True):
        worker = await fleet.worker(engine)
        assert worker.items() >= {"worker_type": kind, "model_id": engine.model, "is_healthy": True, "load": 0}.items()
        assert "metadata" in worker
        assert (await fleet.get(f"/workers/{worker['id']}")).json == worker


async def test_add_is_idempotent(empty, cluster):
    decode = await cluster.start("decode")
    replies = [*await asyncio.gather(empty.add(decode), empty.add(decode)), await empty.add(decode)]
    assert len({reply.json["worker_id"] for reply in replies}) == 1
    assert len((await empty.get("/workers")).json["workers"]) == 1


async def test_adding_a_worker_again_does_not_disturb_its_streams(pair):
    hold = pair.decode.inject(Hold(after=3))
    reply = await pair.stream("/generate", STREAMED)
    await pair.add(pair.decode)
    assert (await pair.worker(pair.decode))["load"] == 1
    hold.release()
    assert is_whole(await reply.read())


@pytest.mark.parametrize("slip", ["{host}", "http://{host}/", " http://{host}\n", "HTTP://{host}"])
async def test_slip_in_a_url_names_the_same_worker(pair, slip):
    await pair.add(pair.decode, url=slip.format(host=f"127.0.0.1:{pair.decode.port}"))
    assert len(await pair.workers()) == 2


async def test_given_bootstrap_port_is_used(empty, cluster):
    prefill = await cluster.start("prefill")
    await empty.add(prefill, bootstrap_port=4321)
    await empty.add(await cluster.start("decode"))
    prefill.bootstrap_port = 4321
    assert is_whole(await empty.generate())


async def test_worker_added_while_down_serves_once_it_is_up(deploy, cluster):
    router, engine = await deploy(0, 0), await cluster.start()
    await engine.kill()
    await router.add(engine)
    await engine.start()
    await router.health_becomes(engine, True)
    assert is_whole(await router.generate())


@pytest.mark.parametrize(
    "body",
    [
        *(None, b"{bad", [], {}, {"url": 5}, {"url": ""}, {"url": "ftp://127.0.0.1:1"}, {"url": "http://"}),
        *({"url": "http://127.0.0.1:99999"}, {"url": "http://127.0.0.1:port"}, {"url": "http://127.0.0.1:1/a\r\nb: c"}),
        {"url": "http://127.0.0.1:1", "worker_type": "oracle"},
        *({"url": "http://127.0.0.1:1", "worker_type": "prefill", "bootstrap_port": port} for port in ("x", -1, 70000)),
    ],
)
async def test_senseless_add_is_a_400(empty, body):
    assert (await empty.post("/workers", body)).status == 400
    assert await empty.workers() == {}


@pytest.mark.parametrize(("real", "claimed"), [("decode", "prefill"), ("prefill", "decode"), ("plain", "decode")])
async def test_worker_in_the_wrong_role_is_refused(empty, cluster, real, claimed):
    reply = await empty.post("/workers", {"url": (await cluster.start(real)).url, "worker_type": claimed})
    assert reply.status == 400 and claimed in reply.text
    assert await empty.workers() == {}


async def test_half_of_a_pair_is_refused_as_a_plain_worker(deploy, cluster):
    router = await deploy(0, 0)
    reply = await router.post("/workers", {"url": (await cluster.start("decode")).url, "worker_type": "regular"})
    assert reply.status == 400 and "decode" in reply.text


async def test_refused_add_leaves_a_member_as_it_was(pair):
    assert (await pair.post("/workers", {"url": pair.decode.url, "worker_type": "prefill"})).status == 400
    assert is_whole(await pair.generate())


async def test_worker_with_another_model_is_refused(pair, cluster):
    other = await cluster.start("decode", model="other/model")
    reply = await pair.post("/workers", {"url": other.url, "worker_type": "decode"})
    assert reply.status == 400 and "other/model" in reply.text and "standin/model" in reply.text
    assert len(await pair.workers()) == 2


async def test_emptied_fleet_takes_another_model(deploy, cluster):
    router = await deploy(0, 0, 1)
    await router.remove(router.plain)
    await router.add(await cluster.start(model="other/model"))
    assert is_whole(await router.generate(), weights="other/model")


async def test_delete_holds_when_the_call_returns(deploy):
    fleet = await deploy(1, 2, policy="round_robin")
    reply = await fleet.remove(fleet.decode)
    for _ in range(4):
        assert is_whole(await fleet.generate())
    assert reply.json.keys() >= {"status", "worker_id", "message"}
    assert not fleet.decode.generations and fleet.decode.url not in await fleet.workers()


async def test_delete_is_idempotent(pair):
    path = f"/workers/{(await pair.worker(pair.decode))['id']}"
    assert [(await pair.delete(path)).status for _ in range(2)] == [202, 202]
    assert (await pair.get(path)).status == 404


async def test_removed_worker_finishes_what_it_runs_and_is_then_left_alone(pair):
    hold = pair.decode.inject(Hold(after=3))
    reply = await pair.stream("/generate", STREAMED)
    await pair.remove(pair.decode)
    hold.release()
    assert is_whole(await reply.read())
    await until(lambda: not pair.decode.connections, patience=2)


async def test_worker_removed_while_it_is_being_read_stays_removed(empty, cluster):
    decode = await cluster.start("decode")
    await decode.kill()
    await empty.add(decode)
    stall = decode.inject(Stall(), "/server_info")
    await decode.start()
    await stall.hit.wait()
    await empty.remove(decode)
    stall.release()
    await until(lambda: all(call.answered or call.closed for call in decode.calls))
    assert await empty.workers() == {}


async def test_old_membership_routes(deploy, cluster):
    router, engine = await deploy(0, 0), await cluster.start()
    for _ in range(2):
        assert (await router.post(f"/add_worker?url={quote(engine.url, safe='')}")).status == 200
    assert (await router.get("/list_workers")).json == {"urls": [engine.url]}
    assert is_whole(await router.generate())
    for _ in range(2):
        assert (await router.post(f"/remove_worker?url={engine.url}")).status == 200
    assert (await router.get("/list_workers")).json == {"urls": []}


@pytest.mark.parametrize("path", ["/add_worker", "/remove_worker", "/register"])
async def test_old_membership_routes_need_their_argument(empty, path):
    assert (await empty.post(path)).status == 400


async def test_old_workers_register_themselves(empty, cluster):
    prefill, decode = await cluster.start("prefill"), await cluster.start("decode")
    for engine, port in ((prefill, prefill.bootstrap_port), (decode, None)):
        body = {"mode": engine.role, "registry_url": engine.url, "bootstrap_port": port}
        assert (await empty.post("/register", body)).status == 200
    assert is_whole(await empty.generate())


async def test_get_loads(pair):
    pair.decode.inject(Hold(after=3))
    await pair.stream("/generate", STREAMED)
    loads = {each["worker"]: each["load"] for each in (await pair.get("/get_loads")).json["workers"]}
    assert loads.keys() == {engine.url for engine in pair.engines}
    assert loads[pair.decode.url] > 0


async def test_worker_that_refuses_the_routers_key_is_refused(deploy, cluster):
    router, engine = await deploy(0, 0, api_key="ours"), await cluster.start(api_key="theirs")
    reply = await router.post("/workers", {"url": engine.url}, router.admin)
    assert reply.status == 400 and "--api-key" in reply.text


async def test_worker_can_be_deleted_by_its_escaped_url(pair):
    assert (await pair.delete(f"/workers/{quote(pair.decode.url, safe='')}")).status == 202
    assert pair.decode.url not in await pair.workers()


async def test_discovered_worker_that_an_admin_adds_again_still_follows_its_pod(deploy, cluster):
    fleet, engine = await deploy(0, 0), await cluster.start()
    reconcile = fleet.router._registry.reconcile
    reconcile({engine.url: Pod("regular", None, True)})
    await fleet.remove(engine)
    await fleet.add(engine)
    reconcile({engine.url: Pod("regular", None, False)})
    assert await fleet.is_out(engine, "its pod is not ready")
    reconcile({})
    assert not await fleet.workers()
