"""python -m perf.rig.tunnel {wrap,unwrap} FOLDER PORT...

Adds TLS to the rig, whose C programs have none. For each port it prints another, and passes that one's connections on:
`wrap` speaks TLS to the given port, and `unwrap` speaks it to its own clients. FOLDER is made by `write_certificates`.
"""

import asyncio
import ssl
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import trustme
import uvloop

AUTHORITY, CERTIFICATE, KEY = "authority.pem", "certificate.pem", "key.pem"

_passing: set[asyncio.Future[tuple[None, None]]] = set()  # The loop itself keeps no task alive.


def write_certificates(folder: Path) -> None:
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / AUTHORITY)
    issued.cert_chain_pems[0].write_to_path(folder / CERTIFICATE)
    issued.private_key_pem.write_to_path(folder / KEY)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError, RuntimeError):  # uvloop raises the latter for a write to a closed connection.
        while data := await reader.read(2**18):
            writer.write(data)
            await writer.drain()
    writer.close()


async def _pass_on(
    port: int, tls: ssl.SSLContext | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    try:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, ssl=tls)
    except OSError:
        writer.close()
    else:
        _passing.add(both := asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer)))
        await both
        _passing.remove(both)


async def _serve(direction: str, folder: Path, ports: list[int]) -> None:
    near, far = None, None
    if direction == "wrap":
        far = ssl.create_default_context(cafile=folder / AUTHORITY)
        far.set_ecdh_curve("X25519")  # Most clients offer this first, but a machine's OpenSSL may be set otherwise.
    else:
        near = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        near.load_cert_chain(folder / CERTIFICATE, folder / KEY)
    servers = [await asyncio.start_server(partial(_pass_on, port, far), "127.0.0.1", 0, ssl=near) for port in ports]
    print(*(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1], Path(sys.argv[2]), list(map(int, sys.argv[3:]))))
