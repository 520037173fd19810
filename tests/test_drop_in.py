"""The opt-in sglang_router package, installed with pip and used as slime and miles use it."""

import asyncio
import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from packaging.version import parse

import fastlb
from perf.process import free_port
from tests.support import GENERATE, Client, is_whole, until
from tests.support.process import Command, answers

ROOT = Path(__file__).parents[1]

# Each trainer parses its flags, sets attributes, and runs the router in a daemon process. This one ends with its input.
TRAINER = """
import argparse, multiprocessing, sys
from sglang_router.launch_router import RouterArgs, launch_router

parser = argparse.ArgumentParser()
parser.add_argument("--sglang-router-port", type=int)
RouterArgs.add_cli_args(parser, use_router_prefix=True, exclude_host_port=True)
{parse}
router_args = RouterArgs.from_cli_args(args, use_router_prefix=True)
router_args.host, router_args.port, router_args.prometheus_port = "127.0.0.1", args.sglang_router_port, 0
router_args.request_timeout_secs = 14400
router_args.pd_disaggregation = True
{configure}
multiprocessing.get_context("{start}").Process(target=launch_router, args=(router_args,), daemon=True).start()
sys.stdin.read()
"""
SLIME = TRAINER.format(
    parse="parser.set_defaults(router_log_level='warn'); args, _ = parser.parse_known_args()",
    configure="router_args.disable_circuit_breaker = router_args.disable_health_check = True",
    start="fork",
)
MILES = TRAINER.format(
    parse="args = parser.parse_args(); args.router_dp_aware = True; args.router_assignment_mode = 'min_load'",
    configure="router_args.log_level = 'warn'; router_args.policy = 'manual'",
    start="spawn",
)
BY_CLASS = SLIME.replace(
    "import RouterArgs, launch_router", "import RouterArgs\nfrom sglang_router.router import Router"
)
BY_CLASS = BY_CLASS.replace("launch_router, args=(router_args,)", "Router.from_args(router_args).start")
MILES_FLAGS = "--router-health-check-interval-secs 15 --router-health-failure-threshold 40"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drop_in")
    source = shutil.copytree(ROOT / "deploy/sglang-router", folder / "source")  # pip builds inside the source folder.
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", folder / "site", source], check=True)
    return folder / "site"


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (site, ROOT))))


def python(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True)


@asynccontextmanager
async def trainer(program, flags):
    port = free_port()
    words = ["-c", program, "--sglang-router-port", str(port), *flags.split()]
    process = await asyncio.create_subprocess_exec(sys.executable, *words, stdin=subprocess.PIPE)
    url = f"http://127.0.0.1:{port}"
    try:
        await until(lambda: answers(url, "/health"))
        async with Client(url) as client:
            yield client
    finally:
        process.stdin.close()
        await process.wait()
    assert process.returncode == 0
    assert not await answers(url, "/health")


def test_fastlb_has_the_version_of_its_project():
    assert fastlb.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert not hasattr(fastlb, "version")


def test_the_package_only_re_exports_and_reads_as_a_recent_sglang_router(installed):
    program = """
import fastlb, importlib.metadata, sglang_router
from sglang_router import launch_router, launch_server, router_args
for module in launch_router, launch_server, router_args:
    assert module.RouterArgs is fastlb.RouterArgs and module.launch_router is fastlb.launch_router
print(sglang_router.__version__, importlib.metadata.version("sglang-router"))
"""
    result = python("-c", program)
    assert result.returncode == 0, result.stderr
    attribute, distribution = result.stdout.split()
    assert parse(attribute) == parse(distribution) >= parse("0.3.2")


@pytest.mark.parametrize(
    ("program", "flags"),
    [
        (SLIME, "--router-policy consistent_hashing --lr 1e-6"),
        (MILES, MILES_FLAGS),
        (BY_CLASS, "--router-policy manual"),
    ],
    ids=["slime", "miles", "Router"],
)
async def test_a_trainer_starts_the_router_registers_rolls_out_and_removes_an_engine(
    installed, cluster, program, flags
):
    prefills, decode = [await cluster.start("prefill") for _ in range(3)], await cluster.start("decode")
    bodies = [{"url": each.url, "worker_type": "prefill", "bootstrap_port": each.bootstrap_port} for each in prefills]
    async with trainer(program, flags) as router:

        async def roll_out():
            for number in range(6):
                body = {"input_ids": [number + 1] * 8, "sampling_params": {"max_new_tokens": 4}, "return_logprob": True}
                reply = await router.post("/generate", body, headers={"X-SMG-Routing-Key": "session"})
                assert len(reply.json["meta_info"]["output_token_logprobs"]) == 4

        for body in [*bodies, {"url": decode.url, "worker_type": "decode"}]:
            assert (await router.post("/workers", body)).status == 202
        await roll_out()
        [home] = [engine for engine in prefills if engine.generations]

        ids = {worker["url"]: worker["id"] for worker in (await router.get("/workers")).json["workers"]}
        assert (await router.delete(f"/workers/{ids[home.url]}")).status == 202
        await roll_out()
        assert sorted(len(engine.generations) for engine in prefills) == [0, 6, 6]


async def test_launch_router_runs_as_a_program(installed, cluster):
    engine = await cluster.start()
    program = [sys.executable, "-m", "sglang_router.launch_router"]
    async with Command.run("--worker-urls", engine.url, program=program) as command:
        await command.ready()
        assert is_whole(await command.post("/generate", GENERATE))


def test_launch_server_as_a_program_says_what_starts_engines(installed):
    result = python("-m", "sglang_router.launch_server", "--model-path", "m")
    assert result.returncode == 2 and "fastlb-up" in result.stderr
