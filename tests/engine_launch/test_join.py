import asyncio
import os
import signal
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import httpx
import pytest

import fastlb
from engine_launch import LaunchArgs, LaunchError, up
from perf.process import free_port
from tests.standin import Cluster
from tests.support import Client, bearer, until
from tests.support.redis import RedisServer

from .support import launch

GENERATE = {"text": "Hello", "sampling_params": {"max_new_tokens": 2}}


class Router(Client):
    async def workers(self, field="url"):
        return [each[field] for each in (await self.get("/workers")).json["workers"]]

    async def cordon(self, verb="cordon"):
        """Cordon the first worker, and return its URL."""
        return (await self.post(f"/workers/{(await self.workers('id'))[0]}/{verb}", {})).json["url"]


@asynccontextmanager
async def router(port=0, **options):
    async with fastlb.Router(fastlb.RouterArgs(port=port, **options)) as started, Router(started.url) as http:
        yield http


@pytest.fixture
def join(machine):
    """Runs the command. Each test has ports of its own, since a launch takes those that another is leaving."""
    port = 20000 + os.getpid() % 200 * 50

    @asynccontextmanager
    async def join(*words, until="Try:"):
        async with launch("--worker-port", port, "--join", *words) as launcher:
            await launcher.says(until)
            yield launcher

    return join


@pytest.fixture
async def other_model():
    engine = await Cluster().start(model="other")
    yield engine
    await engine.close()


@pytest.fixture(params=["apart", "replicas"])
def shared(request, tmp_path):
    if request.param == "apart":
        yield {}
    else:
        with RedisServer(tmp_path) as redis:
            yield {"state": redis.url}


def kill_with_heir(launcher):
    """This is what a reboot does."""
    pid = launcher.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    [heir] = [child for child in children if "engine_launch.heir" in Path(f"/proc/{child}/cmdline").read_text()]
    os.kill(int(heir), signal.SIGKILL)
    launcher.process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_several_routers_lose_the_workers_and_get_them_back_with_the_cordon(machine, join, shared, number):
    async with router(**shared) as one, router(**shared) as two:
        async with join(one.url, "--join", two.url, "--plain", 2) as launcher:
            urls = await one.workers()
            assert len(urls) == 2 and await two.workers() == urls
            await two.cordon()
            launcher.process.send_signal(number)
            await launcher.exit_code()
        assert await one.workers() == await two.workers() == []
        async with join(one.url, two.url, "--plain", 2) as launcher:
            for each in (one, two):
                assert (await each.workers(), await each.workers("cordoned")) == (urls, [True, False])
                assert (await each.post("/generate", GENERATE)).status == 200
                assert "plain-0 was cordoned, and stays so until you run: fastlb uncordon http" in launcher.output
            for each in (one, two):
                await each.cordon("uncordon")
            await launcher.stop()
    assert not [path for path in (machine.home / "state").rglob("*") if path.is_file()]


async def test_a_cordon_holds_before_the_worker_can_serve(join):
    async with router() as http:
        async with join(http.url, "--plain", 1):
            await http.cordon()
        async with join(http.url, "--plain", 1, "--", "--hang", until="starting plain-0") as launcher:
            assert await http.workers("cordoned") == [True]
            launcher.process.terminate()
            await launcher.exit_code()
        assert await http.workers() == []


async def test_a_launch_waits_for_the_ports_of_one_that_still_drains(machine, join):
    drained = machine.home / "drained"
    async with router() as http, join(http.url, "--plain", 1, "--", "--stop-once-exists", drained) as old:
        url = await http.cordon()
        old.process.terminate()
        async with join(http.url, "--plain", 1, until="waiting for the fastlb-up that is stopping") as new:
            drained.touch()
            await new.says("Try:")
            assert (await http.workers(), await http.workers("cordoned")) == ([url], [True])


async def test_a_launch_clears_what_a_reboot_left_and_nothing_else(join):
    async with router(pd_disaggregation=True) as http, join(http.url, "--plain", 1):
        strangers = [*await http.workers(), f"http://127.0.0.1:{free_port()}"]
        await http.post("/workers", {"url": strangers[1]})
        async with join(http.url, "--plain", 2) as old:
            first, _ = (await http.workers())[2:]
            kill_with_heir(old)
        assert len(await http.workers()) == 4
        async with join(http.url, "--decode", 1):
            assert await http.workers() == [*strangers, first]
            assert (await http.workers("worker_type"))[-1] == "decode"


async def test_a_router_that_is_down_at_the_start_or_at_the_end(join, shared):
    port = free_port()
    late = f"http://127.0.0.1:{port}"
    async with router(**shared) as http, join(late, http.url, "--plain", 1) as launcher:
        assert f"{late} does not answer: Connection refused" in launcher.output
        assert f"Serving at {http.url}" in launcher.output
        [url] = await http.workers()
        async with router(port, **shared) as other:
            await launcher.says(f"plain-0 has joined {late}")
            await launcher.says(f"{late} answers again")
            assert await other.workers() == [url]
        await launcher.stop()
        assert await http.workers() == []
        assert f"fastlb remove {late} {url}" in launcher.output


async def test_a_replica_that_comes_late_does_not_undo_a_removal(machine, tmp_path, monkeypatch):
    monkeypatch.setattr("engine_launch.members.REJOIN_SECS", 0.01)
    port = free_port()
    with RedisServer(tmp_path) as redis:
        async with router(state=redis.url) as http, up(LaunchArgs(plain=1, join=[http.url, f"127.0.0.1:{port}"])):
            await http.delete(f"/workers/{(await http.workers('id'))[0]}")
            async with router(port, state=redis.url) as late:
                await asyncio.sleep(0.3)
                assert await http.workers() == await late.workers() == []


async def test_with_every_router_down_nothing_loads(machine, join):
    async with join(f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}", until="does not answer") as launcher:
        assert await launcher.exit_code() == 1
    assert not machine.starts


async def test_a_wrong_model_is_refused_before_it_loads(machine, join, other_model):
    async with router() as empty, router(worker_urls=[other_model.url]) as http:
        await http.cordon()
        async with join(empty.url, http.url, "--plain", 1, until="serves the model 'other', not 'M'") as launcher:
            assert await launcher.exit_code() == 1
        assert not machine.starts
        async with join(http.url, "--plain", 1, "--", "--served-model-name=other"):
            assert await http.workers("is_healthy") == [False, True]


@pytest.mark.parametrize("enable_igw", [True, False])
async def test_another_model_is_welcome_among_several_or_once_the_first_is_dead(join, other_model, enable_igw):
    async with router(worker_urls=[other_model.url], enable_igw=enable_igw) as http:
        if not enable_igw:
            await other_model.kill()
        async with join(http.url, "--plain", 1):
            assert await http.workers("model_id") == ["other", "M"]
            assert (await http.post("/generate", GENERATE | {"model": "M"})).status == 200


async def test_a_refusal_is_one_plain_sentence(join):
    async with router() as http, join(http.url, "--decode", 1, until="would not") as launcher:
        assert await launcher.exit_code() == 1
        why = "a decode worker needs a router that runs with --pd-disaggregation"
        assert launcher.output.splitlines()[-1] == f"fastlb-up: {http.url} would not add decode-0: {why}"


async def test_a_machine_with_no_folder_for_its_notes_still_joins(machine, join):
    (machine.home / "state").touch()
    async with router() as http, join(http.url, "--plain", 1) as launcher:
        assert await http.workers("is_healthy") == [True]
        assert launcher.output.count("set XDG_STATE_HOME") == 1


async def test_joining_adds_workers_and_leaving_removes_them(machine):
    keyed = fastlb.RouterArgs(port=0, admin_api_key="k")
    async with fastlb.Router(keyed) as router, httpx.AsyncClient(base_url=router.url) as http:
        http.headers["Authorization"] = "Bearer k"
        async with up(LaunchArgs(plain=2, join=router.url + "/"), keyed):
            assert len((await http.get("/workers")).json()["workers"]) == 2
            assert (await http.post("/generate", json=GENERATE)).status_code == 200
            assert (await http.post("/flush_cache")).status_code == 200
        assert (await http.get("/workers")).json()["workers"] == []
    assert not machine.running


async def test_workers_join_again_when_the_router_forgets_them_but_not_when_it_removes_them(machine, monkeypatch):
    monkeypatch.setattr("engine_launch.members.REJOIN_SECS", 0.01)
    options = fastlb.RouterArgs(port=free_port(), admin_api_key="k")
    async with AsyncExitStack() as joined, Client(f"http://127.0.0.1:{options.port}", bearer("k")) as http:

        async def both_ids():
            workers = (await http.get("/workers")).json["workers"]
            return [each["id"] for each in workers] if len(workers) == 2 else None

        async with fastlb.Router(options):
            await joined.enter_async_context(up(LaunchArgs(plain=2, join=http.url), options))
        async with fastlb.Router(options):
            removed, kept = await until(both_ids)
            assert (await http.post("/generate", GENERATE)).status == 200
            await http.delete(f"/workers/{removed}")
            await asyncio.sleep(0.2)
            assert [each["id"] for each in (await http.get("/workers")).json["workers"]] == [kept]
            await joined.aclose()


async def test_decode_workers_join_another_launch(machine):
    async with (
        up(LaunchArgs(), fastlb.RouterArgs(port=0, admin_api_key="k")) as first,
        up(LaunchArgs(decode=1, join=first.url), fastlb.RouterArgs(admin_api_key="k")),
        httpx.AsyncClient(base_url=first.url, headers={"Authorization": "Bearer k"}) as http,
    ):
        assert len((await http.get("/server_info")).json()["decode"]) == 2
        assert (await http.post("/flush_cache")).status_code == 200
        # The address is only compared: the refusal comes before anything listens or connects there.
        with pytest.raises(LaunchError, match="is on loopback"):
            async with up(LaunchArgs(join=first.url, worker_host="192.0.2.1"), fastlb.RouterArgs(admin_api_key="k")):
                pass


async def test_a_router_that_refuses_is_found_out_before_any_engine_loads(machine):
    async with fastlb.Router(fastlb.RouterArgs(port=0, admin_api_key="k")) as router:
        with pytest.raises(LaunchError, match=r"needs the router's --admin-api-key$"):
            async with up(LaunchArgs(plain=1, join=router.url)):
                pass
    assert not machine.starts
