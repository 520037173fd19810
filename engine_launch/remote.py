"""Calls to a router that runs elsewhere."""

import json
import socket
import ssl
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from engine_launch.args import LaunchError
from engine_launch.plan import WorkerSpec
from fastlb.commands.client import TIMEOUT_SECS, Client
from fastlb.control.membership import REMOVED
from fastlb.fleet.worker import id_of
from fastlb.http.address import Address
from fastlb.roles import ROLES_BY_WORD

QUICK_SECS = 5  # A router that hangs delays a stop by a few of these.


class AwayError(LaunchError):
    """The router, or its store, cannot answer now, and may later."""


class Listing(Enum):
    """What a router says of a worker."""

    MEMBER = auto()
    CORDONED = auto()
    REMOVED = auto()
    UNKNOWN = auto()


class RemoteRouter:
    def __init__(self, url: str, key: str | None, ca_cert_paths: Sequence[str]) -> None:
        self.tls = ssl.create_default_context()
        try:
            self._address = Address.parse(url)
            for path in ca_cert_paths:
                self.tls.load_verify_locations(path)
        except (ValueError, OSError) as error:
            raise LaunchError(f"--join {url}: {error}") from None
        self.url = str(self._address)
        self._client = Client(self.url, key, self.tls)

    async def workers(self) -> list[dict[str, Any]]:
        return list((await self._call("list its workers", "GET", "/workers"))["workers"])

    async def only_model(self) -> str | None:
        """The model of a live worker. It is None where any would be welcome: with no such worker, or --enable-igw."""
        # A router with one model ignores the name, and one with --enable-igw does not know it.
        status, text = await self._client.call("GET", "/model_info?model=any-model-of-fastlb-up")
        info = fields_of(text) if status == 200 else {}
        return info.get("served_model_name") or info.get("model_path")

    async def listing(self, worker: str) -> Listing:
        status, text = await self._client.call("GET", f"/workers/{id_of(worker)}", timeout_secs=QUICK_SECS)
        if status == 404:
            return Listing.REMOVED if REMOVED in text else Listing.UNKNOWN
        return Listing.CORDONED if self._read("show its workers", status, text).get("cordoned") else Listing.MEMBER

    async def add(self, worker: WorkerSpec, *, cordoned: bool) -> None:
        body: dict[str, Any] = {"url": worker.url, "worker_type": ROLES_BY_WORD[worker.role]}
        if worker.role == "prefill":
            body["bootstrap_port"] = worker.bootstrap_port
        await self._call(f"add {worker.name}", "POST", "/workers", body, TIMEOUT_SECS)  # It reads the worker first.
        if cordoned:
            await self._call(f"cordon {worker.name}", "POST", f"/workers/{id_of(worker.url)}/cordon")

    async def remove(self, worker: str) -> None:
        await self._call("change its workers", "DELETE", f"/workers/{id_of(worker)}")

    def own_address(self) -> str:
        """The address from which this machine reaches the router."""
        try:
            with socket.create_connection((self._address.host, self._address.port), QUICK_SECS) as connection:
                return str(connection.getsockname()[0])
        except OSError as error:
            raise AwayError(f"{self.url} does not answer: {error}") from None

    async def _call(
        self, wish: str, method: str, path: str, body: Any = None, timeout_secs: float = QUICK_SECS
    ) -> dict[str, Any]:
        return self._read(wish, *await self._client.call(method, path, body, timeout_secs))

    def _read(self, wish: str, status: int, text: str) -> dict[str, Any]:
        if not status:
            raise AwayError(f"{self.url} does not answer: {text}")
        fields = fields_of(text)
        if 200 <= status < 300 and fields:
            return fields
        error = fields.get("error")
        message = error.get("message") if isinstance(error, dict) else error
        why = str(message or f"it gives status {status}, and does not answer as a router does").rstrip(".")
        raise (AwayError if status >= 500 else LaunchError)(f"{self.url} would not {wish}: {why}")


def fields_of(text: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}
