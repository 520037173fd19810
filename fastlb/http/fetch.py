"""A whole request and answer as one await, for everything but generation."""

import asyncio
from dataclasses import dataclass
from typing import Any

import orjson

from .deadline import deadline
from .response import Response
from .upstream import Message, Pool, Transfer

JSON = b"content-type: application/json\r\n"
EVENT_STREAM = b"content-type: text/event-stream; charset=utf-8\r\n"
TEXT = b"content-type: text/plain; charset=utf-8\r\n"


@dataclass(frozen=True, slots=True)
class Reply:
    """A whole answer. `headers` holds complete header lines, without those that frame the body."""

    status: int = 200
    body: bytes = b""
    headers: bytes = b""

    @classmethod
    def of(cls, document: object, status: int = 200) -> "Reply":
        return cls(status, orjson.dumps(document), JSON)

    def json(self) -> Any:
        """Return the parsed body, or None if the body is not JSON."""
        try:
            return orjson.loads(self.body)
        except orjson.JSONDecodeError:
            return None

    def fields(self) -> dict[str, Any]:
        """Return the body's members, or no members if the body is not a JSON object."""
        document = self.json()
        return document if isinstance(document, dict) else {}


def bearer(key: str) -> bytes:
    return b"authorization: Bearer %b\r\n" % key.encode()


class _Fetch(Transfer):
    def __init__(self, message: Message) -> None:
        super().__init__(message, streams=False)
        self.reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()

    def on_response(self, response: Response, body: bytes) -> None:
        if not self.reply.done():
            self.reply.set_result(Reply(response.status, body, response.headers))

    def on_failure(self, error: Exception) -> None:
        if not self.reply.done():
            self.reply.set_exception(error if isinstance(error, OSError) else ConnectionError(str(error)))


async def fetch(pool: Pool, message: Message, timeout: float) -> Reply:
    """Raises OSError if there is no whole answer in time."""
    transfer = _Fetch(message)
    pool.send(transfer)
    try:
        async with deadline(timeout):
            return await transfer.reply
    except TimeoutError:
        raise TimeoutError(f"no answer within {timeout:g} s") from None
    finally:
        transfer.cancel()
