"""State in Redis or Valkey, whose pub/sub carries the replicas' messages."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import msgspec
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import AuthenticationError, NoPermissionError, RedisError

from ..fleet.homes import MAX_HOMES
from .store import FORMAT, LIVE_SECS, TIMEOUT_SECS, Batch, Listener, RefusedError, Row, StoreError, check_format

_PAGE = 2000  # This many homes are read at a time.
_EPOCH = b"epoch"  # This field of the records' hash has the format, and a token that changes if the hash is lost.
_BAD_URL = "it must look like redis://USER:PASSWORD@HOST:6379/0, with any of @/?#[] in the password percent-encoded"

# Redis runs each script as one step. Their KEYS are the records, the homes and the replicas.
_BEAT = """
local channel, replica, live_secs = unpack(ARGV)
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local before = redis.call('ZSCORE', KEYS[3], replica) or 0
redis.call('ZADD', KEYS[3], now, replica)
if now - before > tonumber(live_secs) then redis.call('PUBLISH', channel, '') end
return {redis.call('HGET', KEYS[1], 'epoch') or '', redis.call('ZRANGE', KEYS[3], 0, -1, 'WITHSCORES')}
"""
_SAVE = """
local channel, message, max_homes, rows = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
for at = 5, 4 + 3 * rows, 3 do
    local key, stamp, value = unpack(ARGV, at, at + 2)
    if tonumber(string.match(redis.call('HGET', KEYS[1], key) or '0', '^%d+')) <= tonumber(stamp) then
        if value == '' then
            redis.call('HDEL', KEYS[1], key)
        else
            redis.call('HSET', KEYS[1], key, stamp .. ' ' .. value)
        end
    end
end
if #ARGV > 4 + 3 * rows then
    redis.call('RPUSH', KEYS[2], unpack(ARGV, 5 + 3 * rows))
    redis.call('LTRIM', KEYS[2], -max_homes, -1)
end
redis.call('PUBLISH', channel, message)
"""


class RedisStore:
    """One fleet's three keys, one channel for what is saved, and a channel for each replica's gossip.

    Messages travel on two plain connections. Those cost less than the client's pool, and never reconnect unnoticed,
    which would lose messages.
    """

    _listener: Listener

    def __init__(self, url: str, fleet: str, replica: str) -> None:
        """Raises RefusedError, which quotes no part of the URL."""
        password = os.environ.get("FASTLB_STATE_PASSWORD", "").strip("\r\n") or None
        try:
            parts = urlsplit(url)
            if not parts.hostname or not re.fullmatch(r"(/\d*)?", parts.path) or "@" in parts.query + parts.fragment:
                raise ValueError
            verified = {"ssl_check_hostname": True} if parts.scheme == "rediss" else {}
            options = {"password": password, "protocol": 2, "socket_connect_timeout": TIMEOUT_SECS, **verified}
            self._pool = ConnectionPool.from_url(parts.geturl(), socket_timeout=TIMEOUT_SECS, **options)
            untimed = ConnectionPool.from_url(parts.geturl(), socket_timeout=None, **options)
            self._inbox: AbstractConnection = untimed.make_connection()  # type: ignore[no-untyped-call]
            self._outbox: AbstractConnection = untimed.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):
            raise RefusedError(_BAD_URL) from None
        database = self._pool.connection_kwargs.get("db", 0)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/{database}"
        self._client = Redis(connection_pool=self._pool)
        self._keys = [f"fastlb:{fleet}:{name}" for name in ("records", "homes", "replicas")]
        self._channel = f"fastlb:{fleet}:{database}".encode()  # All databases share their channels.
        self._replica = replica
        self._epoch = b""
        self._followed: set[str] = set()
        self._unanswered_since: float | None = None  # The inbox has been silent since a ping at this time.

    async def connect(self, listener: Listener) -> None:
        self._listener, self._followed, self._unanswered_since = listener, set(), None
        with _as_store_errors():
            await self._command("HSETNX", self._keys[0], _EPOCH, f"{FORMAT} {secrets.token_hex(8)}")
            self._epoch = await self._command("HGET", self._keys[0], _EPOCH) or b""
            check_format(_number_in(self._epoch))
            await self._inbox.send_command("SUBSCRIBE", self._channel)
            if await self._inbox.read_response(timeout=TIMEOUT_SECS) is None:
                raise StoreError("it does not answer")

    async def load(self) -> Batch:
        homes: list[bytes] = []
        with _as_store_errors():
            fields = await self._command("HGETALL", self._keys[0])
            # Pages are counted from the end, so homes that are added meanwhile make some repeat, but none be skipped.
            while page := await self._command("LRANGE", self._keys[1], -len(homes) - _PAGE, -len(homes) - 1):
                homes += reversed(page)
                if len(page) < _PAGE:
                    break
        fields.pop(_EPOCH, None)
        rows = [
            Row(key.decode(errors="replace"), _number_in(text), text.partition(b" ")[2]) for key, text in fields.items()
        ]
        return Batch(rows, homes[::-1])

    async def save(self, batch: Batch) -> None:
        rows = [field for row in batch.rows for field in row]
        await self._run(_SAVE, msgspec.msgpack.encode(batch), MAX_HOMES, len(batch.rows), *rows, *batch.homes)

    async def publish(self, gossip: bytes) -> None:
        with _as_store_errors():
            await self._outbox.send_command("PUBLISH", self._channel_of(self._replica), gossip)
            await self._outbox.read_response()

    async def beat(self) -> dict[str, float]:
        epoch, replicas = await self._run(_BEAT, self._replica, LIVE_SECS)
        if epoch != self._epoch:
            raise StoreError("it has lost its content")
        self._unanswered_since = self._unanswered_since or monotonic()
        if not self._inbox.is_connected or monotonic() - self._unanswered_since > LIVE_SECS:
            raise StoreError("its messages no longer arrive")
        beats = {name.decode(): float(time) for name, time in zip(replicas[::2], replicas[1::2], strict=True)}
        now = beats.pop(self._replica)
        others = {name for name, time in beats.items() if now - time <= LIVE_SECS}
        gone, new, self._followed = self._followed - others, others - self._followed, others
        with _as_store_errors():
            await self._inbox.send_command("PING")
            for command, names in (("UNSUBSCRIBE", gone), ("SUBSCRIBE", new)):
                if names:
                    await self._inbox.send_command(command, *map(self._channel_of, names))
        return {name: now - time for name, time in beats.items()}

    async def forget(self, replicas: set[str]) -> None:
        with _as_store_errors():
            await self._command("ZREM", self._keys[2], *replicas)

    async def listen(self) -> None:
        with _as_store_errors():
            while True:
                kind, *message = await self._inbox.read_response()
                self._unanswered_since = None
                if kind == b"message":
                    self._deliver(*message)

    def _deliver(self, channel: bytes, data: bytes) -> None:
        if channel != self._channel:
            self._listener.published(channel.rpartition(b":")[2].decode(), data)
        elif data:
            self._listener.saved(msgspec.msgpack.decode(data, type=Batch))
        else:
            self._listener.replicas_changed()

    async def disconnect(self) -> None:
        for disconnect in (self._inbox.disconnect, self._outbox.disconnect, self._pool.disconnect):
            with suppress(RedisError, OSError):
                await disconnect()

    async def close(self) -> None:
        if self._epoch:
            with suppress(RedisError, OSError):
                await self._command("ZREM", self._keys[2], self._replica)
                await self._command("PUBLISH", self._channel, "")
        await self.disconnect()

    def _channel_of(self, replica: str) -> bytes:
        return b"%b:%b" % (self._channel, replica.encode())

    async def _run(self, script: str, *arguments: object) -> Any:
        with _as_store_errors():
            return await self._command("EVAL", script, len(self._keys), *self._keys, self._channel, *arguments)

    async def _command(self, *words: object) -> Any:
        return await self._client.execute_command(*words)  # type: ignore[no-untyped-call]


def _number_in(text: bytes) -> int:
    if not (number := text.partition(b" ")[0]).isdigit():
        raise RefusedError("it is damaged: a record does not start with a number")
    return int(number)


@contextmanager
def _as_store_errors() -> Iterator[None]:
    try:
        yield
    except (AuthenticationError, NoPermissionError) as error:
        raise RefusedError(f"it refuses the user or the password: {error}") from None
    except (RedisError, OSError, msgspec.DecodeError) as error:
        raise StoreError(str(error).rstrip(".") or type(error).__name__) from None
