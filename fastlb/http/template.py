"""Recognising a head that was read before. From one peer, heads mostly differ in their Content-Length alone."""

import re
from typing import Final

_LENGTH: Final = re.compile(rb"\r\ncontent-length: *(\d+)\r\n", re.IGNORECASE)
_MAX_DIGITS: Final = 18


class Template:
    def __init__(self, before: bytes, after: bytes) -> None:
        self._before = before
        self._after = after

    def match(self, data: bytes) -> tuple[int, int]:
        """If `data` starts with such a head: where its body starts, and how long that is. Otherwise zeros."""
        if data.startswith(self._before):
            start = len(self._before)
            end = data.find(self._after, start)
            if start < end <= start + _MAX_DIGITS and (digits := data[start:end]).isdigit():
                return end + len(self._after), int(digits)
        return 0, 0


def template_of(head: bytes) -> Template | None:
    """For a whole, valid head whose one Content-Length frames its body."""
    found = _LENGTH.search(head)
    return Template(head[: found.start(1)], head[found.end(1) :]) if found else None
