"""The benchmarks' HTTP client. It is light, keeps its connection, and can time the tokens of an event stream."""

import asyncio
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

import httptools
import orjson

_IDLE_SECONDS = 3  # SGLang closes an idle connection after 5 s, and a request that crossed that close would fail.


class RequestFailed(Exception):
    """A request got no whole 200. The message names the cause, and `status` is set if that was a refusal."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Stream:
    """The timing of one streamed answer. `arrivals` has the time of each event that held output."""

    began: float
    on_first_output: Callable[[], object] = lambda: None
    ended: float = 0
    arrivals: "array[float]" = field(default_factory=lambda: array("d"))
    _reported_tokens: int = 0
    _counts: dict[str, Any] = field(default_factory=dict)
    _unfinished_line: bytes = b""

    @property
    def tokens(self) -> int:
        return self._reported_tokens or len(self.arrivals)

    @property
    def input_tokens(self) -> int:
        return int(self._counts.get("prompt_tokens") or 0)

    @property
    def cached_tokens(self) -> int:
        return int((self._counts.get("prompt_tokens_details") or self._counts).get("cached_tokens") or 0)

    def feed(self, data: bytes) -> None:
        now = time.perf_counter()
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for payload in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if payload == b"[DONE]":
                self.ended = now
            elif self._holds_output(orjson.loads(payload)):
                self.arrivals.append(now)
                if len(self.arrivals) == 1:
                    self.on_first_output()

    def _holds_output(self, event: dict[str, Any]) -> bool:
        if error := event.get("error"):
            raise RequestFailed(f"error in the stream: {error}"[:200])
        counts = event.get("meta_info") or event.get("usage") or {}
        self._counts = counts or self._counts
        before = self._reported_tokens
        self._reported_tokens = int(counts.get("completion_tokens") or before)
        choice = (event.get("choices") or [{}])[0]
        if "abort" in (choice.get("finish_reason"), (counts.get("finish_reason") or {}).get("type")):
            raise RequestFailed("aborted")
        if "meta_info" in event:
            return self._reported_tokens > before
        delta = choice.get("delta") or {}
        return bool(choice.get("text") or any(map(delta.get, ("content", "reasoning_content", "tool_calls"))))


class _Response:
    """Collects one response through the callbacks of httptools."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.pieces: list[bytes] = []
        self.complete = self.keep_alive = False

    def on_body(self, data: bytes) -> None:
        self.pieces.append(data)

    def on_message_complete(self) -> None:
        self.complete, self.keep_alive = True, self.parser.should_keep_alive()


class Connection:
    """A client that makes one request at a time, and connects or reconnects when it needs to.

    Any answer but a whole 200 raises RequestFailed. The socket is kept only after a whole answer that allows it.
    """

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self._url = urlsplit(url if "://" in url else f"http://{url}")
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise ValueError("not an http or https URL")
        self._tls = self._url.scheme == "https"
        self._port = self._url.port or (443 if self._tls else 80)
        self._prefix = self._url.path.rstrip("/").removesuffix("/v1")
        self._headers = f"Host: {self._url.netloc}\r\nContent-Type: application/json\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key.strip()}\r\n"
        self._timeout = timeout
        self._open: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._used_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    async def fetch(self, path: str, body: bytes = b"") -> bytes:
        """POST `body`, or GET if there is none, and return the whole answer."""
        answer = bytearray()
        await self._request("POST" if body else "GET", path, body, answer.extend)
        return bytes(answer)

    async def model(self) -> str:
        listing = await self.fetch("/v1/models")
        try:
            return str(orjson.loads(listing)["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise RequestFailed("/v1/models names no model; give --model") from None

    async def stream(
        self, path: str, body: bytes, began: float, on_first_output: Callable[[], object] = lambda: None
    ) -> Stream:
        stream = Stream(began, on_first_output)
        await self._request("POST", path, body, stream.feed)
        if not stream.ended:
            raise RequestFailed("the stream ended without [DONE]")
        return stream

    async def _request(self, method: str, path: str, body: bytes, on_body: Callable[[bytes], None]) -> None:
        head = f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}\r\n\r\n"
        response = _Response()
        try:
            async with asyncio.timeout(self._timeout):
                reader, writer = await self._connect()
                writer.write(head.encode() + body)
                while not response.complete:
                    if not (data := await reader.read(1 << 18)):
                        raise RequestFailed("the connection closed before the answer ended")
                    response.parser.feed_data(data)
                    if response.parser.get_status_code() == 200:
                        on_body(b"".join(response.pieces))
                        response.pieces.clear()
        except TimeoutError:
            raise RequestFailed(f"no whole answer in {self._timeout:g} s") from None
        except (OSError, httptools.HttpParserError, orjson.JSONDecodeError) as error:
            raise RequestFailed(f"{type(error).__name__}: {error}") from None
        finally:
            self._used_at = time.perf_counter()
            if not response.keep_alive:
                self._close()
        if (status := response.parser.get_status_code()) != 200:
            raise RequestFailed(f"status {status}: {b''.join(response.pieces)[:160].decode(errors='replace')}", status)

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        is_stale = time.perf_counter() - self._used_at > _IDLE_SECONDS
        if self._open and (is_stale or self._open[0].at_eof() or self._open[1].is_closing()):
            self._close()
        self._open = self._open or await asyncio.open_connection(self._url.hostname, self._port, ssl=self._tls or None)
        return self._open

    def _close(self) -> None:
        if self._open:
            self._open[1].close()
            self._open = None


async def fetch(port: int, path: str, body: bytes = b"", timeout: float = 120, api_key: str = "") -> bytes:
    """Make one request on a new connection to a port of this machine. Raises RequestFailed."""
    with Connection(f"127.0.0.1:{port}", api_key, timeout) as connection:
        return await connection.fetch(path, body)


def call(port: int, path: str, body: bytes = b"", api_key: str = "") -> bytes:
    """Do the same as `fetch`, in a thread that runs no event loop."""
    return asyncio.run(fetch(port, path, body, api_key=api_key))
