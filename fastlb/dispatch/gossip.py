"""What replicas of the router tell each other about their requests."""

from collections.abc import Callable
from functools import partial
from time import monotonic

import msgspec

from ..fleet.registry import Fleet
from ..fleet.worker import Worker
from ..policies.cache_aware.gossip import Aborts, CacheLost, Ended, Finished, Item, Sent
from ..policies.cache_aware.job import ENDED, Job
from ..policies.cache_aware.placer import Placer
from ..roles import Role

_Batch = tuple[int, list[tuple[Role, Item]]]  # The number shows whether a batch was lost.
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Batch).decode


class Gossip:
    """Collects this router's jobs in batches, and enters other routers' jobs in its books. Someone else carries them.

    Batches may be lost. The end of a job may be among them, so after a gap none of that replica's jobs counts as load.
    """

    def __init__(self, fleet: Fleet, placers: dict[Role, Placer], changed: Callable[[], None]) -> None:
        self._fleet, self._placers, self._changed = fleet, placers, changed
        self.audience: set[str] = set()  # This router exchanges gossip with these replicas.
        self._hear_aborts: Callable[[str, int | None, float], None] | None = None
        self._wake: Callable[[], None] | None = None
        self._items: list[tuple[Role, Item]] = []
        self._batches = 0
        self._heard: dict[str, int] = {}  # Each replica's last batch had this number.
        self._jobs: dict[str, dict[tuple[Role, int], Job]] = {}

    def address(self, audience: set[str], wake: Callable[[], None]) -> None:
        """Collect gossip for as long as there is an audience. `wake` is called for the first item of each batch."""
        earlier, self.audience = self.audience, audience
        for replica in earlier - audience:
            self.forget(replica)
        if audience and not earlier:
            self._start(wake)
        elif earlier and not audience:
            self._stop()

    def _start(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        for role, placer in self._placers.items():
            placer.share(partial(self._tell, role))

    def _stop(self) -> None:
        self._wake, self._items = None, []
        self._batches += 1
        for placer in self._placers.values():
            placer.share(None)

    def cache_flushed(self, worker: Worker) -> None:
        if self._wake is not None:
            self._tell(worker.role, CacheLost(worker.url))

    def on_aborts(self, hear: Callable[[str, int | None, float], None]) -> None:
        self._hear_aborts = hear

    def tell_aborts(self, requests: int | None) -> None:
        if self._wake is not None:
            self._tell("prefill", Aborts(requests))

    def _tell(self, role: Role, item: Item) -> None:
        self._items.append((role, item))
        if len(self._items) == 1 and self._wake is not None:
            self._wake()

    def take(self) -> bytes:
        if not self._items:
            return b""
        items, self._items = self._items, []
        self._batches += 1
        return _encode((self._batches, items))

    def hear(self, replica: str, gossip: bytes) -> None:
        number, items = _decode(gossip)
        if self._heard.get(replica) != number - 1:
            self.forget(replica)
        self._heard[replica] = number
        jobs = self._jobs.setdefault(replica, {})
        for role, item in items:
            if isinstance(item, Aborts):
                if self._hear_aborts is not None:
                    self._hear_aborts(replica, item.requests, monotonic())
            elif (placer := self._placers.get(role)) is not None:
                self._enter(placer, role, item, jobs)
        self._changed()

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
        for (role, _), job in self._jobs.pop(replica, {}).items():
            if job.state != ENDED:
                self._placers[role].end(job, False, 0, 0)
            self._placers[role].finish(job)
        self._changed()
