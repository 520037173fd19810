"""The `fastlb` command, as a process."""

import asyncio
import resource
import signal
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from fastlb import compiled
from perf.process import free_port
from tests.standin import Hold, Stall
from tests.support import GENERATE, STREAMED, is_whole, request_bytes, until
from tests.support.process import Command, answers


@asynccontextmanager
async def streaming(cluster, *flags):
    """A router with one stream under way, which runs until its hold is released."""
    engine = await cluster.start()
    hold = engine.inject(Hold(after=3))
    async with Command.run("--worker-urls", engine.url, *flags) as command:
        await command.ready()
        yield command, hold, await command.stream("/generate", STREAMED)


async def test_installed_command_serves_a_pair_given_with_typing_slips(cluster):
    prefill, decode = await cluster.start("prefill"), await cluster.start("decode")
    flags = ["--pd-disaggregation", "--prefill", f"127.0.0.1:{prefill.port}", "None", "--decode", f"{decode.url}/"]
    async with Command.run(*flags, program=[Path(sys.executable).with_name("fastlb")]) as command:
        await command.ready()
        assert is_whole(await command.post("/generate", GENERATE))
        await until(lambda: decode.url in command.output.partition("/generate")[2])  # The access log names the worker.


@pytest.mark.parametrize("wanted", [True, False])
async def test_log_says_whether_the_hot_path_is_compiled(monkeypatch, wanted):
    says = "is compiled" if wanted and compiled.is_active() else "is not compiled"
    if not wanted:
        monkeypatch.setenv("FASTLB_COMPILED", "0")
    async with Command.run() as command:
        await command.listening()
        assert f"The hot path {says}" in command.output


async def test_grace_period_ends_a_stream_that_does_not_finish(cluster):
    async with streaming(cluster, "--shutdown-grace-period-secs", 0.2) as (command, _, reply):
        command.process.terminate()
        assert await command.exit_code() == 0
        assert not is_whole(await reply.read())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_second_signal_exits_now(cluster, number):
    async with streaming(cluster) as (command, _, reply):
        said = len(command.output)
        command.process.send_signal(number)
        await until(lambda: len(command.output) > said)
        command.process.send_signal(number)
        await command.exit_code()
        assert not (await reply.read()).complete
    assert "Traceback" not in command.output


async def test_it_listens_at_once_and_ctrl_c_works_while_a_worker_is_silent(cluster):
    engine = await cluster.start()
    engine.inject(Stall(), "*", times=None)
    async with Command.run("--worker-urls", engine.url) as command:
        await command.listening()
        assert await answers(command.url, "/health")
        command.process.send_signal(signal.SIGINT)
        await asyncio.wait_for(command.exit_code(), 5)
    assert "Traceback" not in command.output


@pytest.mark.parametrize("trouble", ["down", "wrong role"])
async def test_startup_timeout_ends_it_with_a_clear_error(cluster, trouble):
    engine = await cluster.start("decode")
    if trouble == "down":
        await engine.kill()
    async with Command.run("--worker-urls", engine.url, "--worker-startup-timeout-secs", 0.3) as command:
        assert await command.exit_code() == 1
    assert engine.url in command.output.splitlines()[-1] and "Traceback" not in command.output
    assert trouble == "down" or "decode" in command.output.splitlines()[-1]


@pytest.mark.parametrize("flag", ["--port", "--prometheus-port"])
async def test_port_in_use_is_a_clear_error(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        async with Command.run(flag, port) as command:
            assert await command.exit_code() == 1
    assert str(port) in command.output and "Traceback" not in command.output


async def test_soft_limit_on_descriptors_is_raised():
    program = ["sh", "-c", 'ulimit -Sn 100 && exec "$0" -m fastlb "$@"', sys.executable]
    async with Command.run(program=program) as command:
        await command.listening()
        assert resource.prlimit(command.process.pid, resource.RLIMIT_NOFILE)[0] > 100


async def test_log_dir_and_log_level(cluster, tmp_path):
    engine, folder, port = await cluster.start(), tmp_path / "new" / "logs", free_port()
    await engine.kill()
    flags = ["--worker-urls", engine.url, "--log-dir", folder, "--log-level", "WARN", "--port", port]
    async with Command.run(*flags) as command:
        command.url = f"http://127.0.0.1:{port}"
        await until(lambda: engine.url in command.output)
        await until(lambda: answers(command.url, "/health"))
        command.process.terminate()
        await command.exit_code()
    logged = "".join(path.read_text() for path in folder.iterdir())
    assert engine.url in logged and "listening" not in (logged + command.output).lower()


async def test_running_out_of_descriptors_is_a_503_that_ejects_nobody(cluster):
    engine = await cluster.start()
    hold = engine.inject(Hold(after=3), times=None)
    program = ["sh", "-c", 'ulimit -n 60 && exec "$0" -m fastlb "$@"', sys.executable]
    flags = ["--worker-urls", engine.url, "--disable-retries", "--cb-failure-threshold", 1]
    async with Command.run(*flags, program=program) as command:
        await command.ready()
        connections = [await command.connect(request_bytes("GET", "/health")) for _ in range(30)]
        for connection in connections:
            await connection.reply("GET")
        for connection in connections:
            connection.send(request_bytes("POST", "/generate", STREAMED))
        assert {(await connection.head()).status for connection in connections} == {200, 503}
        hold.release()
        for connection in connections:
            connection.close()
        await until(lambda: answers(command.url))
