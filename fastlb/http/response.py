"""An incremental parser for one response from a worker, without I/O."""

from functools import lru_cache
from typing import Final

from .chunks import ChunkDecoder
from .errors import FramingError

MAX_HEAD: Final = 64 * 1024
_UNTIL_CLOSE: Final = -1  # as a length
_CHUNKED: Final = -2
_STREAM_TYPES: Final = {b"text/event-stream": b"\n\n", b"application/x-ndjson": b"\n"}
# What describes one hop, or is the router's own to say.
_NOT_PASSED_ON: Final = frozenset(
    b"content-length transfer-encoding connection keep-alive trailer upgrade server x-request-id vary"
    b" access-control-allow-origin access-control-allow-credentials access-control-expose-headers".split()
)


class Response:
    __slots__ = ("_chunks", "_head", "_left", "delimiter", "done", "ending", "headers", "keep_alive", "status")

    def __init__(self) -> None:
        self.status = 0  # until the head is whole
        self.headers = b""  # the header lines that a client should see
        self.delimiter = b""  # what ends each event, if the body is a stream of them
        self.ending = b""  # the last of such a stream, once it is done
        self.keep_alive = self.done = False
        self._head = b""
        self._left = _UNTIL_CLOSE
        self._chunks: ChunkDecoder | None = None

    @property
    def untouched(self) -> bool:
        return not (self.status or self._head)

    @property
    def between_chunks(self) -> bool:
        return self._chunks is not None and self._chunks.between_chunks

    def feed(self, data: bytes) -> bytes:
        """The body's bytes in `data`."""
        at = 0
        while self.status < 200:
            if self._head:
                data, self._head = self._head + data, b""
            end = data.find(b"\r\n\r\n", at, at + MAX_HEAD)
            if end < 0:
                self._head = data[at:]
                if len(self._head) >= MAX_HEAD or not b"HTTP/1.".startswith(self._head[:7]):
                    raise FramingError("the answer is not HTTP/1.1")
                return b""
            self._read_head(data[at:end])
            at = end + 4
        left = self._left
        if left >= 0:
            payload = data[at : at + left]
            self._left = left = left - len(payload)
            self.done = not left
            at += len(payload)
        elif self._chunks is not None:
            payload, at = self._chunks.feed(data, at)
            self.done = self._chunks.done
        else:
            return data[at:]
        if at < len(data):  # stray bytes would be taken for the next answer
            self.keep_alive = False
        return payload

    def feed_eof(self) -> None:
        if self.status < 200 or self._left != _UNTIL_CLOSE or self._chunks is not None:
            raise FramingError("the connection closed before the answer was whole")
        self.done = True

    def _read_head(self, head: bytes) -> None:
        # Within a second a worker's heads differ in their length alone, so the rest is read once.
        before, found, rest = head.partition(b"\r\ncontent-length: ")
        digits, _, after = rest.partition(b"\r\n")
        self.status, self.headers, self.delimiter, self.keep_alive, length = _read_lines(before, after)
        if self.status < 200:
            return
        if found and length != 0 and length != _CHUNKED:
            length = _length(digits, length)
        if length == _CHUNKED:
            self._chunks = ChunkDecoder()
        elif length == _UNTIL_CLOSE:
            self.keep_alive = False
        else:
            self._left = length


@lru_cache(maxsize=64)
def _read_lines(before: bytes, after: bytes) -> tuple[int, bytes, bytes, bool, int]:
    """A Response's status, headers, delimiter and keep_alive, and its body's length."""
    first, *lines = before.split(b"\r\n") + (after.split(b"\r\n") if after else [])
    if not (first.startswith(b"HTTP/1.") and len(first) >= 12 and first[9:12].isdigit()):
        raise FramingError("the answer is not HTTP/1.1")
    status, keep_alive = int(first[9:12]), first.startswith(b"HTTP/1.1")
    headers, delimiter, length, chunked = b"", b"", _UNTIL_CLOSE, False
    for line in lines:
        name, _, value = line.lower().partition(b":")
        if name not in _NOT_PASSED_ON:
            headers += line + b"\r\n"
        if name == b"content-type" and status == 200:
            delimiter = _STREAM_TYPES.get(value.partition(b";")[0].strip(), b"")
        elif name == b"content-length":
            length = _length(value, length)
        elif name == b"transfer-encoding":
            if value.strip() != b"chunked":
                raise FramingError("unknown Transfer-Encoding")
            chunked = True
        elif name == b"connection" and b"close" in value:
            keep_alive = False
    return status, headers, delimiter, keep_alive, 0 if status in (204, 304) else _CHUNKED if chunked else length


def _length(value: bytes, known: int) -> int:
    digits = value.strip()
    if not digits.isdigit() or len(digits) > 18 or (known >= 0 and known != int(digits)):
        raise FramingError("bad Content-Length")
    return int(digits)
