"""Adding this machine's workers to a router that runs elsewhere."""

import asyncio
import ipaddress
import json
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from engine_launch.args import LaunchArgs, LaunchError
from engine_launch.client import TIMEOUT_SECS, Client
from engine_launch.engines import worker_address
from engine_launch.process import log
from engine_launch.worker import Worker
from fastlb import RouterArgs
from fastlb.control.membership import REMOVED
from fastlb.http.address import Address
from fastlb.roles import ROLES_BY_WORD

REJOIN_SECS = 2.0
# Of the router's options, only these mean something to a machine that joins.
JOIN_OPTIONS = {
    "api_key",
    "admin_api_key",
    "worker_admin_api_key",
    "ca_cert_paths",
    "config",
    "given_flags",
    "log_dir",
    "log_level",
    "shutdown_grace_period_secs",
}


class RemoteRouter:
    def __init__(self, url: str, options: RouterArgs) -> None:
        self.tls = ssl.create_default_context()
        try:
            self.url = str(Address.parse(url))
            for path in options.ca_cert_paths:
                self.tls.load_verify_locations(path)
        except (ValueError, OSError) as error:
            raise LaunchError(f"--join {url}: {error}") from None
        self._client = Client(self.url, options.admin_api_key or options.api_key, self.tls)
        self._leaving = asyncio.Event()

    async def check(self, args: LaunchArgs) -> str:
        """Check that joining can work, before any engine loads. Returns the address for the workers."""
        members = (await self._call("GET", "/workers"))["workers"]
        host = worker_address(args.worker_host or await asyncio.to_thread(self._own_address))
        if (args.counts["prefill"] or args.counts["decode"]) and not is_loopback(host):
            # A router may have several models, and a cache moves only within one.
            names = {args.model, *(flag.rpartition("=")[2] for flag in args.engine_flags)}
            has_several = len({member["model_id"] for member in members} - {"unknown"}) > 1
            for member in [each for each in members if each["model_id"] in names or not has_several]:
                if member["worker_type"] != "regular" and is_loopback(urlsplit(member["url"]).hostname or ""):
                    raise LaunchError(
                        f"the router's worker {member['url']} is on loopback, so no cache could move between it and"
                        " this machine: start it with --worker-host"
                    )
        return host

    @asynccontextmanager
    async def members(self, workers: list[Worker]) -> AsyncIterator[None]:
        added: dict[str, Worker] = {}
        rejoining = asyncio.create_task(self._rejoin(added))
        try:
            for worker in workers:
                added[await self._add(worker)] = worker
            yield
        finally:
            self._leaving.set()
            await asyncio.wait([rejoining])  # An addition that is under way must not outlast the removal.
            removals = (self._call("DELETE", f"/workers/{worker_id}") for worker_id in added)
            for outcome in await asyncio.gather(*removals, return_exceptions=True):
                if isinstance(outcome, Exception):
                    log.warning("%s", outcome)

    async def _add(self, worker: Worker) -> str:
        body: dict[str, Any] = {"url": worker.url, "worker_type": ROLES_BY_WORD[worker.role]}
        if worker.role == "prefill":
            body["bootstrap_port"] = worker.bootstrap_port
        return str((await self._call("POST", "/workers", body))["worker_id"])

    async def _rejoin(self, added: dict[str, Worker]) -> None:
        """A router with no --state forgets its workers when it restarts. One that an admin has removed stays out."""
        while not self._leaving.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._leaving.wait(), REJOIN_SECS)
            for worker_id, worker in list(added.items()):
                if self._leaving.is_set():
                    return
                status, text = await self._client.call("GET", f"/workers/{worker_id}")
                if status == 404 and REMOVED not in text:
                    log.info("the router has forgotten %s, so it joins again", worker.url)
                    try:
                        await self._add(worker)
                    except LaunchError as error:
                        log.warning("%s", error)

    async def _call(self, method: str, path: str, body: Any = None) -> Any:
        status, text = await self._client.call(method, path, body)
        if 200 <= status < 300 and text.startswith("{"):
            return json.loads(text)
        raise LaunchError(f"{method} {self.url}{path} gave {status or 'no answer'}: {text:.500}")

    def _own_address(self) -> str:
        """The address from which this machine reaches the router."""
        parts = urlsplit(self.url)
        port = parts.port or socket.getservbyname(parts.scheme)
        with socket.create_connection((parts.hostname, port), TIMEOUT_SECS) as connection:
            return str(connection.getsockname()[0])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
