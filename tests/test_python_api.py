"""`serve`, `launch_router` and `Router`, wherever a program runs them."""

import asyncio
import json
import logging
import signal
import subprocess
import sys

import pytest

import fastlb
from perf.process import free_port
from tests.standin import Cluster, Hold
from tests.support import GENERATE, STREAMED, Client, Deployment, is_whole, request_bytes, stays_pending, until
from tests.support.process import answers

IMPORT_CHECK = """
import asyncio, gc, logging, os, resource, signal, sys, threading

def state():
    signals = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    loggers = [(log.level, log.handlers[:]) for log in (logging.getLogger(), logging.getLogger("fastlb"))]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE), gc.get_threshold(), gc.get_freeze_count()
    return signals, loggers, limits, threading.active_count(), dict(os.environ), type(asyncio.get_event_loop_policy())

before = state()
from fastlb import Router, RouterArgs, launch_router, serve
assert state() == before
assert not {"torch", "sglang", "lightkube", "grpc", "engine_launch"} & sys.modules.keys()
"""


def test_import_has_no_side_effects():
    run = subprocess.run([sys.executable, "-c", IMPORT_CHECK], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


async def test_router_leaves_the_callers_process_as_it_was(cluster):
    def state():
        return signal.getsignal(signal.SIGTERM), logging.getLogger().handlers[:]

    engine = await cluster.start()
    before, tasks = state(), asyncio.all_tasks()
    async with fastlb.Router(fastlb.RouterArgs(port=0, worker_urls=[engine.url], prometheus_port=0)) as router:
        assert await answers(router.url)
        assert state() == before
    assert not await answers(router.url, "/health") and not await answers(router.metrics_url, "/metrics")
    await until(lambda: asyncio.all_tasks() == tasks, patience=1)


async def test_callers_args_are_not_changed():
    args = fastlb.RouterArgs(port=0, mini_lb=True)
    async with fastlb.Router(args) as router:
        assert (args, router.args.policy) == (fastlb.RouterArgs(port=0, mini_lb=True), "random")


def test_router_runs_on_the_standard_loop():
    async def main():
        async with Cluster() as cluster, Deployment.start(cluster) as pair:
            return await pair.generate(stream=True), await pair.generate(padding="x" * 1_000_000)

    assert all(map(is_whole, asyncio.run(main())))


@pytest.mark.parametrize("phase", ["streaming", "in prefill", "queued"])
async def test_leaving_the_block_lets_accepted_requests_finish(cluster, phase):
    engine = await cluster.start()
    hold = engine.inject(Hold(after=3 if phase == "streaming" else 0))
    args = fastlb.RouterArgs(port=0, worker_urls=[engine.url], max_concurrent_requests=1)
    router = await fastlb.Router(args).__aenter__()
    async with Client(router.url) as client:
        requests = [client.post("/generate", STREAMED) for _ in range(2 if phase == "queued" else 1)]
        assert await stays_pending(*requests)
        await hold.hit.wait()
        leaving = asyncio.create_task(router.__aexit__(None, None, None))
        assert await stays_pending(leaving)
        assert not await answers(router.url)
        hold.release()
        assert all(map(is_whole, await asyncio.gather(*requests)))
        await asyncio.wait_for(leaving, 10)


@pytest.mark.parametrize("listed", [False, True], ids=["no workers listed", "ready once"])
async def test_startup_timeout_spares_a_router_that_is_merely_empty_or_was_ready(deploy, listed):
    router = await deploy(0, 0, int(listed), worker_startup_timeout_secs=0.3)
    if listed:
        await router.plain.kill()
    await asyncio.sleep(0.4)
    assert await answers(router.url, "/health")


def test_serve_refuses_an_unknown_option():
    with pytest.raises(TypeError, match="enable_mesh"):
        fastlb.serve(enable_mesh=True)


async def test_serve_blocks_off_the_main_thread_and_raises_when_workers_never_come(cluster):
    engine, port = await cluster.start(), free_port()
    await engine.kill()
    options = {"port": port, "worker_urls": [engine.url], "worker_startup_timeout_secs": 1, "log_level": "critical"}
    serving = asyncio.create_task(asyncio.to_thread(fastlb.serve, **options))
    await until(lambda: answers(f"http://127.0.0.1:{port}", "/health"))
    with pytest.raises(Exception, match=engine.url):
        await serving


TUNING = """
import gc, json, resource, sys, threading
import fastlb

def state():
    return [resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 100, gc.get_threshold()[0], gc.get_freeze_count() > 1000]

async def report(router):
    print(json.dumps(state()))

fastlb.Router.serve_forever = report
resource.setrlimit(resource.RLIMIT_NOFILE, (100, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
gc.set_threshold(123)
exec(sys.argv[1])
print(json.dumps(state()))
"""
TUNED, COLLECTOR_UNTOUCHED = [True, 5000, True], [True, 123, False]
PROGRAMS = {
    "serve": ("fastlb.serve(port=0)", TUNED),
    "the command": (
        "import fastlb.cli; fastlb.cli.main('--port 0 --prometheus-port 0 --log-level error'.split())",
        TUNED,
    ),
    "fastlb-up": ("import engine_launch.cli as up; up.serve = lambda *_, **__: report(None); up.main([])", TUNED),
    "on a thread": (
        "thread = threading.Thread(target=fastlb.serve, kwargs={'port': 0}); thread.start(); thread.join()",
        COLLECTOR_UNTOUCHED,
    ),
    "beside a thread": (
        "threading.Thread(target=threading.Event().wait, daemon=True).start(); fastlb.serve(port=0)",
        COLLECTOR_UNTOUCHED,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_a_router_that_has_the_process_to_itself_tunes_the_collector_and_it_restores_it(name):
    program, while_serving = PROGRAMS[name]
    printed = subprocess.check_output([sys.executable, "-c", TUNING, program], text=True)
    assert [json.loads(line) for line in printed.splitlines()] == [while_serving, COLLECTOR_UNTOUCHED]


SLIME = """
import argparse, multiprocessing, sys
import fastlb

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    fastlb.RouterArgs.add_cli_args(parser, use_router_prefix=True, exclude_host_port=True)
    args = fastlb.RouterArgs.from_cli_args(parser.parse_args(["--router-policy", "manual"]), use_router_prefix=True)
    args.host, args.port, args.prometheus_port = "[::1]", int(sys.argv[2]), 0
    args.pd_disaggregation = args.disable_circuit_breaker = args.disable_health_check = True
    multiprocessing.get_context(sys.argv[1]).Process(target=fastlb.launch_router, args=(args,), daemon=True).start()
    sys.stdin.read()
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
async def test_launch_router_in_a_daemon_process_as_rl_frameworks_do(cluster, start_method):
    port = free_port()
    trainer = await asyncio.create_subprocess_exec(
        sys.executable, "-c", SLIME, start_method, str(port), stdin=subprocess.PIPE
    )
    try:
        async with Client(f"http://[::1]:{port}") as client:
            await until(lambda: answers(client.url, "/health"))
            for role in ("prefill", "decode"):
                await client.post("/workers", {"url": (await cluster.start(role)).url, "worker_type": role})
            assert is_whole(await client.post("/generate", GENERATE, {"x-smg-routing-key": "a"}))
    finally:
        trainer.stdin.close()
        assert await asyncio.wait_for(trainer.wait(), 10) == 0
    assert not await answers(client.url, "/health")


async def test_stopping_router_serves_open_connections_and_cuts_what_outlasts_the_grace_period(cluster):
    engine = await cluster.start()
    engine.inject(Hold(after=3))
    args = fastlb.RouterArgs(port=0, worker_urls=[engine.url], shutdown_grace_period_secs=2)
    router = await fastlb.Router(args).__aenter__()
    async with Client(router.url) as client:
        running = await client.stream("/generate", STREAMED)
        connection = await client.connect()
        leaving = asyncio.create_task(router.__aexit__(None, None, None))
        connection.send(request_bytes("POST", "/generate", GENERATE))
        assert is_whole(await connection.reply())
        await leaving
        assert not (await running.read()).complete


async def test_stopping_router_still_lets_a_trainer_release_the_held_requests(cluster):
    router = await fastlb.Router(fastlb.RouterArgs(port=0, worker_urls=[(await cluster.start()).url])).__aenter__()
    async with Client(router.url) as client:
        await client.post("/pause_generation")
        held = client.post("/generate", GENERATE)
        assert await stays_pending(held)
        connection = await client.connect()
        leaving = asyncio.create_task(router.__aexit__(None, None, None))
        connection.send(request_bytes("POST", "/continue_generation"))
        assert is_whole(await held)
        await asyncio.wait_for(leaving, 10)
