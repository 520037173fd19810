"""The records that this router knows. This module does no I/O."""

from collections.abc import Callable, Iterator
from time import time_ns
from typing import NamedTuple, TypeVar, cast

from ..formats.records import OF_A_MODEL, Record

_MAX_DELETED = 4096
_AFTER_MODEL = "\0"  # No model's name holds this.

R = TypeVar("R", bound=Record)
Key = tuple[type[Record], str]


def name_in(model: str, name: str) -> str:
    """Where a router has several models, the key of a model's record has that model before the record's name."""
    return f"{model}{_AFTER_MODEL}{name}"


def split_name(name: str) -> tuple[str, str]:
    model, _, own = name.partition(_AFTER_MODEL)
    return model, own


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
        self._apply: Callable[[list[Key], bool], None] = lambda keys, just_now: None

    def apply_with(self, apply: Callable[[list[Key], bool], None]) -> None:
        """`apply` hears of the records that there are, oldest first, and then of each change, whoever makes it."""
        self._apply = apply
        apply([key for key, entry in sorted(self.entries(), key=lambda each: each[1].stamp) if entry.record], False)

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

    def is_later(self, key: Key, other: Key) -> bool:
        return self._entries[key[0]][key[1]].stamp > self._entries[other[0]][other[1]].stamp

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
        self._keep(key, Entry(max(time_ns() // 1000, earlier.stamp + 1), record))
        if self._written is not None:
            self._written(key)
        self._apply([key], True)

    def merge(self, entries: list[tuple[Key, Entry]], just_now: bool) -> None:
        """Take other routers' entries, which they wrote `just_now`, or while this one was not listening."""
        if changed := [key for key, entry in entries if self._keep(key, entry)]:
            self._apply(changed, just_now)

    def _keep(self, key: Key, entry: Entry) -> bool:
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


class ModelRecords:
    """The records as one model sees them: those about workers, and its own. None stands for a router's only model."""

    def __init__(self, records: Records, model: str | None) -> None:
        self._records, self._prefix = records, "" if model is None else name_in(model, "")

    def _name(self, kind: type[Record], name: str) -> str:
        return self._prefix + name if kind in OF_A_MODEL else name

    def get(self, kind: type[R], name: str = "") -> R | None:
        return self._records.get(kind, self._name(kind, name))

    def all(self, kind: type[R]) -> dict[str, R]:
        prefix = self._name(kind, "")
        return {name[len(prefix) :]: each for name, each in self._records.all(kind).items() if name.startswith(prefix)}

    def put(self, name: str, record: Record) -> None:
        self._records.put(self._name(type(record), name), record)

    def delete(self, name: str, kind: type[Record]) -> None:
        self._records.delete(self._name(kind, name), kind)

    def write(self, key: Key, record: Record | None) -> None:
        self._records.write((key[0], self._name(*key)), record)
