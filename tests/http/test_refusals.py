"""Bad or endless input gets a quick, clear 4xx or a close, and reaches no worker."""

import asyncio
import json

import pytest

from tests.standin import Flood, Hold
from tests.support import BODIES, GENERATE, STREAMED, error_message, is_whole, request_bytes, stays_pending, until

START = b"POST /generate HTTP/1.1\r\nhost: localhost\r\n"
CHUNKED = START + b"transfer-encoding: chunked\r\n\r\n"
MALFORMED = {
    "length and chunks": START + b"content-length: 7\r\ntransfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
    "chunks and length": START + b"transfer-encoding: chunked\r\ncontent-length: 7\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
    "two lengths": START + b"content-length: 2\r\ncontent-length: 3\r\n\r\n{} ",
    "list of lengths": START + b"content-length: 2, 3\r\n\r\n{} ",
    "negative length": START + b"content-length: -2\r\n\r\n{}",
    "signed length": START + b"content-length: +2\r\n\r\n{}",
    "length past 64 bits": START + b"content-length: " + b"9" * 30 + b"\r\n\r\n{}",
    "space before the colon": START + b"content-length : 2\r\n\r\n{}",
    "unknown coding": START + b"transfer-encoding: gzip\r\n\r\n{}",
    "chunked not last": START + b"transfer-encoding: chunked, identity\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
    "folded header": START + b"content-length: 2\r\naccept: a\r\n b\r\n\r\n{}",
    "bare CR in a header": START + b"content-length: 2\r\naccept: a\rx-override-rid: b\r\n\r\n{}",
    "NUL in a header": START + b"content-length: 2\r\naccept: a\0b\r\n\r\n{}",
    "bad chunk size": CHUNKED + b"zz\r\n{}\r\n0\r\n\r\n",
    "chunk longer than it says": CHUNKED + b"1\r\n{}\r\n0\r\n\r\n",
    "bare line feeds": b"GET /health HTTP/1.1\nhost: localhost\n\n",
    "not HTTP": b"hello there\r\n\r\n",
    "TLS hello": b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03" + bytes(64),
    "HTTP/2 preface": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
}


async def flood(connection, piece, limit=64 << 20):
    """Send `piece` until the router hangs up or stops reading. Return whether it did so within `limit` bytes."""
    try:
        for _ in range(limit // len(piece)):
            if connection.writer.is_closing():
                return True
            connection.send(piece)
            await asyncio.wait_for(connection.writer.drain(), 0.3)
            await asyncio.sleep(0)
    except (ConnectionError, TimeoutError):
        return True
    return False


@pytest.mark.parametrize("case", MALFORMED)
async def test_malformed_request_is_refused_and_the_connection_closed(pair, case):
    connection = await pair.connect(MALFORMED[case] + request_bytes("POST", "/generate", GENERATE))
    reply = await connection.reply()
    assert reply.status == 400 and reply.json
    assert await connection.is_closed()
    assert not pair.decode.generations


async def test_request_before_a_malformed_one_is_still_answered(pair):
    connection = await pair.connect(request_bytes("POST", "/generate", STREAMED) + MALFORMED["two lengths"])
    assert is_whole(await connection.reply())
    assert (await connection.reply()).status == 400


@pytest.mark.parametrize(
    "body",
    [
        *(
            b"",
            b" ",
            b"{",
            b'{"text": "a"',
            b'{"text": "a",}',
            b'{"text": "a"}}',
            b'{"text": "a"} {}',
            b"{'text': 'a'}",
        ),
        *(
            b"[]",
            b'"text"',
            b"null",
            b"5",
            b'{"text": "a", "other": [1,]}',
            b'{"text": "a\x00"}',
            b"\xff\xfe[\x00]\x00",
        ),
    ],
)
async def test_body_that_is_no_json_object_is_a_400(pair, body):
    reply = await pair.post("/generate", body)
    assert reply.status == 400 and "JSON" in error_message(reply)
    assert not pair.decode.generations


@pytest.mark.parametrize("body", [b'{"text": "\xff"}', b'{"text": "a", "\xff": 1}', b'{"text": "a", "rid": "\xff"}'])
async def test_body_that_is_not_utf_8_is_a_400(pair, body):
    assert (await pair.post("/generate", body)).status == 400


@pytest.mark.parametrize("path", BODIES)
async def test_bad_json_is_refused_in_the_routes_own_shape(pair, path):
    reply = await pair.post(path, b"{oops")
    assert reply.status == 400 and error_message(reply, path)


@pytest.mark.parametrize(
    ("path", "field"),
    [
        *(("/generate", field) for field in ("other", "text", "sampling_params", "rid", "return_logprob")),
        ("/v1/chat/completions", "tools"),
        ("/vertex_generate", "parameters"),
        *((path, "other") for path in ("/abort_request", "/workers", "/update_weights_from_disk", "/pd_role_switch")),
    ],
)
@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
async def test_absurd_nesting_is_a_400(pair, path, field, opening, closing):
    body = b'{"%b":%b1%b}' % (field.encode(), opening * 100_000, closing * 100_000)
    assert (await pair.post(path, body)).status == 400
    assert not pair.decode.generations


async def test_head_just_under_64_kib_is_served(pair):
    assert is_whole(await pair.generate({"cookie": "x" * 65_000}))


@pytest.mark.parametrize(
    ("target", "headers"),
    [
        ("/generate", {"cookie": "x" * 66_000}),
        ("/generate", {f"x-{i}": "y" * 20 for i in range(2500)}),
        ("/generate?" + "x" * 66_000, {}),
    ],
    ids=["one header", "many headers", "target"],
)
async def test_head_over_64_kib_is_refused(pair, target, headers):
    assert (await pair.post(target, GENERATE, headers)).status == 431
    assert not pair.decode.generations


async def test_large_body_does_not_count_as_the_next_requests_head(pair):
    request = request_bytes("POST", "/generate", {**GENERATE, "padding": "x" * 100_000})
    connection = await pair.connect(request + request[:20])
    assert is_whole(await connection.reply())
    connection.send(request[20:])
    assert is_whole(await connection.reply())


@pytest.mark.parametrize(
    ("start", "piece", "status"),
    [
        (b"GET /", b"x", 431),
        (START + b"cookie: ", b"x", 431),
        (START, b"a:\r\n", 431),
        (CHUNKED + b"1;", b"x", 400),
        (CHUNKED + b"2\r\n{}\r\n0\r\nx-trailer: ", b"x", 400),
        (CHUNKED + b"2\r\n{}\r\n0\r\n", b"a: b\r\n", 400),
        (CHUNKED, b"400\r\n" + b" " * 0x400 + b"\r\n", 413),
    ],
    ids=["target", "header", "headers", "chunk extension", "trailer", "trailers", "chunks"],
)
async def test_endless_request_is_refused(deploy, start, piece, status):
    pair = await deploy(max_payload_size=100_000)
    connection = await pair.connect(start + piece * (2_000_000 // len(piece)))
    assert (await connection.reply()).status == status


async def test_requests_pipelined_behind_a_slow_one_are_not_buffered_without_bound(pair):
    hold = pair.decode.inject(Hold(after=3))
    reply = await pair.stream("/generate", STREAMED)
    assert await flood(reply.connection, request_bytes("GET", "/health", None, {"cookie": "x" * 1000}) * 100)
    hold.release()


async def test_answers_that_nobody_reads_are_not_buffered_without_bound(pair):
    request = request_bytes("GET", "/health", None, {"x-request-id": "x" * 200, "cookie": "x" * 300})
    assert await flood(await pair.connect(), request * 200)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("size", "status"), [(1000, 200), (1001, 413)])
async def test_max_payload_size_is_exact(deploy, chunked, size, status):
    pair = await deploy(max_payload_size=1000)
    body = json.dumps(GENERATE).encode().ljust(size)
    request = CHUNKED + b"%x\r\n%b\r\n0\r\n\r\n" % (size, body) if chunked else request_bytes("POST", "/generate", body)
    assert (await (await pair.connect(request)).reply()).status == status


@pytest.mark.parametrize("expect", [None, "100-continue"])
async def test_oversized_body_is_refused_before_it_is_sent(deploy, expect):
    pair = await deploy(max_payload_size=1000)
    reply = await pair.post("/v1/chat/completions", b"", {"content-length": 10**9, "expect": expect})
    assert reply.status == 413 and "1000" in error_message(reply, "/v1/chat/completions").replace(",", "")


async def test_client_that_sends_its_oversized_body_first_still_reads_the_413(deploy):
    pair = await deploy(max_payload_size=1000)
    connection = await pair.send("/generate", b" " * 20_000_000)
    await connection.writer.drain()
    assert (await connection.reply()).status == 413


async def test_caller_without_the_key_cannot_make_the_router_buffer_a_body(deploy):
    pair = await deploy(api_key="secret")
    assert (await pair.post("/generate", b"", {"content-length": 10**8})).status == 401


@pytest.mark.parametrize("sent", [START, START + b"content-length: 9\r\n\r\n{", CHUNKED + b"5\r\n{"])
async def test_stalled_request_is_a_408(deploy, sent):
    connection = await (await deploy(client_timeout_secs=0.25)).connect(sent)
    assert (await connection.reply()).status == 408


async def test_connection_that_never_speaks_is_closed(deploy):
    assert await (await (await deploy(client_timeout_secs=0.25)).connect()).is_closed()


@pytest.mark.parametrize("start", [START + b"cookie: ", START + b"content-length: 9999\r\n\r\n"], ids=["head", "body"])
async def test_trickle_does_not_keep_a_request_alive(deploy, start):
    connection = await (await deploy(client_timeout_secs=0.25)).connect(start)
    reply = asyncio.create_task(connection.reply())
    while await stays_pending(reply):
        connection.send(b"x")
    assert reply.result().status == 408


async def test_waiting_for_a_slow_worker_is_no_stall(deploy):
    pair = await deploy(client_timeout_secs=0.25)
    hold = pair.prefill.inject(Hold())
    answer = pair.generate()
    await hold.hit.wait()
    assert await (await pair.connect()).is_closed()  # so the timeout has passed
    hold.release()
    assert is_whole(await answer)


async def test_client_that_stops_reading_for_a_while_keeps_its_stream(deploy):
    pair = await deploy(client_timeout_secs=0.1)
    flood = pair.decode.inject(Flood())
    connection = await pair.send("/generate", STREAMED)
    sent = await flood.stalls_at()
    await asyncio.sleep(0.4)
    while flood.call.sent == sent:
        assert await connection.receive()


@pytest.mark.parametrize("why", ["request timeout", "memory", "drain"])
async def test_client_that_stops_reading_is_dropped_with_its_legs(deploy, why):
    limits = {"request timeout": {"request_timeout_secs": 0.6}, "memory": {"max_buffered_bytes": 1000}, "drain": {}}
    pair = await deploy(client_timeout_secs=0.25, **limits[why])
    flood = pair.decode.inject(Flood())
    await pair.send("/generate", STREAMED)
    await flood.hit.wait()
    if why == "drain":
        assert (await pair.post("/update_weights_from_disk", {"model_path": "/new"})).status == 200
    await until(lambda: pair.decode.generations[0].closed)


@pytest.mark.parametrize(
    ("line", "status"),
    [(b"OPTIONS * HTTP/1.1", 405), (b"GET /\xff HTTP/1.1", 400), (b"GET /health", 400), (b"CONNECT a:1 HTTP/1.1", 405)],
)
async def test_odd_request_line_is_refused(pair, line, status):
    assert (await (await pair.connect(line + b"\r\n\r\n")).reply()).status == status
