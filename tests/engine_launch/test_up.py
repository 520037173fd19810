import asyncio
import json
import signal
import socket
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
import pytest

import fastlb
from engine_launch import LaunchArgs, LaunchError, up
from tests.support import Client, bearer, until
from tests.support.process import free_port

GENERATE = {"text": "Hello", "sampling_params": {"max_new_tokens": 2}}


@asynccontextmanager
async def fastlb_up(*flags):
    command = [sys.executable, "-m", "engine_launch", "--model", "M", "--port", "0", "--prometheus-port", "0", *flags]
    launcher = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        yield launcher
    finally:
        if launcher.returncode is None:
            launcher.kill()
        await launcher.wait()


async def test_the_router_gets_its_options_and_the_workers_keys(machine):
    options = fastlb.RouterArgs(port=0, api_key="k")
    async with up(LaunchArgs(prefill=2, plain=1), options) as stack, httpx.AsyncClient(base_url=stack.url) as http:
        assert (await http.post("/flush_cache")).status_code == 401
        http.headers["Authorization"] = "Bearer k"
        assert (await http.post("/flush_cache")).status_code == 200
        roles = sorted(worker["worker_type"] for worker in (await http.get("/workers")).json()["workers"])
        assert roles == ["decode", "prefill", "prefill", "regular"]
    assert {start["keys"]["api-key"] for start in machine.starts} == {"k"}
    assert not machine.running


async def test_a_taken_router_port_is_refused_before_any_engine_loads(machine):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(LaunchError, match="another with --port"):
        async with up(LaunchArgs(), fastlb.RouterArgs(port=taken.getsockname()[1])):
            pass
    assert not machine.starts


async def test_the_demo_answers_and_prints_a_command_that_works(machine):
    async with fastlb_up("--plain", "1", "--demo") as launcher:
        _, answer = (await launcher.stdout.readuntil(b"Try:\n")).strip().splitlines()[:2]
        assert answer
        curl = await asyncio.create_subprocess_shell(await launcher.stdout.readline(), stdout=asyncio.subprocess.PIPE)
        assert json.loads((await curl.communicate())[0])["choices"][0]["message"]["content"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)])
async def test_no_process_outlives_the_command(machine, number, status):
    async with fastlb_up() as launcher:
        await launcher.stdout.readuntil(b"Try:\n")
        assert len(machine.running) == 4
        launcher.send_signal(number)
        assert await launcher.wait() == status
    await until(lambda: not machine.running)


async def test_ctrl_c_while_engines_load(machine):
    async with fastlb_up("--", "--hang") as launcher:
        await until(lambda: len(machine.starts) == 2)
        launcher.send_signal(signal.SIGINT)
        assert await launcher.wait() == 130
    assert not machine.running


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
    monkeypatch.setattr("engine_launch.join.REJOIN_SECS", 0.01)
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
        with pytest.raises(LaunchError, match="gave 401"):
            async with up(LaunchArgs(plain=1, join=router.url)):
                pass
    assert not machine.starts
