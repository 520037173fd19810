"""Large answers flow, or are merged in steps, and what waits for a client is bounded."""

import asyncio
import base64
import json
import os
import stat
from glob import glob

import pytest

from tests.standin.faults import Fault, Hold, LateReply
from tests.standin.wire import dumps
from tests.support import GENERATE, STREAMED, essence, is_whole, request_bytes, sampling, until

MB = 2**20
BOUND = 32 * MB  # The kernel's buffers on both sides of the router hold less than this.
LOGPROBS = {"return_logprob": True, "logprob_start_len": 0}
LAST = {"completion_tokens": 77}
FAILED = {"type": "abort", "status_code": 500, "message": "out of {memory}"}


class Rewrite(Fault):
    """Do the work, and send what `edit` makes of the answer, a piece at a time. With `cut`, the last is not sent."""

    def __init__(self, edit, chunked=False, cut=False):
        super().__init__()
        self.edit, self.chunked, self.cut = edit, chunked, cut

    async def on_request(self, call):
        self.call, call.reply = call, self.reply

    async def reply(self, content, *_, **__):
        call, self.body = self.call, dumps(self.edit(json.loads(content) if isinstance(content, bytes) else content))
        length = [] if self.chunked else [("content-length", str(len(self.body)))]
        call._start(200, [("content-type", "application/json"), *length])
        self.hit.set()
        for at in range(0, len(self.body) - self.cut * MB, MB):
            await call.write(self.body[at : at + MB])
            await asyncio.sleep(0)
        if self.cut:
            call.connection.transport.close()
        else:
            call.end()


def padded(size, **meta):
    """The padding comes first, so that the label and the reason to finish come last."""
    return lambda answer: {"padding": "x" * size, **answer, "meta_info": answer["meta_info"] | meta}


async def settles_at(read):
    last = None
    while last != (last := read()):
        await asyncio.sleep(0.1)
    return last


async def drain(reply):
    """Read to the end, without the quadratic cost of `Reply.read`."""
    pieces = []
    while hasattr(event := await reply.connection.next_event(), "data"):
        pieces.append(event.data)
    return b"".join(pieces)


@pytest.mark.parametrize("chunked", [False, True])
async def test_large_answer_waits_at_its_worker_for_a_client_that_does_not_read(deploy, brisk, chunked):
    pair = await deploy(client_timeout_secs=0.1)
    large = pair.decode.inject(Rewrite(padded(2 * BOUND), chunked))
    connection = await pair.send("/generate", GENERATE)
    await large.hit.wait()
    assert await settles_at(lambda: large.call.sent) < BOUND
    await asyncio.sleep(0.2)
    reply = await connection.head()
    assert (reply.status, reply.headers["content-type"]) == (200, "application/json")
    assert await drain(reply) == large.body


@pytest.mark.parametrize("fault", ["cut", "failed", "mixed"])
async def test_late_fault_cuts_a_flowing_answer(deploy, fault):
    pair = await deploy(engine={"label": "1"})
    meta = {"failed": {"finish_reason": FAILED}, "mixed": {"weight_version": "2"}}.get(fault, {})
    large = pair.decode.inject(Rewrite(padded(6 * MB, **meta), cut=fault == "cut"))
    reply = await pair.generate()
    assert (reply.status, reply.complete) == (200, False)
    assert large.body.startswith(reply.body) and b"meta_info" not in reply.body
    assert len(pair.decode.generations) == 1


async def test_early_fault_in_a_large_answer_is_retried(pair, reference):
    pair.decode.inject(Rewrite(lambda answer: {"meta_info": {"finish_reason": FAILED}, "padding": "x" * 6 * MB}))
    assert essence(await pair.generate()) == essence(await reference.post("/generate", GENERATE))


async def test_aborted_large_answer_keeps_its_output_for_a_slow_client(pair):
    large = pair.decode.inject(Rewrite(padded(BOUND, finish_reason={"type": "abort"})))
    connection = await pair.send("/generate", GENERATE | {"rid": "r"})
    reply = await connection.head()
    (exchange,) = pair.router._relay.live
    exchange._abort_samples(True)  # This is what the timer of an abort does.
    assert await drain(reply) == large.body


async def test_large_rows_are_merged(pair):
    rows = {pair.prefill: b"p" * (3 * MB + 1), pair.decode: bytes(range(256)) * 9000}
    for engine, own in rows.items():
        engine.inject(Rewrite(padded(0, routed_experts=base64.b64encode(own).decode())))
    reply = await pair.generate(return_routed_experts=True)
    assert base64.b64decode(reply.json["meta_info"]["routed_experts"]) == b"".join(rows.values())


async def test_large_samples_are_joined(pair):
    for _ in range(2):
        pair.decode.inject(Rewrite(padded(3 * MB)))
    reply = await pair.generate(**sampling(n=2))
    assert [len(each["padding"]) for each in reply.json] == [3 * MB] * 2


@pytest.mark.parametrize("stream", [False, True])
async def test_many_samples_equal_a_plain_servers(pair, reference, stream):
    body = GENERATE | sampling(n=70, max_new_tokens=1, sampling_seed=1) | {"stream": stream}
    assert essence(await pair.post("/generate", body)) == essence(await reference.post("/generate", body))


class Burst(Fault):
    """Send the first event many times in one write."""

    def __init__(self, copies):
        super().__init__()
        self.copies = copies

    async def on_write(self, call, data):
        call.fault = Fault()
        await call.write((data.partition(b"\n\n")[0] + b"\n\n") * self.copies)
        self.hit.set()


@pytest.mark.parametrize("samples", [1, 2])
async def test_back_pressure_counts_what_a_merge_adds(pair, samples):
    body = {"input_ids": [7] * 8000, "stream": True, **LOGPROBS, **sampling(max_new_tokens=1, n=samples)}
    burst = pair.decode.inject(Burst(500))
    connection = await pair.send("/generate", body)
    await burst.hit.wait()

    def unsent():
        return max(each.transport.get_write_buffer_size() for each in pair.router._server.connections)

    await until(unsent)
    assert await settles_at(unsent) < 2 * MB
    *events, done, _ = (await drain(await connection.head())).split(b"\n\n")
    assert (len(events), done) == (500 + samples, b"data: [DONE]")
    assert sum(map(len, events)) > BOUND


async def test_burst_of_events_is_joined_whole(pair):
    pair.decode.inject(Burst(3000), times=2)
    reply = await pair.post("/generate", STREAMED | sampling(n=2, max_new_tokens=1))
    assert sorted(event["index"] for event in reply.events[:-1]) == [0] * 3001 + [1] * 3001


async def test_requests_that_share_a_rid_are_aborted_together_and_then_forgotten(deploy):
    pair = await deploy(2, 2, policy="round_robin")
    for engine in pair.decodes:
        engine.inject(Hold(after=3), times=None)
    first, second, other = [await pair.stream("/generate", STREAMED | {"rid": rid}) for rid in "aab"]
    await pair.post("/abort_request", {"rid": "a"})
    for reply in (first, second):
        assert (await reply.read()).events[-2]["meta_info"]["finish_reason"]["type"] == "abort"
    assert list(pair.router._relay._by_rid) == ["b"]
    other.close()
    await until(lambda: not pair.router._relay._by_rid)


class LongEvent(Fault):
    """Send a padded copy of the first event before it."""

    async def on_write(self, call, data):
        call.fault = Fault()
        await call.write(data.partition(b"\n\n")[0].replace(b"{", b'{"padding":"%b",' % (b"x" * 3 * MB), 1) + b"\n\n")


@pytest.mark.parametrize("fields", [{}, LOGPROBS], ids=["joined", "merged and joined"])
async def test_long_events_are_joined_in_order(pair, reference, fields):
    body = STREAMED | fields | sampling(n=3, sampling_seed=1)
    pair.decode.inject(LongEvent(), times=2)
    reply = await (await pair.send("/generate", body)).head()
    reply.body, reply.complete = await drain(reply), True
    assert essence(reply) == essence(await reference.post("/generate", body))
    firsts = {event["index"]: len(event.get("padding", "")) for event in reversed(reply.events[:-1])}
    assert sorted(firsts.values()) == [0, 3 * MB, 3 * MB]


def with_rows(size):
    """As SGLang's does, this has its reason and its label first, and its counts last."""

    def edit(answer):
        first = {name: value for name, value in answer["meta_info"].items() if name not in LAST}
        return answer | {"meta_info": first | {"rows": "0123456789" * (size // 10)} | LAST}

    return edit


@pytest.fixture
def spliced(monkeypatch):
    """The sizes of what has passed inside the kernel."""
    sizes, splice = [], os.splice
    monkeypatch.setattr(os, "splice", lambda *words, **flags: sizes.append(splice(*words, **flags)) or sizes[-1])
    return sizes


@pytest.mark.parametrize("pause", [0, 0.7], ids=["quick client", "slow client"])
async def test_the_middle_of_a_large_answer_passes_inside_the_kernel(deploy, spliced, pause):
    pair = await deploy(prometheus_port=0)
    connection = await pair.connect()
    for _ in range(2):
        large = pair.decode.inject(Rewrite(with_rows(BOUND)))
        connection.send(request_bytes("POST", "/generate", GENERATE))
        reply = await connection.head()
        await asyncio.sleep(pause)
        assert await drain(reply) == large.body and reply.headers["content-length"] == str(len(large.body))
    assert sum(spliced) > BOUND and await pair.metric("fastlb_output_tokens_total") == 2 * LAST["completion_tokens"]
    connection.send(request_bytes("POST", "/generate", STREAMED))
    assert is_whole(await connection.reply())


@pytest.mark.parametrize("side", ["worker", "client"])
async def test_no_descriptor_is_left_if_either_side_leaves_meanwhile(pair, spliced, side):
    def pipes():
        return sum(stat.S_ISFIFO(os.stat(each).st_mode) for each in glob("/proc/self/fd/*") if os.path.exists(each))

    before, large = pipes(), pair.decode.inject(Rewrite(with_rows(BOUND), cut=side == "worker"))
    reply = await (await pair.send("/generate", GENERATE)).head()
    if side == "worker":
        assert (await reply.read()).complete is False and large.body.startswith(reply.body)
    else:
        await until(lambda: spliced)
        reply.close()
    await pair.settled()
    assert spliced and pipes() == before


class Scripted(Fault):
    """Start an answer of 4 MB in which no stretch repeats, and let `script` write its body."""

    def __init__(self, script):
        super().__init__()
        self.script = script

    async def on_request(self, call):
        self.call, call.reply = call, self.reply

    async def reply(self, answer, *_, **__):
        answer["meta_info"]["rows"] = list(range(600_000))
        self.body = dumps(answer)
        self.call._start(200, [("content-type", "application/json"), ("content-length", str(len(self.body)))])
        await self.script(self.call, self.body)


async def test_bytes_keep_their_order_if_prefill_answers_between_two_parts(pair):
    prefill = pair.prefill.inject(LateReply())

    async def script(call, body):
        for piece in (body[:210_000], body[210_000:260_000]):  # The second is less than a part.
            await call.write(piece)
            await asyncio.sleep(0.1)
        prefill.release()
        await asyncio.sleep(0.1)
        await call.write(body[260_000:])
        call.end()

    large = pair.decode.inject(Scripted(script))
    reply = await (await pair.send("/generate", GENERATE)).head()
    is_equal = await drain(reply) == large.body  # pytest would take minutes to show a difference.
    assert is_equal


async def test_a_reset_that_comes_together_with_data_cuts_the_answer(pair):
    async def script(call, body):
        await call.write(body[:400_000])
        await asyncio.sleep(0.2)
        own = os.dup(call.connection.transport.get_extra_info("socket").fileno())
        call.connection.reset()
        asyncio.get_running_loop().call_later(0.05, lambda: (os.write(own, body[400_000:401_000]), os.close(own)))
        await asyncio.Future()

    pair.decode.inject(Scripted(script))
    reply = await asyncio.wait_for(pair.generate(), 10)
    assert (reply.status, reply.complete) == (200, False)


class LongEventsTogether(Fault):
    def __init__(self, samples):
        super().__init__()
        self.barrier = asyncio.Barrier(samples)

    async def on_write(self, call, data):
        call.fault = Fault()
        await self.barrier.wait()
        await call.write(data.partition(b"\n\n")[0].replace(b"{", b'{"padding":"%b",' % (b"x" * 70_000), 1) + b"\n\n")
        await asyncio.sleep(0.1)


async def test_long_events_of_several_samples_wait_for_each_other(pair, reference):
    body = STREAMED | sampling(n=8, sampling_seed=1)
    pair.decode.inject(LongEventsTogether(8), times=8)
    assert essence(await pair.post("/generate", body)) == essence(await reference.post("/generate", body))
