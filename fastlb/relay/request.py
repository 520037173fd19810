"""What all samples and attempts of one request share."""

from ..dispatch.lease import Claim
from ..http.client import COPY_LIMIT
from ..http.upstream import Message
from ..protocol.dialects import Dialect
from ..protocol.request import Body, RequestInfo
from .entry import RouteHandler


class Request:
    """A request that has been read, and so is counted."""

    def __init__(
        self, id: bytes, handler: RouteHandler, dialect: Dialect, info: RequestInfo, body: Body, joined: bool
    ) -> None:
        self.id = id
        self.dialect = dialect
        self.info = info
        self.body = body
        self.joined = joined  # The exchange reads the answers, so it needs whole answers or whole events.
        self.timeline = handler.begin(id, info.stream)
        self._handler = handler

    def framed(self, edits: bytes) -> Message:
        """All that follows the Host line. Legs with the same edits share it."""
        prefix, tail = self.body.prefix, self.body.tail(edits)
        length = len(prefix) + len(tail)
        lines = b"x-request-id: %b\r\ncontent-length: %d\r\n\r\n" % (self.id, length)
        return b"".join((lines, prefix, tail)) if length < COPY_LIMIT else (lines, prefix, tail)

    def message(self, claim: Claim, framed: Message, tries: int) -> Message:
        """What the leg to this worker sends. If the request is traced, the leg's span begins here."""
        head, lines, trace = self._handler.upstream_head, claim.host_line, self.timeline.trace
        if key_line := claim.worker.key_line or self._handler.authorization:
            lines += key_line
        if trace is not None:
            lines += trace.begin_leg(claim, claim.role, claim.url, claim.endpoint.rank, tries)
        return head + lines + framed if isinstance(framed, bytes) else (head + lines, *framed)
