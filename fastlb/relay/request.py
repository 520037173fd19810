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

    def message(self, host_line: bytes, tail: bytes) -> Message:
        prefix = self.body.prefix
        length = len(prefix) + len(tail)
        if length < COPY_LIMIT:
            form = b"%b%bx-request-id: %b\r\ncontent-length: %d\r\n\r\n%b%b"
            return form % (self._head, host_line, self.id, length, prefix, tail)
        form = b"%b%bx-request-id: %b\r\ncontent-length: %d\r\n\r\n"
        return form % (self._head, host_line, self.id, length), prefix, tail
