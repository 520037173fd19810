"""Run in a fresh network namespace: a decode worker on a second node, which then vanishes without a reset."""

import asyncio
import ctypes
import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager

from fastlb.fleet import connect
from tests.standin import Cluster, Hold
from tests.support import STREAMED, Deployment

CLONE_NEWNET = 0x40000000
libc = ctypes.CDLL(None)


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def on(node):
    """Sockets and commands that are made inside this block belong to the node's namespace."""
    with open("/proc/self/ns/net") as home:
        assert libc.setns(node.fileno(), CLONE_NEWNET) == 0
        yield
        assert libc.setns(home.fileno(), CLONE_NEWNET) == 0


async def main():
    connect.TCP_OPTIONS.update({socket.TCP_KEEPIDLE: 1, socket.TCP_KEEPINTVL: 1, socket.TCP_USER_TIMEOUT: 2000})
    with open("/proc/self/ns/net") as first:
        assert libc.unshare(CLONE_NEWNET) == 0
        ip("link set lo up", f"link add near type veth peer name far netns /proc/{os.getpid()}/fd/{first.fileno()}")
        ip("addr add 10.1.0.1/24 dev near", "link set near up")
        async with Cluster() as cluster:
            with on(first):
                ip("addr add 10.1.0.2/24 dev far", "link set far up")
                decode = await cluster.start("decode", host="10.1.0.2")
            prefill = await cluster.start("prefill", extra_info={"host": "0.0.0.0"})
            prefill.host = "10.1.0.1"  # Decode finds its rooms there.
            listed = [(f"http://localhost:{prefill.port}", None)]
            async with Deployment.start(cluster, [prefill], [decode], prefill_urls=listed) as pair:
                decode.inject(Hold(after=3))
                running = await pair.stream("/generate", STREAMED)
                with on(first):
                    ip("addr del 10.1.0.2/24 dev far")
                vanished = time.monotonic()
                await running.read()
                report = {
                    "bootstrap_host": decode.generations[0].json["bootstrap_host"],
                    "complete": running.complete,
                    "last": running.events[-1],
                    "seconds": time.monotonic() - vanished,
                }
                with on(first):
                    ip("addr add 10.1.0.2/24 dev far")
                    await decode.kill()
    print(json.dumps(report))


if __name__ == "__main__":
    asyncio.run(main())
