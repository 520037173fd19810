import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import pytest

import fastlb
from engine_launch import LaunchArgs, LaunchError, up
from perf.process import free_port
from tests.support import Client, until

from .support import launch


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


async def test_access_lines_wait_for_the_end_of_the_demo(machine):
    port = free_port()
    async with launch("--plain", 1, "--demo", "--port", port, "--", "--token-delay", 0.1) as launcher:
        await launcher.says("what is a load balancer?")
        async with Client(f"http://127.0.0.1:{port}") as http:
            await http.get("/nowhere")
        await launcher.says("ACCESS GET /nowhere")
        assert "ACCESS" not in launcher.output.partition("Try:")[0]


async def test_the_status_page_is_named(machine):
    port = free_port()
    async with launch("--plain", 1, "--port", 0, "--prometheus-port", port) as launcher:
        await launcher.says(f"Status page: http://127.0.0.1:{port}/\n")


async def test_a_crash_shows_the_log_without_polls_and_warns_of_the_role(machine):
    async with launch("--port", 0, "--", "--polls", 1000, "--enable-pd-role-switch") as launcher:
        await launcher.says("Try:")
        [decode] = [start for start in machine.starts if "decode" in start["argv"]]
        os.kill(decode["pids"][0], signal.SIGKILL)
        await launcher.says("decode-0 comes back as a decode worker")
        assert "without polls:\nsettings:" in launcher.output
        assert "GET /ready HTTP" not in launcher.output


@pytest.mark.parametrize(
    ("flags", "module", "extra"),
    [
        ("--grpc", "tokenizers", "grpc"),
        ("--state redis://127.0.0.1:9", "redis", "redis"),
        ("--enable-trace", "opentelemetry", "trace"),
        ("--service-discovery --selector app=x", "lightkube", "kubernetes"),
    ],
)
async def test_a_missing_extra_is_named_before_any_engine_loads(machine, flags, module, extra):
    (machine.home / f"{module}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    async with launch("--plain", 1, "--port", 0, *flags.split()) as launcher:
        assert await launcher.exit_code() == 1
        assert f"needs {module}: run `pip install '.[{extra}]'`" in launcher.output
    assert not machine.starts


def test_make_demo_installs_little_and_leaves_the_rest_to_make_test(tmp_path):
    for name in ("Makefile", "pyproject.toml", "setup.py", "fastlb", "tests"):
        (tmp_path / name).symlink_to(Path(__file__).parents[2] / name)

    def steps(target):
        return subprocess.check_output(["make", "--dry-run", target], cwd=tmp_path, text=True)

    demo = steps("demo")
    assert demo.index("downloads") < demo.index("pip install")
    assert "[dev]" not in demo and "--quiet" not in demo
    assert all(line.startswith("FASTLB_COMPILED=0") for line in demo.splitlines() if "--editable" in line)
    (tmp_path / ".venv").mkdir()
    subprocess.run(["make", "--touch", ".venv/demo"], cwd=tmp_path, check=True)
    assert "pip install" not in steps("demo")
    assert "[dev]" in steps("test")
