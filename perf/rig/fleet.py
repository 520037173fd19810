"""The stand-in workers, and a router in front of them."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from perf import peers
from perf.process import Process, free_port, router_process
from perf.rig import tunnel
from perf.rig.processes import ROUTER_CORE, WORKERS_CORE, compiled, on_core, pinned
from perf.rig.scenarios import Fleet
from perf.streaming import RequestFailed, call

RUST_PEERS = ("sglang-router", "smg")
FLOOR = "relay"
ROUTERS = ("fastlb", *peers.PEERS, FLOOR)


@dataclass
class Workers:
    """The one program that stands in for all workers, with a port for each."""

    process: Process
    prefill_ports: list[int]
    decode_ports: list[int]
    fleet: Fleet = "pairs"

    def set_answers(self, prefill: bytes, main: bytes) -> None:
        """Workers give these to every request. With b"", they make up what the request asks for."""
        call(self.decode_ports[0], "/answer/prefill", prefill)
        call(self.decode_ports[0], "/answer/main", main)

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
def _listening(command: Sequence[object], core: int = WORKERS_CORE) -> Iterator[tuple[Process, list[int]]]:
    """Run a program that prints its ports."""
    with pinned(core, command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield process, [int(port) for port in process.stdout.readline().split()]


@contextmanager
def start_workers(pairs: int = 2, fleet: Fleet = "pairs", core: int = WORKERS_CORE) -> Iterator[Workers]:
    with _listening([compiled("workers"), pairs, *["plain"] * (fleet == "plain")], core) as (process, ports):
        yield Workers(process, ports[:pairs], ports[pairs:], fleet)


def router_command(name: str, port: int, metrics_port: int) -> list[str]:
    """All routers get the settings that are fastlb's defaults."""
    program = peers.command(name) if name in peers.PEERS else [sys.executable, "-m", "fastlb"]
    settings = ["--policy", "cache_aware", "--log-level", "info", "--worker-startup-check-interval", "1"]
    return [*program, *settings, *peers.listen_flags(port, metrics_port)]


@contextmanager
def start_router(name: str, workers: Workers, flags: Sequence[str] = ()) -> Iterator[Router]:
    """Start one of ROUTERS, and wait until it serves. The floor speaks no TLS. Raises RouterError."""
    port, metrics_port = free_port(), free_port()
    command = [*router_command(name, port, metrics_port), *flags]
    scheme, ports = "http", workers.prefill_ports + workers.decode_ports
    with ExitStack() as stack:
        if name != FLOOR and workers.fleet.startswith("tls"):
            tunnel.write_certificates(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
            program = [sys.executable, "-m", tunnel.__name__]
            if workers.fleet == "tls_clients":
                command += [
                    "--tls-cert-path",
                    f"{folder / tunnel.CERTIFICATE}",
                    "--tls-key-path",
                    f"{folder / tunnel.KEY}",
                ]
                _, (port,) = stack.enter_context(_listening([*program, "wrap", folder, port]))
            else:
                command += ["--ca-cert-paths", f"{folder / tunnel.AUTHORITY}"]
                scheme, (_, ports) = "https", stack.enter_context(_listening([*program, "unwrap", folder, *ports]))
        if workers.fleet == "tenants" and name in ("fastlb", "smg"):  # The others have none, and ignore the keys.
            # The request that is checked in full has the last key.
            command += [f"--tenant-api-key=t{each}:key-{each}" for each in [*(f"{n:03}" for n in range(1000)), "###"]]
        command += worker_flags([f"{scheme}://127.0.0.1:{each}" for each in ports], workers.fleet)
        if name == FLOOR:
            command = [compiled("relay"), str(port), str(workers.decode_ports[0])]
        router = stack.enter_context(router_process(name, on_core(ROUTER_CORE, command)))
        router.wait_until(lambda: _serves(port, workers))
        yield Router(name, router.process, port, workers)


def worker_flags(urls: list[str], fleet: Fleet) -> list[str]:
    """Of pairs, the first half of `urls` are the prefill workers."""
    if fleet == "plain":
        return ["--worker-urls", *urls]
    pairs = zip(urls[: len(urls) // 2], urls[len(urls) // 2 :], strict=True)
    return ["--pd-disaggregation", *(word for p, d in pairs for word in ("--prefill", p, "8998", "--decode", d))]


def _serves(port: int, workers: Workers) -> bool:
    """Whether requests pass, and every worker is in use where the router says so."""
    body = b'{"model":"rig","max_tokens":1,"messages":[{"role":"user","content":"hi"}]}'
    try:
        call(port, "/v1/chat/completions", body)
    except RequestFailed as error:
        return error.status == 401 and workers.fleet == "tenants" and _is_ready(port)
    try:
        listing = call(port, "/workers")
    except RequestFailed as error:
        return error.status is not None  # Some routers have no such route.
    return listing.replace(b" ", b"").count(b'"is_healthy":true') == 2 * len(workers.decode_ports)


def _is_ready(port: int) -> bool:
    try:
        return bool(call(port, "/readiness"))
    except RequestFailed:
        return False
