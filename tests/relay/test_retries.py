import asyncio
import itertools

import pytest

from tests.standin import Cut, FailInside, Hold, Raw, Refuse, Reset
from tests.support import BODIES, GENERATE, STREAMED, STREAMING_PATHS, essence, is_whole, stays_pending, until

RETRYABLE = {
    "500": lambda: Refuse(500),
    "502": lambda: Refuse(502),
    "busy 429": lambda: Refuse(429),
    "busy 503": lambda: Refuse(503),
    "reset": Reset,
    "closed": Raw,
    "failure inside": FailInside,
}


def gaps(engine):
    return [later.time - earlier.time for earlier, later in itertools.pairwise(engine.generations)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("leg", ["prefill", "decode"])
@pytest.mark.parametrize("fault", RETRYABLE)
async def test_failure_before_the_first_token_is_retried_in_a_new_room(pair, fault, leg, stream):
    engine = getattr(pair, leg)
    engine.inject(RETRYABLE[fault]())
    assert is_whole(await pair.generate(stream=stream))
    first, second = engine.generations
    assert first.json["bootstrap_room"] != second.json["bootstrap_room"]


@pytest.mark.parametrize("leg", ["prefill", "decode"])
@pytest.mark.parametrize("path", STREAMING_PATHS)
async def test_failure_inside_a_200_is_retried_on_every_route(pair, reference, path, leg):
    getattr(pair, leg).inject(FailInside())
    body = {**BODIES[path], "stream": True}
    assert essence(await pair.post(path, body)) == essence(await reference.post(path, body))


@pytest.mark.parametrize("stream", [False, True])
async def test_cut_inside_the_first_event_or_a_body_is_retried(pair, stream):
    pair.decode.inject(Cut(midway=True))
    assert is_whole(await pair.generate(stream=stream))


async def test_request_that_is_not_streamed_survives_a_decode_that_dies_half_way(deploy):
    fleet = await deploy(1, 2)
    holds = [decode.inject(Hold(after=4)) for decode in fleet.decodes]
    answer = fleet.generate()
    victim = await until(lambda: next((each for each in fleet.decodes if each.generations), None))
    await holds[fleet.decodes.index(victim)].hit.wait()
    await victim.kill()
    for hold in holds:
        hold.release()
    assert is_whole(await answer)


@pytest.mark.parametrize("policy", ["random", "round_robin", "cache_aware", "power_of_two", "manual"])
@pytest.mark.parametrize("role", ["prefills", "decodes"])
async def test_retry_avoids_the_worker_that_just_failed(deploy, policy, role):
    fleet = await deploy(2, 2, policy=policy, retry_max_retries=2, disable_circuit_breaker=True)
    getattr(fleet, role)[0].inject(Refuse(500), times=None)
    for i in range(10):
        assert is_whole(await fleet.generate({"x-smg-routing-key": i}))


async def test_plain_workers_are_retried_too(deploy):
    fleet = await deploy(0, 0, 2, policy="round_robin")
    await fleet.plain.kill()
    for _ in range(4):
        assert is_whole(await fleet.generate())


@pytest.mark.parametrize(("fate", "size"), [("killed", 8), ("reset", 3), ("500", 3)])
async def test_with_one_healthy_pair_left_no_request_fails(deploy, fate, size):
    """Dead workers cost no try. Those that take the request do, lest one that crashes workers visit them all."""
    fleet = await deploy(size, size, policy="random")
    for engine in fleet.prefills[1:] + fleet.decodes[1:]:
        if fate == "killed":
            await engine.kill()
        else:
            engine.inject(RETRYABLE[fate](), times=None)
    replies = await asyncio.gather(*(fleet.generate(stream=i % 2 == 0) for i in range(10)))
    assert all(map(is_whole, replies))


@pytest.mark.parametrize("fault", [lambda: Refuse(400), lambda: Refuse(401), lambda: FailInside(400, "too long")])
@pytest.mark.parametrize("stream", [False, True])
async def test_clients_own_fault_is_not_retried(pair, fault, stream):
    pair.decode.inject(fault())
    assert not is_whole(await pair.generate(stream=stream))
    assert len(pair.decode.generations) == 1


@pytest.mark.parametrize(
    ("options", "attempts"), [({}, 5), ({"retry_max_retries": 2}, 2), ({"disable_retries": True}, 1)]
)
async def test_maximum_counts_attempts_and_the_last_refusal_is_the_answer(deploy, options, attempts):
    pair = await deploy(**options)
    refusal = pair.decode.inject(Refuse(503), times=None)
    reply = await pair.generate()
    assert (reply.status, reply.json, len(pair.decode.generations)) == (503, refusal.body, attempts)


async def test_duplicate_rid_on_a_retry_is_retried(pair):
    pair.decode.inject(Refuse(500))
    pair.decode.inject(Refuse(400, {"error": {"message": "Duplicate request ID detected: mine"}}))
    assert is_whole(await pair.generate(rid="mine"))


async def test_duplicate_rid_of_the_clients_own_making_is_refused(pair):
    pair.decode.inject(Hold(after=3))
    await pair.stream("/generate", {**STREAMED, "rid": "mine"})
    reply = await pair.generate(rid="mine")
    assert reply.status == 400
    assert len(pair.decode.generations) == 2


async def test_backoff_grows_by_the_multiplier(deploy):
    pair = await deploy(retry_initial_backoff_ms=10, retry_backoff_multiplier=4, retry_jitter_factor=0)
    pair.decode.inject(Refuse(503), times=3)
    await pair.generate()
    assert all(gap >= least - 0.003 for gap, least in zip(gaps(pair.decode), (0.01, 0.04, 0.16), strict=True))


async def test_backoff_is_capped(deploy):
    pair = await deploy(retry_initial_backoff_ms=5, retry_backoff_multiplier=10_000, retry_max_backoff_ms=10)
    pair.decode.inject(Refuse(503), times=3)
    assert is_whole(await pair.generate())


async def test_jitter_spreads_the_backoff(deploy):
    loop, delays = asyncio.get_running_loop(), []
    pair = await deploy(retry_initial_backoff_ms=300, retry_jitter_factor=0.9, disable_circuit_breaker=True)
    pair.decode.inject(Refuse(503), times=30)

    async def timed():
        start = loop.time()
        await pair.generate()
        delays.append(loop.time() - start)

    await asyncio.gather(*(timed() for _ in range(30)))
    assert max(delays) - min(delays) > 0.1


async def test_client_that_leaves_during_backoff_is_not_retried(deploy):
    pair = await deploy(retry_initial_backoff_ms=300, retry_jitter_factor=0, max_concurrent_requests=1)
    refusal = pair.decode.inject(Refuse(503))
    connection = await pair.send("/generate", {"text": "leaves"})
    await refusal.hit.wait()
    connection.close()
    assert is_whole(await pair.generate())
    await asyncio.sleep(0.35)
    assert [call.json["text"] for call in pair.decode.generations] == ["leaves", GENERATE["text"]]


async def test_request_timeout_covers_the_backoff(deploy):
    pair = await deploy(retry_initial_backoff_ms=20_000, request_timeout_secs=0.3)
    pair.decode.inject(Refuse(503))
    assert (await pair.generate()).status == 504


async def test_nothing_is_written_before_the_first_whole_event(pair):
    hold = pair.prefill.inject(Hold())
    head = asyncio.create_task((await pair.send("/generate", STREAMED)).head())
    await hold.hit.wait()
    assert await stays_pending(head)
    hold.release()
    assert is_whole(await (await head).read())


@pytest.mark.parametrize("events", [b"", b'event: message_start\ndata: {"type":"message_start"}\n\n'])
async def test_stream_that_ends_before_any_output_is_retried(pair, reference, events):
    pair.decode.inject(Raw(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n" + events))
    path, body = "/v1/messages", {**BODIES["/v1/messages"], "stream": True}
    assert essence(await pair.post(path, body)) == essence(await reference.post(path, body))
