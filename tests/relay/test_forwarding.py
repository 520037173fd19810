"""Workers get the client's bytes and the router's fields, and nothing that lets a client steer them."""

import asyncio
import json
import random

import pytest

from fastlb.protocol.fields import FIELD_NAMES
from tests.standin import Refuse
from tests.support import BODIES, CHAT, GENERATE, is_whole, request_bytes, sampling

STEERING = {
    "bootstrap_host": "192.0.2.1",
    "bootstrap_port": 1,
    "bootstrap_room": 77,
    "routed_dp_rank": 5,
    "disagg_prefill_dp_rank": 5,
    "data_parallel_rank": 5,
    "bootstrap_pair_key": "theirs",
    "decode_tp_size": 5,
    "http_worker_ipc": "ipc:///theirs",
    "kv_hints": {"theirs": 1},
    "encoder_urls": ["http://192.0.2.1"],
}


def assert_not_steered(pair, fields_of=lambda body: body):
    for engine in pair.engines:
        fields = fields_of(engine.generations[-1].json)
        assert not [name for name, value in STEERING.items() if fields.get(name) == value]


async def test_both_legs_name_prefills_bootstrap_address_and_one_room(pair):
    await pair.generate()
    prefill, decode = (engine.generations[0].json for engine in pair.engines)
    assert (decode["bootstrap_host"], decode["bootstrap_port"]) == ("127.0.0.1", pair.prefill.bootstrap_port)
    assert all(prefill[name] == decode[name] for name in ("bootstrap_host", "bootstrap_port", "bootstrap_room"))


async def test_given_bootstrap_port_beats_the_workers_own(deploy, cluster):
    prefill = await cluster.start("prefill")
    pair = await deploy([prefill], prefill_urls=[(prefill.url, 4321)])
    prefill.bootstrap_port = 4321  # as behind a port mapping
    assert is_whole(await pair.generate())


async def test_ipv6(deploy):
    pair = await deploy(host="::1", engine={"host": "::1"})
    assert pair.url.startswith("http://[::1]:")
    assert is_whole(await pair.generate())
    call = pair.decode.generations[0]
    assert (call.json["bootstrap_host"], call.headers["host"]) == ("[::1]", f"[::1]:{pair.decode.port}")


async def test_rooms_of_concurrent_batches_never_overlap(pair):
    batch = {"text": ["x"] * 40, **sampling(max_new_tokens=1)}
    await asyncio.gather(*(pair.post("/generate", batch) for _ in range(5)))
    rooms = {call.json["bootstrap_room"] + i for call in pair.decode.generations for i in range(40)}
    assert len(rooms) == 200


async def test_two_routers_do_not_pick_the_same_rooms(deploy):
    first = await deploy()
    second = await deploy(first.prefills, first.decodes)
    await first.generate()
    await second.generate()
    one, other = (call.json["bootstrap_room"] for call in first.decode.generations)
    assert abs(one - other) > 2**20


@pytest.mark.parametrize(
    "body",
    [
        b'{"zebra":1.10,"text":"The capital of France is","big":123456789012345678901234567890,"e":1E400}',
        b'{"text":"The capital of \\u0046rance is","note":"caf\xc3\xa9 \\ud83d\\ude00 \\/ }"}',
        b' \r\n{\r\n\t"text" : "The capital of France is"\r\n}\r\n\r\n',
        b'{"text":"overridden","text":"The capital of France is"}',
    ],
    ids=["order and numbers", "escapes", "white space", "duplicate key"],
)
async def test_clients_bytes_reach_both_legs_unchanged(pair, body):
    assert is_whole(await pair.post("/generate", body))
    for engine in pair.engines:
        assert body.strip()[:-1].rstrip() in engine.generations[0].body


@pytest.mark.parametrize("body", [b"{}", b"{ \n}", b'{"text": 5}', b'{"input_ids": []}', b'{"text": []}'])
async def test_validation_is_left_to_the_worker(pair, reference, body):
    reply, expected = await pair.post("/generate", body), await reference.post("/generate", body)
    assert (reply.status, reply.body) == (400, expected.body)


async def test_large_body_arrives_whole(pair):
    assert is_whole(await pair.generate(padding="x" * 8_000_000))
    assert all(len(engine.generations[0].json["padding"]) == 8_000_000 for engine in pair.engines)


@pytest.mark.parametrize("path", [path for path in BODIES if path != "/vertex_generate"])
async def test_body_cannot_steer(pair, path):
    assert (await pair.post(path, STEERING | BODIES[path])).status == 200
    assert_not_steered(pair)


async def test_body_cannot_steer_the_copies_of_n(pair):
    assert (await pair.generate(**STEERING, **sampling(n=2))).status == 200
    assert_not_steered(pair)


async def test_vertex_parameters_cannot_steer(pair):
    reply = await pair.post("/vertex_generate", {**BODIES["/vertex_generate"], "parameters": STEERING})
    assert reply.status == 200
    assert_not_steered(pair, lambda body: body["parameters"])


@pytest.mark.parametrize("path", ["/generate", "/v1/responses"])
async def test_background_is_turned_off_since_it_hides_a_closed_connection(pair, path):
    await pair.post(path, {**BODIES[path], "background": True})
    assert not any(engine.generations[0].json["background"] for engine in pair.engines)


async def test_escaped_keys_cannot_steer(pair):
    body = json.dumps(GENERATE | STEERING).replace("_", "\\u005f").encode()
    assert is_whole(await pair.post("/generate", body))
    assert_not_steered(pair)


async def test_only_allowed_headers_reach_workers(pair):
    allowed = {
        "accept": "text/event-stream",
        "content-type": "application/json; charset=utf-8",
        "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
        "tracestate": "vendor=1",
        "x-sgl-routing-key": "session-1",
        "x-smg-routing-key": "session-2",
        "x-custom-labels": '{"tenant": "a"}',
        "x-sglext-return-ids": "1",
    }
    barred = dict.fromkeys(
        (
            *("x-override-bootstrap-host", "x-override-bootstrap-room", "X-Override-Rid", "X-Data-Parallel-Rank"),
            *("x-body-compressed", "x-sgl-supernode-peer", "x-sgl-messages-stream", "cookie", "accept-encoding"),
        ),
        "7",
    )
    assert (await pair.post("/v1/chat/completions", CHAT, allowed | barred)).status == 200
    for engine in pair.engines:
        got = engine.generations[0].headers
        assert allowed.items() <= got.items()
        assert not got.keys() & set(map(str.lower, barred))


async def test_clients_rid_is_kept(pair):
    assert (await pair.generate(rid="mine")).json["meta_info"]["id"] == "mine"


async def test_rid_never_comes_from_a_header(pair):
    await pair.generate({"x-request-id": "from-header"})
    assert b"from-header" not in pair.decode.generations[0].body


async def test_wrong_content_type_is_the_workers_to_refuse(pair):
    reply = await pair.post("/v1/chat/completions", CHAT, {"content-type": "text/plain"})
    assert reply.status == 400
    assert "application/json" in reply.text


ODD_VALUES = [
    *(b"null", b"true", b"0", b"2", b"-1", b"2.5", b"1e400", b"9" * 5000, b'""', b'"2"', b'"\\ud800"', b'"\xff"'),
    *(b"[]", b"[[]]", b"[null]", b'["a",1]', b"[[1],2]", b'[{"n":2},null]', b"{}", b'{"id":5}', b'{"id":"\xff"}'),
    *(b'{"n":2,"\xff":1}', b'{"n":2,"sampling_seed":1e400}', b'{"n":2,"sampling_seed":"x"}', b'{"n":1e2}'),
]


@pytest.mark.parametrize("path", BODIES)
async def test_any_value_of_any_field_that_the_router_reads_is_answered(deploy, path):
    """Workers refuse all here, so this is about the router alone."""
    pair = await deploy(dp_aware=True, engine={"dp_size": 2})
    for engine in pair.engines:
        engine.inject(Refuse(400), times=None)
    rng, names, connection = random.Random(path), FIELD_NAMES, await pair.connect()
    for _ in range(150):
        odd = b",".join(b'"%b":%b' % (name.encode(), rng.choice(ODD_VALUES)) for name in rng.sample(names, 3))
        odd += b',"%b":%b' % (rng.choice([b"sampling_params", b"n"]), rng.choice(ODD_VALUES))
        odd = b'"parameters":{%b}' % odd if path == "/vertex_generate" else odd
        connection.send(request_bytes("POST", path, b"%b,%b}" % (json.dumps(BODIES[path]).encode()[:-1], odd)))
        assert (await connection.reply()).status == 400, odd
    assert pair.decode.generations
