"""Large JSON, read and written in steps.

A merge or a join is a generator of the pieces of its output. Between two pieces it makes at most one pass over its
input, so whoever runs it can do other work there. It yields PAUSE where it has no output yet.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from io import BytesIO
from itertools import chain
from typing import Final, TypeVar

import msgspec
from msgspec import Raw

T = TypeVar("T")
Piece = bytes | memoryview
Steps = Iterator[Piece]
Work = Generator[Piece, None, T]  # These are steps that also have a result.

PAUSE: Final = b""
LARGE: Final = 2**20  # One pass over fewer bytes than this takes a few milliseconds at most.


class Spelled:
    """A JSON value whose bytes are made only as it is written, which happens once."""

    def __init__(self, pieces: Steps) -> None:
        self.pieces = pieces


_encode = msgspec.json.Encoder(enc_hook=lambda value: Raw(b"".join(value.pieces))).encode


def each(read: Callable[[Raw | bytes], T], texts: Iterable[Raw | bytes]) -> Work[list[T]]:
    """Read each text in a step of its own."""
    found = []
    for text in texts:
        found.append(read(text))
        yield PAUSE
    return found


def sliced(text: Piece | Raw) -> Steps:
    view = memoryview(text)
    return (view[at : at + LARGE] for at in range(0, len(view), LARGE))


def as_bytes(text: Piece | Raw) -> Work[bytes]:
    """Only bytes can be searched, and one copy of a large text would be a long step."""
    if isinstance(text, bytes) or len(text) <= LARGE:
        return bytes(text)
    copy = BytesIO()
    for piece in sliced(text):
        copy.write(piece)
        yield PAUSE
    return copy.getvalue()


def encoded(value: object, size: int) -> Iterable[Piece]:
    """The JSON of a value of about `size` bytes. No piece of a large value is a copy of a Raw in it."""
    return (_encode(value),) if size < LARGE else _walk(value)


def encoded_event(before: bytes, value: object, size: int) -> Iterable[Piece]:
    """The same as a server-sent event. Only its last piece ends with a blank line."""
    if size < LARGE:
        return (b"%bdata: %b\n\n" % (before, _encode(value)),)
    return chain((before + b"data: ",), _walk(value), (b"\n\n",))


def _walk(value: object) -> Steps:
    if isinstance(value, Spelled):
        yield from value.pieces
    elif isinstance(value, Raw):
        yield from sliced(value)
    elif isinstance(value, dict) and value:
        for at, (key, member) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if at else b"{", _encode(key))
            yield from _walk(member)
        yield b"}"
    elif isinstance(value, list) and value:
        for at, item in enumerate(value):
            yield b"," if at else b"["
            yield from _walk(item)
        yield b"]"
    else:
        yield _encode(value)
