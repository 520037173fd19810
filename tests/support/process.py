"""The router as a process of its own."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

from .client import Client
from .waiting import PATIENCE, until


def in_own_network(module):
    """Run a module in a network namespace of its own. Returns the JSON that it prints, and its log."""
    unshare = ["unshare", "--map-root-user", "--net"]
    if subprocess.run(["sh", "-c", f"{' '.join(unshare)} ip link add type veth"], capture_output=True).returncode:
        pytest.skip("needs unprivileged network namespaces and `ip`")
    run = subprocess.run([*unshare, sys.executable, "-m", module], capture_output=True, text=True, timeout=50)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout), run.stderr


async def answers(url, path="/readiness"):
    try:
        async with Client(url) as client:
            return (await client.get(path)).status == 200
    except OSError:
        return False


class Command(Client):
    """A running `python -m fastlb`, and a client of it once it listens."""

    def __init__(self, process):
        super().__init__(None)
        self.process, self.output = process, ""
        self._reading = asyncio.create_task(self._read())

    async def _read(self):
        while data := await self.process.stdout.read(1 << 16):
            self.output += data.decode()

    @classmethod
    def run(cls, *flags, program=(sys.executable, "-m", "fastlb")):
        return cls.start(*program, "--port", 0, "--prometheus-port", 0, *flags)

    @classmethod
    @asynccontextmanager
    async def start(cls, *words):
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
        async with cls(await asyncio.create_subprocess_exec(*map(str, words), **pipes)) as self:
            try:
                yield self
            finally:
                if self.process.returncode is None:
                    self.process.kill()
                await self.exit_code()

    async def listening(self):
        self.url = (await until(lambda: re.search(r"(?i)listening on (http://[^\s,;]+)", self.output)))[1]

    async def ready(self):
        await self.listening()
        await until(lambda: answers(self.url))

    async def exit_code(self):
        await asyncio.wait_for(self._reading, PATIENCE)
        return await self.process.wait()
