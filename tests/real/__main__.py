"""`python -m tests.real [PYTEST ARGUMENTS]`: install the engines and the model, then run these tests in isolation.

The tests get a network namespace with loopback alone and a PID namespace, so no engine can reach the network, signal
a stranger or outlive the run. This needs no root. With `--install-only`, no test runs.
"""

import asyncio
import fcntl
import logging
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

from engine_launch import SMALL_MODEL, LaunchError
from engine_launch.cpu.install import VERSIONS, download, engine_python, install, pip_install, site_packages

HERE = Path(__file__).parent
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
MOONCAKE = "mooncake-transfer-engine-non-cuda==0.3.13.post1"  # Only this transfer backend can switch roles.
MODELS = {"llama", "qwen3_moe"}  # These modules of SGLang implement the models that the tests use.
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


async def prepare():
    pythons = [await install(version) for version in VERSIONS]
    await download(pythons[0], SMALL_MODEL)
    await pip_install("installing Mooncake", pythons[0].parents[1], "--no-deps", MOONCAKE)


def unused_models():
    """A scheduler imports every model that it is not told to skip, which is a fifth of an engine's start."""
    folders = [site_packages(engine_python(version).parents[1]) / "sglang/srt/models" for version in VERSIONS]
    return {file.stem for folder in folders for file in folder.glob("*.py")} - MODELS


def init(arguments):
    """The namespace's first process: it runs pytest and reaps orphans, and its exit ends all that is left."""
    with socket.socket() as probe:
        fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)  # Killed engines leave files there.
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"HF_HUB_OFFLINE": "1", "FASTLB_TEST_NAMESPACE": os.readlink("/proc/self/ns/pid")}
    env["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused_models())
    env["OMP_NUM_THREADS"] = "1"  # On a busy machine, a trainer's threads would spin while they wait for each other.
    command = [sys.executable, "-m", "pytest", "--timeout=600", "-o", f"testpaths={HERE}", *arguments]
    signal.signal(signal.SIGINT, lambda *_: None)  # pytest gets Ctrl-C too, and prints its report.
    pytest = subprocess.Popen(command, env=env, cwd=HERE.parent.parent)
    while True:
        pid, status = os.wait()
        if pid == pytest.pid:
            return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    if os.getpid() == 1 and sys.argv[1:2] == ["--init"]:
        sys.exit(init(sys.argv[2:]))
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        asyncio.run(prepare())
    except LaunchError as error:
        sys.exit(str(error))
    if sys.argv[1:] != ["--install-only"]:
        os.execvp("unshare", [*UNSHARE, sys.executable, "-m", "tests.real", "--init", *sys.argv[1:]])
