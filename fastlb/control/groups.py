"""The process groups over which a trainer sends weights. A collective call that lacks one member hangs for all."""

import asyncio
from itertools import accumulate

import msgspec

from ..fleet.fleet import Fleet
from ..fleet.ledger import is_made_up
from ..fleet.reasons import Reason
from ..fleet.registry import Registry
from ..fleet.worker import Worker
from ..formats.records import Group, Serial
from ..http.errors import HttpError
from ..http.fetch import Reply
from .fanout import as_one, fan_out, fan_out_collective, members, ping
from .request import AdminRequest

DEFAULT_GROUP = "weight_update_group"


class _Name(msgspec.Struct, kw_only=True):
    group_name: str = DEFAULT_GROUP


class _Init(_Name, kw_only=True):
    rank_offset: int
    world_size: int


class WeightGroups:
    """Remembers the members of each group, and refuses a collective call before it can hang for one that is gone."""

    def __init__(self, registry: Registry, fleet: Fleet) -> None:
        self._registry, self._fleet = registry, fleet

    async def init(self, request: AdminRequest) -> Reply:
        init, document = request.read(_Init), request.read(dict[str, msgspec.Raw])
        members(self._fleet)
        # A pod that is still starting is no part of the fleet that a trainer counts.
        workers = [
            each for each in self._fleet.workers.values() if each.is_up or Reason.POD_UNREADY not in each.reasons
        ]
        await self._check_alive(workers, thorough=True)
        if unable := ", ".join(worker.url for worker in workers if not worker.info.joins_groups):
            raise HttpError(
                400, f"SGLang cannot update data-parallel replicas or pipeline stages over a group: {unable}."
            )
        *offsets, size = accumulate((worker.info.gpus for worker in workers), initial=init.rank_offset)
        if size != init.world_size:
            raise HttpError(
                400,
                f"world_size must be {size}, not {init.world_size}: rank_offset {init.rank_offset}"
                f" plus the {size - init.rank_offset} GPUs of all {len(workers)} workers.",
            )
        ranks = dict(zip(workers, offsets, strict=True))
        outcomes = await fan_out_collective(
            workers, lambda each: request.forward(each, document=document | {"rank_offset": ranks[each]})
        )
        if all(outcome.ok for outcome in outcomes):
            serials = {worker.url: worker.process.serial for worker in workers if worker.process}
            self._fleet.records.put(init.group_name, Group(serials))
        return as_one(outcomes)

    async def destroy_group(self, request: AdminRequest) -> Reply:
        fleet, name = self._fleet, request.read(_Name).group_name
        if (group := fleet.records.get(Group, name)) is None:
            return as_one(await fan_out(members(fleet), request.forward))
        fleet.records.delete(name, Group)
        workers = [fleet.workers.get(url) or self._registry.create(url, "regular") for url in group.members]
        outcomes = await fan_out([each for each in workers if _may_run(each, group.members[each.url])], request.forward)
        reached = [outcome for outcome in outcomes if not outcome.unsent]
        return as_one(reached) if reached else Reply.of({"success": True, "message": "No member is left."})

    async def living_members(self, name: str, thorough: bool) -> list[Worker]:
        """Raises HttpError unless all members can take an update."""
        if (group := self._fleet.records.get(Group, name)) is None:
            raise HttpError(400, f"There is no group {name!r}: call /init_weights_update_group through this router.")
        workers = [self._fleet.workers[url] for url in group.members if url in self._fleet.workers]
        await self._check_alive(workers, thorough)
        serials = {each.url: each.process.serial for each in self._fleet.known if each.process}
        if gone := [url for url, serial in group.members.items() if serials.get(url) != serial]:
            raise HttpError(503, f"{', '.join(gone)} restarted or left: destroy the group, and create it again.")
        return workers

    async def _check_alive(self, workers: list[Worker], thorough: bool) -> None:
        in_doubt = [each for each in workers if thorough or not each.is_up or Reason.RECHECKING in each.reasons]
        await asyncio.gather(*map(self._fleet.look_at, in_doubt))
        pings = await ping(workers)
        whys = {
            each.worker: each.error if each.worker.is_up else self._fleet.standing(each.worker).why for each in pings
        }
        if dead := [f"{worker.url} ({why})" for worker, why in whys.items() if why]:
            raise HttpError(503, f"Nothing was sent, since the others would wait for ever for {', '.join(dead)}.")


def _may_run(worker: Worker, serial: Serial) -> bool:
    """A member that has restarted has left the group already. One that was removed has not."""
    return worker.process is None or worker.process.serial == serial or is_made_up(serial)
