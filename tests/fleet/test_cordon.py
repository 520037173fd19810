"""Taking a worker out of service, for a while or for good."""

import pytest

from tests.standin import Hold
from tests.support import STREAMED, error_message, is_whole, until


@pytest.fixture
async def fleet(deploy):
    return await deploy(0, 0, 2, policy="round_robin")


async def running_stream(fleet):
    """A stream that waits on the first worker, and what releases it."""
    hold = fleet.plain.inject(Hold(after=3))
    await fleet.cordon(fleet.plains[1])
    stream = await fleet.stream("/generate", STREAMED)
    await fleet.cordon(fleet.plains[1], "uncordon")
    return stream, hold


async def test_cordoned_worker_finishes_its_requests_and_gets_no_more_until_uncordoned(fleet):
    stream, hold = await running_stream(fleet)
    described = (await fleet.cordon(fleet.plain)).json
    assert (described["cordoned"], described["reason"], described["load"]) == (True, "it is cordoned", 1)
    assert await fleet.share(fleet.plain) == 0
    hold.release()
    assert is_whole(await stream.read())
    assert not (await fleet.cordon(fleet.plain, "uncordon")).json["cordoned"]
    assert await fleet.share(fleet.plain) == 4


async def test_cordon_outlasts_a_restart_and_a_repeated_add_but_not_a_removal(fleet):
    await fleet.cordon(fleet.plain)
    await fleet.plain.kill()
    assert (await fleet.get("/health_generate")).status == 200
    await fleet.plain.start()
    await fleet.add(fleet.plain)
    assert await fleet.share(fleet.plain) == 0
    await fleet.remove(fleet.plain)
    await fleet.add(fleet.plain)
    assert await fleet.share(fleet.plain) == 4


async def test_cordoned_worker_is_no_last_resort_and_still_takes_updates(pair):
    await pair.cordon(pair.decode)
    assert "cordoned" in error_message(await pair.generate())
    assert (await pair.get("/readiness")).status == 503
    assert (await pair.post("/update_weights_from_disk", {"model_path": "/new"})).status == 200
    await pair.cordon(pair.decode, "uncordon")
    assert is_whole(await pair.generate(), weights="/new")


async def test_unknown_worker_cannot_be_cordoned(pair):
    assert (await pair.post("/workers/nobody/cordon")).status == 404


async def test_removed_worker_shows_its_load_until_it_has_drained(fleet):
    stream, hold = await running_stream(fleet)
    path = f"/workers/{(await fleet.remove(fleet.plain)).json['worker_id']}"
    described = (await fleet.get(path)).json
    assert (described["load"], described["is_healthy"]) == (1, False) and "removed" in described["reason"]
    assert fleet.plain.url not in await fleet.workers()
    hold.release()
    assert is_whole(await stream.read())
    reply = await fleet.get(path)
    assert reply.status == 404 and "was removed" in error_message(reply)


async def test_stats_count_only_the_workers_that_serve(deploy):
    fleet = await deploy(2, 2, 1)
    await fleet.cordon(fleet.prefill)
    await fleet.decode.kill()
    await until(lambda: fleet.is_out(fleet.decode, "does not answer"))
    listing = (await fleet.get("/workers")).json
    assert (listing["total"], listing["stats"]) == (5, {"prefill_count": 1, "decode_count": 1, "regular_count": 1})
