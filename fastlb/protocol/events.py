"""Server-sent events."""

import re
from collections.abc import Iterator

from .steps import LARGE, Piece

DONE = b"[DONE]"
DONE_EVENT = b"data: [DONE]\n\n"
# /v1/responses and /v1/messages send these before the engine has produced anything.
_PREAMBLE = re.compile(
    rb"(?:(?:event: ?(?:response\.created|response\.in_progress|response\.queued|message_start|ping)\r?\n|:)"
    rb"[^\n]*\n\r?\n)*"
)


def whole_events_end(stream: bytes | bytearray, delimiter: bytes) -> int:
    """Where the last whole event ends; 0 if none does."""
    if stream.endswith(delimiter):
        return len(stream)
    for ending in (delimiter, b"\n\r\n"):
        if (at := stream.rfind(ending)) >= 0:
            return at + len(ending)
    return 0


def is_preamble(events: bytes | bytearray) -> bool:
    return _PREAMBLE.fullmatch(events) is not None


def split(events: bytes) -> Iterator[tuple[bytes, Piece]]:
    """For each event: its lines before the data, and its data. SGLang writes one data line per event."""
    before, at = b"", 0
    while at < len(events):
        end = events.find(b"\n", at) + 1 or len(events)
        if events.startswith(b"data:", at):
            yield before, events[at + 5 : end].strip() if end - at < LARGE else _data_view(events, at + 5, end)
            before = b""
        elif end - at > 2:
            before += events[at:end]
        at = end


def _data_view(events: bytes, start: int, end: int) -> memoryview:
    """Large data is not copied."""
    ending = events[end - 2 : end]
    return memoryview(events)[start + events.startswith(b" ", start) : end - len(ending) + len(ending.rstrip())]


def event(before: bytes, data: bytes) -> bytes:
    return b"%bdata: %b\n\n" % (before, data)
