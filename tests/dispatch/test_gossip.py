"""Two routers that hear each other's gossip, carried by hand."""

import asyncio

import pytest

from tests.standin import Hold
from tests.support import until

from .test_turns import held, is_finished, prompt


@pytest.fixture
def replicas(deploy):
    async def both(*counts):
        first = await deploy(*counts)
        second = await deploy(first.prefills, first.decodes, first.plains)
        for each in (first, second):
            each.gossip = each.router._dispatchers.base.gossip
            each.gossip.address({"1" * 16}, lambda: None)
        return first, second

    return both


@pytest.mark.parametrize("counts", [(4, 1, 0), (0, 0, 4)], ids=["pairs", "plain"])
async def test_a_conversation_keeps_its_worker_from_one_router_to_the_other(replicas, counts):
    routers = await replicas(*counts)
    homes = []
    for turn in range(1, 5):
        for seed in range(6):
            speaker, listener = routers if (turn + seed) % 2 else routers[::-1]
            homes.append(await speaker.served_by({"text": prompt(seed, 1500 * turn)}))
            await speaker.settled()
            (gossip,) = speaker.gossip.take()
            assert prompt(seed, 12).encode() not in gossip
            listener.gossip.hear("other", gossip)
    assert homes == homes[:6] * 4 and len(set(homes)) == 4


@pytest.mark.parametrize("ending", ["reply", "death", "lost batch"])
async def test_a_sibling_waits_for_the_other_routers_copy_until(replicas, ending):
    first, second = await replicas(1, 1)
    hold = first.prefill.inject(Hold())
    copy = first.generate(text=prompt(0))
    await hold.hit.wait()
    second.gossip.hear("first", *first.gossip.take())
    sibling = second.generate(text=prompt(0))
    await until(lambda: held(second))
    hold.release()
    await copy
    await first.settled()
    if ending == "death":
        second.gossip.forget("first")
    else:
        if ending == "lost batch":
            first.gossip.take()
            await first.generate()
        second.gossip.hear("first", *first.gossip.take())
    async with asyncio.timeout(2):
        assert is_finished(await sibling)
