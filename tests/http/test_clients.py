"""HTTP/1.1 as real clients speak it."""

import asyncio
import json
import random
import shutil

import httpx
import pytest

from tests.standin import Hold
from tests.support import GENERATE, STREAMED, expected_text, is_whole, request_bytes, sampling, stays_pending

BODY = json.dumps(GENERATE).encode()
POST = request_bytes("POST", "/generate", GENERATE)
CHUNKED_HEAD = request_bytes(
    "POST", "/generate", None, {"content-type": "application/json", "transfer-encoding": "chunked"}
)
CHUNKED = CHUNKED_HEAD + b"5;note=1\r\n%b\r\n%X\r\n%b\r\n0\r\nx-trailer: 1\r\n\r\n" % (
    BODY[:5],
    len(BODY) - 5,
    BODY[5:],
)
H2C = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABkAAQCAAAAAAIAAAAA"}
CHUNKED_H2C = CHUNKED.replace(b"host:", b"connection: Upgrade\r\nupgrade: h2c\r\nhost:")
VARIANTS = {
    "content length": POST,
    "chunked": CHUNKED,
    "h2c offer": request_bytes("POST", "/generate", GENERATE, H2C),
    "h2c offer, chunked": CHUNKED_H2C,
    "upper-case names": POST.replace(b"content-length", b"CONTENT-LENGTH").replace(b"content-type", b"Content-Type"),
    "padded values": POST.replace(b"length: %d" % len(BODY), b"length:\t %d  " % len(BODY)),
    "upper-case coding": CHUNKED.replace(b"chunked", b"Chunked"),
    "length with leading zeros": POST.replace(b"length: ", b"length: " + b"0" * 5000),
    "blank line first": b"\r\n" + POST,
    "query": POST.replace(b"/generate", b"/generate?trace=1"),
    "absolute target": POST.replace(b"/generate", b"http://localhost/generate"),
    "empty authorization": request_bytes("POST", "/generate", GENERATE, {"authorization": ""}),
    "no content type": request_bytes("POST", "/generate", GENERATE, {"content-type": None}),
    "header that is not UTF-8": request_bytes(
        "POST", "/generate", GENERATE, {"user-agent": "caf\xe9", "accept": "\xff"}
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
async def test_request_is_served_alone_again_and_pipelined(pair, variant):
    connection = await pair.connect()
    for count in (1, 1, 3):
        connection.send(VARIANTS[variant] * count)
        for _ in range(count):
            assert is_whole(await connection.reply())


@pytest.mark.parametrize("variant", ["content length", "chunked", "h2c offer", "h2c offer, chunked"])
@pytest.mark.parametrize("largest", [1, 7, 90])
async def test_any_split_of_the_bytes(pair, variant, largest):
    rng, data, connection = random.Random(largest), VARIANTS[variant] * 2, await pair.connect()
    while data:
        size = rng.randint(1, largest)
        connection.send(data[:size])
        data = data[size:]
        for _ in range(2):  # the router shares this loop, so it reads the piece alone
            await asyncio.sleep(0)
    assert is_whole(await connection.reply())
    assert is_whole(await connection.reply())


async def test_pipelined_answers_keep_their_order(pair):
    hold = pair.decode.inject(Hold(after=3))
    requests = [
        request_bytes("POST", "/generate", {"text": "first", "stream": True}),
        request_bytes("GET", "/health"),
        request_bytes("GET", "/nowhere"),
        request_bytes("POST", "/generate", b"{bad"),
        request_bytes("GET", "/model_info"),
        request_bytes("POST", "/generate", {"text": "last"}),
    ]
    connection = await pair.connect(b"".join(requests))
    await hold.hit.wait()
    hold.release()
    first, *middle, last = [await connection.reply() for _ in requests]
    assert is_whole(first, "first") and is_whole(last, "last")
    assert [reply.status for reply in middle] == [200, 404, 400, 200]


@pytest.mark.parametrize(("path", "status"), [("/health", 200), ("/nowhere", 404)])
async def test_thousands_of_pipelined_requests(pair, path, status):
    connection = await pair.connect(request_bytes("GET", path) * 2000)
    assert {(await connection.reply()).status for _ in range(2000)} == {status}


async def test_trailers_are_not_headers(deploy):
    pair = await deploy(api_key="secret")
    connection = await pair.connect(CHUNKED.replace(b"x-trailer: 1", b"authorization: Bearer secret"))
    assert (await connection.reply()).status == 401


@pytest.mark.parametrize("spelling", ["100-continue", "100-Continue"])
async def test_expect_100_continue(pair, spelling):
    request = request_bytes("POST", "/generate", GENERATE, {"expect": spelling})
    connection = await pair.connect(request.removesuffix(BODY))
    assert (await connection.head()).status == 100
    connection.send(BODY)
    assert is_whole(await connection.reply())


async def test_100_continue_never_lands_inside_an_earlier_answer(pair):
    hold = pair.decode.inject(Hold(after=3))
    reply = await pair.stream("/generate", STREAMED)
    reply.connection.send(request_bytes("POST", "/generate", GENERATE, {"expect": "100-continue"}).removesuffix(BODY))
    await pair.get("/health")
    hold.release()
    assert is_whole(await reply.read())
    assert (await reply.connection.head()).status == 100
    reply.connection.send(BODY)
    assert is_whole(await reply.connection.reply())


@pytest.mark.parametrize("body", [GENERATE, STREAMED], ids=["whole", "streamed"])
@pytest.mark.parametrize(("version", "headers"), [("1.0", {"host": None}), ("1.1", {"connection": "Close"})])
async def test_connection_closes_after_the_answer(pair, body, version, headers):
    connection = await pair.connect(request_bytes("POST", "/generate", body, headers, version))
    reply = await connection.reply()
    assert is_whole(reply)
    assert version == "1.1" or "transfer-encoding" not in reply.headers
    assert await connection.is_closed()


@pytest.mark.parametrize("fields", [sampling(n=2), {"return_logprob": True, "logprob_start_len": 0}])
async def test_http_1_0_gets_joined_and_merged_streams_without_chunks(pair, fields):
    reply = await (await pair.connect(request_bytes("POST", "/generate", STREAMED | fields, version="1.0"))).reply()
    assert is_whole(reply) and "transfer-encoding" not in reply.headers


async def test_http_1_0_keep_alive_as_apache_bench_asks(pair):
    request = request_bytes("POST", "/generate", GENERATE, {"connection": "Keep-Alive"}, "1.0")
    connection = await pair.connect(request)
    reply = await connection.reply()
    assert is_whole(reply)
    if reply.headers.get("connection", "").lower() == "keep-alive":
        connection.send(request)
        assert is_whole(await connection.reply())
    else:
        assert await connection.is_closed()


async def test_nothing_runs_after_connection_close(pair):
    connection = await pair.connect(request_bytes("POST", "/generate", GENERATE, {"connection": "close"}) + POST)
    assert is_whole(await connection.reply())
    assert await connection.is_closed()
    assert len(pair.decode.generations) == 1


@pytest.mark.parametrize("path", ["/health", "/readiness", "/model_info", "/v1/models", "/nowhere"])
async def test_head_is_get_without_the_body(pair, path):
    connection = await pair.connect(request_bytes("HEAD", path) + request_bytes("GET", path))
    head, get = await connection.reply("HEAD"), await connection.reply("GET")
    assert (head.status, head.body, get.complete) == (get.status, b"", True)
    assert head.headers.get("content-length", str(len(get.body))) == str(len(get.body)) or path == "/nowhere"


async def test_body_of_a_get_reaches_the_worker(deploy):
    router = await deploy(0, 0, 1)
    assert (await router.request("GET", "/get_weights_by_name", {"name": "lm_head"})).status == 200
    assert router.plain.calls_to("/get_weights_by_name")[0].json == {"name": "lm_head"}


async def test_unknown_path_is_a_json_404(pair):
    reply = await pair.post("/nowhere", GENERATE)
    assert reply.status == 404 and reply.json


async def test_wrong_method_is_a_405_that_names_the_right_ones(pair):
    reply = await pair.get("/generate")
    assert reply.status == 405 and "POST" in reply.headers["allow"]


async def test_stream_keeps_the_workers_content_type(pair):
    assert (await pair.generate(stream=True)).headers["content-type"] == "text/event-stream; charset=utf-8"


async def test_incomplete_request_reaches_no_worker(pair):
    connection = await pair.connect(POST[:-1])
    assert await stays_pending(asyncio.create_task(connection.is_closed()))
    connection.close()
    assert not pair.decode.generations


async def test_hundreds_of_clients_connecting_at_once(pair):
    assert all(map(is_whole, await asyncio.gather(*(pair.generate(stream=i % 2 == 0) for i in range(200)))))


async def test_httpx(pair):
    async with httpx.AsyncClient(base_url=pair.url, trust_env=False) as client:
        assert (await client.post("/generate", json=GENERATE)).json()["text"] == expected_text()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("flags", [[], ["--http2"], ["--http1.0"], ["-H", "Transfer-Encoding: chunked"]])
async def test_curl(pair, flags):
    arguments = ["--noproxy", "*", "-sS", *flags, "-d", BODY, f"{pair.url}/generate"]
    curl = await asyncio.create_subprocess_exec("curl", *arguments, stdout=asyncio.subprocess.PIPE)
    assert json.loads((await curl.communicate())[0])["text"] == expected_text()
