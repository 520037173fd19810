"""An incremental parser for one response from a worker, without I/O."""

from typing import Final

from .chunks import ChunkDecoder
from .errors import FramingError
from .template import Template, template_of

MAX_HEAD: Final = 64 * 1024
_UNTIL_CLOSE: Final = -1  # This stands for the length of a body that has no Content-Length.
_STREAM_TYPES: Final = {b"text/event-stream": b"\n\n", b"application/x-ndjson": b"\n"}
# These headers describe a single hop, or the router writes them itself.
_NOT_PASSED_ON: Final = frozenset(
    b"content-length transfer-encoding connection keep-alive trailer upgrade server x-request-id vary"
    b" access-control-allow-origin access-control-allow-credentials access-control-expose-headers".split()
)


class _KnownHead:
    """The head of the last 200 with a Content-Length. All workers send equal heads until their Date changes."""

    def __init__(self, template: Template, headers: bytes, keep_alive: bool) -> None:
        self.template, self.headers, self.keep_alive = template, headers, keep_alive


class _KnownStream:
    """The head of the last chunked 200, which has no length to differ in."""

    def __init__(self, head: bytes, headers: bytes, keep_alive: bool, delimiter: bytes) -> None:
        self.head, self.headers, self.keep_alive, self.delimiter = head, headers, keep_alive, delimiter


# Each list holds at most one head.
_known: Final[list[_KnownHead]] = []
_known_stream: Final[list[_KnownStream]] = []


class Response:
    """Parses one response, for any split of its bytes.

    Interim responses are skipped. The parser keeps an unfinished head, of bounded size, but none of the body, which
    `feed` hands back. The connection may carry another request only if both `done` and `keep_alive` are set.
    """

    __slots__ = ("_chunks", "_head", "_left", "delimiter", "done", "headers", "keep_alive", "status")

    def __init__(self) -> None:
        self.status = 0  # The status stays 0 until the head is whole.
        self.headers = b""  # Only the header lines that a client should see are kept.
        self.delimiter = b""  # If the body is a stream of events, these bytes end each event.
        self.keep_alive = self.done = False
        self._head = b""
        self._left = _UNTIL_CLOSE
        self._chunks: ChunkDecoder | None = None

    @property
    def untouched(self) -> bool:
        return not (self.status or self._head)

    @property
    def left(self) -> int:
        """How many bytes of the body are known to be still to come."""
        return max(self._left, 0)

    @property
    def between_chunks(self) -> bool:
        return self._chunks is not None and self._chunks.between_chunks

    def feed(self, data: bytes) -> bytes:
        """Return the bytes of the body that `data` holds."""
        at = self._repeat_known_head(data) if self.untouched else 0
        while self.status < 200:
            if self._head:
                data, self._head = self._head + data, b""
            end = data.find(b"\r\n\r\n", at, at + MAX_HEAD)
            if end < 0:
                self._head = data[at:]
                if len(self._head) >= MAX_HEAD or not b"HTTP/1.".startswith(self._head[:7]):
                    raise FramingError("the answer is not HTTP/1.1")
                return b""
            self._read_head(data[at : end + 4])
            at = end + 4
        left = self._left
        if left >= 0:
            payload = data[at : at + left] if at or len(data) > left else data  # Compiled, a whole slice is a copy.
            self._left = left = left - len(payload)
            self.done = not left
            at += len(payload)
        elif self._chunks is not None:
            payload, at = self._chunks.feed(data, at)
            self.done = self._chunks.done
        else:
            return data[at:]
        if at < len(data):  # Stray bytes would be taken for the next answer.
            self.keep_alive = False
        return payload

    def skip(self, size: int) -> None:
        """This many bytes of a body of known length have gone another way."""
        self._left -= size

    def feed_eof(self) -> None:
        if self.status < 200 or self._left != _UNTIL_CLOSE or self._chunks is not None:
            raise FramingError("the connection closed before the answer was whole")
        self.done = True

    def _repeat_known_head(self, data: bytes) -> int:
        """Return the body's offset if `data` starts with the known head, and 0 otherwise."""
        if not _known:
            return 0
        known = _known[0]
        at, length = known.template.match(data)
        if at:
            self.status, self.headers, self.keep_alive, self._left = 200, known.headers, known.keep_alive, length
        return at

    def _read_head(self, head: bytes) -> None:
        if _known_stream and (known := _known_stream[0]).head == head:
            self.headers, self.keep_alive, self.delimiter = known.headers, known.keep_alive, known.delimiter
            self.status, self._chunks = 200, ChunkDecoder()
            return
        lines = head[:-4].split(b"\r\n")
        first = lines.pop(0)
        if not (first.startswith(b"HTTP/1.") and len(first) >= 12 and first[9:12].isdigit()):
            raise FramingError("the answer is not HTTP/1.1")
        self.status = int(first[9:12])
        if self.status < 200:
            return
        self.keep_alive = first.startswith(b"HTTP/1.1")
        lengths = [self._read_line(line) for line in lines].count(True)
        if self.status in (204, 304):
            self._left = 0
        elif self._chunks is not None:
            self._left = _UNTIL_CLOSE
            if self.status == 200:
                _known_stream[:] = [_KnownStream(head, self.headers, self.keep_alive, self.delimiter)]
        elif not lengths:
            self.keep_alive = False
        elif self.status == 200 and lengths == 1 and not self.delimiter and (template := template_of(head)):
            _known[:] = [_KnownHead(template, self.headers, self.keep_alive)]

    def _read_line(self, line: bytes) -> bool:
        """Read one header line, and return whether that line is a Content-Length."""
        name, _, value = line.lower().partition(b":")
        value = value.strip()
        if name not in _NOT_PASSED_ON:
            self.headers += line + b"\r\n"
        if name == b"content-length":
            if not value.isdigit() or len(value) > 18 or self._left not in (_UNTIL_CLOSE, int(value)):
                raise FramingError("bad Content-Length")
            self._left = int(value)
        elif name == b"content-type" and self.status == 200:
            self.delimiter = _STREAM_TYPES.get(value.partition(b";")[0].strip(), b"")
        elif name == b"transfer-encoding":
            if value != b"chunked":
                raise FramingError("unknown Transfer-Encoding")
            self._chunks = ChunkDecoder()
        elif name == b"connection" and b"close" in value:
            self.keep_alive = False
        return name == b"content-length"
