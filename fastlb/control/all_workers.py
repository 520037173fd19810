"""Endpoints that every worker gets, and that leave generation running."""

import math
from urllib.parse import urlencode

import msgspec

from ..fleet.fleet import Fleet
from ..fleet.worker import Worker
from ..http.errors import HttpError
from ..http.fetch import Reply
from ..options import word
from .fanout import QUICK_SECS, as_one, failure_of, fan_out, members
from .membership import worker_named
from .request import AdminRequest

_FLUSH_SECS = 20  # Rollout clients give up after 30.


class _Adapter(msgspec.Struct):
    lora_name: str


def _chosen(request: AdminRequest) -> list[Worker]:
    """All workers, or those that ?model=, ?role= and ?worker= select."""
    workers, query = members(request.fleets), request.query
    if "role" in query:
        workers = [worker for worker in workers if worker.role == word(query["role"])]
    if "worker" in query:
        workers = [worker for worker in workers if worker is worker_named(request.registry, query["worker"])]
    if not workers:
        raise HttpError(404, "No worker matches; the roles are prefill, decode and regular.")
    return workers


class AllWorkers:
    async def every_worker(self, request: AdminRequest) -> Reply:
        outcomes = await fan_out(_chosen(request), request.forward)
        answers = [outcome.reply.json() for outcome in outcomes]
        if all(isinstance(answer, list) for answer in answers):  # Each list has an entry for each rank.
            return failure_of(outcomes) or Reply.of([entry for answer in answers for entry in answer])
        return as_one(outcomes)

    async def flush_cache(self, request: AdminRequest) -> Reply:
        try:
            wait = float(request.query.get("timeout", _FLUSH_SECS))
        except ValueError:
            wait = math.nan
        if not 0 <= wait < math.inf:
            raise HttpError(400, "timeout must be a number of seconds, 0 or more.")
        # Without a timeout, a flush can break a running transfer.
        target = b"/flush_cache?" + urlencode({"timeout": f"{wait:g}"}).encode()
        limit = wait + (QUICK_SECS if "timeout" in request.query else 5)
        outcomes = await fan_out(_chosen(request), lambda worker: request.forward(worker, target, timeout=limit))
        for outcome in outcomes:
            if outcome.ok:
                outcome.worker.lose_cache()
                model = request.registry.all.of(outcome.worker).name
                request.dispatchers.of[model].gossip.cache_flushed(outcome.worker)
        return as_one(outcomes)

    async def check_weights(self, request: AdminRequest) -> Reply:
        outcomes = await fan_out(_chosen(request), request.forward)
        results = [{"url": outcome.worker.url, **outcome.reply.fields()} for outcome in outcomes]
        reply = as_one(outcomes)
        return Reply.of({**reply.fields(), "workers": results}, reply.status)


class AdapterCalls:
    """Loads and unloads on all workers of one model."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def load_adapter(self, request: AdminRequest) -> Reply:
        """As on one server, all keep the adapter or none does. A worker that is down loads it when it is read again."""
        name, body = request.read(_Adapter).lora_name, bytes(request.body)
        outcomes = await fan_out(members(self._fleet), request.forward)
        reached = [outcome for outcome in outcomes if not outcome.unsent]
        took = [outcome.worker for outcome in reached if outcome.ok]
        if len(took) < len(reached):
            await fan_out(took, lambda worker: request.forward(worker, b"/unload_lora_adapter", {"lora_name": name}))
        elif took:
            self._note(request, name, body, set(self._fleet.workers.values()).difference(took))
        return as_one(reached or outcomes)

    async def unload_adapter(self, request: AdminRequest) -> Reply:
        """An adapter that the router has loaded is forgotten even if no worker has it, or none can unload it now."""
        name, workers = request.read(_Adapter).lora_name, members(self._fleet)
        having = [each for each in workers if name in each.adapters]
        outcomes = await fan_out(having or workers, request.forward)
        is_allowed = not any(outcome.reply.status in (401, 403) for outcome in outcomes)
        if any(outcome.ok for outcome in outcomes) or (is_allowed and self._fleet.adapters.is_wanted(name)):
            self._note(request, name, None, {outcome.worker for outcome in outcomes if not outcome.ok})
            if not (having or any(outcome.ok for outcome in outcomes)):
                return Reply.of({"success": True, "error_message": "", "loaded_adapters": {}})
        return as_one([outcome for outcome in outcomes if not outcome.unsent] or outcomes)

    def _note(self, request: AdminRequest, name: str, body: bytes | None, missed: set[Worker]) -> None:
        for worker in missed:
            self._fleet.adapters.doubt(worker.url, always=True)
        self._fleet.adapters.want(name, body, request.handler.authorization)
