"""A request to a control endpoint."""

from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import parse_qsl

import msgspec

from ..dispatch.dispatchers import Dispatchers
from ..fleet.fleets import Fleets
from ..fleet.registry import Registry
from ..fleet.worker import Worker
from ..front.entry import RouteHandler
from ..http.client import Body
from ..http.errors import HttpError
from ..http.fetch import JSON, Reply
from ..http.tasks import RequestTask
from ..options import word
from ..protocol.bodies import BadRequestError, is_blank, read_body
from ..protocol.routes import Access
from .fanout import QUICK_SECS

T = TypeVar("T")


class _AnyObject(msgspec.Struct):
    pass


@dataclass
class AdminRequest:
    handler: RouteHandler
    id: bytes
    body: Body
    task: RequestTask
    dispatchers: Dispatchers
    registry: Registry
    workers: dict[str, None] = field(default_factory=dict)  # These workers were called, for the access log.

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.handler.head.query.decode("latin-1")))

    @property
    def model(self) -> str:
        """The model that ?model= names, if the router has several. Otherwise it is empty. Raises HttpError."""
        spelled = self.handler.model if self.registry.args.enable_igw else b""
        return self.dispatchers.choose(spelled, b"").model if spelled else ""

    @property
    def fleets(self) -> Fleets:
        """The fleet of that model, or else all. Raises HttpError."""
        return Fleets([self.registry.fleets[model]]) if (model := self.model) else self.registry.all

    @property
    def is_forced(self) -> bool:
        """Whether the caller insists, with ?force=true, on a call that the router would refuse as unsafe."""
        return word(self.query.get("force", "")) in ("true", "1", "yes")

    @property
    def params(self) -> dict[str, str]:
        return self.handler.params

    def read(self, shape: type[T]) -> T:
        try:
            return read_body(self.body, shape)
        except BadRequestError as error:
            raise HttpError(400, str(error)) from None

    def read_query(self, shape: type[T]) -> T:
        try:
            return msgspec.convert(self.query, shape, strict=False)
        except msgspec.ValidationError as error:
            raise HttpError(400, f"Bad query: {error}") from None

    def document(self) -> msgspec.Raw:
        """The body as it is, but {} for none: SGLang 1.0.1 wants one where earlier versions did not."""
        self.read(_AnyObject)
        return msgspec.Raw(b"{}" if is_blank(self.body) else memoryview(self.body))

    async def ask(self, worker: Worker, target: bytes | None = None) -> Reply:
        """Forward a request that only reads. Raises OSError."""
        return await self.forward(worker, target, timeout=QUICK_SECS, read_only=True)

    async def forward(
        self,
        worker: Worker,
        target: bytes | None = None,
        document: object = None,
        *,
        method: str | None = None,
        access: Access | None = None,
        timeout: float | None = None,
        read_only: bool = False,
    ) -> Reply:
        """Send this request to `worker`, changed by whatever else is given. Raises OSError."""
        handler = self.handler
        self.workers[worker.url] = None
        if document is None:
            body = memoryview(self.body)
        else:  # All workers share one copy of a document that is already encoded.
            body = memoryview(document if isinstance(document, msgspec.Raw) else msgspec.json.encode(document))
        return await worker.call(
            method or ("GET" if handler.head.method == "HEAD" else handler.head.method),
            target or handler.target,
            body,
            access=access or handler.route.access,
            headers=(handler.forwarded if document is None else JSON) + b"x-request-id: %b\r\n" % self.id,
            authorization=handler.authorization,
            timeout=timeout,
            read_only=read_only,
        )
