"""/abort_request ends a request wherever it is, and an aborted request is never tried again."""

import pytest

from tests.standin import Hold, Refuse
from tests.support import CHAT, STREAMED, Client, is_whole, sampling, stays_pending, until


def endings(reply):
    """The finish reason of each prompt or sample in an answer of /generate."""
    assert reply.status == 200 and reply.complete, reply
    if reply.body.startswith(b"data:"):
        assert reply.events[-1] == "[DONE]"
        results = list({event.get("index"): event for event in reply.events[:-1]}.values())
    else:
        results = reply.json if isinstance(reply.json, list) else [reply.json]
    return [result["meta_info"]["finish_reason"]["type"] for result in results]


def was_aborted(reply, n=1):
    return endings(reply) == ["abort"] * n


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
    assert was_aborted(await answer, n)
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


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("where", ["held", "prefill", "decode"])
async def test_aborting_one_prompt_of_a_batch_leaves_the_others(deploy, where, stream):
    pair = await deploy()
    early, late = pair.prefill.inject(Hold(), times=int(where == "prefill")), pair.decode.inject(Hold(after=3))
    if where == "held":
        await pair.post("/pause_generation", {})
    answer = pair.generate(text=["a", "b", "c"], rid="mine", stream=stream)
    if where != "held":
        await (early if where == "prefill" else late).hit.wait()
    assert await stays_pending(answer)
    await abort(pair, rid="mine_1")
    early.release()
    await pair.post("/continue_generation", {})
    await until(lambda: any(call.answered for call in pair.decode.calls_to("/abort_request")))
    late.release()
    assert sorted(endings(await answer)) == ["abort", "length", "length"]
    assert len(pair.decode.generations) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("counts", [(2, 2, 0), (0, 0, 2)], ids=["pairs", "plain"])
@pytest.mark.parametrize("others", [0, 2], ids=["idle", "busy"])
async def test_late_abort_never_kills_a_retry(deploy, counts, others, stream):
    """A worker that runs a request with no rid of the client's must hear of an unknown rid, and remembers it."""
    fleet = await deploy(*counts, policy="round_robin")
    for engine in fleet.decodes + fleet.plains:
        engine.inject(Hold(after=3), times=others // 2)
    for _ in range(others):
        await fleet.stream("/generate", STREAMED)
    assert is_whole(await fleet.generate(rid="mine"))
    await abort(fleet, rid="mine")
    assert sum(bool(engine.pending_aborts) for engine in fleet.engines) == others
    for _ in range(3):
        assert is_whole(await fleet.generate(rid="mine", stream=stream))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("order", [["prefill", "decode"], ["decode", "prefill"], ["decode"]], ids="-".join)
async def test_abort_at_the_engines_themselves_is_passed_on_and_blames_nobody(deploy, order, stream):
    """Decode then says "handshake failed", as it does when it cannot reach prefill."""
    pair = await deploy()
    hold = pair.prefill.inject(Hold())
    answer = pair.generate(stream=stream)
    await hold.hit.wait()
    for role in order:
        async with Client(getattr(pair, role).url) as engine:
            await abort(engine, abort_all=True)
    assert was_aborted(await answer)
    assert len(pair.decode.generations) == 1


async def test_retry_waits_for_an_engine_that_still_holds_the_rid(deploy):
    pair = await deploy(engine={"notice_secs": 0.4})
    pair.prefill.inject(Refuse(503))
    assert is_whole(await pair.generate(rid="mine"))
    assert any(call.status == 400 for call in pair.decode.generations)


async def test_an_engines_own_abort_of_a_closed_stream_does_not_end_its_retry(deploy):
    """An engine aborts the rid of a stream 2 s after its close, by when the retry may have that rid."""
    pair = await deploy(1, 2)
    holds = [pair.prefill.inject(Hold()) for _ in range(2)]
    reply = pair.generate(stream=True, rid="mine")
    await holds[0].hit.wait()
    await next(each for each in pair.decodes if each.jobs).kill()
    await holds[1].hit.wait()
    pair.prefill.abort_all()
    assert is_whole(await reply)
