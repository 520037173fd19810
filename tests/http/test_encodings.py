"""Bodies with a byte order mark, compressed bodies, and clients that speak another protocol."""

import gzip
import json
import zlib

import httpx
import pytest

from fastlb.http.body import Upload
from tests.support import BODIES, GENERATE, error_message, is_whole, request_bytes

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
PLAIN = json.dumps(GENERATE).encode()


def marked(document, encoding="utf-8"):
    return ("\ufeff" + json.dumps(document, ensure_ascii=False) + "\r\n").encode(encoding)


@pytest.mark.parametrize("encoding", ENCODINGS[:2])
async def test_body_with_a_byte_order_mark_is_served_on_every_kind_of_route(pair, encoding):
    admin = {"/v1/tokenize": {"prompt": "a"}, "/abort_request": {"rid": "a"}, "/pause_generation": {}}
    for path, body in (BODIES | admin).items():
        assert (await pair.post(path, marked(body, encoding))).status == (await pair.post(path, body)).status < 500
    await pair.post("/continue_generation")
    padding = {"padding": "é😀" * 200_000}
    assert is_whole(await pair.post("/generate", marked(GENERATE | padding, encoding)))
    assert pair.decode.generations[-1].json["padding"] == padding["padding"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("size", [1, 3, 5, 100])
def test_any_split_of_a_marked_body_gives_the_same_text(encoding, size):
    body, upload = marked({"text": "é😀"}, encoding), Upload(0, b"")
    for at in range(0, len(body), size):
        upload.add(memoryview(body)[at : at + size])
    assert upload.body() == '{"text": "é😀"}\r\n'.encode()


@pytest.mark.parametrize("body", [marked(GENERATE, "utf-16-le")[:-1], b"\xff\xfe{\x00\x00\xdc}\x00"])
async def test_body_that_belies_its_mark_is_refused_by_name(pair, body):
    reply = await pair.post("/generate", body)
    assert reply.status == 400 and "UTF-16" in error_message(reply)


@pytest.mark.parametrize(
    ("name", "body", "headers"),
    [
        ("gzip", gzip.compress(PLAIN), {"content-encoding": "gzip"}),
        ("gzip", gzip.compress(PLAIN), {}),
        ("gzip", gzip.compress(PLAIN * 20_000, compresslevel=0), {"content-encoding": "gzip"}),
        ("deflate", zlib.compress(PLAIN), {"Content-Encoding": "Deflate"}),
        ("zstd", b"\x28\xb5\x2f\xfd\x20\x02\x11\x00\x00{}", {"x-body-compressed": "zstd"}),
    ],
    ids=["declared", "undeclared", "large", "deflate", "zstd"],
)
async def test_compressed_body_is_refused_by_name(pair, name, body, headers):
    for path in ("/generate", "/workers"):
        reply = await pair.post(path, body, headers)
        assert reply.status == 415 and f"compressed ({name})" in error_message(reply)
        assert reply.headers["accept-encoding"] == "identity"


@pytest.mark.parametrize("declared", ["identity", "UTF-8", "gzip"])
async def test_plain_body_is_served_whatever_its_declared_coding(pair, declared):
    for space in (b"", b"\r\n"):
        assert is_whole(await pair.post("/generate", space + PLAIN, {"content-encoding": declared}))


async def test_cleartext_http2_is_named_in_the_log_once(pair, caplog):
    for _ in range(2):
        assert (await (await pair.connect(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")).reply()).status == 400
    assert caplog.text.count("cleartext HTTP/2") == 1


async def test_an_offer_to_upgrade_to_http2_is_served_in_http1(pair):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABk"}
    assert is_whole(await (await pair.connect(request_bytes("POST", "/generate", GENERATE, offer))).reply())


async def test_tls_on_a_plain_port_is_named_in_the_log(pair, caplog):
    async with httpx.AsyncClient(trust_env=False) as client:
        with pytest.raises(httpx.TransportError):
            await client.get(pair.url.replace("http", "https"))
    assert "TLS to a plain port" in caplog.text
