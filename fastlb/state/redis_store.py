"""State in Redis or Valkey, whose pub/sub carries the replicas' messages."""

import asyncio
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import msgspec
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import AuthenticationError, MovedError, NoPermissionError, RedisError

from ..fleet.homes import MAX_HOMES
from ..http.address import bracketed
from .store import FORMAT, LIVE_SECS, TIMEOUT_SECS, Batch, Listener, RefusedError, Row, StoreError, checked_format

_PAGE = 2000  # This many homes are read at a time.
_EPOCH = b"epoch"  # This field of the records' hash has the format, and a token that changes if the hash is lost.
_BAD_URL = "it must look like redis://USER:PASSWORD@HOST:6379/0, with any of @/?#[] in the password percent-encoded"

# Redis runs each script as one step. Each has one key, since a server in cluster mode may keep the keys apart.
_BEAT = """
local channel, replica, live_secs = unpack(ARGV)
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local before = redis.call('ZSCORE', KEYS[1], replica) or 0
redis.call('ZADD', KEYS[1], now, replica)
if now - before > tonumber(live_secs) then redis.call('PUBLISH', channel, '') end
return redis.call('ZRANGE', KEYS[1], 0, -1, 'WITHSCORES')
"""
_SAVE_ROWS = """
local channel, message, token, format, newest = unpack(ARGV, 1, 5)
local marked, their_token = string.match(redis.call('HGET', KEYS[1], 'epoch') or '', '^(%d+) (.*)')
if their_token ~= token or tonumber(marked) > tonumber(newest) then return redis.error_reply('it has been replaced') end
redis.call('HSET', KEYS[1], 'epoch', format .. ' ' .. token)
for at = 6, #ARGV, 3 do
    local key, stamp, value = unpack(ARGV, at, at + 2)
    if tonumber(string.match(redis.call('HGET', KEYS[1], key) or '0', '^%d+')) <= tonumber(stamp) then
        if value == '' then
            redis.call('HDEL', KEYS[1], key)
        else
            redis.call('HSET', KEYS[1], key, stamp .. ' ' .. value)
        end
    end
end
redis.call('PUBLISH', channel, message)
"""
_SAVE_HOMES = """
local channel, message, max_homes = unpack(ARGV, 1, 3)
redis.call('RPUSH', KEYS[1], unpack(ARGV, 4))
redis.call('LTRIM', KEYS[1], -max_homes, -1)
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
        self._password = os.environ.get("FASTLB_STATE_PASSWORD", "").strip("\r\n") or None
        try:
            self._url = parts = urlsplit(url)
            if not parts.hostname or not re.fullmatch(r"(/\d*)?", parts.path) or "@" in parts.query + parts.fragment:
                raise ValueError
            self._address = parts.netloc.rpartition("@")[2]
            untimed = self._pool_at(self._address, None)
            self._inbox: AbstractConnection = untimed.make_connection()  # type: ignore[no-untyped-call]
            self._outbox: AbstractConnection = untimed.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):
            raise RefusedError(_BAD_URL) from None
        database = untimed.connection_kwargs.get("db", 0)
        self.name = f"{parts.scheme}://{self._address}/{database}"
        self._records, self._homes, self._replicas = (
            f"fastlb:{fleet}:{each}" for each in ("records", "homes", "replicas")
        )
        self._channel = f"fastlb:{fleet}:{database}".encode()  # All databases share their channels.
        self._clients: dict[str, Redis] = {}  # The key is a server's address.
        self._moved: dict[str, str] = {}  # In a cluster, each of these keys is on the server at this address.
        self._sending = asyncio.Lock()
        self._replica = replica
        self._token = b""
        self._followed: set[str] = set()
        self._unanswered_since: float | None = None  # The inbox has been silent since a ping at this time.

    def _pool_at(self, address: str, timeout: float | None) -> ConnectionPool:
        url = self._url._replace(netloc="".join(self._url.netloc.rpartition("@")[:2]) + address)
        options: dict[str, Any] = {"ssl_check_hostname": True} if url.scheme == "rediss" else {}
        options |= {"password": self._password, "protocol": 2, "socket_connect_timeout": TIMEOUT_SECS}
        return ConnectionPool.from_url(url.geturl(), socket_timeout=timeout, **options)

    async def connect(self, listener: Listener) -> int:
        self._listener, self._followed, self._moved, self._unanswered_since = listener, set(), {}, None
        await self._command("", "TIME")  # Inside a script, the refusal of this command would not name it.
        await self._on(self._records, "HSETNX", _EPOCH, f"1 {secrets.token_hex(8)}")
        format, self._token = await self._read_epoch()
        with _as_store_errors():
            await self._inbox.send_command("SUBSCRIBE", self._channel)
            if await self._inbox.read_response(timeout=TIMEOUT_SECS) is None:
                raise StoreError("it does not answer")
        return format

    async def _read_epoch(self) -> tuple[int, bytes]:
        if (epoch := await self._on(self._records, "HGET", _EPOCH)) is None:
            raise StoreError("it has lost its content")
        return checked_format(_number_in(epoch)), epoch.partition(b" ")[2]

    async def load_rows(self) -> list[Row]:
        fields = await self._on(self._records, "HGETALL")
        fields.pop(_EPOCH, None)
        return [
            Row(key.decode(errors="replace"), _number_in(text), text.partition(b" ")[2]) for key, text in fields.items()
        ]

    async def load_homes(self) -> list[bytes]:
        homes: list[bytes] = []
        # Pages are counted from the end, so homes that are added meanwhile make some repeat, but none be skipped.
        while page := await self._on(self._homes, "LRANGE", -len(homes) - _PAGE, -len(homes) - 1):
            homes += reversed(page)
            if len(page) < _PAGE:
                break
        return homes[::-1]

    async def save(self, batch: Batch, format: int) -> None:
        if batch.rows or not batch.homes:
            message, rows = msgspec.msgpack.encode(Batch(batch.rows, [])), chain.from_iterable(batch.rows)
            await self._run(self._records, _SAVE_ROWS, message, self._token, format, FORMAT, *rows)
        if batch.homes:
            message = msgspec.msgpack.encode(Batch([], batch.homes))
            await self._run(self._homes, _SAVE_HOMES, message, MAX_HOMES, *batch.homes)

    async def publish(self, gossip: bytes) -> None:
        await self._send("PUBLISH", self._channel_of(self._replica), gossip)

    async def _send(self, *words: object) -> None:
        with _as_store_errors():
            async with asyncio.timeout(TIMEOUT_SECS), self._sending:
                await self._outbox.send_command(*words)
                await self._outbox.read_response()

    async def beat(self) -> dict[str, float]:
        replicas = await self._run(self._replicas, _BEAT, self._replica, LIVE_SECS)
        if (await self._read_epoch())[1] != self._token:
            raise StoreError("it has lost its content")
        await self._send("PING")  # A server with an idle `timeout` spares only connections that are subscribed.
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
        await self._on(self._replicas, "ZREM", *replicas)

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
        each: Any
        for each in (self._inbox, self._outbox, *(client.connection_pool for client in self._clients.values())):
            with suppress(RedisError, OSError):
                await each.disconnect()

    async def close(self) -> None:
        if self._token:
            with suppress(StoreError):
                await self.forget({self._replica})
                await self._command("", "PUBLISH", self._channel, "")
        await self.disconnect()

    def _channel_of(self, replica: str) -> bytes:
        return b"%b:%b" % (self._channel, replica.encode())

    async def _on(self, key: str, command: str, *arguments: object) -> Any:
        return await self._command(key, command, key, *arguments)

    async def _run(self, key: str, script: str, *arguments: object) -> Any:
        return await self._command(key, "EVAL", script, 1, key, self._channel, *arguments)

    async def _command(self, key: str, *words: object) -> Any:
        """Send a command to the server that has `key`. In a cluster, any other server names that one."""
        with _as_store_errors():
            try:
                return await self._command_at(self._moved.get(key, self._address), words)
            except MovedError as moved:
                self._moved[key] = f"{bracketed(moved.host or str(self._url.hostname))}:{moved.port}"
                return await self._command_at(self._moved[key], words)

    async def _command_at(self, address: str, words: tuple[object, ...]) -> Any:
        if address not in self._clients:
            self._clients[address] = Redis(connection_pool=self._pool_at(address, TIMEOUT_SECS))
        return await self._clients[address].execute_command(*words)  # type: ignore[no-untyped-call]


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
