"""Rules for request bodies that the router and the gRPC bridge both follow."""

import re
from typing import TypeVar

import msgspec

from .splice import Data

T = TypeVar("T")

_BLANK = re.compile(rb"\s*+")


class BadRequestError(Exception):
    """A request that no worker needs to see."""


class AbortBody(msgspec.Struct):
    """The body of /abort_request."""

    rid: str | None = None
    abort_all: bool = False


def is_blank(body: Data) -> bool:
    return _BLANK.fullmatch(body) is not None


def read_body(body: Data, shape: type[T]) -> T:
    """Read a body as leniently as SGLang does: an empty body is {}, and "2" is an integer. Raises BadRequestError."""
    try:
        return msgspec.json.decode(b"{}" if is_blank(body) else body, type=shape, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadRequestError(f"Bad request body: {error}") from None


def item_rids(rid: str, size: int) -> list[str]:
    """Return the rids that an engine gives to the items of a batch that the client named with one rid."""
    return [f"{rid}_{item}" for item in range(size)]
