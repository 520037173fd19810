"""Stopping generation and starting it again: pauses, and the release of memory."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

import msgspec

from ..dispatch.dispatcher import Dispatcher
from ..fleet.fleet import Fleet
from ..fleet.gate import MEMORY_TAGS, PAUSE
from ..fleet.reasons import Reason
from ..fleet.worker import Worker
from ..http.errors import HttpError
from ..http.fetch import Reply
from ..relay.relay import Relay
from .aborts import Aborts, tell_all
from .fanout import Outcome, as_one, fan_out, fan_out_together, members
from .request import AdminRequest

LAGGARD_SECS = 30.0  # Once one worker has obeyed, the others get this much longer.
_IDLE_SECS = 6  # An engine notices within 4 s that the client of an unstreamed request has gone.
_PAUSE = frozenset((PAUSE,))


class _Pause(msgspec.Struct):
    mode: str = "abort"


class _Memory(msgspec.Struct):
    tags: list[str] | None = None


class Suspensions:
    """Pauses and releases, of the fleet or of the one worker that is `named`.

    The scope stops taking requests before any worker is called, and takes them again once every suspended part is back.
    A worker that refuses or hangs while others obey stays out by itself, so that it cannot hold the rest.
    """

    def __init__(self, fleet: Fleet, aborts: Aborts, dispatcher: Dispatcher, relay: Relay) -> None:
        self._fleet, self._aborts, self._dispatcher, self._relay = fleet, aborts, dispatcher, relay
        self._in_order = asyncio.Lock()
        self._drains: Counter[Worker | None] = Counter()

    async def pause(self, request: AdminRequest, named: Worker | None = None) -> Reply:
        mode = request.read(_Pause).mode
        async with self._in_order:
            running = self._relay.running(self._fleet.name, named.url if named else None)
            outcomes = await self._suspend(request, named, _PAUSE)
            if mode == "abort" and _any_may_have(outcomes):  # What reached a worker after the pause would stay there.
                self._relay.abort_all(running)
            return as_one(outcomes)

    async def unpause(self, request: AdminRequest, named: Worker | None = None) -> Reply:
        async with self._in_order:
            workers = [named] if named else self._fleet.running
            if any(each.load and each.process and self._fleet.ledger.is_changing(each.process) for each in workers):
                raise HttpError(409, "Paused requests would go on with half-updated weights: finish the update first.")
            self._dispatcher.rescue.evict_from_fenced(workers)
            outcomes = await self._resume(request, named, dict.fromkeys(workers, request.document()), _PAUSE)
            return as_one(outcomes) if outcomes else Reply.of({"message": "No worker is up.", "status": "ok"})

    async def release_memory(self, request: AdminRequest, named: Worker | None = None) -> Reply:
        tags = frozenset(request.read(_Memory).tags or MEMORY_TAGS)
        with self._draining(named):
            await self._aborts.drain(named)  # This must not hold the lock, since a pause may be what ends the wait.
            async with self._in_order:
                await self._wait_until_idle(request, [named] if named else members(self._fleet))
                outcomes = await self._suspend(request, named, tags)
        for outcome in outcomes:
            if outcome.ok:
                outcome.worker.lose_cache()
        return as_one(outcomes)

    async def resume_memory(self, request: AdminRequest, named: Worker | None = None) -> Reply:
        tags = frozenset(request.read(_Memory).tags or MEMORY_TAGS)
        async with self._in_order:
            workers = [named] if named else members(self._fleet)
            bodies = {worker: body for worker in workers if (body := _resume_for(self._fleet, worker, request, tags))}
            if not bodies and tags.isdisjoint(self._fleet.gate.suspended):
                raise HttpError(
                    409,
                    "Nothing was changed: this memory was not released through the router, and SGLang before 1.0 exits"
                    " if it must resume memory that it still has. If it was released directly, add ?force=true.",
                )
            outcomes = await self._resume(request, named, bodies, tags)
            return as_one(outcomes) if outcomes else Reply.of(None)

    @contextmanager
    def _draining(self, named: Worker | None) -> Iterator[None]:
        """Keep new requests from a scope for as long as any call is about to release its memory."""

        def count(step: int) -> None:
            self._drains[named] += step
            why = "memory is about to be released" if self._drains[named] else None
            if named:
                named.mark(Reason.RELEASING, why)
            elif why:
                self._fleet.gate.close(self, why)
            else:
                self._fleet.gate.open(self)

        count(1)
        try:
            yield
        finally:
            count(-1)
            self._drains = +self._drains

    def _suspended(self, named: Worker | None) -> frozenset[str]:
        return (named or self._fleet.gate).suspended

    def _set_suspended(self, named: Worker | None, parts: frozenset[str]) -> None:
        if named:
            self._fleet.amend(named, suspended=parts)
        else:
            self._fleet.suspend(parts)

    async def _suspend(self, request: AdminRequest, named: Worker | None, parts: frozenset[str]) -> list[Outcome]:
        fleet, workers = self._fleet, [named] if named else members(self._fleet)
        document, earlier = request.document(), self._suspended(named)
        released = {worker.engine: fleet.released(worker) for worker in workers}
        self._set_suspended(named, earlier | parts)
        outcomes = await self._call(request, dict.fromkeys(workers, document))
        if _any_may_have(outcomes):
            self._take_out([each for each in outcomes if not (each.ok or each.unsent)], parts, request)
        else:
            self._set_suspended(named, self._suspended(named) - (parts - earlier))
        for each in outcomes:
            if each.worker.engine in released:  # Otherwise it has restarted meanwhile.
                fleet.note_released(each.worker, released[each.worker.engine].union(parts if each.ok else ()))
        return outcomes

    async def _resume(
        self, request: AdminRequest, named: Worker | None, bodies: dict[Worker, object], parts: frozenset[str]
    ) -> list[Outcome]:
        fleet, outcomes = self._fleet, await self._call(request, bodies)
        if outcomes and all(400 <= outcome.reply.status < 500 for outcome in outcomes):
            return outcomes  # The call itself is at fault, and nothing has changed.
        released = [fleet.released(each.worker).difference(parts if each.ok else ()) for each in outcomes]
        self._take_out([outcome for outcome in outcomes if not outcome.ok], parts & self._suspended(named), request)
        if named is None and parts & fleet.gate.suspended:
            fleet.suspend(fleet.gate.suspended - parts)
        for outcome, tags in zip(outcomes, released, strict=True):
            fleet.note_released(outcome.worker, tags)
            if outcome.ok:
                fleet.amend(outcome.worker, suspended=outcome.worker.suspended - parts)
                outcome.worker.wanted.set()
        return outcomes

    async def _call(self, request: AdminRequest, bodies: dict[Worker, object]) -> list[Outcome]:
        limit = max(self._fleet.args.hold_timeout_secs, 1)
        with self._fleet.gate.step():
            return await fan_out_together(
                list(bodies),
                lambda worker: request.forward(worker, document=bodies[worker], timeout=limit),
                lambda outcome, took: LAGGARD_SECS + took if outcome.ok else None,
            )

    def _take_out(self, failed: list[Outcome], parts: frozenset[str], request: AdminRequest) -> None:
        """Nobody knows how far these workers got, so each stays out until it obeys the call that undoes `parts`."""
        call = request.handler.target.decode("latin-1").partition("?")[0]
        for outcome in failed if parts else ():
            why = f"it failed {call} ({outcome.why})"
            self._fleet.amend(outcome.worker, suspended=outcome.worker.suspended | parts, refused_call=why)

    async def _wait_until_idle(self, request: AdminRequest, workers: list[Worker]) -> None:
        """An engine may still run a request whose client has left. Some versions crash if memory is released then."""

        async def flush(worker: Worker) -> Reply:
            # A flush succeeds only on an idle engine. Before 0.5.10 it does not wait, so it is asked again.
            target, deadline = b"/flush_cache?timeout=%d" % _IDLE_SECS, monotonic() + _IDLE_SECS
            while True:
                reply = await request.forward(worker, target, {}, method="POST", timeout=2 * _IDLE_SECS)
                if reply.status != 400 or monotonic() > deadline:
                    return reply
                await asyncio.sleep(0.25)

        running = [worker for worker in workers if worker.is_up and not self._aborts.is_paused(worker)]
        released = self._fleet.gate.suspended
        running = [worker for worker in running if MEMORY_TAGS.isdisjoint(released | worker.suspended)]
        with self._fleet.gate.step():
            await tell_all(request, running)
            await fan_out(running, flush)


def _resume_for(fleet: Fleet, worker: Worker, request: AdminRequest, tags: frozenset[str]) -> object:
    """The resume for one worker, if it needs one. Before 1.0, an engine exits at a tag that it has not released."""
    released = tags & fleet.released(worker).union(() if Reason.REFUSED_CALL in worker.reasons else worker.suspended)
    if released == tags or request.is_forced or (worker.info.version and not worker.info.older_than(1)):
        return request.document()
    return released and {"tags": sorted(released)}


def _any_may_have(outcomes: list[Outcome]) -> bool:
    return any(not (outcome.unsent or 400 <= outcome.reply.status < 500) for outcome in outcomes)
