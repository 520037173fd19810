"""Adding, listing, cordoning and removing workers."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from time import time
from typing import Annotated, Any
from uuid import UUID

import msgspec
from msgspec.structs import replace

from ..fleet.fleet import Fleet
from ..fleet.reasons import Reason
from ..fleet.registry import Registry
from ..fleet.worker import Worker, id_of
from ..formats.records import Added, Cordoned
from ..http.address import Address, bracketed
from ..http.errors import HttpError
from ..http.fetch import TEXT, Reply
from ..options import word
from ..policies import POLICY_NAMES
from ..roles import ROLE_NAMES, ROLES_BY_WORD
from .request import AdminRequest

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
REMOVED = "The worker was removed."  # This keeps `fastlb-up --join` from adding it again.
_UNKNOWN = "No such worker: /workers lists their ids."
_LEAVING = "it was removed, and finishes the requests that it runs"
_BREAKER_STATES = ("closed", "open", "half_open")


class _Model(msgspec.Struct):
    id: str
    aliases: list[str] | None = None


class _Naming(msgspec.Struct):
    """How sglang-router and smg each give a worker's model."""

    model_id: str | None = None
    models: list[_Model | str] | None = None
    labels: dict[str, object] | None = None


class _NewWorker(msgspec.Struct):
    url: str
    worker_type: str | None = None
    bootstrap_port: Port | None = None
    bootstrap_host: str | None = None
    api_key: str | None = None


class _Cordon(msgspec.Struct):
    deadline_secs: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None


class _Registration(msgspec.Struct):
    mode: str
    registry_url: str
    bootstrap_port: Port | None = None


def worker_named(registry: Registry, name: str) -> Worker:
    """Find a member by its id or its URL."""
    if worker := _find(registry.workers.values(), name):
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


def _with_naming(given: Added, naming: _Naming) -> Added:
    """A worker serves one model, so the further ones of smg's list count as aliases."""
    labels = naming.labels or {}
    models = [_Model(each) if isinstance(each, str) else each for each in naming.models or ()]
    names = [naming.model_id, *(name for each in models for name in (each.id, *(each.aliases or ())))]
    names = names if any(names) else [str(labels.get("served_model_name") or labels.get("model_id") or "")]
    model, *aliases = [*dict.fromkeys(name.strip() for name in names if name and name.strip())] or [""]
    if not "".join([model, *aliases]).isprintable():
        raise HttpError(400, "A model's name holds a line break or another control character.")
    policy = word(str(labels.get("policy") or ""))
    return replace(
        given, model=model or None, aliases=tuple(aliases), policy=policy if policy in POLICY_NAMES else None
    )


class Membership:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def list_workers(self, request: AdminRequest) -> Reply:
        fleets = {url: fleet for fleet in request.fleets.each for url in fleet.workers}
        workers = [describe(fleets[url], each) for url, each in self._registry.workers.items() if url in fleets]
        serving = Counter(each["worker_type"] for each in workers if each["is_healthy"])  # Launchers wait on these.
        stats = {f"{role}_count": serving[role] for role in ROLE_NAMES}
        return Reply.of({"workers": workers, "total": len(workers), "stats": stats})

    async def get_worker(self, request: AdminRequest) -> Reply:
        fleets, name = self._registry.all, request.params["id"]
        if worker := _find(self._registry.workers.values(), name):
            return Reply.of(describe(fleets.of(worker), worker))
        if worker := _find((each for each in fleets.leaving if each.load), name):
            return Reply.of(describe(fleets.of(worker), worker) | {"is_healthy": False, "reason": _LEAVING})
        raise HttpError(404, REMOVED if _id_for(name) in map(id_of, self._registry.removed) else _UNKNOWN)

    async def cordon_worker(self, request: AdminRequest) -> Reply:
        secs = request.read(_Cordon).deadline_secs
        secs = request.read_query(_Cordon).deadline_secs if secs is None else secs
        if secs is not None and not self._registry.args.retries_enabled:
            raise HttpError(400, "This router tries each request once, so none can move at a deadline.")
        return self._cordon(request, Cordoned(None if secs is None else time() + secs))

    async def uncordon_worker(self, request: AdminRequest) -> Reply:
        return self._cordon(request, None)

    def _cordon(self, request: AdminRequest, cordon: Cordoned | None) -> Reply:
        worker = worker_named(self._registry, request.params["id"])
        self._registry.cordon(worker.url, cordon)
        return Reply.of(describe(self._registry.all.of(worker), worker))

    async def add_worker(self, request: AdminRequest) -> Reply:
        naming = request.read(_Naming) if self._registry.args.enable_igw else _Naming()
        worker = await self._add(request.read(_NewWorker), naming)
        fleet, policy = self._registry.all.of(worker), word(str((naming.labels or {}).get("policy") or ""))
        why = fleet.standing(worker).why
        message = f"Added, but it serves nothing yet: {why}" if why else "Added"
        if policy and policy != (fleet.policy or self._registry.args.policy) and fleet.name:
            message += f". The policy {policy!r} has no effect: fastlb lacks it, or the model has a policy already"
        location = f"/workers/{worker.id}"
        answer = {"status": "accepted", "worker_id": worker.id, "url": worker.url, "location": location}
        return Reply.of({**answer, "message": message}, 202)

    async def remove_worker(self, request: AdminRequest) -> Reply:
        id, message = self._remove(request.params["id"])
        return Reply.of({"status": "accepted", "worker_id": id, "message": message}, 202)

    async def readmit_worker(self, request: AdminRequest) -> Reply:
        worker = worker_named(self._registry, request.params["id"])
        fleet = self._registry.all.of(worker)
        fleet.note_released(worker, fleet.released(worker) - worker.suspended)
        fleet.amend(worker, role_unknown=None, suspended=frozenset())
        if worker.process is not None:
            fleet.ledger.readmit(worker.process)
            await fleet.relabel([worker], request.handler.authorization)
        return Reply.of(describe(fleet, worker))

    async def list_urls(self, request: AdminRequest) -> Reply:
        return Reply.of({"urls": list(request.fleets.workers)})

    async def add_url(self, request: AdminRequest) -> Reply:
        worker = await self._add(request.read_query(_NewWorker), _Naming(request.query.get("model_id")))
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
        await self._add(_NewWorker(new.registry_url, new.mode, new.bootstrap_port), _Naming())
        return Reply()

    async def _add(self, new: _NewWorker, naming: _Naming) -> Worker:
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
            given = Added(ROLES_BY_WORD[word(kind)], host, new.bootstrap_port, key)
            return await self._registry.add(new.url, _with_naming(given, naming))
        except ValueError as error:
            raise HttpError(400, str(error)) from None

    def _remove(self, name: str) -> tuple[str, str]:
        try:
            worker = worker_named(self._registry, name)
        except HttpError:
            return name, "There is no such worker, so nothing was left to remove"
        self._registry.remove(worker.url)
        return worker.id, "Removed; it finishes the requests that it runs"


def describe(fleet: Fleet, worker: Worker) -> dict[str, Any]:
    standing, info, breaker = fleet.standing(worker), worker.info, worker.breaker
    return {
        "id": worker.id,
        "url": worker.url,
        "model_id": fleet.name or info.model or "unknown",
        "worker_type": worker.role,
        "is_healthy": standing.why is None,
        "reason": standing.why,
        "load": worker.load,
        "bootstrap_port": worker.bootstrap.port,
        "cordoned": Reason.CORDONED in worker.reasons,
        "fenced": standing.is_fenced,
        "weight_version": fleet.weight_version(worker),
        "circuit_breaker": _BREAKER_STATES[breaker.circuit_state],
        "metadata": {
            "dp_size": str(info.ranks),
            "tp_size": str(info.gpus),
            "version": ".".join(map(str, info.version)),
        },
    }
