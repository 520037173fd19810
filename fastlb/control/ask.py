"""A request to a control endpoint."""

from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import parse_qsl

import msgspec

from ..fleet.worker import Worker
from ..http.client import Body
from ..http.errors import HttpError
from ..http.fetch import JSON, Reply
from ..protocol.routes import Access
from ..relay.entry import Entry

T = TypeVar("T")


class _AnyObject(msgspec.Struct):
    pass


@dataclass
class Ask:
    entry: Entry
    id: bytes
    body: Body
    workers: dict[str, None] = field(default_factory=dict)  # that were called for it
    left: bool = False  # its client

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.entry.head.query.decode("latin-1")))

    @property
    def params(self) -> dict[str, str]:
        return self.entry.params

    def read(self, shape: type[T]) -> T:
        """The body's fields, as leniently as the engine reads them."""
        try:
            return msgspec.json.decode(self.body.strip() or b"{}", type=shape, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise HttpError(400, f"Bad request body: {error}") from None

    def document(self) -> msgspec.Raw:
        """The body as it is, but {} for none: SGLang 1.0.1 wants one where earlier versions did not."""
        self.read(_AnyObject)
        return msgspec.Raw(bytes(self.body).strip() or b"{}")

    async def forward(
        self,
        worker: Worker,
        target: bytes | None = None,
        document: object = None,
        *,
        method: str | None = None,
        access: Access | None = None,
        timeout: float | None = None,
    ) -> Reply:
        """Send this request to `worker`, but for what is given. Raises OSError."""
        entry = self.entry
        self.workers[worker.url] = None
        return await worker.call(
            method or ("GET" if entry.head.method == "HEAD" else entry.head.method),
            target or entry.target,
            self.body if document is None else msgspec.json.encode(document),
            access=access or entry.route.access,
            headers=(entry.forwarded if document is None else JSON) + b"x-request-id: %b\r\n" % self.id,
            authorization=entry.authorization,
            timeout=timeout,
        )
