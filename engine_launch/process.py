"""Child processes that write to a log and leave nothing behind."""

import asyncio
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from engine_launch.args import LaunchError

KEEPER = str(Path(__file__).with_name("keeper.py"))
POLL_SECS = 0.1
PROGRESS_SECS = 5
TAIL_BYTES = 2**20  # A router's polls fill this much of an idle engine's log in about an hour.
POLL_LINE = re.compile(r'"GET /\S* HTTP/1\.[01]" \d{3}')

T = TypeVar("T")
log = logging.getLogger("engine_launch")


class Process:
    """A command under its keeper, which also removes the `scratch` folder at the end, and holds `holding` open."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], log_path: Path, scratch: Path, holding: Sequence[int] = ()
    ) -> None:
        # Engines log their settings, keys included.
        with open(log_path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
            self._log_path, self._log_start = log_path, output.tell()
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", KEEPER, scratch, *command],
                env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=holding,
                start_new_session=True,  # Ctrl-C must reach only the launcher, which stops the router first.
            )

    @property
    def status(self) -> int | None:
        return self._keeper.poll()

    async def wait(self) -> int:
        while (status := self.status) is None:
            await asyncio.sleep(POLL_SECS)
        return status

    def terminate(self) -> None:
        self._keeper.terminate()

    async def kill(self) -> None:
        assert self._keeper.stdin
        self._keeper.stdin.close()
        if self.status is None:
            self._keeper.send_signal(signal.SIGQUIT)  # A fork of this program may hold the pipe open.
        await self.wait()

    def tail(self, lines: int = 25) -> str:
        """The end of what this process wrote, less an engine's lines about being polled."""
        with self._log_path.open("rb") as file:
            file.seek(max(self._log_start, self._log_path.stat().st_size - TAIL_BYTES))
            written = file.read().decode(errors="replace").strip().splitlines()
        return "\n".join([line for line in written if not POLL_LINE.search(line)][-lines:])


async def with_progress(work: Awaitable[T], doing: str, detail: Callable[[], str]) -> T:
    async def report() -> None:
        started = time.monotonic()
        while True:
            await asyncio.sleep(PROGRESS_SECS)
            log.info("%s (%.0f s): %.100s", doing, time.monotonic() - started, detail().strip() or "...")

    reporter = asyncio.create_task(report())
    try:
        return await work
    finally:
        reporter.cancel()


async def run(doing: str, command: Sequence[str], env: Mapping[str, str] | None = None) -> str:
    """Run a command to its end, showing progress. Returns the last line that it wrote."""
    with tempfile.NamedTemporaryFile(prefix="fastlb-up-") as output:
        scratch = Path(tempfile.mkdtemp(prefix="fastlb-up-"))
        process = Process(command, {"TMPDIR": str(scratch), **(env or {})}, Path(output.name), scratch)
        try:
            if await with_progress(process.wait(), doing, lambda: process.tail(1)):
                raise LaunchError(f"{doing} failed:\n{process.tail()}")
            return process.tail(1)
        finally:
            await process.kill()
