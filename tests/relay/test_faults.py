"""Whatever a leg or the client does, nobody hangs and no cut answer looks whole."""

import asyncio

import pytest

from tests.standin import Cut, FailInside, Fault, Flood, Hold, LateReply, Raw, Refuse, Reset, Stall
from tests.support import (
    BODIES,
    CHAT,
    GENERATE,
    STREAMED,
    STREAMING_PATHS,
    error_message,
    essence,
    is_whole,
    request_bytes,
    sampling,
    until,
)

LOGPROBS = {"return_logprob": True, "logprob_start_len": 0}
KINDS = {"bare": {}, "merge": LOGPROBS, "n": sampling(n=2)}

either_leg = pytest.mark.parametrize("leg", ["prefill", "decode"])
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
async def once(deploy):
    """A pair whose router tries each request once."""
    return await deploy(disable_retries=True)


def reports_failure(reply):
    return reply.status >= 500 or not reply.complete or any("error" in event for event in reply.events)


@either_leg
@streamed_or_not
@pytest.mark.parametrize("status", [400, 429, 500])
async def test_refusal_keeps_its_status_and_body_and_ends_the_other_leg(once, leg, stream, status):
    getattr(once, leg).inject(Refuse(status, b'{"why":  "my own words"}'))
    reply = await once.generate(stream=stream)
    assert (reply.status, reply.body) == (status, b'{"why":  "my own words"}')
    await once.settled()


@streamed_or_not
@pytest.mark.parametrize("path", STREAMING_PATHS)
async def test_bad_prompt_is_answered_as_a_plain_server_would(deploy, cluster, reference, path, stream):
    pair = await deploy(engine={"context_length": 3})
    cluster.engines[0].context_length = 3  # the reference
    body = {**BODIES[path], "stream": stream}
    assert essence(await pair.post(path, body)) == essence(await reference.post(path, body))
    assert len(pair.decode.generations) <= 1


@either_leg
@streamed_or_not
@pytest.mark.parametrize("path", STREAMING_PATHS)
async def test_failure_inside_the_scheduler_reaches_the_client(once, leg, path, stream):
    getattr(once, leg).inject(FailInside(500, "KV went missing"))
    reply = await once.post(path, {**BODIES[path], "stream": stream})
    assert "KV went missing" in reply.text
    assert reply.status == (200 if stream else 500)
    await once.settled()


@either_leg
@streamed_or_not
@pytest.mark.parametrize(
    "fault",
    [Reset, Raw, lambda: Raw(b"not HTTP\r\n\r\n"), lambda: Raw(b"HTTP/1.1 200 OK\r\ncontent-le")],
    ids=["reset", "closed", "garbage", "half a head"],
)
async def test_broken_connection_is_a_502_that_ends_the_other_leg(once, leg, stream, fault):
    getattr(once, leg).inject(fault(), times=None)
    reply = await once.generate(stream=stream)
    assert reply.status == 502
    assert error_message(reply)
    await once.settled()


@either_leg
@pytest.mark.parametrize("path", BODIES)
async def test_dead_worker_is_an_error_in_the_routes_own_shape(once, leg, path):
    await getattr(once, leg).kill()
    await until(lambda: once.is_out(getattr(once, leg), "does not answer"))
    reply = await once.post(path, BODIES[path])
    assert reply.status == 503
    assert error_message(reply, path)


@either_leg
@streamed_or_not
async def test_silent_leg_times_out(deploy, leg, stream):
    pair = await deploy(request_timeout_secs=0.1)
    getattr(pair, leg).inject(Stall(), times=None)
    reply = await pair.generate(stream=stream)
    assert reply.status == 504
    assert error_message(reply)
    await pair.settled()


async def test_request_timeout_ends_a_running_stream(deploy):
    pair = await deploy(request_timeout_secs=0.4)
    pair.decode.inject(Hold(after=3))
    assert reports_failure(await pair.generate(stream=True))
    await pair.settled()


async def test_prefill_that_was_aborted_under_a_200_ends_decode(once):
    once.prefill.inject(Refuse(200, {"text": "", "meta_info": {"finish_reason": {"type": "abort", "message": "x"}}}))
    reply = await once.generate()
    assert (reply.status, reply.json["meta_info"]["finish_reason"]["type"]) == (200, "abort")
    await once.settled()


@every_kind
@pytest.mark.parametrize("midway", [False, True], ids=["between events", "inside an event"])
async def test_cut_stream_never_looks_complete(pair, kind, midway):
    seen = asyncio.Event()
    pair.decode.inject(Cut(after=2, midway=midway, when=seen))
    pair.decode.inject(Hold(after=3))
    reply = await pair.stream("/generate", STREAMED | KINDS[kind], events=2)
    seen.set()
    assert reports_failure(await reply.read())
    await pair.settled()


@pytest.mark.parametrize("path", STREAMING_PATHS)
async def test_cut_between_events_is_reported_in_the_routes_own_events(pair, path):
    hold = pair.decode.inject(Hold(after=3))
    reply = await pair.stream(path, {**BODIES[path], "stream": True})
    await hold.hit.wait()
    await pair.decode.kill()
    await reply.read()
    last = [event for event in reply.events if event != "[DONE]"][-1]
    if path in ("/v1/messages", "/v1/responses"):
        assert b"event: error\n" in reply.body or b"event: response.failed\n" in reply.body
        assert "[DONE]" not in reply.events
    else:
        assert last["error"]["message"]


async def test_cut_stream_resets_an_http_1_0_client(pair):
    seen = asyncio.Event()
    pair.decode.inject(Cut(after=2, midway=True, when=seen))
    connection = await pair.connect(request_bytes("POST", "/generate", STREAMED, version="1.0"))
    reply = await (await connection.head()).read(events=2)
    seen.set()
    assert reports_failure(await reply.read())


@every_kind
async def test_cut_body_never_looks_complete(once, kind):
    once.decode.inject(Cut(midway=True))
    reply = await once.generate(**KINDS[kind])
    assert reply.status == 502


@every_kind
async def test_failure_after_the_first_tokens_is_passed_on_and_not_retried(pair, kind):
    class FailWhenSeen(Hold):
        async def on_step(self, tokens):
            await super().on_step(tokens)
            await FailInside(500, "out of memory", self.after).on_step(tokens)

    fault = pair.decode.inject(FailWhenSeen(after=3), times=None)
    reply = await pair.stream("/generate", STREAMED | KINDS[kind], events=4 if kind == "n" else 2)
    sent = len(pair.decode.generations)
    fault.release()
    assert "out of memory" in (await reply.read()).text
    assert reply.events.count("[DONE]") <= 1
    assert len(pair.decode.generations) == sent


async def test_prefill_dying_after_the_transfer_does_not_hurt_the_stream(once):
    seen = asyncio.Event()
    cut, hold = once.prefill.inject(Cut(when=seen)), once.decode.inject(Hold(after=3))
    reply = await once.stream("/generate", STREAMED)
    seen.set()
    await cut.hit.wait()
    await once.get("/health")
    hold.release()
    assert is_whole(await reply.read())


@streamed_or_not
@pytest.mark.parametrize("midway", [False, True])
async def test_merge_without_prefills_part_is_a_failure(once, stream, midway):
    once.prefill.inject(Cut(midway=midway))
    assert (await once.generate(stream=stream, **LOGPROBS)).status == 502


@either_leg
@pytest.mark.parametrize("junk", [b"", b"[]", b'{"meta_info": 5}'])
@pytest.mark.parametrize("kind", ["merge", "n"])
async def test_nonsense_under_a_200_crashes_and_hangs_nothing(deploy, leg, junk, kind):
    class Nonsense(Fault):
        async def on_request(self, call):
            reply = call.reply
            call.reply = lambda *_: reply(junk)

    pair = await deploy(disable_retries=True)
    getattr(pair, leg).inject(Nonsense(), times=None)
    assert (await pair.generate(**KINDS[kind])).complete
    pair.prefill.heal()
    pair.decode.heal()
    assert is_whole(await pair.generate())


@every_kind
@streamed_or_not
@pytest.mark.parametrize(("leg", "after"), [("prefill", 0), ("decode", 3)], ids=["in prefill", "in decode"])
async def test_client_that_leaves_closes_every_leg(pair, leg, after, stream, kind):
    hold = getattr(pair, leg).inject(Hold(after), times=None)
    connection = await pair.send("/generate", {**GENERATE, **KINDS[kind], "stream": stream})
    await hold.hit.wait()
    connection.writer.close()
    await pair.settled()
    assert all(call.closed for call in pair.decode.generations)


@pytest.mark.parametrize("size", [10, 100_000])
async def test_client_that_leaves_behind_a_pipelined_request_is_noticed(pair, size):
    hold = pair.decode.inject(Hold(after=3))
    connection = await pair.send("/generate", GENERATE)
    await hold.hit.wait()
    connection.send(request_bytes("POST", "/generate", {"text": "x" * size}))
    connection.writer.close()
    await until(lambda: pair.decode.generations[0].closed)
    await pair.settled()
    assert len(pair.decode.generations) == 1


async def test_client_that_leaves_closes_a_plain_worker(deploy):
    router = await deploy(0, 0, 1)
    router.plain.inject(Hold(after=3))
    (await router.stream("/v1/chat/completions", {**CHAT, "stream": True})).close()
    await until(lambda: router.plain.generations[0].closed)


@every_kind
async def test_slow_reader_slows_decode_down(pair, kind):
    flood = pair.decode.inject(Flood())
    connection = await pair.send("/generate", STREAMED | KINDS[kind])
    sent = await flood.stalls_at()
    assert sent < 60_000_000
    while flood.call.sent == sent:  # and it goes on once the client reads
        assert await connection.receive()


@either_leg
async def test_reused_connection_that_breaks_after_the_pair_met_does_not_hang(pair, leg):
    """It looks like a stale socket, but sent again alone the leg would wait in a room that its partner has left."""
    await pair.generate()
    await pair.settled()
    engine = getattr(pair, leg)
    hold = engine.inject(Hold(after=3) if leg == "decode" else LateReply())
    answer = pair.generate(**LOGPROBS)
    await hold.hit.wait()
    engine.generations[-1].connection.reset()
    assert (await answer).status == 200


async def test_error_code_that_is_no_http_status_is_a_500(once):
    once.decode.inject(Refuse(200, {"error": {"message": "odd", "code": 1001}}))
    assert (await once.generate()).status == 500
