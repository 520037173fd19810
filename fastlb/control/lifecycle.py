"""Stopping generation and starting it again: abort, pause, and the release of memory."""

import asyncio

import msgspec

from ..fleet.registry import Fleet
from ..http.fetch import Reply
from ..relay.relay import Relay
from .ask import Ask
from .fanout import QUICK_SECS, Outcome, as_one, failure_of, fan_out, members, outcome_of

_ALL_MEMORY = ("kv_cache", "weights", "cuda_graph")
_PAUSE, _MEMORY = "pause", "memory"  # as owners of the gate


class _Abort(msgspec.Struct):
    rid: str | None = None
    abort_all: bool = False


class _Pause(msgspec.Struct):
    mode: str = "abort"


class _Memory(msgspec.Struct):
    tags: list[str] | None = None


class _Version(msgspec.Struct):
    abort_all_requests: bool = True


class Lifecycle:
    def __init__(self, fleet: Fleet, relay: Relay) -> None:
        self._fleet, self._relay = fleet, relay
        self._released: set[str] = set()
        self._in_order = asyncio.Lock()

    async def quiesce(self, ask: Ask, abort: bool) -> None:
        """With the gate closed: wait until nothing runs. A request that is half way would stall an update."""
        if abort:
            self._relay.abort_all(waiting_too=False)
            await self._tell_all(ask, {"abort_all": True})
        while self._fleet.load and _PAUSE not in self._fleet.gate.reasons:  # what is paused never ends
            await asyncio.sleep(0.005)

    async def abort(self, ask: Ask) -> Reply:
        asked = ask.read(_Abort)
        aborts = None
        if asked.abort_all:
            self._relay.abort_all(waiting_too=True)
        elif asked.rid:
            aborts = self._relay.abort(asked.rid)
        if aborts is None:  # the rid may be one that an engine made up
            outcomes = await self._tell_all(ask, ask.json())
        else:
            calls = [(each, ask.forward(each, document={"rid": rid}, timeout=QUICK_SECS)) for each, rid in aborts]
            outcomes = await asyncio.gather(*(outcome_of(*call) for call in calls))
        return failure_of([outcome for outcome in outcomes if not outcome.unsent]) or Reply()  # the dead run nothing

    async def _tell_all(self, ask: Ask, abort: object) -> list[Outcome]:
        return await fan_out(
            self._fleet.known,
            lambda worker: ask.forward(worker, b"/abort_request", abort, method="POST", timeout=QUICK_SECS),
        )

    async def update_version(self, ask: Ask) -> Reply:
        if ask.read(_Version).abort_all_requests:
            self._relay.abort_all(waiting_too=False)
        return as_one(await fan_out(members(self._fleet), ask.forward))

    async def pause(self, ask: Ask) -> Reply:
        gate, mode = self._fleet.gate, ask.read(_Pause).mode
        async with self._in_order:
            workers, was_paused = members(self._fleet), _PAUSE in gate.reasons
            gate.close(_PAUSE, "generation is paused until /continue_generation")
            outcomes = await fan_out(workers, lambda worker: ask.forward(worker, document=ask.json()))
            if not (was_paused or _any_may_have(outcomes)):
                gate.open(_PAUSE)
            elif mode == "abort":  # what reached a worker after the pause would stay there
                self._relay.abort_all(waiting_too=False)
            return as_one(outcomes)

    async def unpause(self, ask: Ask) -> Reply:
        document = ask.json()
        async with self._in_order:
            outcomes = await fan_out(self._fleet.known, lambda worker: ask.forward(worker, document=document))
            if all(outcome.ok or outcome.unsent for outcome in outcomes):
                self._fleet.gate.open(_PAUSE)
            return as_one(outcomes) if outcomes else Reply.of({"message": "No worker is up.", "status": "ok"})

    async def release_memory(self, ask: Ask) -> Reply:
        tags = ask.read(_Memory).tags or _ALL_MEMORY
        async with self._in_order:
            workers = members(self._fleet)
            self._fleet.gate.close(_MEMORY, "memory is released until /resume_memory_occupation")
            await self.quiesce(ask, abort=False)
            outcomes = await fan_out(workers, lambda worker: ask.forward(worker, document=ask.json()))
            if _any_may_have(outcomes):
                self._released.update(tags)
                for worker in workers:
                    self._fleet.forget(worker)
            self._open_if_resumed()
            return as_one(outcomes)

    async def resume_memory(self, ask: Ask) -> Reply:
        tags = ask.read(_Memory).tags or tuple(self._released)
        async with self._in_order:
            outcomes = await fan_out(members(self._fleet), lambda worker: ask.forward(worker, document=ask.json()))
            if all(outcome.ok or outcome.unsent for outcome in outcomes):
                self._released.difference_update(tags)
            self._open_if_resumed()
            return as_one(outcomes)

    def _open_if_resumed(self) -> None:
        if not self._released:
            self._fleet.gate.open(_MEMORY)


def _any_may_have(outcomes: list[Outcome]) -> bool:
    return any(not (outcome.unsent or 400 <= outcome.reply.status < 500) for outcome in outcomes)
