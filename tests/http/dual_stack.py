"""Listens on every address, so it runs in a network namespace of its own. It prints what each family's caller got."""

import asyncio
import json
import subprocess

import uvloop

import fastlb
from tests.support import Client


async def main() -> None:
    statuses = []
    for host, shared in (("::", False), ("[::]", True)):
        args = fastlb.RouterArgs(host=host, prometheus_host=host, prometheus_port=29000, reuse_port=shared)
        async with fastlb.Router(args):
            for address in ("127.0.0.1", "[::1]"):
                async with Client(f"http://{address}:30000") as api, Client(f"http://{address}:29000") as metrics:
                    calls = api.get("/health"), api.delete("/workers/nobody"), metrics.get("/metrics")
                    statuses.append([reply.status for reply in await asyncio.gather(*calls)])
    print(json.dumps(statuses))


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    uvloop.run(main())
