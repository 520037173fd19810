"""The router's pool of connections to workers, and replies of every legal form."""

import asyncio

import pytest

from fastlb.http.upstream import Pool, Transfer
from tests.standin import Fault, Hold, Raw, Reset
from tests.support import STREAMED, Deployment, is_whole, until

OK = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n"
SSE = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
EVENTS = b'data: {"text":"a"}\n\ndata: [DONE]\n\n'


def connections_used(engine):
    return {call.connection for call in engine.generations}


async def test_connections_are_reused(pair):
    for i in range(20):
        await pair.generate(stream=i % 2 == 0)
    assert all(len(connections_used(engine)) <= 3 for engine in pair.engines)


@pytest.mark.parametrize("leg", ["prefill", "decode"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tries", [1, 2])
async def test_stale_sockets_are_invisible(deploy, leg, stream, tries):
    pair = await deploy(retry_max_retries=tries, cb_failure_threshold=1, health_failure_threshold=1)
    engine, hold = getattr(pair, leg), pair.prefill.inject(Hold(), times=8)
    warm_up = [pair.generate() for _ in range(8)]
    await until(lambda: len(engine.generations) == 8)
    hold.release()
    await asyncio.gather(*warm_up)
    await pair.settled()
    engine.go_stale()
    assert is_whole(await pair.generate(stream=stream))
    assert (await pair.worker(engine))["is_healthy"]


async def test_with_retries_off_no_request_is_sent_twice(deploy):
    """A worker that takes a request and closes without a word looks like one that had closed before."""
    router = await deploy(0, 0, 1, disable_retries=True)
    await router.generate()
    router.plain.inject(Reset())
    assert (await router.generate()).status == 502
    assert len(router.plain.generations) == 2


@pytest.mark.parametrize("path", ["/model_info", "/flush_cache"])
async def test_stale_sockets_are_invisible_on_other_routes(pair, path):
    await pair.get(path)
    for engine in pair.engines:
        engine.go_stale()
    assert (await pair.get(path)).status == 200


async def test_worker_that_closes_idle_connections_at_once(deploy):
    pair = await deploy(retry_max_retries=2, engine={"keep_alive": 0.001})
    for i in range(30):
        assert is_whole(await pair.generate())
        await asyncio.sleep(i % 3 / 1000)


async def test_idle_connection_with_stray_bytes_is_not_reused(deploy):
    router = await deploy(0, 0, 1)
    await router.generate()
    (connection,) = connections_used(router.plain)
    connection.send_raw(OK + b"content-length: 2\r\n\r\n{}")
    await until(lambda: connection not in router.plain.connections)
    assert is_whole(await router.generate())


@pytest.mark.parametrize("then", ["nothing", "restart", "close"])
async def test_a_connection_that_comes_too_late_for_its_request_is_kept_for_the_next(then):
    accepted = asyncio.Queue()
    async with await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0) as server:
        loop, address = asyncio.get_running_loop(), server.sockets[0].getsockname()
        pool, transfer = Pool(lambda protocol: loop.create_connection(protocol, *address)), Transfer(b"too late", False)
        pool.send(transfer)
        connecting = transfer.connecting
        await asyncio.sleep(0)
        transfer.cancel(drain=True)
        if then == "restart":
            pool.distrust_new_connections()
        elif then == "close":
            pool.close(ConnectionAbortedError())
        await connecting
        assert sum(not each.transport.is_closing() for each in pool.connections) == (then == "nothing")
        pool.sweep(pool.now + 60)
        reader, writer = await accepted.get()
        assert await reader.read() == b""
        writer.close()


async def test_connection_of_an_abandoned_request_is_not_reused(pair):
    pair.decode.inject(Hold(after=3))
    (await pair.stream("/generate", STREAMED)).close()
    await pair.settled()
    assert is_whole(await pair.generate(text="another"), "another")
    assert len(connections_used(pair.decode)) == 2


@pytest.mark.parametrize(
    ("raw", "body"),
    [
        (OK + b"Content-Length: 8\r\nConnection: close\r\n\r\n" + b'{"a": 1}', b'{"a": 1}'),
        (OK + b"\r\n" + b'{"a": 1}', b'{"a": 1}'),
        (OK.replace(b"1.1", b"1.0") + b"\r\n" + b'{"a": 1}', b'{"a": 1}'),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK + b"content-length: 2\r\n\r\n{}", b"{}"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n1;a=b\r\n{\r\n1\r\n}\r\n0\r\nx-trailer: 1\r\n\r\n", b"{}"),
        (SSE + b"\r\n" + EVENTS, EVENTS),
        (SSE + b"content-length: %d\r\n\r\n%b" % (len(EVENTS), EVENTS), EVENTS),
        (
            SSE + b"transfer-encoding: chunked\r\n\r\n5\r\n%b\r\n1d\r\n%b\r\n0\r\n\r\n" % (EVENTS[:5], EVENTS[5:]),
            EVENTS,
        ),
    ],
    ids=["close", "to EOF", "1.0", "interim", "chunks", "stream to EOF", "stream with a length", "event in two chunks"],
)
@pytest.mark.parametrize("size", [9, 1000], ids=["in pieces", "at once"])
async def test_reply_framings(deploy, raw, body, size):
    router = await deploy(0, 0, 1, disable_retries=True)
    router.plain.inject(Raw(*(raw[i : i + size] for i in range(0, len(raw), size))))
    reply = await router.generate(stream=body == EVENTS)
    assert (reply.status, reply.body, reply.complete) == (200, body, True)
    assert is_whole(await router.generate())


async def test_endless_reply_head_is_a_502(deploy):
    class EndlessHead(Fault):
        async def on_request(self, call):
            call.connection.send_raw(OK + b"x-long: " + b"x" * 2_000_000)
            await asyncio.Future()

    router = await deploy(0, 0, 1, disable_retries=True)
    router.plain.inject(EndlessHead())
    assert (await router.generate()).status == 502


async def test_worker_named_by_host_name(deploy, cluster):
    prefill, decode = await cluster.start("prefill"), await cluster.start("decode")
    urls = [f"http://localhost:{engine.port}" for engine in (prefill, decode)]
    pair = await deploy([prefill], [decode], prefill_urls=[(urls[0], None)], decode_urls=urls[1:])
    assert is_whole(await pair.generate())


async def test_stopped_router_leaves_no_connection_open(cluster):
    async with Deployment.start(cluster) as pair:
        await pair.generate()
    await until(lambda: not any(engine.connections for engine in pair.engines), patience=2)
