"""From options to each worker's command line."""

import argparse
import ipaddress
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from engine_launch.args import LaunchArgs, LaunchError
from engine_launch.cpu.install import SHIM
from engine_launch.machine import Machine
from engine_launch.ports import BOOTSTRAP_OFFSET
from fastlb.http.address import Address

SCRATCH = "$(mktemp -d)"  # In a variable's value, each start replaces this with its private folder.

# The plan depends on these engine flags, so a user who gives one gets the advice beside it.
OWNED_FLAGS = {
    "use --model before the --": "--model --model-path",
    "use --tp before the --": "--tp --tp-size --tensor-parallel-size",
    "use --dp before the --": "--dp --dp-size --data-parallel-size",
    "use --worker-host before the --": "--host",
    "use --worker-port before the --": "--port --disaggregation-bootstrap-port",
    "use --prefill, --decode or --plain before the --": "--disaggregation-mode",
    "use --grpc before the --": "--grpc-mode --smg-grpc-mode",
    "use --api-key before the --": "--api-key",
    "use --worker-admin-api-key before the --": "--admin-api-key",
    "choose GPUs with CUDA_VISIBLE_DEVICES": "--base-gpu-id --gpu-id-step",
    "a worker stays on one machine; add machines with --join": "--nnodes --node-rank",
    "it carries the keys, so give the file's settings as flags": "--config",
}
CPU_FLAGS = shlex.split(
    "--device cpu --dtype float32 --attention-backend torch_native --grammar-backend none --sleep-on-idle"
    " --max-total-tokens 8192 --context-length 2048 --max-running-requests 16"
)
# NIXL is the transfer backend that can stay on loopback: Mooncake always listens on every interface.
CPU_PAIR_FLAGS = shlex.split(
    "--disaggregation-transfer-backend nixl --disaggregation-decode-retraction-backup cpu_tensor"
)


@dataclass(frozen=True)
class WorkerSpec:
    name: str
    role: str  # A role is "prefill", "decode" or "plain".
    url: str
    bootstrap_port: int | None
    gpus: range
    command: list[str]
    env: dict[str, str]

    def shell(self) -> str:
        variables = (
            f"{name}={SCRATCH.join(part and shlex.quote(part) for part in value.split(SCRATCH))}"
            for name, value in self.env.items()
        )
        return " ".join([*variables, shlex.join(self.command)])


def plan(args: LaunchArgs, machine: Machine, host: str, ports: Iterator[int]) -> list[WorkerSpec]:
    check_flags(args.engine_flags)
    rust_frontend = os.environ.get("SGLANG_RUST_SERVER", "").lower() in ("1", "true", "yes", "y")
    if rust_frontend and (args.counts.get("prefill") or args.dp > 1):
        raise LaunchError("SGLANG_RUST_SERVER has other ports, so it works only with --plain and --dp 1")
    members = [(role, index) for role, count in args.counts.items() for index in range(count)]
    width = gpus_per_worker(args, machine, len(members))
    scheme = "grpc" if args.grpc else "http"
    specs = []
    for position, (role, index) in enumerate(members):
        port = next(ports)
        # A decode worker gets a bootstrap port too, because it may switch roles.
        bootstrap_port = None if role == "plain" else port + BOOTSTRAP_OFFSET
        gpus = range(position * width, (position + 1) * width)
        flags = ["--model-path", args.model, "--host", host, "--port", str(port)]
        flags += ["--tp-size", str(args.tp), "--dp-size", str(args.dp)]
        if bootstrap_port:
            flags += ["--disaggregation-mode", role, "--disaggregation-bootstrap-port", str(bootstrap_port)]
        if args.grpc:
            flags.append("--smg-grpc-mode")
        flags += ["--base-gpu-id", str(gpus.start)] if gpus else cpu_flags(args, role)
        # Without SGLANG_HOST_IP an engine finds its own address by connecting a socket to a public DNS server.
        env = {"SGLANG_HOST_IP": host} | ({} if gpus else cpu_env(args, host, position))
        url = str(Address(scheme, host, port))
        command = [machine.python, "-m", "sglang.launch_server", *flags, *args.engine_flags]
        specs.append(WorkerSpec(f"{role}-{index}", role, url, bootstrap_port, gpus, command, env))
    return specs


def check_flags(flags: Sequence[str]) -> None:
    given = {flag.partition("=")[0] for flag in flags}
    for advice, names in OWNED_FLAGS.items():
        for name in given.intersection(names.split()):
            raise LaunchError(f"the engine flag {name} is set by fastlb-up: {advice}")


def gpus_per_worker(args: LaunchArgs, machine: Machine, workers: int) -> int:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False, allow_abbrev=False)
    parser.add_argument("--pp-size", "--pipeline-parallel-size", "--pp", type=int, default=1)
    # Before SGLang 1.0, this flag puts the data-parallel ranks inside the tensor-parallel group.
    parser.add_argument("--enable-dp-attention", action="store_true")
    try:
        layout, _ = parser.parse_known_args(args.engine_flags)
    except argparse.ArgumentError as error:
        raise LaunchError(f"engine {error}") from None
    if not machine.gpus:
        if args.tp * layout.pp_size > 1:
            raise LaunchError("tensor and pipeline parallelism need GPUs, and this launch runs on the CPU")
        return 0
    width: int = args.tp * layout.pp_size * (1 if layout.enable_dp_attention else args.dp)
    if workers * width > machine.gpus:
        raise LaunchError(
            f"the plan needs {workers * width} GPUs ({workers} workers with {width} each) and {machine.gpus} can be"
            " used: ask for fewer workers, a smaller --tp or --dp, or --cpu"
        )
    return width


def cpu_flags(args: LaunchArgs, role: str) -> list[str]:
    flags = CPU_FLAGS if role == "plain" else CPU_FLAGS + CPU_PAIR_FLAGS
    return [*flags, "--skip-server-warmup"] if args.grpc else flags  # The gRPC warm-up would double the start time.


def cpu_env(args: LaunchArgs, host: str, position: int) -> dict[str, str]:
    cores = sorted(os.sched_getaffinity(0))
    env = {
        "PYTHONPATH": SHIM,
        "PYTHONSAFEPATH": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # The install leaves it to the engines to byte-compile what they import.
        "TMPDIR": SCRATCH,
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "TORCH_COMPILE_DISABLE": "1",  # A request with a seed or a penalty would wait for a C++ compiler.
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX": "0",  # SGLang 0.5.23 would ask for a CUDA event.
        # The default, torch's TCP store, listens on every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{SCRATCH}/store",
        "GLOO_SOCKET_IFNAME": "lo",
        "UCX_TLS": "tcp,self",
    }
    if ipaddress.ip_address(host).is_loopback:
        env["UCX_NET_DEVICES"] = "lo"
    if args.dp > 1:  # Unless it is told which cores to use, SGLang wants a NUMA node for each rank.
        ranks = range(position * args.dp, (position + 1) * args.dp)
        env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(str(cores[rank % len(cores)]) for rank in ranks)
    return env
