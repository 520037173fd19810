"""What admins have decided, and what the workers could not tell a new router. This module does no I/O.

The records are a stored format, with their class and field names: see docs/state.md before you change one.
"""

from collections.abc import Callable, Iterator
from time import time_ns
from typing import NamedTuple, TypeVar, cast

import msgspec

from ..roles import Role
from .ledger import SavedLedger, Serial

_MAX_DELETED = 4096


class Record(msgspec.Struct, frozen=True):
    """A record is found by its class and a name, which is a worker's URL unless its class says otherwise."""


class Added(Record, frozen=True):
    role: Role
    bootstrap_host: str | None
    bootstrap_port: int | None
    api_key: str | None


class Removed(Record, frozen=True):
    """The worker stays out, although the command line or pod discovery lists it."""


class Cordoned(Record, frozen=True):
    pass


class Switching(Record, frozen=True):
    """The worker is switching roles, for as long as this replica lives."""

    replica: str


class Condition(Record, frozen=True):
    """What calls through the router have done to one process."""

    serial: Serial
    role: Role
    bootstrap_port: int | None
    suspended: frozenset[str]
    refused_call: str | None
    role_unknown: str | None


class Adapter(Record, frozen=True):
    """The last load or unload of the LoRA adapter of this name."""

    body: bytes | None  # None stands for an unload.
    authorization: bytes  # This is the caller's key, where only callers have the workers' key.


class StaleAdapters(Record, frozen=True):
    """The worker may hold older adapters under the names of the present ones."""


class Group(Record, frozen=True):
    """The weight-update group of this name."""

    members: dict[str, Serial]


class Updating(Record, frozen=True):
    """The replica of this name is updating weights, pausing or releasing memory, for as long as it lives."""


class Pause(Record, frozen=True):
    """The fleet is paused, or has released memory. This record and the next two have the empty name."""

    parts: frozenset[str]
    serials: frozenset[Serial]  # These processes released the memory or, if none is released, ran at the pause.


class Weights(Record, frozen=True):
    ledger: SavedLedger


class Tensors(Record, frozen=True):
    """This part of the ledger is large, and seldom changes."""

    names: frozenset[str]


R = TypeVar("R", bound=Record)
Key = tuple[type[Record], str]


class Entry(NamedTuple):
    stamp: int  # The record was written at this time, in microseconds.
    record: Record | None  # None stands for a record that was deleted.


class Records:
    """The latest entry of each key. Of two entries every replica keeps the later one, in whatever order they come.

    A deletion is an entry too, so that an older copy cannot bring its record back. The last _MAX_DELETED are kept.
    """

    def __init__(self) -> None:
        self._entries: dict[type[Record], dict[str, Entry]] = {kind: {} for kind in Record.__subclasses__()}
        self._deleted: dict[Key, None] = {}  # The oldest comes first.
        self._written: Callable[[Key], None] | None = None

    def watch(self, written: Callable[[Key], None]) -> None:
        """`written` hears of each change that this router makes."""
        self._written = written

    def entry(self, key: Key) -> Entry | None:
        return self._entries[key[0]].get(key[1])

    def entries(self) -> Iterator[tuple[Key, Entry]]:
        return (((kind, name), entry) for kind, named in self._entries.items() for name, entry in named.items())

    def get(self, kind: type[R], name: str = "") -> R | None:
        entry = self.entry((kind, name))
        return cast(R | None, entry and entry.record)

    def all(self, kind: type[R]) -> dict[str, R]:
        return {name: cast(R, entry.record) for name, entry in self._entries[kind].items() if entry.record is not None}

    def deleted(self, kind: type[Record]) -> list[str]:
        return [name for name, entry in self._entries[kind].items() if entry.record is None]

    def put(self, name: str, record: Record) -> None:
        if self.get(type(record), name) != record:
            self.write((type(record), name), record)

    def delete(self, name: str, *kinds: type[Record]) -> None:
        for kind in kinds:
            if self.get(kind, name) is not None:
                self.write((kind, name), None)

    def write(self, key: Key, record: Record | None) -> None:
        """Make a new entry, even if it says what the last one did."""
        earlier = self.entry(key) or Entry(0, None)  # It may come from a machine whose clock is ahead.
        self.merge(key, Entry(max(time_ns() // 1000, earlier.stamp + 1), record))
        if self._written is not None:
            self._written(key)

    def merge(self, key: Key, entry: Entry) -> bool:
        """Returns whether the key's record has changed."""
        earlier = self.entry(key) or Entry(0, None)
        if entry.stamp <= earlier.stamp:
            return False
        self._entries[key[0]][key[1]] = entry
        self._deleted.pop(key, None)
        if entry.record is None:
            self._deleted[key] = None
            if len(self._deleted) > _MAX_DELETED:
                kind, name = oldest = next(iter(self._deleted))
                del self._deleted[oldest], self._entries[kind][name]
        return entry.record != earlier.record
