"""Questions that the tests of the state put to routers."""

import asyncio
from contextlib import asynccontextmanager

from tests.support import is_whole, until

LOAD, UNLOAD = "/load_lora_adapter", "/unload_lora_adapter"
PAUSE, CONTINUE = "/pause_generation", "/continue_generation"
ADAPTER = {"lora_name": "poet", "lora_path": "/adapters/poet"}


async def becomes(ask, wanted):
    """Wait until an asynchronous function returns `wanted`."""

    async def matches():
        return await ask() == wanted

    await until(matches)


async def field_becomes(router, engine, **wanted):
    """Wait until the router lists the worker with these fields."""

    async def matches():
        return wanted.items() <= (await router.workers()).get(engine.url, {}).items()

    await until(matches)


async def urls(router):
    return set(await router.workers())


async def meet(*routers):
    for router in routers:
        await becomes(lambda router=router: router.metric("fastlb_state_replicas"), len(routers))


def store_becomes(router, up):
    return becomes(lambda: router.metric("fastlb_state_store_up"), up)


@asynccontextmanager
async def under_load(*routers):
    """Every request that is sent during the block must succeed. Yields the list of their replies."""
    replies, ending = [], asyncio.Event()

    async def send(router):
        while not ending.is_set():
            replies.append(await router.generate())

    senders = asyncio.gather(*map(send, routers * 2))
    try:
        yield replies
    finally:
        ending.set()
        await senders
    assert replies and all(map(is_whole, replies))
