"""The process groups over which a trainer sends weights. A collective call that lacks one member hangs for all."""

import asyncio
from contextlib import suppress
from itertools import accumulate

import msgspec

from ..fleet.monitor import UnfitError
from ..fleet.registry import Fleet
from ..fleet.worker import Worker
from ..http.errors import HttpError
from ..http.fetch import Reply
from .ask import Ask
from .fanout import as_one, fan_out, fan_out_collective, members, ping

DEFAULT_GROUP = "weight_update_group"


class _Name(msgspec.Struct, kw_only=True):
    group_name: str = DEFAULT_GROUP


class _Init(_Name, kw_only=True):
    rank_offset: int
    world_size: int


class Groups:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._members: dict[str, dict[Worker, int]] = {}  # by name; with the life in which each joined

    async def init(self, ask: Ask) -> Reply:
        init, document = ask.read(_Init), ask.read(dict[str, msgspec.Raw])
        members(self._fleet)
        workers = list(self._fleet.workers.values())
        await self._check_alive(workers, thorough=True)
        if replicated := [worker.url for worker in workers if worker.card.replicated]:
            raise HttpError(400, f"SGLang cannot update data-parallel replicas over a group: {', '.join(replicated)}.")
        *offsets, size = accumulate((worker.card.gpus for worker in workers), initial=init.rank_offset)
        if size != init.world_size:
            raise HttpError(
                400,
                f"world_size must be {size}, not {init.world_size}: rank_offset {init.rank_offset}"
                f" plus the {size - init.rank_offset} GPUs of all {len(workers)} workers.",
            )
        ranks = dict(zip(workers, offsets, strict=True))
        outcomes = await fan_out_collective(
            workers, lambda each: ask.forward(each, document=document | {"rank_offset": ranks[each]})
        )
        if all(outcome.ok for outcome in outcomes):
            self._members[init.group_name] = {worker: worker.life for worker in workers}
        return as_one(outcomes)

    async def destroy(self, ask: Ask) -> Reply:
        group = self._members.pop(ask.read(_Name).group_name, None)
        if group is None:
            return as_one(await fan_out(members(self._fleet), ask.forward))
        # A member that died or restarted has left the group already.
        outcomes = await fan_out([worker for worker, life in group.items() if worker.life == life], ask.forward)
        reached = [outcome for outcome in outcomes if not outcome.unsent]
        return as_one(reached) if reached else Reply.of({"success": True, "message": "No member is left."})

    async def living_members(self, name: str, thorough: bool) -> list[Worker]:
        """Raises HttpError unless all members can take an update."""
        if (group := self._members.get(name)) is None:
            raise HttpError(400, f"There is no group {name!r}: call /init_weights_update_group through this router.")
        await self._check_alive(list(group), thorough)
        if gone := [each.url for each, life in group.items() if each.life != life or each not in self._fleet.known]:
            raise HttpError(503, f"{', '.join(gone)} restarted or left: destroy the group, and create it again.")
        return list(group)

    async def _check_alive(self, workers: list[Worker], thorough: bool) -> None:
        async def look(worker: Worker) -> None:
            with suppress(UnfitError):
                await self._fleet.look_at(worker)

        await asyncio.gather(*(look(worker) for worker in workers if thorough or worker.absent or worker.doubted))
        pings = await ping(workers)
        if dead := [f"{each.worker.url} ({why})" for each in pings if (why := each.worker.absent or each.error)]:
            raise HttpError(503, f"Nothing was sent, since the others would wait for ever for {', '.join(dead)}.")
