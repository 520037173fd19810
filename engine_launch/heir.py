"""A process that outlives a launcher that is killed, and takes its workers off the routers' lists."""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from engine_launch.members import Members
from engine_launch.remote import RemoteRouter


class Will(NamedTuple):
    routers: Sequence[str]
    key: str | None
    ca_cert_paths: Sequence[str]
    workers: Sequence[str]


class Heir:
    """It acts when its input closes. Until it ends it holds the files of `holding`, so a new launcher waits for it."""

    def __init__(self, will: Will, holding: Sequence[int]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as heir; heir.main()"],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=holding,
            start_new_session=True,
        )
        assert self._process.stdin
        self._input = self._process.stdin
        self._input.write(json.dumps(will).encode())  # On the command line, every user could read the key.

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self._input.close()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A supervisor may send it to all, and SIGKILL to the launcher.
    logging.basicConfig(format="fastlb-up: %(message)s")
    will = Will(*json.load(sys.stdin))
    routers = [RemoteRouter(url, will.key, will.ca_cert_paths) for url in will.routers]
    asyncio.run(Members(routers).leave(will.workers))
