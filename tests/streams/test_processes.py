"""When stream processes start and end, and what they take with them."""

import asyncio
import os
import re
import signal
import socket
import sys
from pathlib import Path

import pytest

import fastlb
from fastlb import compiled
from fastlb.streams import sizing
from tests.standin import Hold
from tests.support import STREAMED, is_whole, stays_pending, until
from tests.support.process import Command

from .support import lender_of, lent, pids_of, state_of

TRAINER = """
import multiprocessing, sys
import fastlb

options = {"port": 0, "worker_urls": sys.argv[-1:], "stream_processes": 1, "log_level": "info"}
multiprocessing.get_context("fork").Process(target=fastlb.serve, kwargs=options, daemon=True).start()
multiprocessing.active_children()[0].join()
"""


async def stream_process_of(command):
    await command.ready()
    return int(re.search(r"Started stream process (\d+)", command.output)[1])


def sockets_of(pid):
    return sum("socket" in os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir())


async def held_stream(command, engine, pid):
    hold, before = engine.inject(Hold(after=3)), sockets_of(pid)
    reply = await command.stream("/generate", STREAMED)
    await until(lambda: sockets_of(pid) == before + 2)
    return reply, hold


async def test_signal_to_every_process_lets_one_stream_finish_and_a_second_ends_the_other(cluster):
    engine = await cluster.start()
    async with Command.run("--worker-urls", engine.url, "--stream-processes", 1) as router:
        pid = await stream_process_of(router)
        (first, hold), (second, _) = [await held_stream(router, engine, pid) for _ in range(2)]
        for each in (pid, router.process.pid):
            os.kill(each, signal.SIGTERM)
        await until(lambda: "Stopping once" in router.output)
        hold.release()
        assert is_whole(await first.read())
        for each in (pid, router.process.pid):
            os.kill(each, signal.SIGINT)
        assert "shutting down" in (await second.read()).events[-1]["error"]["message"] and not second.complete
        assert await router.exit_code() == 0 and state_of(pid) == "X"


async def test_router_in_a_daemon_process_lends_and_leaves_nothing_when_it_is_killed(cluster):
    engine = await cluster.start()
    async with Command.run(engine.url, program=(sys.executable, "-c", TRAINER)) as trainer:
        pid = await stream_process_of(trainer)
        reply, _ = await held_stream(trainer, engine, pid)
        router = int(re.search(r"PPid:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
        os.kill(router, signal.SIGKILL)
        assert not (await reply.read()).complete
        await until(lambda: state_of(pid) in "ZX" and engine.generations[0].closed)


async def test_process_inherits_no_descriptor_and_imports_little(deploy, monkeypatch, capfd):
    monkeypatch.setenv("PYTHONVERBOSE", "1")
    with socket.socket() as inheritable:
        inheritable.set_inheritable(True)
        (pid,) = pids_of(await deploy())
        held = [os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
        assert f"socket:[{os.fstat(inheritable.fileno()).st_ino}]" not in held
    imported = set(re.findall(r"^import '([\w.]+)'", capfd.readouterr().err, re.MULTILINE))
    assert "fastlb.streams.wire" in imported and not imported & {"asyncio", "fastlb.args", "fastlb.router"}
    assert ("/streams/forwarder." in Path(f"/proc/{pid}/maps").read_text()) == compiled.is_active()


@pytest.mark.parametrize("command", [("/nowhere/python",), ("false",)], ids=["no program", "it exits"])
async def test_router_serves_though_no_process_starts(brisk, deploy, monkeypatch, caplog, command):
    monkeypatch.setattr("fastlb.streams.process._COMMAND", command)
    pair = await deploy()
    assert is_whole(await pair.generate(stream=True))
    await until(lambda: "tream process" in caplog.text and not lender_of(pair).processes)


async def test_auto_starts_a_process_under_load_lends_running_streams_and_stops_it_later(brisk, deploy, monkeypatch):
    for name, value in {
        "sizing.spare_cores": lambda: 1,
        "sizing._FEWEST_STREAMS": 2,
        "lender._LOAD_SECS": 0.05,
    }.items():
        monkeypatch.setattr(f"fastlb.streams.{name}", value)
    monkeypatch.setattr(sizing, "_BUSY", 2)
    pair = await deploy(stream_processes="auto", prometheus_port=0)
    hold = pair.decode.inject(Hold(after=3), times=None)
    replies = [await pair.stream("/generate", STREAMED) for _ in range(2)]
    await asyncio.sleep(0.15)
    assert not lender_of(pair).processes
    monkeypatch.setattr(sizing, "_BUSY", 1e-9)
    monkeypatch.setattr(sizing, "_CALM", 0)
    await lent(pair, 2)
    assert (await pair.metric("fastlb_stream_processes"), await pair.metric("fastlb_streams_lent")) == (1, 2)
    (pid,) = pids_of(pair)
    monkeypatch.setattr(sizing, "_CALM", 2)
    monkeypatch.setattr("fastlb.streams.lender._UNUSED_SECS", 0)
    ending = asyncio.create_task(until(lambda: state_of(pid) == "X"))
    assert await stays_pending(ending)
    hold.release()
    assert all([is_whole(await reply.read()) for reply in replies])
    await ending


@pytest.mark.parametrize(
    ("running", "router_load", "their_load", "streams", "wanted"),
    [
        (0, 0.3, 0, 5000, 0),
        (0, 0.9, 0, 5, 0),
        (0, 0.9, 0, 500, 1),
        (1, 0.1, 0.4, 0, 1),
        (2, 0.1, 2.0, 0, 4),
        (4, 0.1, 0.5, 0, 4),
        (4, 0.1, 0.1, 0, 0),
    ],
)
def test_sizing(running, router_load, their_load, streams, wanted):
    assert sizing.wanted(running, router_load, their_load, lambda: streams) == wanted


@pytest.mark.parametrize(
    ("groups", "files", "spare"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 15),
        ("0::/", {"cpu.max": "450000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 0),
        ("0::/pod/own", {"pod/own/cpu.max": "max 100000", "pod/cpu.max": "200000 100000"}, 1),
        ("2:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 15),
    ],
)
def test_spare_cores_follow_the_affinity_and_the_quota(tmp_path, monkeypatch, groups, files, spare):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{name}": files[name] for name in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert sizing.spare_cores(tmp_path) == spare


@pytest.mark.parametrize("value", ["many", -1, "1.5", None])
def test_bad_count_is_refused(value):
    with pytest.raises(ValueError, match="--stream-processes"):
        fastlb.RouterArgs(stream_processes=value).resolved()
