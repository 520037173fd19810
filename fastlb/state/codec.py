"""Records and homes as a store keeps them, which is in JSON."""

from urllib.parse import quote, unquote

import msgspec

from ..fleet.records import Entry, Key
from ..formats.records import OF_A_MODEL, Home, Record
from .store import RefusedError, Row

_KINDS = {kind.__name__: kind for kind in Record.__subclasses__()}
_HOME = msgspec.json.Decoder(Home)

encode = msgspec.json.encode


def row_of(key: Key, entry: Entry, format: int, model: str) -> Row:
    """A row's key is `KIND NAME`. From format 2 on, that of a model's record is `KIND:MODEL NAME`."""
    kind, name = key
    of_model = ":" + quote(model, errors="replace") if format > 1 and kind in OF_A_MODEL else ""
    return Row(f"{kind.__name__}{of_model} {name}", entry.stamp, encode(entry.record))


def model_in(row: Row) -> str:
    return unquote(row.key.partition(" ")[0].partition(":")[2])


def key_in(row: Row) -> Key:
    """A router has one model, so it takes a model's record whichever name the model had then."""
    head, _, name = row.key.partition(" ")
    if (kind := head.partition(":")[0]) not in _KINDS:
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
