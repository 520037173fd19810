"""Stopping a router, and starting its successor, with no failed request."""

import asyncio
import socket
from collections import Counter
from contextlib import AsyncExitStack, ExitStack

import pytest

import fastlb
from fastlb.http.server import Server
from perf.process import free_port
from tests.standin import Hold, Stall
from tests.support import GENERATE, STREAMED, Client, is_whole, request_bytes, stays_pending, until
from tests.support.process import Command, answers


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_sigterm_frees_both_ports_and_still_serves_open_connections(cluster):
    engine, port, metrics_port = await cluster.start(), free_port(), free_port()
    hold = engine.inject(Hold(after=3))
    async with Command.run("--worker-urls", engine.url, "--port", port, "--prometheus-port", metrics_port) as command:
        await command.ready()
        running = await command.stream("/generate", STREAMED)
        probe, used, idle = [await command.connect() for _ in range(3)]
        command.process.terminate()
        await until(lambda: not (listens(port) or listens(metrics_port)))

        probe.send(request_bytes("GET", "/readiness"))
        assert (await probe.reply()).status == 503
        used.send(request_bytes("POST", "/generate", STREAMED))
        reply = await used.reply()
        assert is_whole(reply) and reply.headers["connection"] == "close"

        async with fastlb.Router(fastlb.RouterArgs(port=port, prometheus_port=metrics_port)) as successor:
            assert await answers(successor.url, "/health")
        hold.release()
        assert is_whole(await running.read())
        assert await command.exit_code() == 0 and await idle.is_closed()
    assert "Traceback" not in command.output


async def test_restart_under_load_fails_no_request(cluster):
    prefill, decode = await cluster.start("prefill"), await cluster.start("decode")
    flags = ["--pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url, "--stream-processes", 1]
    flags += ["--reuse-port", "--port", free_port(), "--prometheus-port", free_port()]
    hold = decode.inject(Hold(after=3))
    served, is_over = Counter(), False

    async def load(client, body, keeps_alive):
        """It never retries, so a reset or a closed connection fails the test."""
        while not is_over:
            connection = await client.connect()
            while not is_over:
                connection.send(request_bytes("POST", "/generate", body))
                reply = await connection.reply()
                assert is_whole(reply)
                served[reply.headers["x-request-id"][:16]] += 1  # Each router starts its ids in its own way.
                if not keeps_alive or reply.headers.get("connection") == "close":
                    break
            connection.close()

    async with Command.run(*flags) as old:
        await old.ready()
        async with Client(old.url) as client, asyncio.TaskGroup() as loads:
            long = await client.stream("/generate", STREAMED)
            for body in (GENERATE, STREAMED):
                for keeps_alive in (True, False) * 2:
                    loads.create_task(load(client, body, keeps_alive))
            async with Command.run(*flags) as new:
                await new.listening()
                await until(lambda: len(served) == 2)
                old.process.terminate()
                await until(lambda: "Stopping" in old.output)
                hold.release()
                assert is_whole(await long.read())
                assert await old.exit_code() == 0
                before = served.total()
                await until(lambda: served.total() > before + 16)
                is_over = True
                await until(lambda: not loads._tasks)
    assert "Traceback" not in old.output + new.output


async def test_with_reuse_port_it_listens_only_once_it_is_ready(cluster, caplog):
    caplog.set_level("INFO")
    engine, port, metrics_port = await cluster.start(), free_port(), free_port()
    await engine.kill()
    args = fastlb.RouterArgs(port=port, prometheus_port=metrics_port, reuse_port=True, worker_urls=[engine.url])
    async with AsyncExitStack() as stack:
        entering = asyncio.create_task(stack.enter_async_context(fastlb.Router(args)))
        await until(lambda: "Waiting for workers" in caplog.text)
        assert await stays_pending(entering) and not (listens(port) or listens(metrics_port))
        await engine.start()
        assert await answers((await entering).url) and listens(metrics_port)


async def test_a_successor_that_never_gets_ready_says_why_and_leaves_the_old_router_alone(cluster, monkeypatch):
    monkeypatch.setattr("fastlb.router._FIRST_LOOK_SECS", 0.01)
    engine, port = await cluster.start(), free_port()
    engine.inject(Stall(), "*", times=None)
    args = fastlb.RouterArgs(port=port, reuse_port=True, worker_urls=[engine.url], worker_startup_timeout_secs=0.1)
    async with fastlb.Router(fastlb.RouterArgs(port=port, reuse_port=True)) as old:
        with pytest.raises(fastlb.StartupError, match=engine.url):
            await fastlb.Router(args).__aenter__()
        assert all([await answers(old.url, "/health") for _ in range(8)])


@pytest.mark.parametrize(("first", "second"), [(True, False), (False, True)])
async def test_a_port_is_shared_only_if_both_routers_ask(first, second):
    port = free_port()
    async with fastlb.Router(fastlb.RouterArgs(port=port, reuse_port=first)):
        with pytest.raises(fastlb.StartupError, match="in use"):
            await fastlb.Router(fastlb.RouterArgs(port=port, reuse_port=second)).__aenter__()


@pytest.mark.parametrize("shared", [False, True])
async def test_connections_that_wait_to_be_accepted_are_not_reset(shared):
    server = Server(None, 30, 0)
    port = int((await server.bind("127.0.0.1", 0, shared=shared)).rpartition(":")[2])
    await server.listen()
    clients = [socket.create_connection(("127.0.0.1", port)) for _ in range(200)]
    await server.stop()
    assert len(server.connections) == len(clients) and not listens(port)
    await server.close()
    for client in clients:
        client.close()


async def test_new_connections_avoid_whichever_router_is_leaving_a_shared_port(monkeypatch):
    monkeypatch.setattr("fastlb.http.port._HANDSHAKE_SECS", 60)
    port = free_port()

    async def join():
        server = Server(None, 30, 0)
        await server.bind("127.0.0.1", port, shared=True)
        await server.listen()
        return server

    async def spread(*servers):
        with ExitStack() as clients:
            ours = {
                clients.enter_context(socket.create_connection(("127.0.0.1", port))).getsockname() for _ in range(40)
            }

            def counts():
                peers = [{each.transport.get_extra_info("peername") for each in one.connections} for one in servers]
                return [len(ours & each) for each in peers]

            await until(lambda: sum(counts()) == len(ours))
            return counts()

    old = await join()
    for is_upgrade in (True, False, True):
        new = await join()
        assert all(await spread(old, new))
        leaving, old = (old, new) if is_upgrade else (new, old)
        stopping = asyncio.create_task(leaving.stop())
        await asyncio.sleep(0)
        assert await spread(leaving, old) == [0, 40]
        stopping.cancel()
        await leaving.close()
    await old.close()
