"""Programs pinned to a core, and what they use."""

import atexit
import functools
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from perf.process import Process

CORES = sorted(os.sched_getaffinity(0))
ROUTER_CORE, WORKERS_CORE, CLIENT_CORE = (CORES[min(index, len(CORES) - 1)] for index in range(3))


class RigError(Exception):
    """A measurement could not be taken."""


@functools.cache
def compiled(name: str) -> str:
    """Return the path of one of the rig's programs, which is built on first use."""
    if not shutil.which("cc"):
        raise RigError("the load rig needs a C compiler, and `cc` is not on PATH")
    folder = tempfile.mkdtemp(prefix="fastlb-rig-")
    atexit.register(shutil.rmtree, folder)
    subprocess.run(["cc", "-O2", "-o", f"{folder}/{name}", Path(__file__).with_name(f"{name}.c")], check=True)
    return f"{folder}/{name}"


def on_core(core: int, command: Sequence[object]) -> list[str]:
    """Return `command` pinned to one core. This also raises the limit on descriptors, which the program inherits."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return ["taskset", "-c", str(core), *map(str, command)]


@contextmanager
def pinned(core: int, command: Sequence[object], **options: Any) -> Iterator[Process]:
    """Run `command` on one core, and kill it afterwards."""
    with subprocess.Popen(on_core(core, command), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def cpu_seconds(process: Process) -> float:
    """Return the user and system time of all the process's threads, ended ones included."""
    return time.clock_gettime(~process.pid << 3 | 2)  # This is the clock that clock_getcpuclockid(3) returns.


def resident_mib(process: Process, *, peak: bool = False) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:" if peak else "VmRSS:")[2].split()[0]) / 1024


class Disturbance:
    """Notices other programs on the same cores. Read it after the rig's programs have ended."""

    def __init__(self) -> None:
        self._began, self._before = time.monotonic(), self._others_seconds()

    def warning(self) -> str:
        share = (self._others_seconds() - self._before) / (time.monotonic() - self._began) / len(CORES)
        return f" Other programs took {share:.0%} of the cores, so these figures are unreliable." if share > 0.1 else ""

    @staticmethod
    def _others_seconds() -> float:
        lines = {name: ticks for name, *ticks in map(str.split, Path("/proc/stat").read_text().splitlines())}
        busy = sum(
            int(ticks) for core in CORES for ticks in lines[f"cpu{core}"][:3]
        )  # These are user, nice and system time.
        return busy / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def hardware() -> str:
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip(" \t:")
    system = os.uname()
    return f"{cpu or system.machine}, {len(CORES)} cores, Linux {system.release}, Python {sys.version.split()[0]}"
