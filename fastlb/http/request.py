"""A client's request head, tokenised by httptools, or recognised as one that it has read with other values.

httptools sees heads only. That keeps its faults away: it cannot pause between pipelined
requests, it skips the body after an upgrade offer, and it copies every piece of a body.
"""

from typing import Final

import httptools

from .errors import HttpError, ProtocolError
from .response import MAX_HEAD
from .template import Template, template_of

_LENGTH: Final = b"content-length"
_MAX_DIGITS: Final = 18
_SPACE: Final = 32
_DELETE: Final = 127
# A shape is derived from the values of these headers, so they never vary within one.
_FIXED: Final = (b"connection", b"transfer-encoding", b"expect", b"content-encoding")
# These bound the memory for forms: the size of a head that is kept, the request lines, and the forms for each line.
_MAX_KEPT: Final = 8192
_MOST_LINES: Final = 64
_MOST_FORMS: Final = 8


class Shape:
    """What similar heads have in common: the request line, the headers' names, and how the connection is used."""

    def __init__(self, method: str, target: bytes, headers: dict[bytes, bytes], http10: bool) -> None:
        """Raises HttpError if the headers do not frame the body in exactly one way."""
        if target and not target.startswith(b"/"):  # Clients that expect a proxy send a whole URL.
            target = b"/" + b"".join(target.split(b"/", 3)[3:])
        path, _, query = target.partition(b"?")
        connection = headers.get(b"connection", b"").lower()
        framing = headers.get(b"transfer-encoding")
        if framing is not None and (framing.lower() != b"chunked" or http10 or _LENGTH in headers):
            raise HttpError(400, "Ambiguous framing: send one Content-Length, or Transfer-Encoding: chunked.")
        self.method = method
        self.target = target
        self.path = path.decode("latin-1")
        self.query = query
        self.names = tuple(headers)
        self.http10 = http10
        self.keep_alive = connection.find(b"keep-alive") >= 0 if http10 else connection.find(b"close") < 0
        self.expects_continue = headers.get(b"expect", b"").lower() == b"100-continue" and not http10
        self.chunked = framing is not None
        self.coding = headers.get(b"content-encoding", b"")


class Head:
    """A request's line and headers, and what they say about the body and the connection.

    A head never changes. The requests of one connection therefore share a head for as long as they match its
    `template`, and `size` and `length` are those of the first of them.
    """

    def __init__(self, shape: Shape, headers: dict[bytes, bytes], size: int, template: Template | None) -> None:
        self.method, self.target, self.path, self.query = shape.method, shape.target, shape.path, shape.query
        self.names, self.headers, self.http10, self.coding = shape.names, headers, shape.http10, shape.coding
        self.keep_alive, self.expects_continue, self.chunked = shape.keep_alive, shape.expects_continue, shape.chunked
        self.size = size  # The head has this many bytes, and the body has `length`.
        self.length = int(headers.get(_LENGTH, b"").lstrip(b"0") or b"0")
        self.template = template


# A connection has this head before its first request, and while it refuses a head that it could not read.
NO_HEAD: Final = Head(Shape("", b"", {}, False), {}, 0, None)


class _Form:
    """The bytes of a head that httptools has read, with a gap for each value that has been seen to vary.

    An SDK's heads differ in a few values, such as a trace's id, and a new connection mostly repeats another's head.
    """

    def __init__(self, shape: Shape, headers: dict[bytes, bytes], outline: list[bytes], gaps: set[bytes]) -> None:
        """`outline` has the head's lines, without each value that may vary."""
        self.outline, self.headers, self.gaps = outline, headers, gaps
        self._shape = shape
        self._parts: list[tuple[bytes, int, bytes]] = []  # Each is fixed text, its hash, and the next gap's header.
        text = outline[0]
        for name, line in zip(shape.names, outline[1:], strict=True):
            text += b"\r\n" + line
            if name in gaps:
                self._parts.append((text, hash(text), name))
                text = b""
            elif name not in _FIXED:
                text += headers[name]
        self._parts.append((text + b"\r\n\r\n", hash(text + b"\r\n\r\n"), b""))

    def match(self, data: bytes) -> Head | None:
        """Return the head at the start of `data`, if it has this form and httptools would take its values."""
        headers, at, length_start, length_end = self.headers, 0, 0, 0
        for text, text_hash, name in self._parts:
            found, start = data[at : at + len(text)], at + len(text)
            # The text may hold another client's key, of which the time for comparing hashes says nothing.
            if hash(found) != text_hash or found != text:
                return None
            at = start
            if name:
                at = _end_of_value(data, start)
                value = data[start:at]
                if not value or data[start] == _SPACE or data[at - 1] == _SPACE:
                    return None
                if name == _LENGTH:
                    length_start, length_end = start, at
                    if len(value) > _MAX_DIGITS or not value.isdigit():
                        return None
                headers = headers.copy() if headers is self.headers else headers
                headers[name] = value
        template = Template(data[:length_start], data[length_end:at]) if length_start else None
        return Head(self._shape, headers, at, template)


def _end_of_value(data: bytes, at: int) -> int:
    end = min(len(data), _MAX_KEPT)
    while at < end and (byte := data[at]) >= _SPACE and byte != _DELETE:
        at += 1
    return at


_forms: Final[dict[bytes, list[_Form]]] = {}  # Each request line has a few forms, the newest first.


def recognise(data: bytes) -> Head | None:
    """Return the head at the start of `data`, if it is whole and has the form of an earlier one."""
    forms = _forms.get(data[: max(data.find(b"\r", 0, _MAX_KEPT), 0)])
    if forms is not None:
        for form in forms:
            if (head := form.match(data)) is not None:
                return head
    return None


def _learn(shape: Shape, headers: dict[bytes, bytes], raw: bytes) -> None:
    """Keep the form of a head, unless it is odd. Values that differ from those of a like head become gaps."""
    first, *lines = raw[:-4].split(b"\r\n")
    if len(raw) > _MAX_KEPT or len(lines) != len(headers):  # A repeated header's value has no line of its own.
        return
    outline = [first]
    for (name, value), line in zip(headers.items(), lines, strict=True):
        if not (line.lower().startswith(name + b":") and line.endswith(value)):
            return
        outline.append(line if name in _FIXED else line[: len(line) - len(value)])
    gaps, others = {_LENGTH}, []
    for form in _forms.get(first, []):
        if form.outline == outline:
            gaps |= form.gaps | {name for name, value in headers.items() if hash(value) != hash(form.headers[name])}
        else:
            others.append(form)
    if len(_forms) >= _MOST_LINES and first not in _forms:
        _forms.clear()
    _forms[first] = [_Form(shape, headers, outline, gaps), *others[: _MOST_FORMS - 1]]


class HeadReader:
    """Reads one head, for any split of its bytes.

    The reader buffers at most MAX_HEAD bytes, and `head` is NO_HEAD until the head is whole.
    """

    def __init__(self) -> None:
        self.head = NO_HEAD
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._raw = bytearray()

    def feed(self, data: bytes) -> int | None:
        """Return the offset in `data` at which the head ends, or None if more is needed. Raises HttpError."""
        raw, seen = self._raw, len(self._raw)
        skipped = 0 if seen else len(data) - len(data.lstrip(b"\r\n"))
        if not seen:
            _check_protocol(data)
        raw += data[skipped : skipped + MAX_HEAD - seen]
        end = raw.find(b"\r\n\r\n", max(seen - 3, 0))
        if end >= 0:
            self.head = self._read(bytes(raw[: end + 4]))
            return end + 4 - seen + skipped
        if len(raw) >= MAX_HEAD:
            raise HttpError(431, f"The request line and headers are over the limit of {MAX_HEAD} bytes.")
        if raw.find(b"\n\n", max(seen - 1, 0)) >= 0:
            raise HttpError(400, "Malformed request: lines must end with CR LF.")
        if not seen:  # What is plainly not HTTP is refused now, rather than at the timeout.
            _tokenise(httptools.HttpRequestParser(None), bytes(raw))
        return None

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        headers, name, value = self._headers, name.lower(), value.strip()
        headers[name] = headers[name] + b", " + value if name in headers else value

    def _read(self, raw: bytes) -> Head:
        parser, headers = httptools.HttpRequestParser(self), self._headers
        _tokenise(parser, raw)
        version = parser.get_http_version()
        if version not in ("1.0", "1.1"):
            raise HttpError(400, "Only HTTP/1.1 and HTTP/1.0 are served.")
        shape = Shape(parser.get_method().decode(), self._target, headers, version == "1.0")
        _learn(shape, headers, raw)
        return Head(shape, headers, len(raw), template_of(raw) if _LENGTH in headers else None)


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
