"""The chunked transfer coding, without I/O."""

import re
from typing import Final

from .errors import FramingError

LAST_CHUNK: Final = b"0\r\n\r\n"
_MAX_LINE: Final = 8192
_NO_LIMIT: Final = 2**60
_SIZE_LINE: Final = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;[^\r\n]*)?\r\n")
_HEX: Final = bytes(b"0123456789abcdef".find(bytes([byte]).lower()) % 256 for byte in range(256))  # 255 is no digit.
_FINISH: Final = b'"finish_reason":'
_CR: Final = 13
_LF: Final = 10
_SIZE, _DATA_END, _TRAILER = range(3)


def chunk(payload: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(payload), payload) if payload else b""


def are_whole_events(data: bytes) -> bool:
    """Whether a read from a chunk boundary is nothing but whole chunks with plain size lines, and ends an event."""
    at, end = 0, len(data) if data.endswith(b"\n\n\r\n") else 0
    while at < end:
        size = 0
        while size < end and (digit := _HEX[data[at]]) < 16:  # Compiled, this beats a pattern ten times over.
            size, at = size * 16 + digit, at + 1
        after = at + size + 4
        if not size or after > end or not (_is_line_end(data, at) and _is_line_end(data, after - 2)):
            return False
        at = after
    return end > 0


def may_be_piped(data: bytes) -> bool:
    """Whether a read is whole events that need no look. One with no choices may have counts that must be taken out.

    Events that start with their text have none, and can be long, so they are not searched.
    """
    if not are_whole_events(data):
        return False
    return data.startswith(b'data: {"text"', data.find(b"\n") + 1) or data.find(b'"choices":[]') < 0


def are_tokens(data: bytes) -> bool:
    """Whether whole chunks of one answer's events end with a token, and so have no error and no ending."""
    at = data.rfind(_FINISH)
    return at >= 0 and data.startswith(b"null", at + len(_FINISH)) and data.find(b"\n", at) == len(data) - 4


def payload_of(data: bytes) -> bytes:
    """The events in a read of which `are_whole_events` is true. Nearly always that is one chunk."""
    start = data.find(b"\n") + 1
    if data.find(b"\r", start) == len(data) - 2:
        return data[start : len(data) - 2]
    return ChunkDecoder().feed(data, 0)[0]


def _is_line_end(data: bytes, at: int) -> bool:
    return data[at] == _CR and data[at + 1] == _LF


class ChunkDecoder:
    """Takes the framing off one chunked body.

    The payload is the same for any split of the bytes. The decoder keeps at most one line of framing, of bounded
    length, and drops trailers. It reads nothing past the end of the body.
    """

    __slots__ = ("_expected", "_left", "_line", "_trailer_size", "done", "lines")

    def __init__(self) -> None:
        self.done = False
        self.lines = 0  # It has read this many lines of framing, which are what takes time.
        self._expected = _SIZE
        self._left = self._trailer_size = 0
        self._line = b""

    @property
    def between_chunks(self) -> bool:
        return self._expected == _SIZE and not self._line

    def feed(self, data: bytes, at: int, most_lines: int = _NO_LIMIT) -> tuple[bytes, int]:
        """Return the payload in `data[at:]`, and the offset at which the body ends or `lines` reaches `most_lines`."""
        pieces = []
        while at < len(data) and not self.done and self.lines < most_lines:
            if self._left:
                pieces.append(piece := data[at : at + self._left])
                self._left -= len(piece)
                at += len(piece)
                continue
            end = data.find(b"\n", at) + 1 or len(data)
            line = self._line + data[at:end]
            at = end
            if len(line) > _MAX_LINE:
                raise FramingError("a line of the chunk framing is too long")
            if line.endswith(b"\n"):
                self._line = b""
                self.lines += 1
                self._take_line(line)
            else:
                self._line = line
        return b"".join(pieces), at

    def _take_line(self, line: bytes) -> None:
        if self._expected == _SIZE:
            if not (size := _SIZE_LINE.fullmatch(line)):
                raise FramingError("bad chunk size")
            self._left = int(size[1], 16)
            self._expected = _DATA_END if self._left else _TRAILER
        elif self._expected == _DATA_END:
            if line != b"\r\n":
                raise FramingError("a chunk is longer than its size")
            self._expected = _SIZE
        else:
            self._trailer_size += len(line)
            if self._trailer_size > _MAX_LINE or not line.endswith(b"\r\n"):
                raise FramingError("bad trailer")
            self.done = line == b"\r\n"
