"""Joining the routed-expert rows of prefill and decode, which both spell them in base64."""

from msgspec import Raw
from pybase64 import b64decode, b64encode

from .splice import NULL, decode, first_byte
from .steps import PAUSE, Steps, Work, sliced


def joined_rows(prefill: Raw, later: Raw, repeats: bool) -> Steps:
    """The JSON string of all rows. With `repeats`, decode's rows start with as many bytes as prefill has.

    Four characters spell three bytes. So prefill's text stands up to its last four, and only the rest is spelled anew.
    """
    prompt_text = yield from _text(prefill)
    later_text = yield from _text(later)
    if len(prompt_text) % 4:
        raise ValueError("the rows are not base64")
    kept, rows = prompt_text[:-4], b64decode(prompt_text[-4:], validate=True)
    groups, extra = divmod(len(kept) // 4 * 3 + len(rows) if repeats else 0, 3)
    yield b'"'
    yield from sliced(kept)
    if len(rows) == 3 and not extra:  # Decode's rows then start a group, as they do in its own text.
        yield prompt_text[-4:]
        yield from sliced(later_text[groups * 4 :])
        yield b'"'
        return
    for text in sliced(later_text[groups * 4 :]):
        rows += b64decode(text, validate=True)[extra:]
        whole, extra = len(rows) // 3 * 3, 0
        yield b64encode(memoryview(rows)[:whole])
        rows = rows[whole:]
    yield b64encode(rows) + b'"'


def _text(value: Raw) -> Work[memoryview]:
    """The characters of a JSON string, which are copied only if some are escaped."""
    if value == NULL:
        return memoryview(b"")
    if first_byte(value) != b'"':
        raise TypeError("the rows are not a string")
    for text in sliced(value):
        if b"\\" in bytes(text):
            return memoryview(decode(value).encode())
        yield PAUSE
    return memoryview(value)[1:-1]
