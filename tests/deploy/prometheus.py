"""A real Prometheus on loopback, which scrapes one router as a release's ServiceMonitor would have it."""

import asyncio
import math
import time
from contextlib import asynccontextmanager, suppress

import httpx
import yaml

from perf.process import free_port
from tests.programs import program
from tests.support import until

LABELS = {"namespace": "serving", "job": "fastlb"}


class Prometheus:
    def __init__(self, http):
        self._http, self._started = http, time.time()

    @classmethod
    @asynccontextmanager
    async def run(cls, folder, metrics_url, rule_files):
        target = {"targets": [metrics_url.removeprefix("http://")], "labels": LABELS}
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "scrape_configs": [{"job_name": "fastlb", "static_configs": [target]}],
            "rule_files": [str(path) for path in rule_files],
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{free_port()}"
        flags = [f"--web.listen-address={address}", "--log.level=warn"]
        process = await asyncio.create_subprocess_exec(program("prometheus"), *flags, cwd=folder)
        try:
            async with httpx.AsyncClient(base_url=f"http://{address}", trust_env=False, timeout=30) as http:

                async def is_ready():
                    assert process.returncode is None, "Prometheus has exited"
                    with suppress(httpx.TransportError):
                        return (await http.get("/-/ready")).is_success

                await eventually(is_ready)
                yield cls(http)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def get(self, path, **params):
        reply = await self._http.get(f"/api/v1/{path}", params=params)
        assert reply.is_success, f"{params}: {reply.text}"
        return reply.json()["data"]

    async def series(self, query):
        """The labels and the finite values of each series that has had any since the start."""
        found = await self.get("query_range", query=query, start=self._started, end=time.time(), step=0.25)
        rows = [(each["metric"], [float(value) for _, value in each["values"]]) for each in found["result"]]
        return [(labels, finite) for labels, values in rows if (finite := list(filter(math.isfinite, values)))]

    async def alerts(self):
        """The alerts whose condition holds now, whether or not it has held for long enough."""
        return (await self.get("alerts"))["alerts"]


async def eventually(condition):
    """As `until`, at the pace of the scrapes."""

    async def after_a_pause():
        await asyncio.sleep(0.25)
        return await condition()

    return await until(after_a_pause, patience=60)
