"""What replicas of the router tell each other about their requests."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from ..fleet.fleet import Fleet
from ..fleet.worker import Worker
from ..formats.gossip import (
    Batch,
    CacheLost,
    Ended,
    Finished,
    FirstInLine,
    Item,
    Notice,
    OfModel,
    Sent,
    TurnBegan,
    TurnEnded,
    format_of,
)
from ..policies.cache_aware.job import ENDED, Job
from ..policies.cache_aware.placer import Placer
from ..roles import Role
from .caches import Conversation
from .matcher import Matcher

encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Batch | Notice).decode


class Gossip:
    """Collects this router's jobs in batches, and enters other routers' jobs in its books. Someone else carries them.

    Batches may be lost. The end of a job may be among them, so after a gap none of that replica's jobs counts as load.
    """

    def __init__(self, fleet: Fleet, matcher: Matcher) -> None:
        self._fleet, self._memories, self._scheduler = fleet, matcher.memories, matcher.scheduler
        choosers = matcher.choosers
        self._placers = {role: each.placer for role, each in choosers.items() if each.placer is not None}
        self.audience: set[str] = set()  # This router exchanges gossip with these replicas.
        self._listeners: dict[type, Callable[[str, Any], None]] = {}
        self._notices: list[Notice] = []
        self._wake: Callable[[], None] | None = None
        self._items: list[tuple[Role, Item]] = []
        self._batches = 0
        self._heard: dict[str, int] = {}  # Each replica's last batch had this number.
        self._turns: dict[str, dict[tuple[Role, int], Conversation]] = {}
        self._jobs: dict[str, dict[tuple[Role, int], Job]] = {}

    def address(self, audience: set[str], wake: Callable[[], None]) -> None:
        """Collect gossip for as long as there is an audience. `wake` is called for the first item of each batch."""
        earlier, self.audience = self.audience, audience
        for replica in earlier - audience:
            self.forget(replica)
        is_understood = bool(audience) and all(format_of(replica) > 1 for replica in audience)
        for role, memory in self._memories.items():
            memory.share(partial(self._tell, role) if is_understood else None)
        self._scheduler.share(partial(self._tell, "prefill") if is_understood else None)
        if audience and not earlier:
            self._start(wake)
        elif earlier and not audience:
            self._stop()

    def _start(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        for role, placer in self._placers.items():
            placer.share(partial(self._tell, role))

    def _stop(self) -> None:
        self._wake, self._items, self._notices = None, [], []
        self._batches += 1
        for placer in self._placers.values():
            placer.share(None)

    def cache_flushed(self, worker: Worker) -> None:
        if self._wake is not None:
            self._tell(worker.role, CacheLost(worker.url))

    def listen(self, kind: type, listener: Callable[[str, Any], None]) -> None:
        """`listener` hears each notice of this kind, with the replica that gave it."""
        self._listeners[kind] = listener

    def give_notice(self, notice: Notice) -> None:
        if self._wake is not None:
            self._notices.append(notice)
            self._wake()

    def _tell(self, role: Role, item: Item) -> None:
        self._items.append((role, item))
        if len(self._items) == 1 and self._wake is not None:
            self._wake()

    def take(self) -> list[bytes]:
        """The messages that are due. A notice of aborts goes before the ends of their jobs, which open workers."""
        items, notices, self._items, self._notices = self._items, self._notices, [], []
        self._batches += bool(items)
        messages = [encode(notice) for notice in notices] + ([encode((self._batches, items))] if items else [])
        return [encode(OfModel(self._fleet.name, each)) for each in messages] if self._fleet.name else messages

    def hear(self, replica: str, data: bytes) -> None:
        """Raises msgspec.DecodeError."""
        message = _decode(data)
        if not isinstance(message, tuple):
            self._listeners[type(message)](replica, message)
            return
        number, items = message
        if self._heard.get(replica) != number - 1:
            self.forget(replica)
        self._heard[replica] = number
        jobs = self._jobs.setdefault(replica, {})
        for role, item in items:
            if isinstance(item, FirstInLine):
                self._scheduler.hear(replica, item.key)
            elif isinstance(item, (TurnBegan, TurnEnded)):
                self._enter_turn(role, item, self._turns.setdefault(replica, {}))
            elif (placer := self._placers.get(role)) is not None:
                self._enter(placer, role, item, jobs)

    def _enter_turn(self, role: Role, item: TurnBegan | TurnEnded, turns: dict[tuple[Role, int], Conversation]) -> None:
        memory = self._memories[role]
        if (earlier := turns.pop((role, item.id), None)) is not None:
            memory.end_adopted(earlier, item if isinstance(item, TurnEnded) else None)
        if isinstance(item, TurnEnded) or (worker := self._fleet.workers.get(item.url)) is None:
            return
        if (conversation := memory.adopt(item, worker.endpoint_at(item.rank))) is not None:
            turns[role, item.id] = conversation

    def _enter(
        self, placer: Placer, role: Role, item: Sent | Ended | Finished | CacheLost, jobs: dict[tuple[Role, int], Job]
    ) -> None:
        if isinstance(item, Ended):
            if (job := jobs.get((role, item.number))) is not None:
                placer.end(job, item.answered, item.tokens, item.cached_tokens)
                if not job.running:
                    del jobs[role, item.number]
        elif isinstance(item, Finished):
            if (job := jobs.pop((role, item.number), None)) is not None:
                placer.finish(job)
        elif (worker := self._fleet.workers.get(item.url)) is not None and worker.role == role:
            for endpoint in worker.endpoints:
                if not isinstance(item, Sent):
                    placer.forget(endpoint.target)
                elif endpoint.rank == item.rank:
                    jobs[role, item.number] = placer.adopt(item, endpoint.target)

    def forget(self, replica: str) -> None:
        """This replica's jobs no longer count as load. What they have cached is still known."""
        self._heard.pop(replica, None)
        self._scheduler.hear(replica, None)
        for (role, _), conversation in self._turns.pop(replica, {}).items():
            self._memories[role].end_adopted(conversation, None)
        for (role, _), job in self._jobs.pop(replica, {}).items():
            if job.stage != ENDED:
                self._placers[role].end(job, False, 0, 0)
            self._placers[role].finish(job)
