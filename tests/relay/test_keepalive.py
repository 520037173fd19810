"""--sse-keepalive-secs"""

import asyncio
import json

import openai
import pytest

from tests.standin import Fault, Hold, Refuse, Stall
from tests.streams.support import lent
from tests.support import (
    BODIES,
    CHAT,
    GENERATE,
    STREAMED,
    STREAMING_PATHS,
    essence,
    is_whole,
    request_bytes,
    sampling,
    until,
)

COMMENT = b": keep-alive\n\n"
SECS = 0.05


@pytest.fixture
async def pair(deploy):
    return await deploy(sse_keepalive_secs=SECS, prometheus_port=0)


async def comments(reply, count=2):
    """Read until the body ends with this many comments."""
    while not reply.body.endswith(COMMENT * count):
        reply.body += (await reply.connection.next_event()).data
    return reply


async def without_comments(reply):
    """A comment inside an event would stay there, and spoil it."""
    await reply.read()
    reply.body = b"".join(each + b"\n\n" for each in reply.body.split(b"\n\n")[:-1] if each + b"\n\n" != COMMENT)
    return reply


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        *((path, {}) for path in STREAMING_PATHS),
        ("/generate", sampling(n=2, sampling_seed=1)),
        ("/generate", {"return_logprob": True, "logprob_start_len": 0}),
    ],
)
async def test_comments_come_before_the_first_token_and_between_events(pair, reference, path, fields):
    body = BODIES[path] | fields | {"stream": True}
    first, later = pair.prefill.inject(Hold(), times=None), pair.decode.inject(Hold(after=3), times=None)
    reply = await comments(await (await pair.send(path, body, {"x-request-id": "mine"})).head())
    assert (reply.status, reply.headers["x-request-id"], reply.body.replace(COMMENT, b"")) == (200, "mine", b"")
    first.release()
    while b"data:" not in reply.body:
        reply.body += (await reply.connection.next_event()).data
    await comments(reply)
    later.release()
    assert essence(await without_comments(reply)) == essence(await reference.post(path, body))
    reply.connection.send(request_bytes("POST", "/generate", GENERATE))
    assert is_whole(await reply.connection.reply())


class RefuseLate(Stall):
    def __init__(self, status):
        super().__init__()
        self.refusal = Refuse(status)

    async def on_request(self, call):
        await self.wait()
        return await self.refusal.on_request(call)


async def test_stream_with_only_comments_is_still_retried(pair):
    late = pair.decode.inject(RefuseLate(500))
    reply = await comments(await (await pair.send("/generate", STREAMED)).head())
    assert await pair.metric("fastlb_time_to_first_token_seconds_count") == 0
    late.release()
    assert is_whole(await without_comments(reply)) and len(pair.decode.generations) == 2


async def test_error_after_a_comment_is_an_event_and_the_stream_is_cut(pair):
    late = pair.decode.inject(RefuseLate(400))
    reply = await comments(await (await pair.send("/generate", STREAMED)).head())
    late.release()
    (event,) = (await without_comments(reply)).events
    assert (event["error"]["code"], event["error"]["message"], reply.complete) == (400, "refused with 400", False)


async def test_error_that_comes_in_time_keeps_its_status(deploy):
    pair = await deploy(sse_keepalive_secs=30)
    pair.decode.inject(Refuse(400))
    assert (await pair.post("/generate", STREAMED)).status == 400


async def test_request_in_the_queue_is_kept_alive(deploy):
    pair = await deploy(sse_keepalive_secs=SECS, max_concurrent_requests=1)
    hold = pair.decode.inject(Hold(after=3))
    running = pair.generate()
    await hold.hit.wait()
    reply = await comments(await (await pair.send("/generate", STREAMED)).head())
    hold.release()
    assert is_whole(await without_comments(reply)) and is_whole(await running)


async def test_wait_that_runs_out_after_a_comment_ends_with_an_event(deploy):
    pair = await deploy(sse_keepalive_secs=SECS, max_concurrent_requests=1, queue_timeout_secs=0.5, prometheus_port=0)
    hold = pair.decode.inject(Hold(after=3))
    pair.generate()
    await hold.hit.wait()
    reply = await without_comments(await pair.post("/v1/chat/completions", CHAT | {"stream": True}))
    assert (reply.status, reply.events[0]["error"]["code"], reply.complete) == (200, 429, False)
    assert await pair.metric("smg_http_rate_limit_total", result="rejected") == 1


class Halves(Stall):
    """Stop in the middle of the second event."""

    writes = 0

    async def on_request(self, call):
        pass

    async def on_write(self, call, data):
        self.writes += 1
        if self.writes == 2:
            call.fault = Fault()
            await call.write(b'data: {"text":')
            await self.wait()
            await call.write(b'"half"}\n\n')


async def test_comment_never_lands_inside_an_event(pair):
    halves = pair.decode.inject(Halves())
    connection = await pair.send("/generate", STREAMED)
    await halves.hit.wait()
    reply = await comments(await connection.head())
    halves.release()
    assert {"text": "half"} in (await without_comments(reply)).events and is_whole(reply)


async def test_lent_stream_is_taken_back_for_its_comments_and_lent_again(deploy):
    pair = await deploy(sse_keepalive_secs=0.6, stream_processes=1)
    hold = pair.decode.inject(Hold(after=3))
    connection = await pair.send("/generate", STREAMED)
    await lent(pair)
    reply = await comments(await connection.head(), 1)
    await lent(pair, 0)
    pair.decode.generations[0].connection.send_raw(b"9\r\ndata: 1\n\n\r\n")
    await lent(pair)
    hold.release()
    assert is_whole(await without_comments(reply))


@pytest.mark.parametrize("processes", [0, 1])
async def test_busy_stream_gets_no_comment(deploy, processes):
    pair = await deploy(sse_keepalive_secs=1, stream_processes=processes, engine={"token_delay": 0.02})
    reply = await pair.post("/generate", STREAMED | sampling(max_new_tokens=70))
    assert reply.complete and COMMENT not in reply.body


@pytest.mark.parametrize(("secs", "body"), [(SECS, GENERATE), (None, STREAMED)], ids=["unstreamed", "off"])
async def test_nothing_is_sent_early(deploy, brisk, secs, body):
    pair = await deploy(sse_keepalive_secs=secs)
    late = pair.decode.inject(RefuseLate(400))
    answer = pair.post("/generate", body)
    await late.hit.wait()
    await asyncio.sleep(4 * SECS)
    late.release()
    assert json.loads((await answer).body)["error"]["message"] == "refused with 400"


async def test_openai_client_skips_the_comments(pair, reference):
    hold = pair.prefill.inject(Hold())
    async with openai.AsyncOpenAI(base_url=f"{pair.url}/v1", api_key="none") as client:
        stream = await client.chat.completions.create(**CHAT, stream=True)
        await until(hold.hit.is_set)
        hold.release()
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
    assert text == (await reference.post("/v1/chat/completions", CHAT)).json["choices"][0]["message"]["content"]
