"""The metrics port: /metrics, and a status page that shows only what that says."""

from importlib.resources import files

from ..http.client import Body, ClientConnection
from ..http.errors import HttpError
from ..http.fetch import TEXT
from ..http.limits import Budget
from ..http.tasks import RequestTask, TaskSet
from .metrics import EXPOSITION, Metrics

_TYPES = {"index.html": b"text/html", "page.css": b"text/css", "page.js": b"text/javascript"}
_PAGE_HEADERS = (
    b"content-type: %b; charset=utf-8\r\nx-content-type-options: nosniff\r\ncache-control: no-cache\r\n"
    b"content-security-policy: default-src 'self'; img-src data:\r\n"
)


class _Scrape(RequestTask):
    def __init__(self, client: ClientConnection, metrics: Metrics) -> None:
        super().__init__(client, "/metrics", outlives_client=False)
        self._metrics = metrics

    async def answer(self) -> None:
        text = await self._metrics.text()
        if not self.left:
            self.client.respond(200, EXPOSITION, text)

    def fail(self, error: HttpError) -> None:
        if not self.left:
            self.client.respond(error.status, TEXT, error.message.encode())


class MetricsPort:
    denial: HttpError | None = None
    needs_body = False
    budget: Budget | None = None

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._tasks = metrics, TaskSet()

    def serve(self, client: ClientConnection, body: Body) -> None:
        """sglang-router has its metrics at / too, so only a browser gets the page there."""
        name = client.head.path[1:]
        if not name and b"text/html" in client.head.headers.get(b"accept", b""):
            name = "index.html"
        if name in _TYPES:
            client.respond(200, _PAGE_HEADERS % _TYPES[name], (files(__package__) / "page" / name).read_bytes())
        elif name in ("metrics", ""):
            _Scrape(client, self._metrics).start(self._tasks)
        else:
            self.refuse(client, HttpError(404, "The metrics are at /metrics, and the status page is at /."))

    def refuse(self, client: ClientConnection, error: HttpError) -> None:
        client.respond(error.status, TEXT, error.message.encode())

    async def close(self) -> None:
        await self._tasks.cancel()
