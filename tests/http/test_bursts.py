"""What one client, or many at once, can make the server do in a turn of the loop."""

import asyncio
import socket
import ssl
import time

import pytest
import trustme

from fastlb.http.server import Server
from tests.support import GENERATE, is_whole, request_bytes, until


async def slow_turns(count):
    for _ in range(count):
        time.sleep(0.002)
        await asyncio.sleep(0)


async def test_burst_of_connections_is_accepted_in_a_few_turns():
    server = Server(None, 5, 0)
    port = int((await server.bind("127.0.0.1", 0)).rpartition(":")[2])
    await server.listen()
    clients = [socket.create_connection(("127.0.0.1", port)) for _ in range(100)]
    await slow_turns(10)
    assert len(server.connections) == len(clients)
    await server.close()
    for client in clients:
        with client:
            assert client.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


async def test_each_turn_accepts_several_connections():
    server = Server(None, 5, 0)
    port = int((await server.bind("127.0.0.1", 0)).rpartition(":")[2])
    await server.listen()
    clients = [socket.create_connection(("127.0.0.1", port)) for _ in range(8)]
    while not server.connections:
        await asyncio.sleep(0)
    assert len(server.connections) == 4
    await server.close()
    for client in clients:
        client.close()


async def test_connections_from_a_burst_get_tls_too():
    authority, ours, theirs = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(ours)
    authority.configure_trust(theirs)
    server = Server(None, 30, 0)
    port = int((await server.bind("127.0.0.1", 0, ours)).rpartition(":")[2])
    await server.listen()
    silent, *clients = [socket.create_connection(("127.0.0.1", port)) for _ in range(24)][::-1]
    await slow_turns(4)
    opened = [await asyncio.open_connection(sock=each, ssl=theirs, server_hostname="127.0.0.1") for each in clients]
    await until(lambda: len(server.connections) == len(clients))
    await server.close()  # It does not wait for the handshake of the silent client.
    silent.close()
    for _, writer in opened:
        writer.transport.abort()


async def test_body_of_tiny_chunks_and_the_request_after_it(pair):
    body = b'{"text":"%b"%b}' % (GENERATE["text"].encode(), b" " * 20_000)
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    head = request_bytes("POST", "/generate", None, {"transfer-encoding": "chunked"})
    connection = await pair.connect(head + chunks + request_bytes("POST", "/generate", GENERATE))
    assert is_whole(await connection.reply()) and is_whole(await connection.reply())


async def test_body_in_a_mapping_of_its_own_reaches_the_workers(pair):
    padding = {"padding": "x" * 9 * 2**20}
    assert is_whole(await pair.generate(**padding))
    assert pair.decode.generations[-1].json["padding"] == padding["padding"]
    for path, body in (("/v1/tokenize", {"prompt": "a"}), ("/pause_generation", {}), ("/continue_generation", {})):
        assert (await pair.post(path, body | padding)).status == 200
