"""The server by itself: draining, and requests that are answered in a task."""

import asyncio

import pytest

from fastlb.http.errors import HttpError
from fastlb.http.server import Server
from fastlb.http.tasks import RequestTask, TaskSet
from tests.support import Client, request_bytes, stays_pending, until

LARGE = b"x" * 2**25  # No socket buffer holds this much.


class Site(Client):
    """A client of a server that leaves each request in `waiting`, for the test to answer."""

    denial, needs_body, budget = None, True, None

    def serve(self, client, body):
        self.waiting.put_nowait(client)

    async def ask(self, count=1):
        connection = await self.connect(request_bytes("GET", "/") * count)
        return connection, await self.waiting.get()


@pytest.fixture
async def site():
    server = Server(lambda head, client: site, timeout=60, max_body=100)
    async with Site(await server.bind("127.0.0.1", 0)) as site:
        await server.listen()
        site.server, site.waiting = server, asyncio.Queue()
        yield site
    await server.close()


async def start_draining(site):
    site.server.drain()
    drained = asyncio.create_task(site.server.drained())
    assert await stays_pending(drained)
    return drained


async def test_an_idle_connection_does_not_hold_up_a_drain(site):
    await site.connect()
    await until(lambda: site.server.connections)
    site.server.drain()
    await site.server.drained()
    assert site.server.connections


async def test_an_idle_connection_gets_time_for_one_last_request(site):
    connection = await site.connect()
    await site.server.stop()
    drained = asyncio.create_task(site.server.drained(idle_secs=60))
    assert await stays_pending(drained)
    connection.send(request_bytes("GET", "/"))
    (await site.waiting.get()).respond(200, b"", b"")
    assert (await connection.reply()).headers["connection"] == "close"
    await asyncio.wait_for(drained, 30)


async def test_a_drain_waits_for_every_answer_even_to_a_later_request(site):
    connection, first = await site.ask()
    drained = await start_draining(site)
    _, second = await site.ask()
    first.respond(200, b"", b"")
    assert (await connection.reply()).headers["connection"] == "close"
    assert await stays_pending(drained)
    second.respond(200, b"", b"")
    await drained


async def test_a_drain_ends_when_the_client_leaves(site):
    connection = await site.connect(request_bytes("POST", "/", b"body")[:-1])
    await until(lambda: site.server.buffered)
    drained = await start_draining(site)
    connection.close()
    await drained
    assert site.server.buffered == 0


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("high_water", [2**16, 2 * len(LARGE)])
async def test_a_drain_waits_until_the_last_byte_is_sent(site, streamed, high_water):
    connection, client = await site.ask()
    client.transport.set_write_buffer_limits(high_water)
    head = client.stream_head(b"") if streamed else b""
    drained = await start_draining(site)
    client.stream(head, LARGE, last=True) if streamed else client.respond(200, b"", LARGE)
    assert await stays_pending(drained)
    received = 0
    while received < len(LARGE):
        received += len(await connection.receive())
    await drained
    assert client.transport.get_write_buffer_size() == 0


async def test_a_pipelined_request_waits_until_the_last_answer_is_read(site):
    connection, client = await site.ask(count=2)
    client.respond(200, b"", LARGE)
    second = asyncio.create_task(site.waiting.get())
    assert await stays_pending(second)
    received = 0
    while received < len(LARGE):
        received += len(await connection.receive())
    assert await second is client


class Scripted(RequestTask):
    def __init__(self, client, **options):
        super().__init__(client, "/", **options)
        loop = asyncio.get_running_loop()
        self.outcome, self.failure = loop.create_future(), loop.create_future()

    async def answer(self):
        await self.outcome

    def fail(self, error):
        self.failure.set_result(error.status)


@pytest.mark.parametrize(("error", "status"), [(HttpError(409, "taken"), 409), (KeyError("a bug"), 500)])
async def test_a_tasks_error_becomes_a_status_and_only_a_bug_is_logged(site, caplog, error, status):
    task = Scripted((await site.ask())[1])
    task.start(TaskSet())
    task.outcome.set_exception(error)
    assert await task.failure == status
    assert ("a bug" in caplog.text) == (status == 500)


@pytest.mark.parametrize("outlives_client", [False, True])
async def test_a_task_is_cancelled_with_its_client_or_else_at_shutdown(site, outlives_client):
    connection, client = await site.ask()
    task, tasks = Scripted(client, outlives_client=outlives_client), TaskSet()
    task.start(tasks)
    connection.close()
    await until(lambda: task.left)
    assert await stays_pending(task.failure) == outlives_client
    await tasks.cancel()
    assert task.failure.result() == 503
