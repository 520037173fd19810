"""The router's one way to its store."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Literal

import msgspec

from ..args import RouterArgs
from ..dispatch.dispatchers import Dispatchers
from ..dispatch.gossip import encode
from ..fleet.fleet import Fleet
from ..fleet.gate import UNREAD
from ..fleet.registry import Registry
from ..fleet.worker import Worker
from ..formats.gossip import AbortAsked
from ..formats.records import Switching, Updating
from ..http.errors import HttpError
from ..policies.manual import Manual
from .file_store import FileStore
from .link import BATCH_SECS, Link, cancel_until_done
from .routing_keys import RoutingKeys
from .store import RefusedError, Store, StoreError

log = logging.getLogger("fastlb.state")

Change = Literal[
    "fleet",  # The call changes who the workers are, or their adapters. It is refused while the store is away.
    "processes",  # The same, and it may change the ledger.
    "exclusive",  # The same, and it needs to hold every request. So it is also refused beside another replica.
    "undo",  # It ends what an exclusive call began, and so is never refused.
]

_NOTICE_SECS = 0.25  # Other replicas get this long to stop using a worker.


class State:
    """Keeps the fleet's records and homes in the store that --state names, or does nothing if it names none.

    Once the state is read, no request waits for the store. An admin's change does: it is answered once it is stored.

    A replica announces an exclusive change and then counts the others, while a new replica joins the count and then
    looks for such an announcement. So either the change is refused, or the newcomer holds its requests until it ends.
    """

    def __init__(self, registry: Registry, dispatchers: Dispatchers) -> None:
        self._registry, self._dispatchers = registry, dispatchers
        self._replica = registry.replica
        self._link: Link | None = None
        self._task: asyncio.Task[None] | None = None
        self._claiming = asyncio.Lock()
        self._exclusive_calls: Counter[Fleet] = Counter()
        self._noted_revisions: Counter[Fleet] = Counter()
        self._has_gossip = asyncio.Event()

    async def open(self) -> None:
        """Load the state, before any worker is read. Raises ValueError."""
        registry, store = self._registry, None
        if not registry.args.state:
            return
        try:
            store = _store_for(registry.args, self._replica)
            self._link = Link(store, registry, self)
            await self._link.open()
        except RefusedError as error:
            raise ValueError(f"cannot use --state{f' {store.name}' if store else ''}: {error}") from None
        if self._link.up_since is None:  # The listed workers may be removed, cordoned or in the middle of an update.
            registry.hold(UNREAD, UNREAD)
            asyncio.get_running_loop().call_later(registry.args.replica_timeout_secs, registry.hold, UNREAD, None)
        registry.watch(self._founded)

    def _founded(self, fleet: Fleet) -> None:
        dispatcher = self._dispatchers.of[fleet.name]
        for role, chooser in dispatcher.matcher.choosers.items():
            if isinstance(chooser.policy, Manual):
                chooser.policy.share(RoutingKeys(self._registry, fleet.name, role))
        dispatcher.gossip.address(self._dispatchers.base.gossip.audience, self._has_gossip.set)

    def start(self) -> None:
        if self._link is not None:
            self._task = asyncio.create_task(self._link.run())
            self.replicas_counted()

    async def close(self) -> None:
        if self._task is not None:
            cancel_until_done(self._task)
            await asyncio.wait([self._task])
        if self._link is not None:
            await self._link.close()

    @property
    def gauges(self) -> dict[str, tuple[str, Callable[[], float]]]:
        if (link := self._link) is None:
            return {}
        return {
            "fastlb_state_store_up": ("1 while the store of --state is in use", lambda: link.up_since is not None),
            "fastlb_state_format": ("The format that this router writes", lambda: link.format),
            "fastlb_state_replicas": ("Live routers that share the store", lambda: len(link.others) + 1),
            "fastlb_state_unsaved_records": ("Changes that the store has yet to get", lambda: len(link.unsaved)),
        }

    # Admins' changes

    @asynccontextmanager
    async def keeping(self, fleet: Fleet, change: Change, is_forced: bool) -> AsyncIterator[None]:
        """Let a change run if it can be kept, and store it before it is answered. Raises HttpError."""
        if (link := self._link) is None:
            yield
            return
        try:
            if change == "exclusive":
                await self._claim(link, fleet, is_forced)
            elif change != "undo":
                await link.beat()
        except StoreError as error:
            raise HttpError(
                503, f"Nothing was changed, since the state in {link.store.name} is away: {error}."
            ) from None
        try:
            try:
                yield
            finally:
                self._exclusive_calls[fleet] -= change == "exclusive"
                if change != "fleet":
                    fleet.note_ledger()
                    self._release(fleet)
        except HttpError:
            with suppress(StoreError):
                await link.flush()
            raise
        try:
            await link.flush()
        except StoreError as error:
            until = f"it is neither kept nor shared until the state in {link.store.name} is back"
            raise HttpError(503, f"The change was made through this router, but {until}: {error}.") from None

    async def _claim(self, link: Link, fleet: Fleet, is_forced: bool) -> None:
        """Count one more exclusive call. A call that is part of an open update goes on, whatever has happened."""
        async with self._claiming:
            self._exclusive_calls[fleet] += 1
            if fleet.records.get(Updating, self._replica):
                return
            try:
                await self._check_alone(link, is_forced)  # The announcement would hold the others' requests.
                fleet.records.put(self._replica, Updating())
                await link.flush()
                await self._check_alone(link, is_forced)
            except BaseException:
                self._exclusive_calls[fleet] -= 1
                self._release(fleet)
                raise

    async def _check_alone(self, link: Link, is_forced: bool) -> None:
        await link.beat()
        if link.others:
            raise HttpError(
                409,
                f"Nothing was changed: {len(link.others) + 1} routers serve this fleet, and this one cannot hold the"
                " others' requests. Update weights, pause and release memory with one router running.",
            )
        if is_forced:
            await link.give_up_on(set(link.vanished))
        elif link.vanished:
            raise HttpError(
                409,
                "Nothing was changed: another router has vanished from the store without stopping, and may still serve"
                f" this fleet. It is waited for {max(link.vanished.values()) - monotonic():.0f} s more, by"
                " --replica-timeout-secs. If you know that it is dead, repeat this call with ?force=true.",
            )

    def _release(self, fleet: Fleet) -> None:
        records = fleet.records
        if records.get(Updating, self._replica) and not (self._exclusive_calls[fleet] or fleet.ledger.is_syncing):
            fleet.note_ledger()
            records.delete(self._replica, Updating)

    @asynccontextmanager
    async def switching(self, worker: Worker) -> AsyncIterator[None]:
        """Keep every replica's requests from a worker while it switches roles."""
        records = self._registry.records
        records.put(worker.url, Switching(self._replica))
        try:
            if self._link is not None and self._link.others:
                await asyncio.sleep(_NOTICE_SECS)
            yield
        finally:
            records.delete(worker.url, Switching)

    async def pass_on_abort(self, asked: AbortAsked) -> None:
        """Tell the other replicas, since any of them may have the request. Raises HttpError."""
        if (link := self._link) is None or not (link.others or link.vanished or not link.format):
            return
        made = "The abort was made at this router, but not at its replicas"
        try:
            link.check_up()
            await link.store.publish(encode(asked))
        except StoreError as error:
            raise HttpError(503, f"{made}, since the state in {link.store.name} is away: {error}.") from None
        if link.vanished and not asked.is_known and asked.rid is not None:
            raise HttpError(503, f"{made} that have vanished from the store, and may still serve.")

    @property
    def replicas(self) -> set[str]:
        """The other routers that live, or have vanished and may still serve."""
        return set() if self._link is None else self._link.others | self._link.vanished.keys()

    @property
    def is_up(self) -> bool | None:
        """None means that there is no store."""
        return None if self._link is None else self._link.up_since is not None

    @property
    def has_replicas(self) -> bool:
        return self._link is not None and bool(self._link.others)

    # What the link reports

    def replicas_counted(self) -> None:
        if (link := self._link) is None or self._task is None:
            return
        self._registry.see_replicas(link.others)
        if link.is_settled and self._registry.all.is_read:  # A store that is back empty has been filled again by now.
            self._registry.hold(UNREAD, None)
        audience = set() if link.up_since is None else link.others
        for fleet in self._registry.all.each:
            self._release(fleet)  # A trainer may have left its update open until the router gave it up.
            # Each replica sees for itself what the workers report, so that needs storing only for a later router.
            if link.is_settled and not link.others and self._noted_revisions[fleet] != fleet.revision:
                self._noted_revisions[fleet] = fleet.revision
                fleet.note_ledger()
            self._dispatchers.of[fleet.name].gossip.address(audience, self._has_gossip.set)

    def published(self, replica: str, gossip: bytes) -> None:
        if replica in self._dispatchers.base.gossip.audience:
            try:
                self._dispatchers.base.gossip.hear(replica, gossip)
            except msgspec.DecodeError as error:
                log.debug("The gossip of the replica %s cannot be read: %s", replica, error)

    async def broadcast(self) -> None:
        while self._link is not None:
            await self._has_gossip.wait()
            self._has_gossip.clear()
            for message in [each for its in self._dispatchers.of.values() for each in its.gossip.take()]:
                await self._link.store.publish(message)
            await asyncio.sleep(BATCH_SECS)


def _store_for(args: RouterArgs, replica: str) -> Store:
    """Raises RefusedError."""
    address, name = str(args.state), args.state_name.strip()
    if address.lower().startswith(("redis://", "rediss://")):
        if not re.fullmatch(r"[\w.-]+", name):
            raise RefusedError("--state-name takes only letters, digits, '_', '-' and '.'")
        try:
            from .redis_store import RedisStore
        except ModuleNotFoundError as error:
            raise RefusedError(
                f"it needs {error.name}: run `pip install '.[redis]'` in fastlb's source folder"
            ) from None
        return RedisStore(address, name, replica)
    if re.search(r"://|^rediss?:|^[^/]*:\d+(/\d*)?$", address, re.IGNORECASE):
        raise RefusedError("it takes a file's path, or a URL that starts with redis:// or rediss://")
    if name != RouterArgs.state_name:
        log.warning("--state-name has no effect, since a file holds the state of one fleet")
    return FileStore(address, replica, may_share=args.reuse_port)
