"""Crossing a long JSON array without reading it.

A search for one byte is about 30 times faster than even a parser that builds nothing. An array that is a member of a
document, or of an object in it, ends with a bracket that only braces and a comma part from the next key. So the first
such bracket is its end, or else lies inside it. In the second case the rest of the document has a bracket or a quote
too many, and does not parse.
"""

import re
import secrets
from typing import Final

from msgspec import Raw

from .splice import Data

# This stands for an array that was cut out. No client can guess it, so none can plant it.
GAP: Final = Raw(b'"%b"' % secrets.token_hex(16).encode())
_LONG: Final = 2048  # A parser reads a shorter array in less time than a cut takes.
_MOST_SEARCHED: Final = 2**17
_FREE_HOPS: Final = 64  # These let the search cross a first stretch that is dense with brackets.
_HOP: Final = 512  # A parser reads about half this many bytes in the time of one hop.
_BACKSLASH: Final = 92
_START: Final = re.compile(rb"\s*+:\s*+\[")
_END: Final = re.compile(rb'\][\s}]*+(?:,\s*+"|\Z)')


def cut_array(document: Data, name: str) -> tuple[bytes, Raw] | None:
    """The document with GAP for the array under the first key `name`, and that array, if it is much of the document.

    The caller must parse the first, and check that the member that it means reads as GAP. The key may be a nested one
    or a duplicate, and the end may be false. Nothing inside the array is validated.
    """
    size = len(document)
    start = _start_of(document, b'"%b"' % name.encode()) if size > _LONG else -1
    end = _end_of(document, start) if start >= 0 else -1
    if end - start < max(_LONG, size // 4):
        return None
    return b"".join((document[:start], GAP, document[end:])), Raw(memoryview(document)[start:end])


def cut_string(document: bytes, name: str) -> tuple[bytes, Raw] | None:
    """The same for a string with no escapes, if it covers the middle of the document."""
    middle = len(document) // 2
    start = document.rfind(b'"', 0, middle) if middle > _LONG else -1
    if start < 0 or not document.endswith((b'"%b":' % name.encode(), b'"%b": ' % name.encode()), 0, start):
        return None
    end = document.find(b'"', middle) + 1
    if not end or document.find(b"\\", start, end) >= 0:
        return None
    return b"".join((document[:start], GAP, document[end:])), Raw(memoryview(document)[start:end])


def _start_of(document: Data, key: bytes) -> int:
    """A search for a word is no faster than a parser, so it covers only the start of the document."""
    at = document.find(key, 0, min(max(_LONG, len(document) // 8), _MOST_SEARCHED))
    if at < 0:  # The key of an array of numbers that covers the middle has the last quote before it.
        key_end = document.rfind(b'"', 0, len(document) // 2) + 1
        at = document.find(key, max(key_end - len(key), 0), key_end)
    opening = _START.match(document, at + len(key)) if at >= 0 else None
    return -1 if opening is None else opening.end() - 1


def _end_of(document: Data, start: int) -> int:
    """Hop to the next bracket, and from there to the next quote. Give up, with -1, where a parser would be faster."""
    at, hops = start, 0
    while hops <= _FREE_HOPS + (at - start) // _HOP and (bracket := document.find(b"]", at)) >= 0:
        at, hops = document.find(b'"', bracket), hops + 1
        if at < 0:
            at = len(document)
        if document[at - 1] != _BACKSLASH:
            bracket = document.rfind(b"]", bracket, at)
            if _END.match(document, bracket):
                return bracket + 1
    return -1
