import asyncio

import pytest

from tests.standin import Hold, Refuse, Reset
from tests.support import BODIES, GENERATE, STREAMED, error_message, is_whole, sampling, stays_pending, until


async def occupy(pair):
    """Start a stream that runs until its hold is released."""
    hold = pair.decode.inject(Hold(after=3))
    return hold, await pair.stream("/generate", STREAMED)


async def enqueue(pair, **fields):
    """Send a request, and return its connection once the router has read it."""
    connection = await pair.send("/generate", GENERATE | fields)
    await pair.get("/health")
    return connection


def assert_busy(reply, path="/generate"):
    assert reply.status == 429 and int(reply.headers["retry-after"]) >= 1 and error_message(reply, path)


async def test_concurrency_is_unlimited_by_default(pair):
    hold = pair.prefill.inject(Hold(), times=None)
    answers = [pair.generate(**sampling(max_new_tokens=1)) for _ in range(260)]
    await until(lambda: len(pair.prefill.generations) == 260)
    hold.release()
    assert {reply.status for reply in await asyncio.gather(*answers)} == {200}


async def test_minus_one_means_unlimited(deploy):
    pair = await deploy(max_concurrent_requests=-1, queue_size=0)
    await occupy(pair)
    assert is_whole(await pair.generate())


async def test_cap_holds_until_the_stream_ends(deploy):
    pair = await deploy(max_concurrent_requests=1)
    hold, running = await occupy(pair)
    waiting = pair.generate()
    assert await stays_pending(waiting)
    assert len(pair.prefill.generations) == 1
    hold.release()
    assert is_whole(await running.read()) and is_whole(await waiting)


@pytest.mark.parametrize("path", BODIES)
async def test_without_a_queue_the_answer_is_429_at_once(deploy, path):
    pair = await deploy(max_concurrent_requests=1, queue_size=0)
    await occupy(pair)
    assert_busy(await pair.post(path, BODIES[path]), path)


async def test_queue_is_bounded_and_served_in_order(deploy):
    pair = await deploy(max_concurrent_requests=1, queue_size=3)
    hold, _ = await occupy(pair)
    queued = {text: await enqueue(pair, text=text) for text in "abc"}
    assert_busy(await pair.generate())
    hold.release()
    for text, connection in queued.items():
        assert is_whole(await connection.reply(), text)
    assert [call.json["text"] for call in pair.decode.generations[1:]] == list(queued)


async def test_queue_timeout(deploy):
    pair = await deploy(max_concurrent_requests=1, queue_timeout_secs=0.05)
    await occupy(pair)
    assert_busy(await pair.generate())


async def test_client_that_leaves_the_queue_frees_its_place(deploy):
    pair = await deploy(max_concurrent_requests=1, queue_size=1)
    hold, _ = await occupy(pair)
    (await enqueue(pair, text="leaves")).close()
    await pair.get("/health")
    waiting = await enqueue(pair)
    hold.release()
    assert is_whole(await waiting.reply())
    assert len(pair.decode.generations) == 2


async def test_client_that_leaves_a_stream_frees_its_slot(deploy):
    pair = await deploy(max_concurrent_requests=1)
    _, running = await occupy(pair)
    waiting = pair.generate()
    running.close()
    assert is_whole(await waiting)


@pytest.mark.parametrize(("fault", "status"), [(lambda: Refuse(400), 400), (lambda: Refuse(500), 500), (Reset, 502)])
async def test_failed_request_frees_its_slot(deploy, fault, status):
    pair = await deploy(max_concurrent_requests=1, queue_size=0, disable_retries=True)
    pair.decode.inject(fault())
    assert (await pair.generate()).status == status
    assert (await pair.post("/generate", b"{bad")).status == 400
    assert is_whole(await pair.generate())


async def test_long_queue_of_requests_that_fail_at_once_drains(deploy):
    pair = await deploy(max_concurrent_requests=1, queue_size=1000, disable_retries=True)
    hold, _ = await occupy(pair)
    queued = [await pair.send("/generate", GENERATE) for _ in range(400)]
    await pair.remove(pair.prefill)
    hold.release()
    assert {(await connection.reply()).status for connection in queued} == {503}


@pytest.mark.parametrize("n", [4, 33, 70])
async def test_n_copies_cannot_deadlock_on_the_cap(deploy, n):
    pair = await deploy(max_concurrent_requests=1, queue_size=2, queue_timeout_secs=10)
    replies = await asyncio.gather(*[pair.generate(**sampling(n=n)) for _ in range(3)])
    assert [(reply.status, len(reply.json)) for reply in replies] == [(200, n)] * 3


@pytest.mark.parametrize(("fields", "rid"), [({}, "r"), (sampling(n=3), "r"), ({"text": ["a", "b"]}, "r_1")])
async def test_request_that_waits_for_admission_can_be_aborted(deploy, fields, rid):
    pair = await deploy(max_concurrent_requests=1, queue_size=1, prometheus_port=0)
    hold, _ = await occupy(pair)
    waiting = pair.generate(rid="r", **fields)
    await until(lambda: pair.metric("fastlb_requests_queued"))
    assert (await pair.post("/abort_request", {"rid": rid})).status == 200
    if rid == "r":
        assert (await waiting).text.count('"type":"abort"') == (3 if fields else 1)
    hold.release()
    if rid == "r_1":
        assert (await waiting).status == 200
        await until(lambda: [call.json["rid"] for call in pair.decode.calls_to("/abort_request")] == ["r_1"])


async def test_prompt_that_is_copied_from_several_fields_counts_as_buffered(deploy):
    pair = await deploy(prometheus_port=0)
    text = "x" * 200_000
    tools = [{"type": "function", "function": {"name": "f"}}]
    for fields, copies in (({}, 1), ({"tools": tools}, 2)):
        hold = pair.decode.inject(Hold())
        body = {"model": "m", "messages": [{"role": "user", "content": text}], **fields}
        answer = pair.post("/v1/chat/completions", body)
        await hold.hit.wait()
        assert await pair.metric("fastlb_buffered_bytes") == pytest.approx(copies * len(text), rel=0.01)
        hold.release()
        assert (await answer).status == 200 and await pair.metric("fastlb_buffered_bytes") == 0


@pytest.mark.parametrize("path", ["/health", "/readiness", "/workers", "/v1/models", "/server_info"])
async def test_full_router_still_answers_its_own_routes(deploy, path):
    pair = await deploy(max_concurrent_requests=1, queue_size=0)
    await occupy(pair)
    assert (await pair.get(path)).status == 200


async def test_cap_alone_does_not_limit_the_rate(deploy):
    pair = await deploy(max_concurrent_requests=1, queue_size=0)
    for _ in range(10):
        assert is_whole(await pair.generate())


async def test_token_bucket_refuses_a_burst_and_refills(deploy):
    pair = await deploy(rate_limit_tokens_per_second=5, queue_size=0)
    replies = await asyncio.gather(*(pair.generate() for _ in range(40)))
    assert 1 <= sum(map(is_whole, replies)) < 20
    assert_busy(next(reply for reply in replies if reply.status != 200))

    async def admitted():
        return is_whole(await pair.generate())

    await until(admitted)


async def test_token_bucket_paces_the_queue(deploy):
    pair = await deploy(rate_limit_tokens_per_second=40)
    start = asyncio.get_running_loop().time()
    assert all(map(is_whole, await asyncio.gather(*(pair.generate() for _ in range(52)))))
    assert pair.decode.generations[-1].time - start > 0.25


async def test_buffered_bodies_share_one_limit(deploy):
    pair, hold = await deploy(max_buffered_bytes=250_000), Hold()
    pair.prefill.inject(hold, times=2)
    waiting = [pair.generate(padding="x" * 100_000) for _ in range(2)]
    await until(lambda: len(pair.prefill.generations) == 2)
    assert_busy(await pair.generate(padding="x" * 100_000))
    hold.release()
    assert all(map(is_whole, await asyncio.gather(*waiting)))
    assert is_whole(await pair.generate(padding="x" * 240_000))


async def test_abandoned_upload_and_running_stream_hold_no_buffer(deploy):
    pair = await deploy(max_buffered_bytes=150_000)
    upload = await pair.send("/generate", b" " * 100_000, {"content-length": 100_001})
    upload.writer.write_eof()
    assert await upload.is_closed()
    pair.decode.inject(Hold(after=3))
    await pair.stream("/generate", {**STREAMED, "padding": "x" * 100_000})
    assert is_whole(await pair.generate(padding="x" * 100_000))
