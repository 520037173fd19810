"""n > 1, which a pair refuses, is split into requests of their own."""

import pytest

from tests.standin import FailInside, Hold, Raw, Refuse
from tests.support import CHAT, GENERATE, error_message, essence, sampling


async def test_copies_get_their_own_rids_and_rooms(pair):
    await pair.generate(rid="mine", **sampling(n=4))
    sent = [call.json for call in pair.decode.generations]
    assert len({body["rid"] for body in sent}) == len({body["bootstrap_room"] for body in sent}) == len(sent)


@pytest.mark.parametrize(
    ("path", "body"), [("/generate", GENERATE | sampling(n=10**9)), ("/v1/chat/completions", {**CHAT, "n": 10**9})]
)
async def test_n_past_the_limit_is_refused_before_any_worker_hears(pair, path, body):
    reply = await pair.post(path, body)
    assert reply.status == 400
    assert any(map(str.isdigit, error_message(reply, path).replace(str(10**9), "")))  # it states the limit
    assert not pair.decode.generations


@pytest.mark.parametrize("n", [0, -1, "many", [2], {"n": 2}])
async def test_senseless_n_is_a_400(pair, n):
    assert (await pair.post("/v1/chat/completions", {**CHAT, "n": n})).status == 400


async def test_one_refused_copy_fails_the_request_and_ends_the_others(pair):
    pair.decode.inject(Hold(after=2), times=2)
    pair.decode.inject(Refuse(400))
    assert (await pair.generate(**sampling(n=3, sampling_seed=7))).status == 400
    await pair.settled()


async def test_one_failed_copy_is_retried(pair, reference):
    pair.decode.inject(FailInside())
    body = GENERATE | sampling(n=3, sampling_seed=7)
    assert essence(await pair.post("/generate", body)) == essence(await reference.post("/generate", body))


@pytest.mark.parametrize("chunk", [b"5", b'{"choices":7}', b"{oops"])
async def test_stream_that_cannot_be_joined_is_an_error(deploy, chunk):
    pair = await deploy(disable_retries=True)
    pair.decode.inject(Raw(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: %b\n\n" % chunk), times=2)
    assert (await pair.post("/v1/chat/completions", {**CHAT, "n": 2, "stream": True})).status == 502


@pytest.mark.parametrize(
    "body",
    [{"text": ["a"] * 1500, "rid": "r", **sampling(n=1024)}, {"text": ["a"] * 5000, "rid": "r" * 100_000}],
    ids=["prompts times n", "prompts times rid"],
)
async def test_small_body_that_would_multiply_is_refused_with_the_limit(pair, body):
    reply = await pair.post("/generate", body)
    assert reply.status == 400 and "at most" in error_message(reply)
