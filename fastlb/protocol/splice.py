"""Reading and editing JSON objects without building what is inside them."""

import re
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
