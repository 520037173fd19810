"""Ports for engines, which bind them only long after they are chosen."""

import errno
import socket
from collections.abc import Iterator
from contextlib import ExitStack

from engine_launch.args import LaunchError

BLOCK = 10  # A block holds a worker's own port, its gRPC side port and its bootstrap port, with room to spare.
BOOTSTRAP_OFFSET = 2


def is_free(host: str, port: int) -> bool:
    try:
        family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise LaunchError(f"cannot listen on {host} port {port}: {error.strerror}") from None
        return False
    return True


def claim(port: int, claims: ExitStack) -> bool:
    """Keep other launchers off this port. An abstract socket's name is freed however its process ends."""
    marker = socket.socket(socket.AF_UNIX)
    try:
        marker.bind(f"\0fastlb-up/{port}")
    except OSError:
        marker.close()
        return False
    claims.enter_context(marker)
    return True


def free_blocks(host: str, first: int, claims: ExitStack) -> Iterator[int]:
    """The first port of each free block from `first` upwards."""
    for base in range(first, 65536 - BOOTSTRAP_OFFSET, BLOCK):
        if all(claim(port, claims) and is_free(host, port) for port in range(base, base + BOOTSTRAP_OFFSET + 1)):
            yield base
    raise LaunchError(f"not enough free ports from --worker-port {first} upwards")
