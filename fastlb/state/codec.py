"""Records and homes as a store keeps them, which is in JSON."""

import msgspec

from ..fleet.homes import Home
from ..fleet.records import Entry, Key, Record
from .store import RefusedError, Row

_KINDS = {kind.__name__: kind for kind in Record.__subclasses__()}
_HOME = msgspec.json.Decoder(Home)

encode = msgspec.json.encode


def row_of(key: Key, entry: Entry) -> Row:
    return Row(f"{key[0].__name__} {key[1]}", entry.stamp, encode(entry.record))


def key_in(row: Row) -> Key:
    kind, _, name = row.key.partition(" ")
    if kind not in _KINDS:
        raise RefusedError(f"it is damaged: it has a record of the unknown kind {kind!r:.40}")
    return _KINDS[kind], name


def entry_in(row: Row) -> Entry:
    try:
        return Entry(row.stamp, msgspec.json.decode(row.value, type=key_in(row)[0] | None))
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
        raise RefusedError(f"it is damaged: the record {row.key!r} cannot be read ({error})") from None


def homes_in(stored: list[bytes]) -> list[Home]:
    try:
        return [_HOME.decode(each) for each in stored]
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
        raise RefusedError(f"it is damaged: a session's home cannot be read ({error})") from None
