"""Adding, listing and removing workers."""

from contextlib import suppress
from typing import Annotated, Any

import msgspec

from ..fleet.registry import Fleet
from ..fleet.worker import Worker
from ..http.address import Address
from ..http.errors import HttpError
from ..http.fetch import TEXT, Reply
from ..options import word
from ..policies import Role
from .ask import Ask

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
_ROLES: dict[str, Role] = {"prefill": "prefill", "decode": "decode", "regular": "regular", "plain": "regular"}
_BREAKER_STATES = ("closed", "open", "half_open")


class _NewWorker(msgspec.Struct):
    url: str
    worker_type: str | None = None
    bootstrap_port: Port | None = None


class _Registration(msgspec.Struct):
    mode: str
    registry_url: str
    bootstrap_port: Port | None = None


def worker_named(fleet: Fleet, name: str) -> Worker:
    """By its id or its URL."""
    if found := next((worker for worker in fleet.workers.values() if worker.id == name.lower()), None):
        return found
    with suppress(ValueError, KeyError):
        return fleet.workers[str(Address.parse(name))]
    raise HttpError(404, "No such worker: /workers lists their ids.")


class Membership:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def list_workers(self, ask: Ask) -> Reply:
        workers = [_describe(worker) for worker in self._fleet.workers.values()]
        stats = {f"{role}_count": len(group.workers) for role, group in self._fleet.groups.items()}
        return Reply.of({"workers": workers, "total": len(workers), "stats": stats})

    async def get_worker(self, ask: Ask) -> Reply:
        return Reply.of(_describe(worker_named(self._fleet, ask.params["id"])))

    async def add_worker(self, ask: Ask) -> Reply:
        new = ask.read(_NewWorker)
        worker = await self._add(new.url, new.worker_type or "regular", new.bootstrap_port)
        message = f"Added, but it serves nothing yet: {worker.barred}" if worker.barred else "Added"
        location = f"/workers/{worker.id}"
        answer = {"status": "accepted", "worker_id": worker.id, "url": worker.url, "location": location}
        return Reply.of({**answer, "message": message}, 202)

    async def remove_worker(self, ask: Ask) -> Reply:
        id, message = self._remove(ask.params["id"])
        return Reply.of({"status": "accepted", "worker_id": id, "message": message}, 202)

    async def readmit_worker(self, ask: Ask) -> Reply:
        worker = worker_named(self._fleet, ask.params["id"])
        worker.stuck, worker.resting = None, set()
        self._fleet.readmit(worker)
        return Reply.of(_describe(worker))

    async def list_urls(self, ask: Ask) -> Reply:
        return Reply.of({"urls": list(self._fleet.workers)})

    async def add_url(self, ask: Ask) -> Reply:
        try:
            new = msgspec.convert(ask.query, _NewWorker, strict=False)
        except msgspec.ValidationError as error:
            raise HttpError(400, f"Bad query: {error}") from None
        worker = await self._add(new.url, new.worker_type or "regular", new.bootstrap_port)
        return Reply(200, f"Successfully added worker: {worker.url}".encode(), TEXT)

    async def remove_url(self, ask: Ask) -> Reply:
        try:
            url = str(Address.parse(ask.query.get("url", "")))
        except ValueError as error:
            raise HttpError(400, str(error)) from None
        self._remove(url)
        return Reply(200, f"Successfully removed worker: {url}".encode(), TEXT)

    async def register(self, ask: Ask) -> Reply:
        new = ask.read(_Registration)
        await self._add(new.registry_url, new.mode, new.bootstrap_port)
        return Reply()

    async def _add(self, url: str, kind: str, bootstrap_port: int | None) -> Worker:
        if word(kind) not in _ROLES:
            raise HttpError(400, f"The worker's type must be regular, prefill or decode, not {kind!r}.")
        try:
            return await self._fleet.add(self._fleet.create(url, _ROLES[word(kind)], bootstrap_port))
        except ValueError as error:
            raise HttpError(400, str(error)) from None

    def _remove(self, name: str) -> tuple[str, str]:
        try:
            worker = worker_named(self._fleet, name)
        except HttpError:
            return name, "There is no such worker, so nothing was left to remove"
        self._fleet.remove(worker)
        return worker.id, "Removed; it finishes the requests that it runs"


def _describe(worker: Worker) -> dict[str, Any]:
    reason, card = worker.barred or worker.ejected, worker.card
    return {
        "id": worker.id,
        "url": worker.url,
        "model_id": card.model or "unknown",
        "worker_type": worker.role,
        "is_healthy": reason is None,
        "reason": reason,
        "load": worker.load,
        "bootstrap_port": worker.bootstrap_port,
        "fenced": worker.fence is not None,
        "circuit_breaker": _BREAKER_STATES[worker.breaker.state],
        "metadata": {
            "dp_size": str(card.ranks),
            "tp_size": str(card.gpus),
            "version": ".".join(map(str, card.version)),
        },
    }
