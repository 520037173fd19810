"""Stopping generation and starting it again: abort, pause, and the release of memory."""

import asyncio

import msgspec

from ..fleet.registry import Fleet
from ..http.errors import HttpError
from ..http.fetch import Reply
from ..relay.relay import Relay
from .ask import Ask
from .fanout import QUICK_SECS, Outcome, as_one, failure_of, fan_out, members, outcome_of
from .sync import Sync

_ALL_MEMORY = ("kv_cache", "weights", "cuda_graph")
_ASLEEP = "memory is released until /resume_memory_occupation"
_PAUSE, _MEMORY = "pause", "memory"  # as owners of the gate


class _Abort(msgspec.Struct):
    rid: str | None = None
    abort_all: bool = False


class _Pause(msgspec.Struct):
    mode: str = "abort"


class _Memory(msgspec.Struct):
    tags: list[str] | None = None


class _Version(msgspec.Struct):
    new_version: str
    abort_all_requests: bool = True


class Lifecycle:
    def __init__(self, fleet: Fleet, relay: Relay) -> None:
        self._fleet, self._relay = fleet, relay
        self._released: set[str] = set()
        self._in_order = asyncio.Lock()

    async def quiesce(self, ask: Ask, abort: bool) -> None:
        """With the gate closed: wait until nothing runs. A request that is half way would stall an update."""
        gate = self._fleet.gate
        if abort:
            await self._check_caller(ask)
            self._relay.abort_all(waiting_too=False)
            await self._tell_all(ask, {"abort_all": True})
        gate.draining += 1
        while self._fleet.load and _PAUSE not in gate.reasons:  # what is paused never ends
            await asyncio.sleep(0.005)
        gate.draining -= 1

    async def _check_caller(self, ask: Ask) -> None:
        """Where only the workers have keys, ask one of them before the router ends anything itself."""
        args = self._fleet.args
        keyed = [worker for worker in self._fleet.known if (worker.locked or worker.card.keyed) and not worker.absent]
        if keyed and not (args.admin_api_key or args.worker_admin_api_key):
            nothing = ask.forward(keyed[0], b"/abort_request", {"rid": ""}, method="POST", timeout=QUICK_SECS)
            if (outcome := await outcome_of(keyed[0], nothing)).reply.status in (401, 403):
                raise HttpError(outcome.reply.status, f"{keyed[0].url}: {outcome.why}")

    async def abort(self, ask: Ask) -> Reply:
        asked = ask.read(_Abort)
        await self._check_caller(ask)
        aborts = None
        if asked.abort_all:
            self._relay.abort_all(waiting_too=True)
        elif asked.rid:
            aborts = self._relay.abort(asked.rid)
        if aborts is None:  # the rid may be one that an engine made up
            outcomes = await self._tell_all(ask, ask.document())
        else:
            calls = [(each, ask.forward(each, document={"rid": rid}, timeout=QUICK_SECS)) for each, rid in aborts]
            outcomes = await asyncio.gather(*(outcome_of(*call) for call in calls))
        return failure_of([outcome for outcome in outcomes if not outcome.unsent]) or Reply()  # the dead run nothing

    async def _tell_all(self, ask: Ask, abort: object) -> list[Outcome]:
        return await fan_out(
            self._fleet.running,
            lambda worker: ask.forward(worker, b"/abort_request", abort, method="POST", timeout=QUICK_SECS),
        )

    async def update_version(self, ask: Ask) -> Reply:
        if ask.read(_Version).abort_all_requests:
            await self._check_caller(ask)
            self._relay.abort_all(waiting_too=False)
        return as_one(await fan_out(members(self._fleet), ask.forward))

    async def pause(self, ask: Ask) -> Reply:
        gate, mode, document = self._fleet.gate, ask.read(_Pause).mode, ask.document()
        async with self._in_order:
            workers, was_paused = members(self._fleet), _PAUSE in gate.reasons
            gate.close(_PAUSE, "generation is paused until /continue_generation")
            outcomes = await fan_out(workers, lambda worker: ask.forward(worker, document=document))
            if not (was_paused or _any_may_have(outcomes)):
                gate.open(_PAUSE)
            elif mode == "abort":  # what reached a worker after the pause would stay there
                self._relay.abort_all(waiting_too=False)
            return as_one(outcomes)

    async def unpause(self, ask: Ask) -> Reply:
        document = ask.document()
        async with self._in_order:
            if self._fleet.load and any(
                isinstance(owner, Sync) and owner.touched for owner in self._fleet.gate.reasons
            ):
                raise HttpError(409, "Paused requests would go on with half-updated weights: finish the update first.")
            outcomes = await fan_out(self._fleet.running, lambda worker: ask.forward(worker, document=document))
            self._wake(ask, outcomes)
            if all(outcome.ok or outcome.unsent for outcome in outcomes):
                self._fleet.gate.open(_PAUSE)
            return as_one(outcomes) if outcomes else Reply.of({"message": "No worker is up.", "status": "ok"})

    async def release_memory(self, ask: Ask) -> Reply:
        tags, document, gate = ask.read(_Memory).tags or _ALL_MEMORY, ask.document(), self._fleet.gate
        workers, draining = members(self._fleet), object()
        gate.close(draining, _ASLEEP)
        await self.quiesce(ask, abort=False)  # not in the lock: a pause may be what ends those requests
        async with self._in_order:
            gate.close(_MEMORY, _ASLEEP)
            gate.open(draining)
            outcomes = await fan_out(workers, lambda worker: ask.forward(worker, document=document))
            if _any_may_have(outcomes):
                self._released.update(tags)
                for worker in workers:
                    self._fleet.forget(worker)
            self._open_if_resumed()
            return as_one(outcomes)

    async def resume_memory(self, ask: Ask) -> Reply:
        tags, document = ask.read(_Memory).tags or tuple(self._released), ask.document()
        async with self._in_order:
            outcomes = await fan_out(members(self._fleet), lambda worker: ask.forward(worker, document=document))
            self._wake(ask, outcomes)
            if all(outcome.ok or outcome.unsent for outcome in outcomes):
                self._released.difference_update(tags)
            self._open_if_resumed()
            return as_one(outcomes)

    def _wake(self, ask: Ask, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            if outcome.ok:
                outcome.worker.resting.discard(ask.entry.route.path)
        self._fleet.refresh()

    def _open_if_resumed(self) -> None:
        if not self._released:
            self._fleet.gate.open(_MEMORY)


def _any_may_have(outcomes: list[Outcome]) -> bool:
    return any(not (outcome.unsent or 400 <= outcome.reply.status < 500) for outcome in outcomes)
