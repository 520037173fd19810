"""Reading the value of a raw field as the engine does."""

import re
from contextlib import suppress
from functools import cache
from typing import Final

import msgspec
from msgspec import Raw

from .bodies import BadRequestError
from .fields import ABSENT
from .splice import decode, first_byte, items

MAX_PROMPTS: Final = 16384  # This is four times the engine's default limit.
_SMALL: Final = 2**18  # A value of this many bytes has too few items to do harm.
_FIRST_LIST: Final = re.compile(rb"\[\s*(?=\[\s*\d)")
# The next list, the end, or something else follows.
_LIST_END: Final = re.compile(rb"\](?:\s*,\s*(?=\[)|\s*(\]\Z)|())")
_JSON_TRUE: Final = Raw(b"true")
_JSON_FALSE: Final = Raw(b"false")
_TRUE: Final = frozenset((1, "1", "true", "on", "t", "y", "yes"))
_INTEGER: Final = re.compile(r"([+-]?[0-9]+(?:_[0-9]+)*)(?:\.0+)?")


def batch_items(batch: Raw) -> list[Raw]:
    """Raises BadRequestError for too many, before they are built: each takes 30 times its bytes."""
    if len(batch) <= _SMALL:
        found = items(batch)
        if len(found) <= MAX_PROMPTS:
            return found
    elif lists := _lists_of_ids(batch):
        return lists
    else:
        with suppress(msgspec.ValidationError):
            return list(filter(None, msgspec.structs.astuple(_bounded_list().decode(batch))))
    raise BadRequestError(f"A batch may hold at most {MAX_PROMPTS} prompts.")


def _lists_of_ids(batch: Raw) -> list[Raw] | None:
    """Split a batch of token ids at its brackets, without reading a number. The worker validates those."""
    view, lists = memoryview(batch), list[Raw]()
    if not (last := _FIRST_LIST.match(view)):
        return None
    for end in _LIST_END.finditer(view):
        if end[2] is not None or len(lists) == MAX_PROMPTS:
            break
        lists.append(Raw(view[last.end() : end.start() + 1]))
        if end[1]:
            return lists
        last = end
    return None


@cache
def _bounded_list() -> "msgspec.json.Decoder[msgspec.Struct]":
    slots = [(f"item{at}", Raw, ABSENT) for at in range(MAX_PROMPTS)]
    return msgspec.json.Decoder(msgspec.defstruct("Batch", slots, array_like=True, forbid_unknown_fields=True))


def is_true(value: Raw) -> bool:
    """Whether pydantic reads `value`, or any item of it, as true."""
    if not value or value == _JSON_FALSE:
        return False
    if value == _JSON_TRUE:
        return True
    return any(_scalar(item) in _TRUE for item in (batch_items(value) if first_byte(value) == b"[" else [value]))


def integer(value: Raw) -> int | None:
    """`value` as pydantic reads an integer: also from 2.0, "2", "02" and "2.0"."""
    number = _scalar(value)
    if isinstance(number, str):
        return int(whole[1]) if (whole := _INTEGER.fullmatch(number.strip())) else None
    return int(number) if number is not None and number == int(number) else None


def _scalar(value: Raw) -> str | int | float | None:
    """A number, a boolean or a short text, which is given in lower case. Anything else is None."""
    try:
        scalar = decode(value) if 0 < len(value) < 64 else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return scalar.lower() if isinstance(scalar, str) else scalar if isinstance(scalar, (int, float)) else None
