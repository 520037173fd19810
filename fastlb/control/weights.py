"""Weight updates. Requests are held throughout: prefill on one version and decode on another gives wrong text."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from ..fleet.registry import Fleet
from ..fleet.worker import Label, Worker
from ..http.errors import HttpError
from ..http.fetch import Reply
from .ask import Ask
from .fanout import QUICK_SECS, Outcome, as_one, failure_of, fan_out, fan_out_collective, members, ping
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
    weight_version: str | None = None
    model_path: str | None = None


class Weights:
    """Each method's `named` is the one worker that a call is for, or None for the fleet."""

    def __init__(self, fleet: Fleet, lifecycle: Lifecycle) -> None:
        self._fleet, self._lifecycle = fleet, lifecycle
        self._groups = Groups(fleet)
        self._syncs: dict[Worker | None, Sync] = {}
        self._locks: defaultdict[Worker | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._owed: set[str] = set()  # tensors of this round's batches that nobody has taken yet
        self._giving_up: set[asyncio.Task[None]] = set()

    async def init_group(self, ask: Ask) -> Reply:
        async with self._turn(None):
            await self._abandon(None)  # a new group means a new trainer
            self._owed.clear()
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
        document = ask.document()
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
            collective, unfinished = path == _DISTRIBUTED and not named, self._syncs.get(named)
            self._owed.update(update.names if collective else ())
            try:
                workers = [named] if named else members(self._fleet)
                if collective:
                    workers = await self._groups.living_members(update.group_name, thorough=unfinished is None)
                # A disk update is complete in itself, so it mends a sync that broke off.
                if unfinished is None or (path == _DISK and unfinished.touched):
                    fresh = Sync(self._fleet, named, explicit=False)
                    await self._abandon(named, ask)
                    self._syncs[named] = fresh
                await self._lifecycle.quiesce(ask, update.abort_all_requests)
                if collective and unfinished is None:  # the wait may have been long
                    await self._groups.living_members(update.group_name, thorough=False)
                if collective and ask.left:
                    raise HttpError(499, "The trainer left, so the workers would wait for its weights for ever.")
                return await self._send_batch(ask, self._syncs[named], workers, path, update)
            finally:
                sync = self._syncs.get(named)
                if sync is None or not (sync.touched or sync.explicit):
                    await self._abandon(named, ask)
                    if update.flush_cache:  # the round's last batch
                        self._owed.clear()

    async def _send_batch(self, ask: Ask, sync: Sync, workers: list[Worker], path: str, update: _Update) -> Reply:
        if path in _BRACKETED:
            selector = {} if update.selector is None else {"selector": update.selector}
            if refusal := await self._open_brackets(ask, sync, workers, selector):
                return refusal
        # A silent worker would keep the gate closed for all.
        silent = [each for each in await ping(workers) if each.error] if path == _DISK else []
        workers = [worker for worker in workers if worker not in {each.worker for each in silent}]
        send = fan_out_collective if path == _DISTRIBUTED else fan_out
        outcomes = await send(workers, lambda worker: ask.forward(worker, path.encode()))
        taken = sync.record(
            outcomes, update.names, Label(update.weight_version, update.model_path if path == _DISK else None)
        )
        outcomes += silent
        if taken and not sync.named:
            self._owed = set() if path == _DISK else self._owed - set(update.names)
        if not sync.explicit and (path == _DISK or (taken and update.flush_cache)):
            ends = await self._finish(ask, sync.named)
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

    async def _finish(self, ask: Ask, named: Worker | None) -> list[Outcome]:
        sync = self._syncs.pop(named)
        outcomes = await self._close_brackets(sync, ask)
        sync.spoil(outcome.worker for outcome in outcomes if not outcome.ok)
        sync.finish(complete=bool(named) or not self._owed)
        self._owed.clear()
        return outcomes

    async def _abandon(self, named: Worker | None, ask: Ask | None = None) -> None:
        if sync := self._syncs.pop(named, None):
            await self._close_brackets(sync, ask, QUICK_SECS)
            sync.abandon("it took only part of a weight update, which was never finished")

    @asynccontextmanager
    async def _turn(self, named: Worker | None) -> AsyncIterator[None]:
        """One call at a time. Between calls, a watchdog waits for the trainer."""
        busy = [*self._syncs, *(scope for scope, lock in self._locks.items() if lock.locked())]
        if any((scope is None) != (named is None) for scope in busy):
            raise HttpError(409, "The fleet and a single worker cannot be updated at the same time.")
        async with self._locks[named]:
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
