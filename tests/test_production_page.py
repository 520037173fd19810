"""Follows docs/production.md on one machine. Only its addresses are changed, and SGLang is a stand-in."""

import asyncio
import json
import os
import re
import shlex
import signal
import socket
import sys
import tomllib
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import pytest

from tests.engine_launch import conftest as launching
from tests.programs import program
from tests.support import STREAMED, Client, bearer, is_whole, until
from tests.support.process import Command, answers
from tests.support.redis import RedisServer

ROOT = Path(__file__).parents[1]
ROUTERS, ENGINES = ("10.0.0.1", "10.0.0.2"), ("10.0.0.3", "10.0.0.4")
# Stand-ins can pair only within one process. So this asks the test for an engine, which lives as long as it does.
LAUNCH_SERVER = """
import json, os, socket, sys
test = socket.create_connection(("127.0.0.1", int(os.environ["STANDIN_PORT"])))
test.sendall(json.dumps(sys.argv[1:]).encode() + b"\\n")
test.recv(1)
"""

machine = launching.machine
pytestmark = pytest.mark.timeout(200)


class Reader:
    """Takes the page's code blocks in their order, and runs them in `home`."""

    def __init__(self, home, stack):
        self.blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/production.md").read_text(), re.DOTALL)
        self.addresses = {"0.0.0.0": "127.0.0.1"}
        self._home, self._stack = home, stack

    def next(self):
        return self.blocks.pop(0)

    def reserve(self, address):
        """Find a port for an address of the page. This socket never listens, and keeps other tests off the port."""
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self.addresses[address] = f"127.0.0.1:{holder.getsockname()[1]}"

    def port(self, address):
        return self.addresses[address].partition(":")[2]

    def url(self, address):
        return f"http://{self.addresses[address]}"

    def local(self, text):
        """An address with no stand-in raises KeyError, so nothing leaves this machine."""
        return re.sub(r"\d+(\.\d+){3}(:\d+)?", lambda found: self.addresses[found[0]], text)

    def _shell(self, script):
        return Command.start("sh", "-ec", f"cd {self._home}; set -a; [ ! -f fastlb.env ] || . ./fastlb.env\n{script}")

    async def run(self, block):
        async with self._shell(self.local(block)) as command:
            assert await command.exit_code() == 0, command.output
        return command.output

    async def serve(self, block, flags, variables=""):
        return await self._stack.enter_async_context(self._shell(f"{variables} exec {self.local(block)[:-1]} {flags}"))


@asynccontextmanager
async def sglang(cluster):
    """Starts the engines that LAUNCH_SERVER asks for, as their flags say. Gives its port."""

    async def run(reader, writer):
        words = json.loads(await reader.readline())
        flags = dict(zip(words[::2], words[1::2], strict=True))
        keys = json.loads(Path(flags["--config"]).read_text())
        engine = await cluster.start(
            flags["--disaggregation-mode"],
            model=flags["--model-path"],
            host=flags["--host"],
            port=int(flags["--port"]),
            bootstrap_port=int(flags["--disaggregation-bootstrap-port"]),
            api_key=keys["api-key"],
            admin_key=keys["admin-api-key"],
            token_delay=0.01,
        )
        with suppress(OSError):
            await reader.read()
        await engine.close()
        writer.close()

    async with await asyncio.start_server(run, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1]


@asynccontextmanager
async def traffic(urls, key):
    """One client of each router streams answers during the block. All must be whole."""
    ending = asyncio.Event()

    async def ask(url):
        async with Client(url) as client:
            while not ending.is_set():
                assert is_whole(await client.post("/generate", STREAMED, bearer(key)), weights="Qwen/Qwen3-8B")

    asking = asyncio.gather(*map(ask, urls))
    try:
        yield
    finally:
        ending.set()
        await asking


@pytest.fixture
async def page(machine, cluster, monkeypatch):
    home = machine.home
    (home / "sglang/launch_server.py").write_text(LAUNCH_SERVER)
    (home / "alerts.yaml").symlink_to(ROOT / "deploy/chart/files/alerts.yaml")
    (home / "bin").mkdir()
    for name, module in {"fastlb": "fastlb", "fastlb-up": "engine_launch"}.items():
        (home / "bin" / name).write_text(f'#!/bin/sh\nexec {sys.executable} -m {module} "$@"\n')
        (home / "bin" / name).chmod(0o700)
    for name in ("curl", "openssl", "prometheus"):
        (home / "bin" / name).symlink_to(program(name))
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    async with sglang(cluster) as port, AsyncExitStack() as stack:
        monkeypatch.setenv("STANDIN_PORT", str(port))
        yield Reader(home, stack), stack


async def says(command, text):
    await until(lambda: text in command.output or command.process.returncode is not None)
    assert text in command.output


async def stop(command):
    command.process.send_signal(signal.SIGTERM)
    assert await command.exit_code() == 0, command.output


async def get(url, path, headers=None):
    async with Client(url) as client:
        return await client.get(path, headers)


async def test_the_page_leads_from_nothing_to_production(page, machine):
    (reader, stack), home = page, machine.home

    # Install. This one block is not run.
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert re.fullmatch(r"pip install '\.\[(\w+)\]'\n", reader.next())[1] in extras

    # Keys
    await reader.run(reader.next())
    secrets = dict(re.findall(r"FASTLB_(\w+)=(\w{32})", (home / "fastlb.env").read_text()))
    key, admin_key = secrets["API_KEY"], secrets["ADMIN_API_KEY"]

    # Routers
    reader.addresses["10.0.0.5"] = "127.0.0.1"
    name, *flags = shlex.split(await reader.run(f"echo {reader.next()}"))
    assert name == "redis-server"
    reader.addresses["10.0.0.5:6379"] = f"127.0.0.1:{stack.enter_context(RedisServer(home, *flags)).port}"
    for address in ["10.0.0.5:9090", *(f"{host}:{port}" for host in ROUTERS for port in (30000, 29000))]:
        reader.reserve(address)
    urls, router_block = [reader.url(f"{host}:30000") for host in ROUTERS], reader.next()

    def start_router(host):
        ports = reader.port(f"{host}:30000"), reader.port(f"{host}:29000")
        return reader.serve(router_block, "--port {} --prometheus-port {}".format(*ports))

    routers = [await start_router(host) for host in ROUTERS]
    for router in routers:
        await says(router, "Listening on")

    # Engines
    engine_block = reader.next()

    async def start_engines(host):
        first = 10000 + os.getpid() % 100 * 100 + 50 * ENGINES.index(host)
        launcher = await reader.serve(engine_block, f"--worker-port {first}", f"XDG_STATE_HOME={home}/{host}")
        await says(launcher, "Serving at")
        for role, port in (("prefill", 31000), ("decode", 31010)):
            address = re.search(rf"{role}-0 is ready at http://(\S+)", launcher.output)[1]
            assert reader.addresses.setdefault(f"{host}:{port}", address) == address
        return launcher

    async def have_states(*states):
        """A restarted prefill worker is kept out for 12 s, and the test does not wait for that."""
        for url in urls:
            [model] = (await get(url, "/status", bearer(admin_key))).json["models"]
            if sorted(each["state"].replace("restarted", "serving") for each in model["workers"]) != sorted(states):
                return False
        return True

    launchers = await asyncio.gather(*map(start_engines, ENGINES))
    await until(lambda: have_states(*["serving"] * 4))
    assert "2 of 2 prefill, 2 of 2 decode workers serve" in await reader.run(reader.next())
    assert (await get(urls[0], "/v1/models")).status == (await get(urls[0], "/status", bearer(key))).status == 401

    # Clients
    (home / "client.py").write_text(reader.local(reader.next()))
    printed = await reader.run(f"{sys.executable} client.py")
    assert printed.strip() and printed == printed[: len(printed) // 2] * 2, "both SDKs print the same answer"

    # Monitoring
    assert (await get(reader.url("10.0.0.1:29000"), "/", {"accept": "text/html"})).text.startswith("<!")
    (home / "prometheus.yml").write_text(reader.local(reader.next()).replace("15s", "500ms"))
    await reader.serve(reader.next(), f"--web.listen-address={reader.addresses['10.0.0.5:9090']}")

    # Upgrade the workers
    async with traffic(urls, key):
        assert (await reader.run(reader.next())).count("is drained") == 2
        await stop(launchers[0])
        await start_engines(ENGINES[0])
        await until(lambda: have_states("cordoned", "cordoned", "serving", "serving"))
        await reader.run(reader.next())

    # Upgrade the routers
    async with traffic(urls[1:], key):
        await stop(routers[0])
        await start_router(ROUTERS[0])
        await reader.run(reader.next())
        assert await answers(urls[0])
    async with traffic(urls, key):
        await until(lambda: have_states(*["serving"] * 4))

    async def prometheus_sees_both():
        reply = await get(reader.url("10.0.0.5:9090"), "/api/v1/query?query=fastlb_ready")
        return [each["value"][1] for each in reply.json["data"]["result"]] == ["1", "1"]

    await until(lambda: answers(reader.url("10.0.0.5:9090"), "/-/ready"))
    await until(prometheus_sees_both)
    assert "FastlbCannotServe" in (await get(reader.url("10.0.0.5:9090"), "/api/v1/rules")).text
    assert reader.blocks == []
