"""Weight updates. Requests are held throughout: prefill on one version and decode on another gives wrong text."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from ..fleet.registry import Fleet
from ..fleet.worker import Worker
from ..http.fetch import Reply
from .ask import Ask
from .fanout import QUICK_SECS, Outcome, as_one, failure_of, fan_out, fan_out_collective, members
from .groups import DEFAULT_GROUP, Groups
from .lifecycle import Lifecycle
from .sync import Sync

log = logging.getLogger("fastlb.control")

_BEGIN, _END = "/begin_weight_update", "/end_weight_update"
_DISK, _DISTRIBUTED = "/update_weights_from_disk", "/update_weights_from_distributed"
_BRACKETED = (_DISTRIBUTED, "/update_weights_from_tensor")
UPDATE_PATHS = (_BEGIN, _END, _DISK, *_BRACKETED, "/update_weights_from_ipc", "/plugin_weight_update")


class _Update(msgspec.Struct):
    names: list[str] = []
    group_name: str = DEFAULT_GROUP
    flush_cache: bool | None = True
    abort_all_requests: bool = False
    selector: object = None


class Weights:
    """Each method's `named` is the one worker that a call is for, or None for the fleet."""

    def __init__(self, fleet: Fleet, lifecycle: Lifecycle) -> None:
        self._fleet, self._lifecycle = fleet, lifecycle
        self._groups = Groups(fleet)
        self._syncs: dict[Worker | None, Sync] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._giving_up: set[asyncio.Task[None]] = set()

    async def init_group(self, ask: Ask) -> Reply:
        async with self._turn(None):
            await self._abandon(None)  # a new group means a new trainer
        return await self._groups.init(ask)

    async def destroy_group(self, ask: Ask) -> Reply:
        return await self._groups.destroy(ask)

    async def update_weights(self, ask: Ask) -> Reply:
        return await self._update(ask, None, ask.entry.route.path)

    async def update_one(self, ask: Ask, worker: Worker, path: str) -> Reply:
        if path in (_BEGIN, _END):
            return await (self.begin_update if path == _BEGIN else self.end_update)(ask, worker)
        return await self._update(ask, worker, path)

    async def begin_update(self, ask: Ask, named: Worker | None = None) -> Reply:
        document = ask.json()
        async with self._turn(named):
            workers = [named] if named else members(self._fleet)
            if named in self._syncs and self._syncs[named].explicit:
                message = "a weight-update session is already open; call /end_weight_update first"
                return Reply.of({"success": False, "message": message}, 400)
            await self._abandon(named)
            self._syncs[named] = sync = Sync(self._fleet, named, explicit=True)
            await self._lifecycle.quiesce(ask, abort=False)
            refusal = await self._open_brackets(ask, sync, [each for each in workers if not each.absent], document)
            if refusal is not None:
                await self._abandon(named, ask)
            return refusal or Reply.of({"success": True, "message": "Success"})

    async def end_update(self, ask: Ask, named: Worker | None = None) -> Reply:
        async with self._turn(named):
            if named not in self._syncs:
                workers = [named] if named else members(self._fleet)
                return as_one(await fan_out(workers, lambda worker: ask.forward(worker, _END.encode(), {})))
            return failure_of(await self._finish(ask, named)) or Reply.of({"success": True, "message": "Success"})

    async def _update(self, ask: Ask, named: Worker | None, path: str) -> Reply:
        update = ask.read(_Update)
        async with self._turn(named):
            collective, first = path == _DISTRIBUTED and not named, named not in self._syncs
            if collective:
                workers = await self._groups.living_members(update.group_name, thorough=first)
            else:
                workers = [named] if named else members(self._fleet)
            unfinished = self._syncs.get(named)
            # A disk update is complete in itself, so it mends a sync that broke off.
            if unfinished is None or (path == _DISK and unfinished.touched):
                sync = Sync(self._fleet, named, explicit=False)
                await self._abandon(named, ask)
                self._syncs[named] = sync
            sync = self._syncs[named]
            try:
                await self._lifecycle.quiesce(ask, update.abort_all_requests)
                if collective and first:  # the wait may have been long
                    await self._groups.living_members(update.group_name, thorough=False)
                return await self._send_batch(ask, sync, workers, path, update)
            finally:
                if self._syncs.get(named) is sync and not (sync.touched or sync.explicit):
                    await self._abandon(named, ask)

    async def _send_batch(self, ask: Ask, sync: Sync, workers: list[Worker], path: str, update: _Update) -> Reply:
        if path in _BRACKETED:
            selector = {} if update.selector is None else {"selector": update.selector}
            if refusal := await self._open_brackets(ask, sync, workers, selector):
                return refusal
        send = fan_out_collective if path == _DISTRIBUTED else fan_out
        outcomes = await send(workers, lambda worker: ask.forward(worker, path.encode()))
        taken = sync.record(outcomes, update.names)
        if not sync.explicit and (path == _DISK or (taken and update.flush_cache)):
            ends = await self._finish(ask, sync.named, from_disk=path == _DISK)
            outcomes += [end for end in ends if not end.ok]
        if path != _DISK or failure_of(outcomes):
            return as_one(outcomes)
        paused = sum(outcome.reply.fields().get("num_paused_requests") or 0 for outcome in outcomes)
        return Reply.of(outcomes[0].reply.fields() | {"num_paused_requests": paused})

    async def _open_brackets(self, ask: Ask, sync: Sync, workers: list[Worker], document: object) -> Reply | None:
        """Returns the refusal, if there is one. Engines before 0.5.21 have no such call, and need none."""
        new = [worker for worker in workers if worker not in sync.bracketed]
        outcomes = await fan_out(new, lambda worker: ask.forward(worker, _BEGIN.encode(), document))
        for outcome in outcomes:
            if outcome.ok or outcome.reply.status == 404 or "already open" in outcome.why:
                sync.bracketed[outcome.worker] = outcome.reply.status != 404
        return failure_of([outcome for outcome in outcomes if outcome.worker not in sync.bracketed])

    async def _close_brackets(self, sync: Sync, ask: Ask | None, timeout: float | None = None) -> list[Outcome]:
        key = ask.entry.authorization if ask else b""
        return await fan_out(
            [worker for worker, is_open in sync.bracketed.items() if is_open],
            lambda each: each.call("POST", _END.encode(), b"{}", access="admin", authorization=key, timeout=timeout),
        )

    async def _finish(self, ask: Ask, named: Worker | None, from_disk: bool = False) -> list[Outcome]:
        sync = self._syncs.pop(named)
        outcomes = await self._close_brackets(sync, ask)
        sync.spoil(outcome.worker for outcome in outcomes if not outcome.ok)
        sync.finish(from_disk)
        return outcomes

    async def _abandon(self, named: Worker | None, ask: Ask | None = None) -> None:
        if sync := self._syncs.pop(named, None):
            await self._close_brackets(sync, ask, QUICK_SECS)
            sync.abandon("it took only part of a weight update, which was never finished")

    @asynccontextmanager
    async def _turn(self, named: Worker | None) -> AsyncIterator[None]:
        """One call at a time. Between calls, a watchdog waits for the trainer."""
        async with self._locks[named.url if named else ""]:
            if (sync := self._syncs.get(named)) and sync.watchdog:
                sync.watchdog.cancel()
            try:
                yield
            finally:
                if sync := self._syncs.get(named):
                    wait = self._fleet.args.hold_timeout_secs
                    sync.watchdog = asyncio.get_running_loop().call_later(wait, self._trainer_is_gone, named)

    def _trainer_is_gone(self, named: Worker | None) -> None:
        async def give_up() -> None:
            async with self._turn(named):
                await self._abandon(named)

        log.error("A weight update got no call for --hold-timeout-secs, and is given up")
        task = asyncio.create_task(give_up())
        self._giving_up.add(task)
        task.add_done_callback(self._giving_up.discard)

    async def close(self) -> None:
        for task in self._giving_up:
            task.cancel()
        await asyncio.gather(*self._giving_up, return_exceptions=True)
        for sync in self._syncs.values():
            if sync.watchdog is not None:
                sync.watchdog.cancel()
