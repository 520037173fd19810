"""Adding, listing, cordoning and removing workers."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any
from uuid import UUID

import msgspec

from ..fleet.fleet import Fleet
from ..fleet.reasons import Reason
from ..fleet.registry import Registry
from ..fleet.worker import Worker, id_of
from ..formats.records import Added
from ..http.address import Address, bracketed
from ..http.errors import HttpError
from ..http.fetch import TEXT, Reply
from ..options import word
from ..roles import ROLE_NAMES, ROLES_BY_WORD
from .request import AdminRequest

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
REMOVED = "The worker was removed."  # This keeps `fastlb-up --join` from adding it again.
_UNKNOWN = "No such worker: /workers lists their ids."
_LEAVING = "it was removed, and finishes the requests that it runs"
_BREAKER_STATES = ("closed", "open", "half_open")


class _NewWorker(msgspec.Struct):
    url: str
    worker_type: str | None = None
    bootstrap_port: Port | None = None
    bootstrap_host: str | None = None
    api_key: str | None = None


class _Registration(msgspec.Struct):
    mode: str
    registry_url: str
    bootstrap_port: Port | None = None


def worker_named(fleet: Fleet, name: str) -> Worker:
    """Find a member by its id or its URL."""
    if worker := _find(fleet.workers.values(), name):
        return worker
    raise HttpError(404, _UNKNOWN)


def _find(workers: Iterable[Worker], name: str) -> Worker | None:
    id = _id_for(name)
    return next((worker for worker in workers if worker.id == id), None)


def _id_for(name: str) -> str:
    with suppress(ValueError):
        return str(UUID(name))
    with suppress(ValueError):
        return id_of(str(Address.parse(name)))
    return ""


class Membership:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._fleet = registry, registry.fleet

    async def list_workers(self, request: AdminRequest) -> Reply:
        workers = [self._describe(worker) for worker in self._registry.workers.values()]
        serving = Counter(each["worker_type"] for each in workers if each["is_healthy"])  # Launchers wait on these.
        stats = {f"{role}_count": serving[role] for role in ROLE_NAMES}
        return Reply.of({"workers": workers, "total": len(workers), "stats": stats})

    async def get_worker(self, request: AdminRequest) -> Reply:
        fleet, name = self._fleet, request.params["id"]
        if worker := _find(fleet.workers.values(), name):
            return Reply.of(self._describe(worker))
        if worker := _find((each for each in fleet.leaving if each.load), name):
            return Reply.of(self._describe(worker) | {"is_healthy": False, "reason": _LEAVING})
        raise HttpError(404, REMOVED if _id_for(name) in map(id_of, self._registry.removed) else _UNKNOWN)

    async def cordon_worker(self, request: AdminRequest) -> Reply:
        return self._cordon(request, True)

    async def uncordon_worker(self, request: AdminRequest) -> Reply:
        return self._cordon(request, False)

    def _cordon(self, request: AdminRequest, cordoned: bool) -> Reply:
        worker = worker_named(self._fleet, request.params["id"])
        self._registry.cordon(worker.url, cordoned)
        return Reply.of(self._describe(worker))

    async def add_worker(self, request: AdminRequest) -> Reply:
        new = request.read(_NewWorker)
        worker = await self._add(new)
        why = self._fleet.standing(worker).why
        message = f"Added, but it serves nothing yet: {why}" if why else "Added"
        location = f"/workers/{worker.id}"
        answer = {"status": "accepted", "worker_id": worker.id, "url": worker.url, "location": location}
        return Reply.of({**answer, "message": message}, 202)

    async def remove_worker(self, request: AdminRequest) -> Reply:
        id, message = self._remove(request.params["id"])
        return Reply.of({"status": "accepted", "worker_id": id, "message": message}, 202)

    async def readmit_worker(self, request: AdminRequest) -> Reply:
        worker = worker_named(self._fleet, request.params["id"])
        self._fleet.note_released(worker, self._fleet.released(worker) - worker.suspended)
        self._fleet.amend(worker, role_unknown=None, suspended=frozenset())
        if worker.process is not None:
            self._fleet.ledger.readmit(worker.process)
            await self._fleet.relabel([worker], request.handler.authorization)
        return Reply.of(self._describe(worker))

    async def list_urls(self, request: AdminRequest) -> Reply:
        return Reply.of({"urls": list(self._registry.workers)})

    async def add_url(self, request: AdminRequest) -> Reply:
        try:
            new = msgspec.convert(request.query, _NewWorker, strict=False)
        except msgspec.ValidationError as error:
            raise HttpError(400, f"Bad query: {error}") from None
        worker = await self._add(new)
        return Reply(200, f"Successfully added worker: {worker.url}".encode(), TEXT)

    async def remove_url(self, request: AdminRequest) -> Reply:
        try:
            url = str(Address.parse(request.query.get("url", "")))
        except ValueError as error:
            raise HttpError(400, str(error)) from None
        self._remove(url)
        return Reply(200, f"Successfully removed worker: {url}".encode(), TEXT)

    async def register(self, request: AdminRequest) -> Reply:
        new = request.read(_Registration)
        await self._add(_NewWorker(new.registry_url, new.mode, new.bootstrap_port))
        return Reply()

    async def _add(self, new: _NewWorker) -> Worker:
        kind = new.worker_type or "regular"
        if word(kind) not in ROLES_BY_WORD:
            raise HttpError(400, f"The worker's type must be regular, prefill or decode, not {kind!r}.")
        key = (new.api_key or "").strip()
        if not key.isprintable():
            raise HttpError(400, "api_key holds a line break or another control character.")
        try:
            host = (
                new.bootstrap_host and Address.parse(f"http://{bracketed(new.bootstrap_host.strip().strip('[]'))}").host
            )
            return await self._registry.add(new.url, Added(ROLES_BY_WORD[word(kind)], host, new.bootstrap_port, key))
        except ValueError as error:
            raise HttpError(400, str(error)) from None

    def _remove(self, name: str) -> tuple[str, str]:
        try:
            worker = worker_named(self._fleet, name)
        except HttpError:
            return name, "There is no such worker, so nothing was left to remove"
        self._registry.remove(worker.url)
        return worker.id, "Removed; it finishes the requests that it runs"

    def _describe(self, worker: Worker) -> dict[str, Any]:
        standing, info, breaker = self._fleet.standing(worker), worker.info, worker.breaker
        return {
            "id": worker.id,
            "url": worker.url,
            "model_id": info.model or "unknown",
            "worker_type": worker.role,
            "is_healthy": standing.why is None,
            "reason": standing.why,
            "load": worker.load,
            "bootstrap_port": worker.bootstrap.port,
            "cordoned": Reason.CORDONED in worker.reasons,
            "fenced": standing.is_fenced,
            "weight_version": worker.process and self._fleet.ledger.reported(worker.process).version,
            "circuit_breaker": _BREAKER_STATES[breaker.circuit_state],
            "metadata": {
                "dp_size": str(info.ranks),
                "tp_size": str(info.gpus),
                "version": ".".join(map(str, info.version)),
            },
        }
