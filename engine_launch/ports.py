"""Ports for engines, which bind them only long after they are chosen.

Launchers tell each other of their ports with abstract sockets, whose names are freed however a process ends. A *claim*
sends other launchers further up, and lasts until its launcher begins to stop. A *tenancy* makes the next claimant wait,
and lasts until the launcher and its keepers are gone. So a launch that is restarted at once gets the same ports.
"""

import asyncio
import errno
import socket
from collections.abc import Iterator
from contextlib import ExitStack

from engine_launch.args import LaunchError
from engine_launch.process import POLL_SECS, log
from fastlb.http.address import Address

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


def take(name: str, held: ExitStack) -> socket.socket | None:
    marker = socket.socket(socket.AF_UNIX)
    try:
        marker.bind(f"\0fastlb-up/{name}")
    except OSError:
        marker.close()
        return None
    return held.enter_context(marker)


def has_tenant(base: int) -> bool:
    with ExitStack() as held:
        return not take(f"{base}/tenancy", held)


def is_abandoned(worker: Address, host: str, held: ExitStack) -> bool:
    """Whether this is an address of `host` that nobody uses. If so, no launcher will while `held` is open."""
    return worker.host == host and bool(take(f"{worker.port}/tenancy", held)) and is_free(host, worker.port)


class Ports:
    """The blocks of one launch."""

    def __init__(self) -> None:
        self.tenancies: list[int] = []  # A process that inherits these descriptors keeps the next launch waiting.
        self._bases: list[int] = []
        self._claims, self._held = ExitStack(), ExitStack()

    def claim(self, host: str, first: int) -> Iterator[int]:
        """The first port of each block from `first` upwards that is free, or is about to be."""
        for base in range(first, 65536 - BOOTSTRAP_OFFSET, BLOCK):
            ports = range(base, base + BOOTSTRAP_OFFSET + 1)
            is_ours = all(take(str(port), self._claims) for port in ports)
            if is_ours and (has_tenant(base) or all(is_free(host, port) for port in ports)):
                self._bases.append(base)
                yield base
        raise LaunchError(f"not enough free ports from --worker-port {first} upwards")

    async def move_in(self) -> None:
        if awaited := [base for base in self._bases if has_tenant(base)]:
            log.info("waiting for the fastlb-up that is stopping to leave port %d", awaited[0])
        for base in self._bases:
            while not (tenancy := take(f"{base}/tenancy", self._held)):
                await asyncio.sleep(POLL_SECS)
            self.tenancies.append(tenancy.fileno())

    def give_notice(self) -> None:
        """From now on a new launch waits for these ports, where it would have taken others."""
        self._claims.close()

    def close(self) -> None:
        self._claims.close()
        self._held.close()
