"""A client's request head, tokenised by httptools.

httptools sees heads only. That keeps its faults away: it cannot pause between pipelined
requests, it skips the body after an upgrade offer, and it copies every piece of a body.
"""

import httptools

from .errors import HttpError
from .response import MAX_HEAD
from .template import Template, template_of


class Head:
    """Immutable once whole, so the requests of one connection share it while only their length differs."""

    def __init__(self) -> None:
        self.method = self.path = ""
        self.target = self.query = b""
        self.headers: dict[bytes, bytes] = {}
        self.length = 0
        self.chunked = self.keep_alive = self.http10 = self.expects_continue = False
        self.template: Template | None = None


class HeadReader:
    """Reads one head, for any split of its bytes."""

    def __init__(self) -> None:
        self.head = Head()
        self._raw = bytearray()

    def feed(self, data: bytes) -> int | None:
        """Where the head ends in `data`, once it does."""
        raw, seen = self._raw, len(self._raw)
        skipped = 0 if seen else len(data) - len(data.lstrip(b"\r\n"))
        raw += data[skipped : skipped + MAX_HEAD - seen]
        end = raw.find(b"\r\n\r\n", max(seen - 3, 0))
        if end >= 0:
            self._read(bytes(raw[: end + 4]))
            return end + 4 - seen + skipped
        if len(raw) >= MAX_HEAD:
            raise HttpError(431, f"The request line and headers are over the limit of {MAX_HEAD} bytes.")
        if raw.find(b"\n\n", max(seen - 1, 0)) >= 0:
            raise HttpError(400, "Malformed request: lines must end with CR LF.")
        if not seen:  # refuse what is plainly not HTTP now, rather than at the timeout
            _tokenise(httptools.HttpRequestParser(None), bytes(raw))
        return None

    def on_url(self, piece: bytes) -> None:
        self.head.target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        headers, name, value = self.head.headers, name.lower(), value.strip()
        headers[name] = headers[name] + b", " + value if name in headers else value

    def _read(self, raw: bytes) -> None:
        head, parser = self.head, httptools.HttpRequestParser(self)
        _tokenise(parser, raw)
        version = parser.get_http_version()
        if version not in ("1.0", "1.1"):
            raise HttpError(400, "Only HTTP/1.1 and HTTP/1.0 are served.")
        head.http10 = version == "1.0"
        head.method = parser.get_method().decode()
        if not head.target.startswith(b"/"):  # the absolute form, as sent to proxies
            head.target = b"/" + b"".join(head.target.split(b"/", 3)[3:])
        path, _, head.query = head.target.partition(b"?")
        head.path = path.decode("latin-1")
        headers = head.headers
        connection = headers.get(b"connection", b"").lower()
        head.keep_alive = b"keep-alive" in connection if head.http10 else b"close" not in connection
        head.expects_continue = headers.get(b"expect", b"").lower() == b"100-continue" and not head.http10
        if (coding := headers.get(b"transfer-encoding")) is not None:
            if coding.lower() != b"chunked" or head.http10 or b"content-length" in headers:
                raise HttpError(400, "Ambiguous framing: send one Content-Length, or Transfer-Encoding: chunked.")
            head.chunked = True
        elif length := headers.get(b"content-length"):
            head.length = int(length.lstrip(b"0") or b"0")
            head.template = template_of(raw)


def _tokenise(parser: httptools.HttpRequestParser, raw: bytes) -> None:
    try:
        parser.feed_data(raw)
    except httptools.HttpParserUpgrade:
        pass  # an offer, which a server may ignore
    except httptools.HttpParserError as error:
        raise HttpError(400, f"Malformed request: {error}.") from None
