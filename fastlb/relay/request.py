"""What all samples and attempts of one request share."""

from asyncio import Semaphore

from ..dispatch.lease import Claim
from ..dispatch.ticket import Demand
from ..front.entry import RouteHandler
from ..http.upstream import Message
from ..protocol.dialects import Dialect
from ..protocol.request import Body
from ..telemetry.counters import Counters


class Request:
    """A request that has been read, and so is counted."""

    def __init__(
        self,
        id: bytes,
        handler: RouteHandler,
        dialect: Dialect,
        body: Body,
        demand: Demand,
        joined: bool,
        counters: Counters,
    ) -> None:
        self.id = id
        self.dialect = dialect
        self.info = info = demand.info
        self.body = body
        self.answers = demand.answers  # Each leg gives this many.
        self.joined = joined  # The exchange reads the answers, so it needs whole answers or whole events.
        self.is_billed = handler.has_tenants and handler.served_by != "named_worker"
        self.timeline = handler.begin(id, info.stream, counters)
        self.resumption: Semaphore | None = None  # Its streams may be resumed, in turns that this gives.
        self._handler = handler

    def resume_with(self, turns: Semaphore | None) -> None:
        self.resumption = turns

    def message(self, claim: Claim, edits: bytes, tries: int) -> Message:
        """What the leg to this worker sends. If the request is traced, the leg's span begins here."""
        head, host, key = self._handler.upstream_head, claim.host_line, claim.worker.key_line
        key, trace = key or self._handler.authorization, self.timeline.trace
        if trace is not None:
            head += trace.begin_leg(claim, claim.role, claim.url, claim.endpoint.rank, tries)
        if self.is_billed:
            edits += claim.priority_edit(self._handler.share.class_)
        # An engine echoes any other name, but /v1/responses takes only its own.
        if (choice := self.info.choice) is not None and (choice.has_colon or (choice.given and self.dialect.stores)):
            edits += choice.edit_for(claim.served_name)
        prefix, tail = self.body.prefix, self.body.tail(edits)
        length = len(prefix) + len(tail)
        head = b"%b%b%bx-request-id: %b\r\ncontent-length: %d\r\n\r\n" % (head, host, key, self.id, length)
        return b"%b%b%b" % (head, prefix, tail) if isinstance(prefix, bytes) else (head, prefix, tail)
