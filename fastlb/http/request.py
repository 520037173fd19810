"""A client's request head, tokenised by httptools.

httptools sees heads only. That keeps its faults away: it cannot pause between pipelined
requests, it skips the body after an upgrade offer, and it copies every piece of a body.
"""

import re
from typing import Final

import httptools

from .errors import HttpError, ProtocolError
from .response import MAX_HEAD
from .template import Template, template_of

_MAX_SHAPE: Final = 8192  # A longer head is always parsed, and never kept.
_MOST_SHAPES: Final = 128
_SPACE: Final = 32
# httptools takes all values that match these, and more.
_VALUE: Final = re.compile(rb"[ -~]+").fullmatch
_LENGTH: Final = re.compile(rb"[0-9]{1,18}").fullmatch


class Head:
    """A request's line and headers, and what they say about the body and the connection.

    A head never changes. The requests of one connection therefore share a head for as long as they match its
    `template`, and `length` is that of the first of them.
    """

    def __init__(
        self,
        method: str,
        target: bytes,
        headers: dict[bytes, bytes],
        names: tuple[bytes, ...],
        http10: bool,
        raw: bytes,
    ) -> None:
        """Raises HttpError if the headers do not frame the body in exactly one way."""
        if target and not target.startswith(b"/"):  # Clients that expect a proxy send a whole URL.
            target = b"/" + b"".join(target.split(b"/", 3)[3:])
        path, _, query = target.partition(b"?")
        connection = headers.get(b"connection", b"").lower()
        framing = headers.get(b"transfer-encoding")
        length = headers.get(b"content-length")
        if framing is not None and (framing.lower() != b"chunked" or http10 or length is not None):
            raise HttpError(400, "Ambiguous framing: send one Content-Length, or Transfer-Encoding: chunked.")
        self.method = method
        self.target = target
        self.path = path.decode("latin-1")
        self.query = query
        self.headers = headers
        self.names = names  # These are the keys of `headers`, in a form that can be hashed.
        self.coding = headers.get(b"content-encoding", b"")
        self.http10 = http10
        self.keep_alive = connection.find(b"keep-alive") >= 0 if http10 else connection.find(b"close") < 0
        self.expects_continue = headers.get(b"expect", b"").lower() == b"100-continue" and not http10
        self.chunked = framing is not None
        self.length = int(length.lstrip(b"0") or b"0") if length else 0
        self.template: Template | None = template_of(raw) if length else None


# A connection has this head before its first request, and while it refuses a head that it could not read.
NO_HEAD: Final = Head("", b"", {}, (), False, b"")


class _Shape:
    """A head that httptools has read. A later head with the same request line and header names needs no parser.

    An SDK's heads differ in a few values, such as a trace's id, and so do the heads of different connections.
    """

    def __init__(self, head: Head, lines: list[bytes]) -> None:
        self._head = head
        self._starts = [line[: line.find(b":") + 1] for line in lines]
        # A line may hold another client's key. The time of a lookup by hash, unlike a comparison, says nothing of it.
        self._places = {line: place for place, line in enumerate(lines)}

    def fill(self, lines: list[bytes], raw: bytes) -> Head | None:
        """Return the head that has these lines, unless one has another name or an unusual value. Raises HttpError."""
        known, headers = self._head, self._head.headers.copy()
        for place in range(1, len(lines)):
            line = lines[place]
            if self._places.get(line, 0) != place:
                start = self._starts[place]
                name, value = known.names[place - 1], line[len(start) :].strip(b" ")
                usual = _LENGTH if name == b"content-length" else _VALUE
                if name == b"transfer-encoding" or not (line.startswith(start) and usual(value)):
                    return None
                headers[name] = value
        return Head(known.method, known.target, headers, known.names, known.http10, raw)


_shapes: Final[dict[tuple[bytes, int], _Shape]] = {}  # A shape is found by its request line and its number of lines.


class HeadReader:
    """Reads one head, for any split of its bytes.

    The reader buffers at most MAX_HEAD bytes, and `head` is NO_HEAD until the head is whole.
    """

    def __init__(self) -> None:
        self.head = NO_HEAD
        self._raw: bytearray | None = None

    def feed(self, data: bytes) -> int | None:
        """Return the offset in `data` at which the head ends, or None if more is needed. Raises HttpError."""
        if self._raw is None:
            end = data.find(b"\r\n\r\n", 0, MAX_HEAD)
            if end > 0 and data[0] > _SPACE:  # Nearly every head comes in one read.
                self.head = _read(data[: end + 4])
                return end + 4
            self._raw = bytearray()
        raw, seen = self._raw, len(self._raw)
        skipped = 0 if seen else len(data) - len(data.lstrip(b"\r\n"))
        raw += data[skipped : skipped + MAX_HEAD - seen]
        end = raw.find(b"\r\n\r\n", max(seen - 3, 0))
        if end >= 0:
            self.head = _read(bytes(raw[: end + 4]))
            return end + 4 - seen + skipped
        if not seen:  # What is plainly not HTTP is refused now, rather than at the timeout.
            _check_protocol(data)
        if len(raw) >= MAX_HEAD:
            raise HttpError(431, f"The request line and headers are over the limit of {MAX_HEAD} bytes.")
        if raw.find(b"\n\n", max(seen - 1, 0)) >= 0:
            raise HttpError(400, "Malformed request: lines must end with CR LF.")
        if not seen:
            _tokenise(httptools.HttpRequestParser(None), bytes(raw))
        return None


def _read(raw: bytes) -> Head:
    if len(raw) > _MAX_SHAPE:
        return _Parser().parse(raw)
    lines = raw[:-4].split(b"\r\n")
    key = lines[0], len(lines)
    shape = _shapes.get(key)
    head = None if shape is None else shape.fill(lines, raw)
    if head is None:
        head = _Parser().parse(raw)
        # Where a name is repeated, its values were joined, and no line stands for one of them.
        if list(head.names) == [line.partition(b":")[0].lower() for line in lines[1:]]:
            if len(_shapes) >= _MOST_SHAPES:
                _shapes.clear()
            _shapes[key] = _Shape(head, lines)
    return head


class _Parser:
    """Collects what httptools finds in one head."""

    def __init__(self) -> None:
        self._target = b""
        self._headers: dict[bytes, bytes] = {}

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        headers, name, value = self._headers, name.lower(), value.strip()
        headers[name] = headers[name] + b", " + value if name in headers else value

    def parse(self, raw: bytes) -> Head:
        _check_protocol(raw)
        parser = httptools.HttpRequestParser(self)
        _tokenise(parser, raw)
        version, headers = parser.get_http_version(), self._headers
        if version not in ("1.0", "1.1"):
            raise HttpError(400, "Only HTTP/1.1 and HTTP/1.0 are served.")
        return Head(parser.get_method().decode(), self._target, headers, tuple(headers), version == "1.0", raw)


def _check_protocol(start: bytes) -> None:
    if start.startswith(b"PRI * HTTP/2"):
        raise ProtocolError("A client speaks cleartext HTTP/2 (h2c), which the router does not: set it to HTTP/1.1.")
    if start.startswith(b"\x16\x03"):
        raise ProtocolError("A client speaks TLS to a plain port: use http://, or give the router --tls-cert-path.")


def _tokenise(parser: httptools.HttpRequestParser, raw: bytes) -> None:
    try:
        parser.feed_data(raw)
    except httptools.HttpParserUpgrade:
        pass  # An upgrade is only an offer, which a server may ignore.
    except httptools.HttpParserError as error:
        raise HttpError(400, f"Malformed request: {error}.") from None
