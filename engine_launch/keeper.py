"""`keeper.py SCRATCH COMMAND...` runs a command so that none of its processes outlives it or the launcher.

SGLang's subprocesses report a failure by signalling their parent, which for an orphan is a stranger such as init.
The keeper adopts those orphans. It kills the whole tree and removes SCRATCH when the command exits, on SIGQUIT, and
when its own input closes, as it does however the launcher dies. It passes SIGTERM on. Linux only.
"""

import ctypes
import fcntl
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def start(command: list[str]) -> subprocess.Popen[bytes]:
    # Should the keeper itself be killed, this pipe closes and the kernel sends SIGKILL to the command's group.
    lifeline, _held_until_exit = os.pipe()
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0, pass_fds=[lifeline])
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -child.pid)
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    return child


def wait(child: subprocess.Popen[bytes], signals: int) -> None:
    while child.poll() is None:
        if sys.stdin in select.select([sys.stdin, signals], [], [])[0]:
            return
        received = os.read(signals, 1)[0]
        if received == signal.SIGQUIT:
            return
        if received == signal.SIGTERM:
            child.terminate()


def children() -> Iterator[int]:
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            _state, parent, *_ = Path("/proc", entry, "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                yield int(entry)


def kill_descendants() -> None:
    """Only unreaped children are signalled, so no id can be a stranger's. Their children then become ours."""
    with suppress(ChildProcessError):
        while True:
            for pid in children():
                os.kill(pid, signal.SIGKILL)
            os.wait()


def main(scratch: str, *command: str) -> int:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    try:
        child = start(list(command))
        wait(child, signals)
        child.kill()
        status = child.wait()
        return status if status >= 0 else 128 - status
    except OSError as error:
        print(error, file=sys.stderr)
        return 127
    finally:
        kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
