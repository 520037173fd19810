"""What all samples and attempts of one request share."""

from ..http.client import COPY_LIMIT
from ..http.upstream import Message
from ..protocol.dialects import Dialect
from ..protocol.request import Body, RequestInfo


class Request:
    """A request that has been read, with the start of the head that its workers get."""

    def __init__(self, id: bytes, head: bytes, dialect: Dialect, info: RequestInfo, body: Body, joined: bool) -> None:
        self.id = id
        self.dialect = dialect
        self.info = info
        self.body = body
        self.joined = joined  # The exchange reads the answers, so it needs whole answers or whole events.
        self._head = head

    def framed(self, edits: bytes) -> Message:
        """All that follows the Host line. Legs with the same edits share it."""
        prefix, tail = self.body.prefix, self.body.tail(edits)
        length = len(prefix) + len(tail)
        lines = b"x-request-id: %b\r\ncontent-length: %d\r\n\r\n" % (self.id, length)
        return b"".join((lines, prefix, tail)) if length < COPY_LIMIT else (lines, prefix, tail)

    def message(self, host_line: bytes, framed: Message) -> Message:
        head = self._head + host_line
        return head + framed if isinstance(framed, bytes) else (head, *framed)
