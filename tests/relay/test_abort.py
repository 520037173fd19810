"""/abort_request ends a request wherever it is, and an aborted request is never tried again."""

import pytest

from tests.standin import Hold, Refuse
from tests.support import CHAT, STREAMED, is_whole, sampling, stays_pending, until


def was_aborted(reply):
    if reply.status != 200:
        return "abort" in reply.text.lower()
    results = reply.events[-2:-1] if reply.body.startswith(b"data:") else reply.json
    results = results if isinstance(results, list) else [results]
    return reply.complete and all(
        "error" in result or result["meta_info"]["finish_reason"]["type"] == "abort" for result in results
    )


async def abort(router, **body):
    assert (await router.post("/abort_request", body)).status == 200


@pytest.mark.parametrize("target", [{"rid": "mine"}, {"abort_all": True}], ids=["by rid", "all"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize(("leg", "after"), [("prefill", 0), ("decode", 3)], ids=["in prefill", "in decode"])
async def test_running_request(pair, leg, after, n, stream, target):
    hold = getattr(pair, leg).inject(Hold(after), times=None)
    answer = pair.generate(rid="mine", stream=stream, **sampling(n=n))
    await hold.hit.wait()
    await until(lambda: sum(len(job.sequences) for job in getattr(pair, leg).jobs) == n)
    sent = len(pair.decode.generations)
    await abort(pair, **target)
    assert was_aborted(await answer)
    await pair.settled()
    assert len(pair.decode.generations) == sent


async def test_client_keeps_the_partial_output(pair):
    hold = pair.decode.inject(Hold(after=3))
    answer = pair.generate(rid="mine")
    await hold.hit.wait()
    await abort(pair, rid="mine")
    reply = await answer
    assert reply.status == 200 and was_aborted(reply) and len(reply.json["output_ids"]) == 3


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/chat/completions", {**CHAT, "rid": "mine"}), ("/v1/responses", {"input": "hi", "request_id": "mine"})],
)
async def test_rid_of_other_routes(pair, path, body):
    hold = pair.decode.inject(Hold(after=3))
    answer = pair.post(path, body)
    await hold.hit.wait()
    await abort(pair, rid="mine")
    assert (await answer).complete
    assert len(pair.decode.generations) == 1


async def test_rid_that_the_engine_made_up(pair):
    pair.decode.inject(Hold(after=3))
    reply = await pair.stream("/generate", STREAMED)
    await abort(pair, rid=reply.events[0]["meta_info"]["id"])
    assert was_aborted(await reply.read())


@pytest.mark.parametrize("target", [{"rid": "mine"}, {"abort_all": True}], ids=["by rid", "all"])
async def test_queued_request(deploy, target):
    pair = await deploy(max_concurrent_requests=1)
    hold = pair.decode.inject(Hold(after=3))
    await pair.stream("/generate", STREAMED)
    answer = pair.generate(rid="mine")
    assert await stays_pending(answer)
    await abort(pair, **target)
    assert was_aborted(await answer)
    hold.release()
    await pair.settled()
    assert len(pair.decode.generations) == 1


async def test_held_request(pair):
    await pair.post("/pause_generation", {})
    answer = pair.generate(rid="mine")
    assert await stays_pending(answer)
    await abort(pair, rid="mine")
    assert was_aborted(await answer)


async def test_request_that_is_backing_off(deploy):
    pair = await deploy(retry_initial_backoff_ms=20_000)
    pair.decode.inject(Refuse(503))
    answer = pair.generate(rid="mine")
    await until(lambda: pair.decode.generations)
    await pair.settled()
    await abort(pair, rid="mine")
    assert was_aborted(await answer)
    assert len(pair.decode.generations) == 1


async def test_other_requests_go_on(pair):
    hold = pair.decode.inject(Hold(after=3), times=2)
    aborted, other = [await pair.stream("/generate", {**STREAMED, "rid": rid}) for rid in ("mine", "theirs")]
    await abort(pair, rid="mine")
    assert was_aborted(await aborted.read())
    hold.release()
    assert is_whole(await other.read())


async def test_aborted_rid_can_be_used_again_on_any_worker(deploy):
    """A worker remembers an abort for a rid that it does not run, and kills the next request with it."""
    fleet = await deploy(2, 2, policy="round_robin", disable_retries=True)
    for decode in fleet.decodes:
        decode.inject(Hold(after=3))
    reply = await fleet.stream("/generate", {**STREAMED, "rid": "mine"})
    for decode in fleet.decodes:
        decode.heal()
    await abort(fleet, rid="mine")
    await reply.read()
    for _ in range(2):
        assert is_whole(await fleet.generate(rid="mine"))


async def test_aborts_eject_nobody(deploy):
    pair = await deploy(cb_failure_threshold=1, health_failure_threshold=1)
    hold = pair.prefill.inject(Hold())
    answer = pair.generate(rid="mine")
    await hold.hit.wait()
    await abort(pair, rid="mine")
    await answer
    assert all(worker["is_healthy"] for worker in (await pair.workers()).values())


async def test_request_ends_even_if_its_workers_ignore_the_abort(pair, monkeypatch):
    monkeypatch.setattr("fastlb.relay.exchange._ABORT_SECS", 0.05)
    pair.decode.inject(Hold(after=3))
    pair.decode.inject(Refuse(200), "/abort_request")
    reply = await pair.stream("/generate", {**STREAMED, "rid": "mine"})
    await abort(pair, rid="mine")
    assert "abort" in (await reply.read()).events[-1]["error"]["message"]
