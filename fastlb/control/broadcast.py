"""Endpoints that every worker gets, and that leave generation running."""

import math
from urllib.parse import urlencode

import msgspec

from ..fleet.registry import Fleet
from ..fleet.worker import Worker
from ..http.errors import HttpError
from ..http.fetch import Reply
from ..options import word
from .ask import Ask
from .fanout import QUICK_SECS, as_one, failure_of, fan_out, members
from .membership import worker_named

_FLUSH_SECS = 20  # rollout clients give up after 30


class _Adapter(msgspec.Struct):
    lora_name: str


class Broadcast:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def _chosen(self, ask: Ask) -> list[Worker]:
        """All, or those that ?role= and ?worker= leave."""
        workers, query = members(self._fleet), ask.query
        if "role" in query:
            workers = [worker for worker in workers if worker.role == word(query["role"])]
        if "worker" in query:
            workers = [worker for worker in workers if worker is worker_named(self._fleet, query["worker"])]
        if not workers:
            raise HttpError(404, "No worker matches; the roles are prefill, decode and regular.")
        return workers

    async def every_worker(self, ask: Ask) -> Reply:
        outcomes = await fan_out(self._chosen(ask), ask.forward)
        answers = [outcome.reply.json() for outcome in outcomes]
        if all(isinstance(answer, list) for answer in answers):  # an entry per rank
            return failure_of(outcomes) or Reply.of([entry for answer in answers for entry in answer])
        return as_one(outcomes)

    async def flush_cache(self, ask: Ask) -> Reply:
        try:
            wait = float(ask.query.get("timeout", _FLUSH_SECS))
        except ValueError:
            wait = math.nan
        if not 0 <= wait < math.inf:
            raise HttpError(400, "timeout must be a number of seconds, 0 or more.")
        # Without a timeout, a flush can break a running transfer.
        target = b"/flush_cache?" + urlencode({"timeout": f"{wait:g}"}).encode()
        limit = wait + (QUICK_SECS if "timeout" in ask.query else 5)
        outcomes = await fan_out(self._chosen(ask), lambda worker: ask.forward(worker, target, timeout=limit))
        for outcome in outcomes:
            if outcome.ok:
                self._fleet.forget(outcome.worker)
        return as_one(outcomes)

    async def check_weights(self, ask: Ask) -> Reply:
        outcomes = await fan_out(self._chosen(ask), ask.forward)
        results = [{"url": outcome.worker.url, **outcome.reply.fields()} for outcome in outcomes]
        reply = as_one(outcomes)
        return Reply.of({**reply.fields(), "workers": results}, reply.status)

    async def load_adapter(self, ask: Ask) -> Reply:
        name, body = ask.read(_Adapter).lora_name, bytes(ask.body)
        outcomes = await fan_out(members(self._fleet), ask.forward)
        took = [outcome.worker for outcome in outcomes if outcome.ok]
        if any(not (outcome.ok or outcome.unsent) for outcome in outcomes):  # all or none, as on one server
            await fan_out(took, lambda worker: ask.forward(worker, b"/unload_lora_adapter", {"lora_name": name}))
        elif took:  # a worker that is down loads it when it is read again
            self._fleet.adapters[name] = body, ask.entry.authorization
            for worker in took:
                worker.adapters[name] = body
        return as_one(outcomes)

    async def unload_adapter(self, ask: Ask) -> Reply:
        name = ask.read(_Adapter).lora_name
        outcomes = await fan_out(members(self._fleet), ask.forward)
        if any(outcome.ok for outcome in outcomes):
            self._fleet.adapters.pop(name, None)
            for worker in self._fleet.workers.values():
                worker.adapters.pop(name, None)
        return as_one(outcomes)
