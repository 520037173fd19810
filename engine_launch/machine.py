"""Where the engines will run: on this machine's GPUs with the user's SGLang, or on its CPU with ours."""

import json
import os
import sys
from dataclasses import dataclass

from engine_launch.args import LaunchArgs, LaunchError
from engine_launch.cpu.install import GRPC_VERSION, HTTP_VERSION, engine_python
from engine_launch.extras import require
from engine_launch.process import log, run

# The probe runs in a process of its own, because torch is slow to import and the engines' Python need not be ours.
PROBE = """
import importlib.metadata, importlib.util, json, os
def has(module): return importlib.util.find_spec(module) is not None
gpus = __import__("torch").cuda.device_count() if {count} and has("torch") else None
print(json.dumps([gpus, importlib.metadata.version("sglang") if has("sglang") else None]), flush=True)
os._exit(0)
"""


@dataclass(frozen=True)
class Machine:
    python: str
    gpus: int
    cpu_version: str | None = None  # On the CPU, this version of SGLang must be installed first.


async def survey(args: LaunchArgs) -> Machine:
    python = args.python or sys.executable
    gpus = args.gpus
    if gpus == 0 and args.python:
        raise LaunchError("--python is for GPUs; the CPU has environments of its own, chosen with --engine-version")
    if gpus is None:
        gpus, _ = await probe(python, count=True)
        if not gpus:
            reason = "torch sees no GPU" if gpus == 0 else f"{python} has no torch to find GPUs with"
            log.info("%s: running on the CPU", reason)
    if not gpus:
        version = args.engine_version or (GRPC_VERSION if args.grpc else HTTP_VERSION)
        check_grpc(args, version)
        return Machine(str(engine_python(version)), 0, version)
    if args.engine_version:
        raise LaunchError("--engine-version is for the CPU; on GPUs, choose an installed SGLang with --python")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and gpus > len(visible.replace(",", " ").split()):
        raise LaunchError(f"--gpus {gpus} is more than CUDA_VISIBLE_DEVICES={visible} allows")
    return Machine(python, gpus)


async def check_installed(args: LaunchArgs, machine: Machine) -> None:
    if args.grpc:
        require("--grpc", "grpc", "grpc")
    if machine.gpus:
        _, version = await probe(machine.python, count=False)
        if not version:
            advice = f"run `{machine.python} -m pip install sglang`, or give --python or --cpu"
            raise LaunchError(f"{machine.python} has no SGLang: {advice}")
        check_grpc(args, version)


def check_grpc(args: LaunchArgs, version: str) -> None:
    if args.grpc and not version.startswith("0."):
        raise LaunchError(f"--grpc needs SGLang {GRPC_VERSION}: {version} no longer has the gRPC scheduler service")


async def probe(python: str, *, count: bool) -> tuple[int | None, str | None]:
    """The number of GPUs and SGLang's version, each None where the package is missing."""
    gpus, version = json.loads(await run(f"asking {python} what it has", [python, "-c", PROBE.format(count=count)]))
    return gpus, version
