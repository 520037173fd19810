"""The stand-in workers, and a router in front of them."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from perf import peers
from perf.process import Process, router_process
from perf.rig.processes import ROUTER_CORE, WORKERS_CORE, compiled, on_core, pinned
from perf.streaming import RequestFailed, call

RUST_PEERS = ("sglang-router", "smg")
FLOOR = "relay"
ROUTERS = ("fastlb", "fastlb-defaults", *peers.PEERS, FLOOR)


@dataclass
class Workers:
    """The one program that stands in for all workers, with a port for each."""

    process: Process
    prefill_ports: list[int]
    decode_ports: list[int]

    def set_step(self, microseconds: int) -> None:
        """Sets the time between a stream's tokens. Zero holds every stream after its first."""
        call(self.decode_ports[0], f"/step/{microseconds}")

    def streams(self) -> int:
        return int(call(self.decode_ports[0], "/streams"))


@dataclass
class Router:
    """A router that serves, and the workers behind it."""

    name: str
    process: Process
    port: int
    workers: Workers


@contextmanager
def start_workers(pairs: int = 2) -> Iterator[Workers]:
    with pinned(WORKERS_CORE, [compiled("workers"), pairs], stdout=subprocess.PIPE) as process:
        assert process.stdout
        ports = [int(port) for port in process.stdout.readline().split()]
        yield Workers(process, ports[:pairs], ports[pairs:])


@contextmanager
def start_router(name: str, workers: Workers) -> Iterator[Router]:
    """Start one of ROUTERS, and wait until it serves. Raises RouterError."""
    port, metrics_port = peers.free_ports(2)
    with router_process(name, on_core(ROUTER_CORE, _command(name, workers, port, metrics_port))) as router:
        router.wait_until(lambda: _serves(port, workers))
        yield Router(name, router.process, port, workers)


def _command(name: str, workers: Workers, port: int, metrics_port: int) -> list[str]:
    if name == FLOOR:
        return [compiled("relay"), str(port), str(workers.decode_ports[0])]
    command = peers.command(name) if name in peers.PEERS else [sys.executable, "-m", "fastlb"]
    command += ["--pd-disaggregation", "--worker-startup-check-interval", "1", *peers.listen_flags(port, metrics_port)]
    if name != "fastlb-defaults":
        command += ["--policy", "round_robin", "--log-level", "error"]
    for prefill, decode in zip(workers.prefill_ports, workers.decode_ports, strict=True):
        command += ["--prefill", f"http://127.0.0.1:{prefill}", "8998", "--decode", f"http://127.0.0.1:{decode}"]
    return command


def _serves(port: int, workers: Workers) -> bool:
    """Whether requests pass, and every worker is in use where the router says so."""
    body = b'{"model":"rig","max_tokens":1,"messages":[{"role":"user","content":"hi"}]}'
    try:
        call(port, "/v1/chat/completions", body)
    except RequestFailed:
        return False
    try:
        listing = call(port, "/workers")
    except RequestFailed as error:
        return error.status is not None  # Some routers have no such route.
    return listing.replace(b" ", b"").count(b'"is_healthy":true') == 2 * len(workers.decode_ports)
