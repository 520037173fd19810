"""A set of real SGLang servers, with no router."""

import asyncio
import ipaddress
import secrets
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine_launch.args import LaunchArgs, LaunchError
from engine_launch.cpu.install import download, install
from engine_launch.machine import Machine, check_installed, survey
from engine_launch.plan import WorkerSpec, plan
from engine_launch.ports import Ports
from engine_launch.process import log, with_progress
from engine_launch.worker import Worker
from fastlb.commands.client import Client
from fastlb.fleet.connect import is_loopback
from fastlb.http.address import Address


@dataclass(frozen=True)
class Site:
    """Where the workers of one launch will run."""

    machine: Machine
    specs: list[WorkerSpec]
    ports: Ports


class Engines:
    """Running workers, each restarted when it dies."""

    def __init__(self, args: LaunchArgs, workers: list[Worker], admin_key: str | None) -> None:
        self.args = args
        self.workers = workers
        self.admin_key = admin_key
        self._supervisors = [asyncio.create_task(worker.keep_running()) for worker in workers]

    def urls(self, role: str) -> list[str]:
        return [worker.url for worker in self.workers if worker.role == role]

    def router_options(self) -> dict[str, Any]:
        """The `RouterArgs` fields that put a router in front of these workers."""
        prefill = [(worker.url, worker.bootstrap_port) for worker in self.workers if worker.role == "prefill"]
        return {
            "pd_disaggregation": bool(prefill),
            "prefill_urls": prefill,
            "decode_urls": self.urls("decode"),
            "worker_urls": self.urls("plain"),
            "worker_admin_api_key": self.admin_key,
        } | ({"model_path": self.args.model} if self.args.grpc else {})

    def stop_restarting(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()

    async def drain(self, timeout_secs: float) -> None:
        """Let the engines finish what they run and exit, which is SGLang's answer to SIGTERM."""
        self.stop_restarting()
        for worker in self.workers:
            worker.process.terminate()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_secs):
                for worker in self.workers:
                    await worker.process.wait()


@asynccontextmanager
async def start_engines(
    args: LaunchArgs, *, api_key: str | None = None, admin_key: str | None = None
) -> AsyncIterator[Engines]:
    """Install what is missing, start the workers and wait for their warm-up. Leaving the block ends them all."""
    async with reserved(args) as site, running(args, site, api_key, admin_key) as engines:
        yield engines


@asynccontextmanager
async def reserved(args: LaunchArgs) -> AsyncIterator[Site]:
    with closing(Ports()) as ports:
        site = await planned(args, ports)
        await check_installed(args, site.machine)
        await ports.move_in()
        yield site


@asynccontextmanager
async def running(args: LaunchArgs, site: Site, api_key: str | None, admin_key: str | None) -> AsyncIterator[Engines]:
    given_key = admin_key
    if not admin_key and not args.join:  # A router elsewhere could not know a generated key.
        admin_key = secrets.token_hex(24)
    keys = {name: key for name, key in {"api-key": api_key, "admin-api-key": admin_key}.items() if key}
    async with AsyncExitStack() as stack:
        if site.machine.cpu_version:
            await download(await install(site.machine.cpu_version), args.model)
        log_dir = Path(args.worker_log_dir or tempfile.mkdtemp(prefix="fastlb-logs-"))
        log_dir.mkdir(parents=True, exist_ok=True)
        workers = [Worker(spec, keys, log_dir, args.load_timeout_secs, site.ports.tenancies) for spec in site.specs]
        started: list[Worker] = []
        stack.push_async_callback(kill_all, started)
        stack.callback(site.ports.give_notice)
        for worker in workers:
            log.info("starting %s on %s, log in %s", worker.name, devices(worker.spec), worker.log_path)
            worker.start()
            started.append(worker)
        await with_progress(wait_all_ready(workers), f"loading {args.model}", lambda: slowest(workers))
        if given_key and not api_key:
            await check_key_is_hidden(workers[0], given_key)
        engines = Engines(args, workers, admin_key)
        stack.callback(engines.stop_restarting)
        yield engines


async def check_key_is_hidden(worker: Worker, admin_key: str) -> None:
    """Before 1.0, an engine shows its keys in /server_info, which only an API key protects."""
    address = Address.parse(worker.url)
    if address.scheme == "http" and not is_loopback(address.host):
        _, info = await Client(worker.url).call("GET", "/server_info")
        if admin_key in info:
            raise LaunchError("this SGLang shows the admin key to anyone who can reach a worker: set --api-key too")


async def dry_run(args: LaunchArgs) -> str:
    """The workers' commands, as a shell would take them."""
    with closing(Ports()) as ports:
        specs = (await planned(args, ports)).specs
    return "\n".join(f"# {spec.name} on {devices(spec)}\n{spec.shell()}" for spec in specs)


async def planned(args: LaunchArgs, ports: Ports) -> Site:
    machine, host = await survey(args), worker_address(args.worker_host or "127.0.0.1")
    return Site(machine, plan(args, machine, host, ports.claim(host, args.worker_port)), ports)


def worker_address(host: str) -> str:
    try:
        address = str(socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"--worker-host {host}: {error}") from None
    if ipaddress.ip_address(address).is_unspecified:
        raise LaunchError(f"--worker-host is also where the workers are called, so it cannot be {host}")
    return address


def devices(spec: WorkerSpec) -> str:
    return f"GPU {','.join(map(str, spec.gpus))}" if spec.gpus else "the CPU"


def slowest(workers: list[Worker]) -> str:
    return next((f"{worker.name}: {worker.tail(1)}" for worker in workers if not worker.ready), "ready")


async def wait_all_ready(workers: list[Worker]) -> None:
    waits = [asyncio.create_task(worker.wait_ready()) for worker in workers]
    try:
        await asyncio.gather(*waits)
    finally:
        for wait in waits:
            wait.cancel()


async def kill_all(workers: list[Worker]) -> None:
    await asyncio.gather(*(worker.process.kill() for worker in workers))
