"""Starting a router as a program, and waiting for it."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from random import SystemRandom
from typing import IO

Process = subprocess.Popen[bytes]

_LOG_TAIL = 2000  # An error shows this many bytes from the end of the router's log.
_PORTS = range(11_000, 29_000)  # The kernel gives none of these to a socket that asks for any port.
_given: set[int] = set()  # The servers of these ports may not have started yet.


class RouterError(Exception):
    """A router did not start, or did not serve."""


def free_port() -> int:
    """A port for a server that starts later, which no connection will take in the meantime."""
    while True:
        port = SystemRandom().choice(_PORTS)
        if port not in _given:
            _given.add(port)
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port


def wait_for(condition: Callable[[], object], seconds: float = 60) -> bool:
    """Poll `condition`, and return whether it became true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


@dataclass(frozen=True)
class RouterProcess:
    """A running router. It logs to a file, as it would in production."""

    name: str
    process: Process
    log: IO[bytes]

    def wait_until(self, serves: Callable[[], bool]) -> None:
        """Raises RouterError, with the end of the log, if the router exits or does not serve in time."""
        if not wait_for(lambda: self.process.poll() is not None or serves()) or self.process.poll() is not None:
            self.log.seek(0)
            output = self.log.read()[-_LOG_TAIL:].decode(errors="replace")
            raise RouterError(f"{self.name} did not start to serve:\n{output}")


@contextmanager
def router_process(name: str, command: Sequence[str]) -> Iterator[RouterProcess]:
    """Run `command`, and afterwards kill it together with any processes that it started."""
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        except OSError as error:
            raise RouterError(f"cannot start {command[0]}: {error.strerror}") from error
        try:
            yield RouterProcess(name, process, log)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
