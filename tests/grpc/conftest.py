import asyncio
import logging
from contextlib import AsyncExitStack

import pytest

import fastlb
from tests.support import Client, until

from . import vocabulary
from .scheduler import Scheduler

BRISK = {"port": 0, "retry_initial_backoff_ms": 1, "worker_startup_check_interval": 0.02}


class Front(Client):
    """A client of a router that stands before stand-in schedulers. `worker` is one that gives answers."""

    def __init__(self, router, schedulers):
        super().__init__(router.url)
        self.router, self.schedulers, self.worker = router, schedulers, schedulers[-1]

    async def json(self, path, body):
        reply = await self.post(path, body)
        assert reply.status == 200, reply
        return reply.json

    async def events(self, path, body):
        reply = await self.post(path, body | {"stream": True})
        assert (reply.status, reply.complete, reply.events[-1]) == (200, True, "[DONE]"), reply
        return reply.events[:-1]

    async def healthy_workers_become(self, count):
        async def matches():
            return (await self.get("/readiness")).json["healthy_workers"] == count

        await until(matches)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return vocabulary.byte_level(tmp_path_factory.mktemp("model"))


@pytest.fixture
async def start(model_folder, caplog):
    """Starts a scheduler of each role, with these settings, and a router. The test fails on a crash or a leak."""
    uncaught, fronts = [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: uncaught.append(context))
    async with AsyncExitStack() as stack:

        async def start(*roles, options=None, wait=True, **settings):
            rooms = {}
            schedulers = [await Scheduler(role, rooms, **settings).start() for role in roles or ["null"]]
            for scheduler in schedulers:
                stack.push_async_callback(scheduler.stop)
            urls = lambda role: [each.url for each in schedulers if each.role == role]  # noqa: E731
            listed = {"worker_urls": urls("null"), "decode_urls": urls("decode"), "model_path": str(model_folder)}
            listed |= {"prefill_urls": [(url, None) for url in urls("prefill")], "pd_disaggregation": "decode" in roles}
            router = await stack.enter_async_context(
                fastlb.Router(fastlb.RouterArgs(**BRISK | listed | (options or {})))
            )
            fronts.append(await stack.enter_async_context(Front(router, schedulers)))
            await fronts[-1].healthy_workers_become(len(schedulers) if wait else 0)
            return fronts[-1]

        yield start
        await until(lambda: not any(each.running for front in fronts for each in front.schedulers))
    # grpcio has one poller for the process, which may still hold an event for an earlier test's loop.
    uncaught = [context for context in uncaught if "PollerCompletionQueue" not in context["message"]]
    assert not uncaught, [context.get("exception") or context for context in uncaught]
    ours = [record for record in caplog.get_records("call") if record.name.startswith("fastlb")]
    assert not [record for record in ours if record.levelno >= logging.ERROR]


@pytest.fixture
async def plain(start):
    return await start()


@pytest.fixture(params=["plain", "paired"])
async def front(start, request):
    return await start(*["prefill", "decode"] * (request.param == "paired"))
