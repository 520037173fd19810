"""A router in this loop, its stand-in engines, and a client of it."""

from contextlib import asynccontextmanager

from prometheus_client.parser import text_string_to_metric_families

import fastlb

from .answers import GENERATE
from .client import Client
from .waiting import until

BRISK = {
    "port": 0,
    "retry_initial_backoff_ms": 1,
    "worker_startup_check_interval": 0.02,
    "shutdown_grace_period_secs": 0.2,
}


class Deployment(Client):
    def __init__(self, router, prefills, decodes, plains):
        super().__init__(router.url)
        self.router, self.prefills, self.decodes, self.plains = router, prefills, decodes, plains
        self.prefill, self.decode, self.plain = (next(iter(group), None) for group in (prefills, decodes, plains))
        self.engines = [*prefills, *decodes, *plains]
        key = router.args.admin_api_key or router.args.api_key
        self.admin = {"authorization": f"Bearer {key}"} if key else {}

    @classmethod
    @asynccontextmanager
    async def start(cls, cluster, prefill=1, decode=1, plain=0, engine=None, ssl=None, **options):
        """Each role takes a list of engines, or how many to start with the `engine` settings.

        `options` go to `RouterArgs`. On leaving, every request must have left the router and the engines.
        """

        async def engines(role, wanted):
            is_count = isinstance(wanted, int)
            return [await cluster.start(role, **engine or {}) for _ in range(wanted)] if is_count else wanted

        groups = await engines("prefill", prefill), await engines("decode", decode), await engines("plain", plain)
        listed = {
            "pd_disaggregation": bool(groups[0] or groups[1]),
            "prefill_urls": [(each.url, None) for each in groups[0]],
            "decode_urls": [each.url for each in groups[1]],
            "worker_urls": [each.url for each in groups[2]],
        }
        async with fastlb.Router(fastlb.RouterArgs(**BRISK | listed | options)) as router:
            self = cls(router, *groups)
            self.ssl = ssl
            async with self:
                yield self
            await self.settled()

    def generate(self, headers=None, **fields):
        return self.post("/generate", GENERATE | fields, headers)

    async def served_by(self, body=GENERATE, path="/generate", headers=None, among=None):
        """Send a request that must succeed, and return the prefill or plain engine (or one `among`) that got it."""
        before = {engine: len(engine.generations) for engine in among or self.prefills or self.plains}
        reply = await self.post(path, body, headers)
        assert reply.status == 200, reply
        (engine,) = (engine for engine, count in before.items() if len(engine.generations) > count)
        return engine

    async def workers(self):
        """GET /workers, by URL."""
        reply = await self.get("/workers", self.admin)
        assert reply.status == 200, reply
        return {worker["url"]: worker for worker in reply.json["workers"]}

    async def worker(self, engine):
        return (await self.workers())[engine.url]

    async def add(self, engine, **fields):
        role = "regular" if engine.role == "plain" else engine.role
        reply = await self.post("/workers", {"url": engine.url, "worker_type": role, **fields}, self.admin)
        assert reply.status == 202, reply
        return reply

    async def remove(self, engine):
        reply = await self.delete(f"/workers/{(await self.worker(engine))['id']}", self.admin)
        assert reply.status == 202, reply
        return reply

    async def cordon(self, engine, call="cordon"):
        reply = await self.post(f"/workers/{(await self.worker(engine))['id']}/{call}", headers=self.admin)
        assert reply.status == 200, reply
        return reply

    async def health_becomes(self, engine, healthy):
        async def matches():
            return (await self.worker(engine))["is_healthy"] is healthy

        await until(matches)

    async def is_out(self, engine, why):
        """Whether the worker gets no requests, and /workers gives a reason with these words."""
        worker = await self.worker(engine)
        return not worker["is_healthy"] and why in worker["reason"]

    async def share(self, engine, requests=8, **fields):
        """How many of the next requests reach `engine`."""
        seen = len(engine.generations)
        for _ in range(requests):
            await self.generate(**fields)
        return len(engine.generations) - seen

    async def healthy(self):
        """The engines that /workers calls healthy."""
        workers = await self.workers()
        return [engine for engine in self.engines if workers[engine.url]["is_healthy"]]

    async def settled(self):
        """Wait until the router counts no load, and no engine holds a generation."""

        async def no_load():
            return not any(worker["load"] for worker in (await self.workers()).values())

        await until(no_load)
        await until(lambda: all(call.answered or call.closed for each in self.engines for call in each.generations))

    async def samples(self):
        async with Client(self.router.metrics_url) as client:
            reply = await client.get("/metrics")
        return [sample for family in text_string_to_metric_families(reply.text) for sample in family.samples]

    async def metric(self, name, **labels):
        """The sum of this metric's samples that have these labels."""
        samples = await self.samples()
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())
