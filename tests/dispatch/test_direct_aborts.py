"""What aborts at the engines mean for the requests that the router holds."""

import asyncio
from collections import Counter

import pytest

from tests.standin import FailInside
from tests.support import stays_pending, until

from .support import SMALL_STEPS, decoding, held, is_aborted, is_finished, jobs, prompt, queueing, release

NAMES = {"nameless": lambda at: {}, "rids": lambda at: {"rid": f"r{at}."}}


@pytest.fixture(autouse=True)
def patient_queue(monkeypatch):
    monkeypatch.setattr("fastlb.dispatch.direct_aborts.HEARING_SECS", 0.5)
    monkeypatch.setattr("fastlb.policies.cache_aware.pace.BLIND_SECS", 60.0)


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("decodes", [2, 6], ids=["all busy", "some idle"])
@pytest.mark.parametrize("first", ["prefills", "decodes"])
async def test_one_abort_all_at_every_engine_ends_what_is_held(busy, first, decodes, names):
    """A trainer lists the workers, aborts each once, and waits for its requests."""
    fleet, _, tasks = await busy(3, decodes, waiting=20, fields=NAMES[names])
    for engine in [*getattr(fleet, first), *fleet.engines]:
        engine.abort_all()
        await asyncio.sleep(0.005)
    assert all(map(is_aborted, await asyncio.gather(*tasks)))
    for engine in fleet.prefills:
        engine.heal()
    assert is_finished(await fleet.generate())


async def test_an_abort_all_at_one_engine_sends_what_is_held(busy):
    fleet, holds, tasks = await busy(3, 2, waiting=6)
    fleet.prefill.abort_all()
    await until(lambda: not held(fleet))
    release(holds)
    assert Counter(map(is_aborted, await asyncio.gather(*tasks))) == {True: 1, False: 8}


@pytest.mark.parametrize("names", NAMES)
async def test_one_request_proves_nothing_so_all_is_sent_where_the_next_abort_finds_it(busy, names):
    pair, _, tasks = await busy(waiting=10, fields=NAMES[names])
    for engine in pair.engines:
        engine.abort_all()
    await until(lambda: len(pair.prefill.jobs) == 10, patience=3)
    assert await stays_pending(*tasks[1:])
    for engine in pair.engines:
        engine.abort_all()
    assert all(map(is_aborted, await asyncio.gather(*tasks)))


@pytest.mark.parametrize("aborted", [1, 2])
async def test_aborts_among_others_neither_end_nor_send_what_is_held(deploy, aborted):
    pair = await deploy(engine=SMALL_STEPS)
    holds, others = await decoding(pair, 3)
    victims = jobs(pair.decodes)[:aborted]
    hold, running, waiting = await queueing(pair, 5)
    for job in victims:
        job.abort()
    await asyncio.sleep(1)
    assert held(pair) == 5
    release([*holds, hold])
    assert sum(map(is_aborted, await asyncio.gather(*others, running, *waiting))) == aborted


async def test_a_worker_that_finishes_its_work_has_not_aborted_it(deploy):
    fleet = await deploy(1, 2, engine=SMALL_STEPS, decode_policy="round_robin")
    holds, others = await decoding(fleet, 4)
    hold, running, waiting = await queueing(fleet, 5)
    emptied = max(fleet.decodes, key=lambda engine: len(engine.jobs))
    emptied.abort_all()
    assert is_aborted(await running)
    release(holds)
    await asyncio.gather(*others)
    hold.release()
    assert all(map(is_finished, await asyncio.gather(*waiting)))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("pause_generation", {"mode": "abort"}),
        ("abort_request", {"abort_all": True}),
        ("update_weight_version", {"new_version": "default"}),
    ],
)
async def test_a_call_that_the_router_relayed_is_no_evidence(deploy, cluster, path, body):
    fleet = await deploy(engine=SMALL_STEPS)
    holds, others = await decoding(fleet, 2)
    hold, running, waiting = await queueing(fleet, 10)
    await fleet.add(await cluster.start("decode", **SMALL_STEPS))
    assert (await fleet.post(f"/workers/{(await fleet.worker(fleet.decode))['id']}/{path}", body)).status == 200
    assert all(map(is_aborted, await asyncio.gather(*others, running)))
    release([*holds, hold])
    assert all(map(is_finished, await asyncio.gather(*waiting)))


TIMEOUT = "Decode transfer failed for request with exception Request 7 timed out after 300.0s in KVPoll.WaitingForInput"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("decode_speaks", [False, True])
async def test_a_stuck_transfer_is_retried_and_ends_nothing_else(deploy, stream, decode_speaks):
    pair = await deploy(engine=SMALL_STEPS)
    pair.prefill.inject(fault := FailInside(None, "Aborted by decode-side abort notification."))
    if decode_speaks:
        pair.prefill.heal()
        pair.decode.inject(fault := FailInside(500, TIMEOUT))
    replies = await asyncio.gather(*(pair.generate(text=prompt(at), stream=stream) for at in range(6)))
    assert fault.hit.is_set() and all(reply.status == 200 and '"type":"length"' in reply.text for reply in replies)
