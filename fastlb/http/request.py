"""A client's request head, tokenised by httptools.

httptools sees heads only. That keeps its faults away: it cannot pause between pipelined
requests, it skips the body after an upgrade offer, and it copies every piece of a body.
"""

from typing import Final

import httptools

from .errors import HttpError
from .response import MAX_HEAD
from .template import Template, template_of


class Head:
    """A request's line and headers, and what they say about the body and the connection.

    A head never changes. The requests of one connection therefore share a head for as long as they match its
    `template`, and `length` is that of the first of them.
    """

    def __init__(self, method: str, target: bytes, headers: dict[bytes, bytes], http10: bool, raw: bytes) -> None:
        """Raises HttpError if the headers do not frame the body in exactly one way."""
        if target and not target.startswith(b"/"):  # Clients that expect a proxy send a whole URL.
            target = b"/" + b"".join(target.split(b"/", 3)[3:])
        path, _, query = target.partition(b"?")
        connection = headers.get(b"connection", b"").lower()
        coding = headers.get(b"transfer-encoding")
        length = headers.get(b"content-length")
        if coding is not None and (coding.lower() != b"chunked" or http10 or length is not None):
            raise HttpError(400, "Ambiguous framing: send one Content-Length, or Transfer-Encoding: chunked.")
        self.method = method
        self.target = target
        self.path = path.decode("latin-1")
        self.query = query
        self.headers = headers
        self.http10 = http10
        self.keep_alive = connection.find(b"keep-alive") >= 0 if http10 else connection.find(b"close") < 0
        self.expects_continue = headers.get(b"expect", b"").lower() == b"100-continue" and not http10
        self.chunked = coding is not None
        self.length = int(length.lstrip(b"0") or b"0") if length else 0
        self.template: Template | None = template_of(raw) if length else None


# A connection has this head before its first request, and while it refuses a head that it could not read.
NO_HEAD: Final = Head("", b"", {}, False, b"")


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
        parser = httptools.HttpRequestParser(self)
        _tokenise(parser, raw)
        version = parser.get_http_version()
        if version not in ("1.0", "1.1"):
            raise HttpError(400, "Only HTTP/1.1 and HTTP/1.0 are served.")
        return Head(parser.get_method().decode(), self._target, self._headers, version == "1.0", raw)


def _tokenise(parser: httptools.HttpRequestParser, raw: bytes) -> None:
    try:
        parser.feed_data(raw)
    except httptools.HttpParserUpgrade:
        pass  # An upgrade is only an offer, which a server may ignore.
    except httptools.HttpParserError as error:
        raise HttpError(400, f"Malformed request: {error}.") from None
