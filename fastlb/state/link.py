"""Keeping one router and its store in step."""

import asyncio
import logging
from contextlib import suppress
from itertools import islice
from time import monotonic
from typing import Protocol

from ..fleet.records import Key
from ..fleet.registry import Registry
from ..formats.gossip import format_of, has_models
from ..formats.records import Home
from . import codec
from .store import FORMAT, LIVE_SECS, Batch, RefusedError, Row, Store, StoreError

log = logging.getLogger("fastlb.state")

BEAT_SECS = 1.0
BATCH_SECS = 0.01  # Homes, and gossip, leave at most this often.
_RETRY_SECS = 0.25
_CHUNK = 2000  # One pass of the loop handles this many homes.


def cancel_until_done(task: asyncio.Task[None]) -> None:
    """The Redis client loses a cancellation that comes just as a write ends, since Python 3.11's `wait_for` does."""
    if task.cancel():
        task.get_loop().call_later(_RETRY_SECS, cancel_until_done, task)


class Owner(Protocol):
    def replicas_counted(self) -> None:
        """The link has counted the replicas, or has lost the store."""

    def published(self, replica: str, gossip: bytes) -> None: ...

    async def broadcast(self) -> None:
        """Publish this router's gossip until cancelled."""


class Link:
    """Saves what this router changes, merges what others save, and knows which of them live.

    Each connection starts by merging both ways, and the later entry wins. So it makes no difference whether the store
    was away, has lost everything or is back with an old copy. Only `flush` and `beat` wait for the store.

    The store is migrated in the same way, to the newest format that all replicas write: see `_reconcile`.
    """

    def __init__(self, store: Store, registry: Registry, owner: Owner) -> None:
        self.store = store
        self.format = 0  # This router writes this format. It is 0 until the store has been read.
        self._by_model = registry.args.enable_igw
        self._model = None if self._by_model else ""  # Its rows name this model, unless each has its own.
        self.others: set[str] = set()  # These replicas live, or did when the store was last heard.
        # These are dead, or serve on without the store. Each is waited for until this time.
        self.vanished: dict[str, float] = {}
        self.up_since: float | None = None
        self._patience = registry.args.replica_timeout_secs
        self.unsaved: set[Key] = set()
        self._registry, self._records, self._homes, self._owner = registry, registry.records, registry.homes, owner
        self._unsaved_homes: dict[int, Home] = {}
        # The store may have lost these replicas while it was away. Each was last heard at this time.
        self._expected: dict[str, float] = {}
        self._problem, self._has_loaded = "", False
        self._has_met_models = False  # A replica serves several, while this router has one.
        self._saving, self._beating = asyncio.Lock(), asyncio.Lock()
        self._has_unsaved, self._should_beat = asyncio.Event(), asyncio.Event()
        self._records.watch(self._written)
        self._homes.watch(self._settled)

    async def open(self) -> None:
        """Raises RefusedError. A store that is only away is left to `run`."""
        try:
            await self._connect()
        except RefusedError:
            raise
        except StoreError as error:
            await self._lose(error)

    async def run(self) -> None:
        while True:
            try:
                if self.up_since is None:
                    await asyncio.sleep(_RETRY_SECS)
                    await self._connect()
                await self._serve()
            except Exception as error:  # Whatever went wrong, a new connection makes up for it.
                await self._lose(error)

    async def close(self) -> None:
        with suppress(StoreError):
            while self.unsaved or self._unsaved_homes:
                await self._save(_CHUNK)
        await self.store.close()

    async def _connect(self) -> None:
        marked = await self.store.connect(self)
        self.format = self.format or marked
        await self._count_replicas()  # A replica that starts an update from now on sees this one.
        rows, stored_homes = await self.store.load_rows(), await self.store.load_homes()
        if self._by_model or not self._has_loaded:
            self._check_models(codec.models_in(rows))
        self._has_loaded = True
        homes_since: dict[int, float] = {}
        for at in range(0, len(stored_homes), _CHUNK):
            homes = codec.homes_in(stored_homes[at : at + _CHUNK])
            homes_since.update((home.key, home.since) for home in homes)
            self._homes.merge(homes)
            await asyncio.sleep(0)
        await self._reconcile(rows, marked)
        self.up_since, ours = monotonic(), list(self._homes.by_key.values())
        for at in range(0, len(ours), _CHUNK):
            for home in ours[at : at + _CHUNK]:
                if home.since > homes_since.get(home.key, 0):
                    self._settled(home)
            await asyncio.sleep(0)
        log.info("The state in %s is %s", self.store.name, "back" if self._problem else "loaded")
        self._problem = ""
        self._owner.replicas_counted()

    def _check_models(self, models: set[str]) -> None:
        """A record that went to the wrong model would pause it, fence its workers or load an adapter on them."""
        if not self._by_model and len(models - {""}) > 1:
            raise RefusedError(f"it has the records of several models, which needs --enable-igw: {sorted(models)}")
        if self._by_model and ("" in models or any(format_of(name) == 1 for name in self.others)):
            raise RefusedError(
                "--enable-igw needs format 2, whose records name their model: first stop all routers of format 1, and"
                " run one without the flag until fastlb_state_format is 2"
            )

    async def _reconcile(self, rows: list[Row], marked: int) -> None:
        """Merge the store's rows, and then leave it exactly this router's, in one step that also marks their format.

        That erases the deletions that are too old to remember, and each row whose key is now spelled otherwise.
        """
        rows = self._own(rows)
        self._merge(rows, just_now=False)
        if self._model == "":
            self._model = next(filter(None, map(codec.model_in, rows)), "")
        spelling, stamps = self._wanted_spelling(), {row.key: row.stamp for row in rows}
        ours = {row.key: row for row in (codec.row_of(*each, *spelling) for each in self._records.entries())}
        changes = [row._replace(value=b"") for row in rows if row.key not in ours]
        changes += [row for row in ours.values() if row.stamp > stamps.get(row.key, 0)]
        if changes or spelling[0] != marked:
            await self.store.save(Batch(changes, []), spelling[0])
        if spelling[0] != self.format:
            log.info("The state in %s now has format %d", self.store.name, spelling[0])
        self.format, self._model = spelling

    def _wanted_spelling(self) -> tuple[int, str | None]:
        """The format and the model to write. A format rises only once every replica has had time to show itself."""
        if self._by_model:
            return FORMAT, None
        formats = [format_of(name) for name in (self._registry.replica, *self.others, *self.vanished)]
        return min(*formats, FORMAT if self.is_settled else self.format), self._registry.fleet.model or self._model

    async def _serve(self) -> None:
        jobs = self.store.listen(), self._keep_beating(), self._keep_saving(), self._owner.broadcast()
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                cancel_until_done(task)
            await asyncio.wait(tasks)

    async def _lose(self, error: Exception) -> None:
        problem = str(error) or type(error).__name__
        if not self._problem or (isinstance(error, RefusedError) and problem != self._problem):
            message = "The state in %s is away, so the router serves from what it knows: %s"
            log.warning(message, self.store.name, problem, exc_info=not isinstance(error, StoreError))
        if self.up_since is not None:
            self._expected = {name: until - self._patience for name, until in self.vanished.items()}
            self._expected |= dict.fromkeys(self.others, monotonic())
        self.up_since, self._problem = None, problem
        self._unsaved_homes.clear()
        self._owner.replicas_counted()
        await self.store.disconnect()

    def check_up(self) -> None:
        if self.up_since is None:
            raise StoreError(self._problem)

    # Who lives

    @property
    def is_settled(self) -> bool:
        """Whether every replica has had time to find the store."""
        return self.up_since is not None and monotonic() - self.up_since > LIVE_SECS

    async def beat(self) -> None:
        """Bring `others` up to date. Raises StoreError."""
        self.check_up()
        await self._count_replicas()
        self._owner.replicas_counted()

    async def _count_replicas(self) -> None:
        async with self._beating:
            silences = await self.store.beat()
        now = monotonic()
        self._expected = {name: heard for name, heard in self._expected.items() if name not in silences}
        others = {name for name, secs in silences.items() if secs <= LIVE_SECS}
        if not self.is_settled:
            others |= self.others & self._expected.keys()
        heard_at = self._expected | {name: now - secs for name, secs in silences.items()}
        self.vanished = {name: heard + self._patience for name, heard in heard_at.items() if name not in others}
        if others != self.others:
            log.info("Other routers that share the state: %d", len(others))
        self.others = others
        self._has_met_models |= not self._by_model and any(map(has_models, others))
        await self.give_up_on({name for name, until in self.vanished.items() if until <= now})

    async def give_up_on(self, replicas: set[str]) -> None:
        """Take these vanished replicas for dead. Raises StoreError."""
        for name in replicas:
            del self.vanished[name]
            self._expected.pop(name, None)
        if replicas:
            await self.store.forget(replicas)

    async def _keep_beating(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(BEAT_SECS):
                    await self._should_beat.wait()
            self._should_beat.clear()
            await self.beat()
            if self._wanted_spelling() != (self.format, self._model):
                async with self._saving:
                    await self._reconcile(await self.store.load_rows(), 0)

    def replicas_changed(self) -> None:
        self._should_beat.set()

    # From this router to the store

    def _written(self, key: Key) -> None:
        self.unsaved.add(key)
        self._has_unsaved.set()

    def _settled(self, home: Home) -> None:
        if self.up_since is not None:  # Otherwise the next connection finds what the store lacks.
            self._unsaved_homes[home.key] = home
            self._has_unsaved.set()

    async def flush(self) -> None:
        """Wait until the store has every record. Raises StoreError."""
        if self.unsaved:
            await self._save(0)

    async def _keep_saving(self) -> None:
        while True:
            await self._has_unsaved.wait()
            await self._save(_CHUNK)
            if not (self.unsaved or self._unsaved_homes):
                self._has_unsaved.clear()
            await asyncio.sleep(BATCH_SECS)

    async def _save(self, most_homes: int) -> None:
        async with self._saving:
            self.check_up()
            entries = {key: self._records.entry(key) for key in self.unsaved}
            homes = list(islice(self._unsaved_homes.values(), most_homes))
            rows = [
                codec.row_of(key, entry, self.format, self._model)
                for key, entry in entries.items()
                if entry is not None
            ]
            if rows or homes:
                await self.store.save(Batch(rows, [codec.encode(home) for home in homes]), self.format)
            # A save that a shutdown cancels leaves all of it for `close`.
            for home in homes:
                if self._unsaved_homes.get(home.key) is home:
                    del self._unsaved_homes[home.key]
            self.unsaved -= {key for key, entry in entries.items() if self._records.entry(key) is entry}

    # From the store to this router

    def saved(self, batch: Batch) -> None:
        self._homes.merge(codec.homes_in(batch.homes))
        if batch.rows:
            self._merge([row for row in self._own(batch.rows) if row.value], just_now=True)

    def published(self, replica: str, gossip: bytes) -> None:
        self._owner.published(replica, gossip)

    def _own(self, rows: list[Row]) -> list[Row]:
        """Beside a replica with --enable-igw, a router without it must neither take nor erase other models' rows."""
        own = ("", self._model, self._registry.fleet.model)
        return [row for row in rows if codec.model_in(row) in own] if self._has_met_models else rows

    def _merge(self, rows: list[Row], just_now: bool) -> None:
        """All rows are read before any is taken, so a damaged store changes nothing."""
        later = []
        for row in sorted(rows, key=lambda row: row.stamp):
            key = codec.key_in(row, self._by_model)
            if (known := self._records.entry(key)) is None or row.stamp > known.stamp:
                later.append((key, codec.entry_in(row)))
        self._records.merge(later, just_now)
