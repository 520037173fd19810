"""The stand-in workers, and a router in front of them."""

import http.client
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

from perf import peers
from perf.rig.processes import ROUTER_CORE, WORKERS_CORE, Process, RigError, compiled, pinned, wait_for

RUST_PEERS = ("sglang-router", "smg")
FLOOR = "relay"
ROUTERS = ("fastlb", "fastlb-defaults", *peers.PEERS, FLOOR)


def call(port: int, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()


@dataclass
class Workers:
    process: Process
    prefill_ports: list[int]
    decode_ports: list[int]

    def set_step(self, microseconds: int) -> None:
        """Sets the time between a stream's tokens. Zero holds every stream after its first."""
        call(self.decode_ports[0], f"/step/{microseconds}")

    def streams(self) -> int:
        return int(call(self.decode_ports[0], "/streams")[1])


@dataclass
class Router:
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
    """One of ROUTERS, once it serves. It logs to a file, as it would in production."""
    port, metrics_port = peers.free_ports(2)
    command = _command(name, workers, port, metrics_port)
    with tempfile.TemporaryFile() as log, pinned(ROUTER_CORE, command, stdout=log, stderr=log) as process:
        if not wait_for(lambda: process.poll() is not None or _serves(port, workers)) or process.poll() is not None:
            log.seek(0)
            raise RigError(f"{log.read()[-2000:].decode(errors='replace')}\n{name} did not start to serve")
        yield Router(name, process, port, workers)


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
    with suppress(OSError, http.client.HTTPException):
        if call(port, "/v1/chat/completions", body)[0] == 200:
            status, listing = call(port, "/workers")
            return status != 200 or listing.replace(b" ", b"").count(b'"is_healthy":true') == 2 * len(
                workers.decode_ports
            )
    return False
