"""Which streams are lent, and that a client cannot tell."""

import asyncio
import os
import signal

import pytest

from fastlb.streams.wire import MARK
from tests.http.test_tls import authority, files, https, worker_context  # noqa: F401
from tests.standin import Fault, Flood, Hold, LateReply, Stall
from tests.support import BODIES, STREAMED, STREAMING_PATHS, essence, is_whole, request_bytes, sampling, until

from .support import frozen, lender_of, lent, lent_stream, pids_of, state_of

EVENT = b'data: {"text":"%b"}\n\n'


def chunk(payload):
    return b"%x\r\n%b\r\n" % (len(payload), payload)


def send_raw(pair, data):
    pair.decode.generations[-1].connection.send_raw(data)


async def is_quiet(reply):
    """Whether the client gets nothing more for a while."""
    events = len(reply.events)
    try:
        async with asyncio.timeout(0.15):
            await reply.read(events + 1)
    except TimeoutError:
        return True
    return False


@pytest.mark.parametrize(
    ("path", "fields"),
    [*((path, {}) for path in STREAMING_PATHS), ("/generate", {"return_logprob": True, "top_logprobs_num": 2})],
)
async def test_lent_stream_equals_a_plain_servers_and_leaves_both_connections_usable(deploy, reference, path, fields):
    pair, body = await deploy(engine={"token_delay": 0.002}), {**BODIES[path], **fields, "stream": True}
    reply, hold = await lent_stream(pair, path, body)
    hold.release()
    assert essence(await reply.read()) == essence(await reference.post(path, body))
    reply.connection.send(request_bytes("POST", "/generate", STREAMED))
    assert is_whole(await reply.connection.reply())
    assert len({call.connection for call in pair.decode.generations}) == 1


async def stays_in_the_router(pair, request):
    hold = pair.decode.inject(Hold(after=4), times=None)
    reply = await (await (await pair.connect(request)).head()).read(events=3)
    await asyncio.sleep(0.12)  # This spans two sweeps.
    stayed = not lender_of(pair).lent
    hold.release()
    return is_whole(await reply.read()) and stayed


@pytest.mark.parametrize(
    ("fields", "version"),
    [({"return_logprob": True, "logprob_start_len": 0}, "1.1"), (sampling(n=2), "1.1"), ({}, "1.0")],
    ids=["merged", "joined", "HTTP/1.0"],
)
async def test_stream_that_needs_more_than_forwarding_is_not_lent(brisk, pair, fields, version):
    assert await stays_in_the_router(pair, request_bytes("POST", "/generate", STREAMED | fields, version=version))


async def test_stream_to_a_tls_client_is_not_lent(brisk, https):  # noqa: F811
    assert await stays_in_the_router(https, request_bytes("POST", "/generate", STREAMED))


async def test_stream_from_a_tls_worker_is_not_lent(brisk, deploy, authority, files):  # noqa: F811
    pair = await deploy(engine={"ssl": worker_context(authority)}, ca_cert_paths=[files["ca"]])
    assert await stays_in_the_router(pair, request_bytes("POST", "/generate", STREAMED))


async def test_stream_is_lent_only_once_the_labels_of_both_legs_are_known(brisk, pair):
    late, hold = pair.prefill.inject(LateReply()), pair.decode.inject(Hold(after=4))
    reply = await pair.stream("/generate", STREAMED, events=3)
    assert await is_quiet(reply) and not lender_of(pair).lent
    late.release()
    await lent(pair)
    hold.release()
    assert is_whole(await reply.read())


async def test_event_that_arrives_in_pieces_is_sent_whole_and_the_stream_stays_lent(pair):
    reply, _ = await lent_stream(pair)
    loans = list(lender_of(pair).ready[0].loans)
    data = chunk(EVENT % (b"x" * 300_000))
    send_raw(pair, data[:1500])
    assert await is_quiet(reply) and reply.body.endswith(b"\n\n")
    send_raw(pair, data[1500:])
    assert (await reply.read(4)).events[3] == {"text": "x" * 300_000}
    assert list(lender_of(pair).ready[0].loans) == loans


async def test_event_in_two_chunks_comes_back_and_the_stream_is_lent_again(brisk, pair):
    reply, hold = await lent_stream(pair)
    send_raw(pair, chunk(b"data: "))
    await lent(pair, 0)
    assert await is_quiet(reply) and reply.body.endswith(b"\n\n")
    send_raw(pair, chunk(b'{"text":"split"}\n\n'))
    await lent(pair)
    hold.release()
    assert is_whole(await reply.read()) and reply.events[3] == {"text": "split"}


async def test_error_event_that_a_stream_process_forwarded_counts_against_the_worker(deploy):
    pair = await deploy(prometheus_port=0)
    reply, _ = await lent_stream(pair)
    for count, event in enumerate((b'data: {"error":{"message":"no memory","code":500}}\n\n', b"data: [DONE]\n\n"), 4):
        send_raw(pair, chunk(event))
        await reply.read(count)
    assert lender_of(pair).lent == 1
    send_raw(pair, b"0\r\n\r\n")
    assert (await reply.read()).complete
    assert await pair.metric("fastlb_endings_total", cause="worker_failed") == 1
    await pair.decode.restart()


async def test_worker_that_resets_is_reported_as_the_router_itself_would(deploy):
    pair = await deploy()
    reply, _ = await lent_stream(pair)
    pair.decode.generations[0].connection.reset()
    assert "reset by peer" in (await reply.read()).events[-1]["error"]["message"] and not reply.complete


async def test_lent_stream_is_proof_of_its_workers_health(deploy):
    checks = {"health_check_interval_secs": 0.15, "health_check_timeout_secs": 0.1, "health_failure_threshold": 2}
    router = await deploy(0, 0, 1, engine={"token_delay": 0.01}, **checks)
    await router.stream("/generate", STREAMED | sampling(max_new_tokens=5000))
    await lent(router)
    router.plain.inject(Stall(), "/health", times=None)
    for _ in range(10):
        await asyncio.sleep(0.1)
        assert (await router.worker(router.plain))["is_healthy"]
    with frozen(*pids_of(router)):
        await router.health_becomes(router.plain, False)


async def test_error_event_waits_until_the_stream_is_back(brisk, deploy):
    pair = await deploy(request_timeout_secs=0.8)
    reply, _ = await lent_stream(pair)
    with frozen(*pids_of(pair)):
        send_raw(pair, chunk(EVENT % b"in flight"))
        await until(lambda: not pair.router._relay.live)
        assert await is_quiet(reply)
    *tokens, last = (await reply.read()).events
    assert tokens[3:] == [{"text": "in flight"}] and last["error"]["code"] == 504 and not reply.complete


class FloodOnceLent(Flood):
    def __init__(self, pair):
        super().__init__()
        self.pair, self.is_first = pair, True

    async def on_write(self, call, data):
        if self.is_first:
            self.is_first = False
        else:
            await lent(self.pair)
            for number in range(2000):
                self.call, call.fault = call, Fault()
                self.hit.set()
                await call.write(EVENT % (b"%d " % number + b"x" * 50_000))
                await asyncio.sleep(0.001)


async def test_slow_reader_slows_decode_down_and_misses_nothing(pair):
    flood = pair.decode.inject(FloodOnceLent(pair))
    reply = await pair.stream("/generate", STREAMED)
    sent = await flood.stalls_at()
    assert sent < 60_000_000 and not lender_of(pair).lent
    received = bytearray()
    while len(received) < sent + 500_000:
        received += (await reply.connection.next_event()).data
    events = received.split(b"\n\n")[:-1]
    assert events == [(EVENT % (b"%d " % number + b"x" * 50_000))[:-2] for number in range(len(events))]


async def test_client_that_stops_reading_is_dropped(brisk, deploy):
    pair = await deploy(client_timeout_secs=0.2, max_buffered_bytes=1000)
    pair.decode.inject(FloodOnceLent(pair))
    await pair.stream("/generate", STREAMED)
    await until(lambda: pair.decode.generations[0].closed)


async def test_death_ends_each_stream_with_an_error_and_blames_no_worker(brisk, deploy):
    pair = await deploy(cb_failure_threshold=1)
    replies = [(await lent_stream(pair))[0] for _ in range(3)]
    (dead,) = pids_of(pair)
    await until(lambda: state_of(dead) == "S")
    os.kill(dead, signal.SIGKILL)
    for reply in replies:
        *tokens, last = (await reply.read()).events
        assert [len(event["output_ids"]) for event in tokens] == [2, 3, 4]
        assert last["error"]["code"] == 500 and not reply.complete
    assert await pair.healthy() == pair.engines
    await until(lambda: pids_of(pair) not in ([], [dead]))
    reply, hold = await lent_stream(pair)
    hold.release()
    assert is_whole(await reply.read())


async def test_no_error_event_follows_what_may_be_half_an_event(pair):
    reply, _ = await lent_stream(pair)
    (process,) = lender_of(pair).ready
    with frozen(process.child.pid):
        os.pwrite(process._mark, MARK.pack(*process.loans), 0)  # The process does this just before it writes.
        process.child.kill()
    assert len((await reply.read()).events) == 3 and not reply.complete


async def test_stuck_process_is_killed(brisk, pair, monkeypatch):
    reply, _ = await lent_stream(pair)
    os.kill(*pids_of(pair), signal.SIGSTOP)
    monkeypatch.setattr("fastlb.streams.lender._STUCK_SECS", 0.2)
    assert (await reply.read()).events[-1]["error"]["code"] == 500


async def test_replacement_takes_its_share_of_the_running_streams(brisk, deploy):
    pair = await deploy(stream_processes=2)
    lender, hold = lender_of(pair), pair.decode.inject(Hold(after=4), times=None)
    lender._retry_at = float("inf")
    lender.ready[1].child.kill()
    await until(lambda: len(lender.processes) == 1)
    replies = await asyncio.gather(*(pair.stream("/generate", STREAMED) for _ in range(40)))
    await lent(pair, 40)
    lender._retry_at = 0
    await until(lambda: [len(process.loans) for process in lender.ready] == [20, 20])
    hold.release()
    assert all([is_whole(await reply.read()) for reply in replies])
