"""Looking at a router's stream processes."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.standin import Hold
from tests.support import STREAMED, until


def lender_of(deployment):
    return deployment.router._lender


def pids_of(deployment):
    return [process.child.pid for process in lender_of(deployment).ready]


async def lent(deployment, count=1):
    await until(lambda: lender_of(deployment).lent == count)


async def lent_stream(pair, path="/generate", body=STREAMED):
    """Start a stream that stops after three events, and wait until a stream process has it."""
    hold, before = pair.decode.inject(Hold(after=4)), lender_of(pair).lent
    reply = await pair.stream(path, body, events=3)
    await lent(pair, before + 1)
    return reply, hold


def state_of(pid):
    """The letter that `ps` shows, which is Z or X for a process that has ended."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return "X"


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
