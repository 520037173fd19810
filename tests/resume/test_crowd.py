"""One of four decode workers dies under many streams. `--streams 2000` is the full size."""

import asyncio
import resource

import pytest

from tests.standin import Hold
from tests.support import Client, until
from tests.support.process import Command

from .support import ASKS, answer_in

WAVE = 100


@pytest.mark.timeout(600)
async def test_all_streams_arrive_whole(cluster, request, monkeypatch):
    monkeypatch.setattr("tests.support.client.PATIENCE", 300)
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    prefill, plain, *decodes = [
        await cluster.start(role, spells=True) for role in ["prefill", "plain", *["decode"] * 4]
    ]
    flags = ["--pd-disaggregation", "--prefill", prefill.url, "--resume-streams", "--stream-processes", 1]
    flags += [word for each in decodes for word in ("--decode", each.url)]
    holds = [each.inject(Hold(after=12), times=None) for each in decodes]
    async with Client(plain.url) as direct:
        expected = [answer_in(await direct.post(*ask)) for ask in ASKS.values()]
    asks = [*ASKS.values()] * (request.config.getoption("--streams") // len(ASKS) + 1)
    async with Command.run(*flags) as router:
        await router.ready()
        replies = []
        for at in range(0, len(asks), WAVE):
            starts = [router.stream(path, body | {"rid": None}) for path, body in asks[at : at + WAVE]]
            replies += await asyncio.gather(*starts)
        assert len(decodes[0].jobs) > len(asks) / 8
        await decodes[0].kill()
        await until(lambda: len(prefill.generations) > len(asks))
        for hold in holds:
            hold.release()
        answers = [answer_in(each) for each in await asyncio.gather(*(reply.read() for reply in replies))]
    assert answers == expected * (len(asks) // len(ASKS))
