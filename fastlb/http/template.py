"""Recognising a head that was read before. From one peer, heads mostly differ in their Content-Length alone."""

from typing import Final

_LENGTH: Final = b"\r\nContent-Length: "
_LOWER_LENGTH: Final = _LENGTH.lower()
_MAX_DIGITS: Final = 18
_ZERO: Final = ord("0")


class Template:
    """The bytes of a head before and after the digits of its Content-Length.

    A head that matches differs from the original only in those digits, so it needs no parsing.
    """

    def __init__(self, before: bytes, after: bytes) -> None:
        self._before = before
        self._after = after

    def match(self, data: bytes) -> tuple[int, int]:
        """Return the body's offset and length if `data` starts with a matching head, and two zeros otherwise."""
        if not data.startswith(self._before):
            return 0, 0
        start = at = len(self._before)
        length, end = 0, min(len(data), start + _MAX_DIGITS)
        while at < end and 0 <= (digit := data[at] - _ZERO) <= 9:  # Compiled, this beats `int` several times over.
            length, at = length * 10 + digit, at + 1
        after = at + len(self._after)
        return (after, length) if at > start and data[at:after] == self._after else (0, 0)


def template_of(head: bytes) -> Template | None:
    """The caller must pass a whole, valid head whose body is framed by its only Content-Length.

    Only the two usual spellings get a template, since a search for all of them would cost more than it saves.
    """
    line = head.find(_LENGTH)
    if line < 0:
        line = head.find(_LOWER_LENGTH)
    start = line + len(_LENGTH)
    return Template(head[:start], head[head.find(b"\r\n", start) :]) if line >= 0 else None
