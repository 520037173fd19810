"""Endpoints that one worker answers: any, the one that holds a session, or the one that is named."""

from collections.abc import Awaitable, Callable
from itertools import count

import msgspec

from ..fleet.registry import Fleet
from ..fleet.worker import Seat, Worker
from ..http.errors import HttpError
from ..http.fetch import Reply
from ..protocol import routes
from ..relay.relay import needs_plain_worker
from .ask import Ask
from .fanout import QUICK_SECS, outcome_of
from .info import read_info, redacted
from .membership import worker_named
from .weights import UPDATE_PATHS, Weights

_TRIES = 3
_UNDONE_BY = {"/pause_generation": "/continue_generation", "/release_memory_occupation": "/resume_memory_occupation"}


class _Session(msgspec.Struct):
    session_id: str | None = None


class Single:
    def __init__(self, fleet: Fleet, weights: Weights) -> None:
        self._fleet, self._weights = fleet, weights
        self._turn = count().__next__

    async def any_worker(self, ask: Ask) -> Reply:
        timeout = None if ask.entry.route.access == "admin" else QUICK_SECS
        return await self._first_answer(lambda worker: ask.forward(worker, timeout=timeout))

    async def model_info(self, ask: Ask) -> Reply:
        reply = await self._first_answer(lambda worker: read_info(ask, worker, b"model_info"), rotate=False)
        if reply.status >= 500:
            raise HttpError(502, f"The worker gives {reply.status} for /model_info.")
        return reply

    async def _first_answer(self, call: Callable[[Worker], Awaitable[Reply]], rotate: bool = True) -> Reply:
        workers = [worker for group in self._fleet.groups.values() for worker in group.workers if not worker.absent]
        if not workers:
            raise HttpError(503, "No worker is up.")
        turn = self._turn() % len(workers) if rotate else 0
        workers = sorted(workers[turn:] + workers[:turn], key=lambda each: (bool(each.barred), bool(each.ejected)))
        for worker in workers[:_TRIES]:
            outcome = await outcome_of(worker, call(worker))
            if outcome.reply.status < 500:
                break
        if outcome.error is not None:
            raise HttpError(503, f"No worker answers: {outcome.why}.")
        return outcome.reply

    async def open_session(self, ask: Ask) -> Reply:
        seat = self._home(ask.read(_Session).session_id, "A session")
        reply = await _answer(seat.worker, ask.forward(seat.worker))
        if reply.status == 200 and isinstance(name := reply.json(), str):
            self._fleet.settle(name, seat)
        return reply

    async def close_session(self, ask: Ask) -> Reply:
        name = ask.read(_Session).session_id
        worker = self._home(name, "A session").worker
        reply = await _answer(worker, ask.forward(worker))
        if reply.status == 200:
            self._fleet.homes.pop(name or "", None)
        return reply

    async def stored_response(self, ask: Ask) -> Reply:
        worker = self._home(ask.params["id"], "A stored response").worker
        return await _answer(worker, ask.forward(worker))

    def _home(self, name: str | None, what: str) -> Seat:
        """Where `name` lives; for an unknown one, the next plain worker."""
        plain = self._fleet.regular
        if name and (seat := self._fleet.home_of(name)):
            return seat
        if plain.seats:
            return plain.seats[self._turn() % len(plain.seats)]
        if self._fleet.args.pd_disaggregation and not plain.workers:
            raise needs_plain_worker(what)
        raise HttpError(503, plain.shortage())

    async def named_worker(self, ask: Ask) -> Reply:
        worker, path = worker_named(self._fleet, ask.params["id"]), "/" + ask.params["path"]
        if path in UPDATE_PATHS and ask.entry.head.method == "POST":
            return await self._weights.update_one(ask, worker, path)
        found, _ = routes.find(path)
        reply = await _answer(worker, ask.forward(worker, access=found[0].access if found else "admin"))
        if reply.status == 200 and path.rstrip("/").endswith("server_info"):
            return Reply.of(redacted(self._fleet, reply))
        if reply.status == 200 and path == "/flush_cache":
            self._fleet.forget(worker)
        if reply.status == 200 and (path in _UNDONE_BY or path in worker.resting):
            worker.resting = worker.resting | {_UNDONE_BY[path]} if path in _UNDONE_BY else worker.resting - {path}
            self._fleet.refresh()
        if path == "/pd_role_switch":
            worker.suspect.set()
        return reply

    async def named_only(self, ask: Ask) -> Reply:
        path = ask.entry.route.path
        raise HttpError(400, f"{path} is about one worker: call /workers/{{id}}{path}, with an id from /workers.")

    async def websocket(self, ask: Ask) -> Reply:
        raise HttpError(501, "The router does not relay WebSocket routes: connect to a plain worker directly.")


async def _answer(worker: Worker, call: Awaitable[Reply]) -> Reply:
    outcome = await outcome_of(worker, call)
    if outcome.error is not None:
        raise HttpError(outcome.reply.status, f"The worker failed: {outcome.why}.")
    return outcome.reply
