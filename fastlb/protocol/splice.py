"""Reading and editing JSON objects without building what is inside them."""

import re
import secrets
from mmap import mmap

import msgspec
from msgspec import Raw

Data = bytes | bytearray | mmap  # A request's body comes as one of these.
Members = dict[str, Raw]

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode
members = msgspec.json.Decoder(Members).decode
items = msgspec.json.Decoder(list[Raw]).decode
objects = msgspec.json.Decoder(list[Members]).decode

NULL = Raw(b"null")
EMPTY_OBJECT = re.compile(rb"\s*\{\s*\}")
# Stands for an array that was cut out. No client can guess it, so none can plant it.
GAP = Raw(b'"%b"' % secrets.token_hex(16).encode())
_KEY_WINDOW = 2048
_ARRAY_START = re.compile(rb"\s*:\s*\[")


def is_set(value: Raw | None) -> bool:
    return bool(value) and value != NULL


def first_byte(value: Raw) -> bytes:
    return bytes(memoryview(value)[:1])


def extended(document: bytes | Raw, edits: bytes) -> bytes:
    """The object with `edits` (`,"key":value...`) at its end, where they win over any duplicate."""
    text = bytes(document)
    if EMPTY_OBJECT.match(text):
        edits = edits[1:]
    return text[: text.rindex(b"}")] + edits + b"}"


def cut_numbers(document: Data, key: bytes) -> tuple[bytes, Raw] | None:
    """The document with GAP for the array under the first `key`, and that array, if it holds no string or object.

    Even a parser that builds nothing takes 30 times longer over numbers than a search for the next quote.
    The caller must check that the field it means reads as GAP: this key may be a nested one, or a duplicate.
    """
    at = document.find(key, 0, _KEY_WINDOW)
    if at < 0 and len(document) > _KEY_WINDOW:  # An array that makes up most of a document covers its middle.
        key_end = document.rfind(b'"', 0, len(document) // 2) + 1
        at = document.find(key, max(key_end - len(key), 0), key_end)
    opening = _ARRAY_START.match(document, at + len(key)) if at >= 0 else None
    if opening is None:
        return None
    start = opening.end() - 1
    stop = document.find(b'"', start)
    if stop < 0:
        stop = len(document)
    brace = document.find(b"}", start, stop)
    if brace >= 0:
        stop = brace
    end = document.rfind(b"]", start, stop) + 1
    if end - start < _KEY_WINDOW or document[end:stop].strip() != (b"" if brace >= 0 else b","):
        return None
    return b"".join((document[:start], GAP, document[end:])), Raw(memoryview(document)[start:end])
