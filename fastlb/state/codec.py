"""Records and homes as a store keeps them, which is in JSON."""

from urllib.parse import quote, unquote

import msgspec

from ..fleet.records import Entry, Key, name_in, split_name
from ..formats.records import OF_A_MODEL, Home, Record, Tensors, Weights
from .store import RefusedError, Row

_KINDS = {kind.__name__: kind for kind in Record.__subclasses__()}
_HOME = msgspec.json.Decoder(Home)

encode = msgspec.json.encode


def row_of(key: Key, entry: Entry, format: int, model: str | None) -> Row:
    """A row's key is `KIND NAME`. From format 2 on, that of a model's record is `KIND:MODEL NAME`.

    `model` is None where the router has several, whose keys name their own.
    """
    kind, name = key
    if model is None and kind in OF_A_MODEL:
        model, name = split_name(name)
    of_model = ":" + quote(model or "", errors="replace") if format > 1 and kind in OF_A_MODEL else ""
    return Row(f"{kind.__name__}{of_model} {name}", entry.stamp, encode(entry.record))


def model_in(row: Row) -> str:
    return unquote(row.key.partition(" ")[0].partition(":")[2])


def key_in(row: Row, by_model: bool = False) -> Key:
    """A router that has one model takes a model's record whichever name the model had then."""
    head, _, name = row.key.partition(" ")
    if (kind := head.partition(":")[0]) not in _KINDS:
        raise RefusedError(f"it is damaged: it has a record of the unknown kind {kind!r:.40}")
    return _KINDS[kind], name_in(model_in(row), name) if by_model and _KINDS[kind] in OF_A_MODEL else name


def models_in(rows: list[Row]) -> set[str]:
    """The models that have records. In format 1 that is the empty name."""
    return {model_in(row) for row in rows if key_in(row)[0] in OF_A_MODEL and not _is_blank(entry_in(row).record)}


def _is_blank(record: Record | None) -> bool:
    """A router stores its ledger even before it has met a worker."""
    if isinstance(record, Weights):
        return not record.ledger.processes
    return record is None or (isinstance(record, Tensors) and not record.names)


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
