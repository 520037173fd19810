"""The routes that update weights."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from ..fleet.fleet import Fleet
from ..fleet.ledger import Label
from ..fleet.worker import Worker
from ..http.errors import HttpError
from ..http.fetch import Reply
from ..http.tasks import TaskSet
from .aborts import Aborts
from .fanout import as_one, failure_of, fan_out, members, ping
from .groups import DEFAULT_GROUP, WeightGroups
from .request import AdminRequest
from .update import BEGIN, DISK, DISTRIBUTED, END, PLUGIN, Update

log = logging.getLogger("fastlb.control")

_BRACKETED = (DISTRIBUTED, "/update_weights_from_tensor")
UPDATE_PATHS = (BEGIN, END, DISK, *_BRACKETED, "/update_weights_from_ipc", PLUGIN)
_SUCCESS = Reply.of({"success": True, "message": "Success"})


class _Batch(msgspec.Struct):
    names: list[str] = []
    group_name: str = DEFAULT_GROUP
    flush_cache: bool | None = True
    abort_all_requests: bool = False
    selector: object = None
    weight_version: str | None = None
    model_path: str | None = None


class _Version(msgspec.Struct):
    new_version: str
    abort_all_requests: bool = True


class Weights:
    """Sorts a trainer's calls into updates: which call starts one, which ends it, and when one is given up.

    Each `named` is the one worker that a call is for, or None for the fleet. Each of those scopes has at most one open
    update and takes one call at a time, and the fleet's update overlaps no other.
    """

    def __init__(self, fleet: Fleet, aborts: Aborts, groups: WeightGroups, tasks: TaskSet) -> None:
        self._fleet, self._aborts, self._groups, self._tasks = fleet, aborts, groups, tasks
        self._updates: dict[Worker | None, Update] = {}
        self._locks: defaultdict[Worker | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._missing_tensors: set[str] = set()  # Nobody has taken the batches of this round that held these.

    async def init_group(self, request: AdminRequest) -> Reply:
        async with self._one_at_a_time(None):
            await self._abandon(None, request)  # A new group means a new trainer.
            self._missing_tensors.clear()
        return await self._groups.init(request)

    async def update_weights(self, request: AdminRequest) -> Reply:
        return await self._take_batch(request, None, request.handler.route.path)

    async def update_one(self, request: AdminRequest, worker: Worker, path: str) -> Reply:
        if worker.process is None:
            raise HttpError(503, f"{worker.url} cannot be updated: {self._fleet.standing(worker).why}.")
        if path in (BEGIN, END):
            return await (self.begin_update if path == BEGIN else self.end_update)(request, worker)
        return await self._take_batch(request, worker, path)

    async def begin_update(self, request: AdminRequest, named: Worker | None = None) -> Reply:
        document = request.document()
        async with self._one_at_a_time(named):
            workers = [named] if named else members(self._fleet)
            if named in self._updates and self._updates[named].explicit:
                message = "a weight-update session is already open; call /end_weight_update first"
                return Reply.of({"success": False, "message": message}, 400)
            update, begun = await self._start(request, named, explicit=True), False
            try:
                await self._quiesce(request, update, abort=False)
                refusal = await update.open_brackets(request, [each for each in workers if each.is_up], document)
                begun = refusal is None
            finally:
                if not begun:
                    await self._abandon(named, request)
            return refusal or _SUCCESS

    async def end_update(self, request: AdminRequest, named: Worker | None = None) -> Reply:
        async with self._one_at_a_time(named):
            if named not in self._updates:
                workers = [named] if named else members(self._fleet)
                return as_one(await fan_out(workers, lambda worker: request.forward(worker, END.encode(), {})))
            return await self._finish(request, named) or _SUCCESS

    async def update_version(self, request: AdminRequest) -> Reply:
        """Only workers that hold the fleet's weights get the label, since it is what says so."""
        fleet, asked = self._fleet, request.read(_Version)
        if asked.abort_all_requests:
            await self._aborts.abort_running(request, None)
        if (update := self._updates.get(None)) and update.has_changed_weights:
            update.name(asked.new_version)  # The workers get it when the update is whole.
            message = f"Weight version updated to {asked.new_version}"
            return Reply.of({"success": True, "message": message, "new_version": asked.new_version})
        workers = [worker for worker in members(fleet) if not fleet.standing(worker).is_fenced]
        if not workers:
            raise HttpError(409, "Every worker is fenced, so none may take a label: see /workers.")
        await asyncio.gather(*map(fleet.fetch_label, workers))
        if len({fleet.standing(worker).weights for worker in workers if worker.is_up}) > 1:
            raise HttpError(409, "The workers hold different weights, which one label would hide: see /workers.")
        outcomes = await fan_out(workers, request.forward)
        fleet.ledger.rename(
            [each.worker.process for each in outcomes if each.ok and each.worker.process], asked.new_version
        )
        return as_one(outcomes)

    async def _take_batch(self, request: AdminRequest, named: Worker | None, path: str) -> Reply:
        batch, collective = request.read(_Batch), path == DISTRIBUTED and not named
        async with self._one_at_a_time(named):
            update = self._updates.get(named)
            is_first = update is None
            self._missing_tensors.update(batch.names if collective else ())
            try:
                workers = [named] if named else members(self._fleet)
                if collective:
                    workers = await self._groups.living_members(batch.group_name, thorough=is_first)
                # An update from disk is whole in itself, so it mends one that broke off.
                if update is None or (path == DISK and update.has_changed_weights):
                    update = await self._start(request, named, explicit=False)
                await self._quiesce(request, update, batch.abort_all_requests)
                if collective and is_first:  # The wait may have been long.
                    await self._groups.living_members(batch.group_name, thorough=False)
                if collective and request.task.left:
                    raise HttpError(499, "The trainer left, so the workers would wait for its weights for ever.")
                return await self._send(request, update, workers, path, batch)
            finally:
                update = self._updates.get(named)
                if update is None or not (update.has_changed_weights or update.explicit):
                    await self._abandon(named, request)
                    if batch.flush_cache:  # This was the last batch of its round.
                        self._missing_tensors.clear()

    async def _send(
        self, request: AdminRequest, update: Update, workers: list[Worker], path: str, batch: _Batch
    ) -> Reply:
        if path in _BRACKETED:
            selector = {} if batch.selector is None else {"selector": batch.selector}
            if refusal := await update.open_brackets(request, workers, selector):
                return refusal
        # A worker whose scheduler is silent would keep the gate closed for all.
        silent = [each for each in await ping(workers, scheduler=True) if each.error] if path == DISK else []
        workers = [worker for worker in workers if worker not in {each.worker for each in silent}]
        missing = set() if path == DISK or update.named else self._missing_tensors - set(batch.names)
        ends = not update.explicit and (path == DISK or bool(batch.flush_cache))
        label = Label(batch.weight_version, batch.model_path if path == DISK else None)
        outcomes = await update.send(request, workers, path, batch.names, label, is_last=ends and not missing)
        taken = any(outcome.ok for outcome in outcomes)
        if taken and not update.named:
            self._missing_tensors = missing
        refusal = await self._finish(request, update.named) if ends and (taken or path == DISK) else None
        if failure := failure_of(outcomes + silent) or refusal:
            return failure
        if path != DISK:
            return outcomes[0].reply
        paused = sum(outcome.reply.fields().get("num_paused_requests") or 0 for outcome in outcomes)
        return Reply.of(outcomes[0].reply.fields() | {"num_paused_requests": paused})

    async def _quiesce(self, request: AdminRequest, update: Update, abort: bool) -> None:
        """A request that is half way would stall the update. Once one serving worker changes, the others are fenced."""
        if abort:
            await self._aborts.abort_running(request, update.named)
        if update.holds:
            await self._aborts.drain(None)
        if not update.has_changed_weights:
            await self._aborts.outwait_broken_transfers(request, update.named)

    async def _start(self, request: AdminRequest, named: Worker | None, explicit: bool) -> Update:
        """The gate stays closed while one update gives way to the next."""
        gate = self._fleet.gate
        if (earlier := self._updates.get(named)) and earlier.holds:
            gate.close(request.task, "a weight update has not finished")
        await self._abandon(named, request)
        update = self._updates[named] = Update(self._fleet, named, explicit)
        gate.open(request.task)
        return update

    async def _finish(self, request: AdminRequest, named: Worker | None) -> Reply | None:
        """Returns the refusal of an end call, if there is one."""
        complete = bool(named) or not self._missing_tensors
        self._missing_tensors = set()
        return failure_of(await self._updates.pop(named).finish(request.handler.authorization, complete))

    async def _abandon(self, named: Worker | None, request: AdminRequest | None) -> None:
        if update := self._updates.pop(named, None):
            await update.abandon(request.handler.authorization if request else b"")

    @asynccontextmanager
    async def _one_at_a_time(self, named: Worker | None) -> AsyncIterator[None]:
        """Take one call at a time. Between calls, a watchdog waits for the trainer."""
        busy = [*self._updates, *(scope for scope, lock in self._locks.items() if lock.locked())]
        if any((scope is None) != (named is None) for scope in busy):
            raise HttpError(409, "The fleet and a single worker cannot be updated at the same time.")
        async with self._locks[named]:
            if update := self._updates.get(named):
                update.stop_expecting()
            try:
                yield
            finally:
                if update := self._updates.get(named):
                    update.expect_next_call(lambda: self._give_up(named))

    def _give_up(self, named: Worker | None) -> None:
        async def abandon() -> None:
            async with self._one_at_a_time(named):
                await self._abandon(named, None)

        log.error("A weight update got no call for --hold-timeout-secs, and is given up")
        self._tasks.spawn(abandon())

    def close(self) -> None:
        for update in self._updates.values():
            update.stop_expecting()
