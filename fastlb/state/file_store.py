"""State in a SQLite file."""

import asyncio
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

from ..fleet.homes import MAX_HOMES
from .presence import Presence
from .store import FORMAT, TIMEOUT_SECS, Batch, Listener, RefusedError, Row, StoreError, check_format

T = TypeVar("T")

_APPLICATION = int.from_bytes(b"fslb")
_POLL_SECS = 0.05
_SCHEMA = (
    "CREATE TABLE records (key TEXT PRIMARY KEY, stamp INTEGER NOT NULL, value BLOB NOT NULL, crc INTEGER NOT NULL)",
    "CREATE TABLE homes (number INTEGER PRIMARY KEY, home BLOB NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMAT}",
)


class FileStore:
    """The store of one router. During a restart the old and the new router both use it, and poll it for changes.

    One thread does all work on the file. A save has reached the disk when it returns. Nothing is written to a file that
    has not passed every check, which is why there is no write-ahead log: closing one would write to the file.
    """

    _listener: Listener

    def __init__(self, path: str, replica: str, may_share: bool) -> None:
        self.name = os.path.realpath(os.path.expanduser(path))
        self._replica, self._may_share = replica, may_share
        self._thread = ThreadPoolExecutor(1, "fastlb-state")
        self._presence: Presence | None = None
        self._connection: sqlite3.Connection | None = None
        self._others: set[str] = set()
        self._inode = self._version = self._last_home = 0

    async def connect(self, listener: Listener) -> None:
        self._listener = listener
        try:
            await self._call(self._open)
        except StoreError as error:
            raise RefusedError(str(error)) from None

    async def load(self) -> Batch:
        self._last_home = 0
        return await self._call(self._read)

    async def save(self, batch: Batch) -> None:
        await self._call(lambda: self._write(batch))

    async def publish(self, gossip: bytes) -> None:
        """Two routers share a file only for a moment, so they do without each other's gossip."""

    async def beat(self) -> dict[str, float]:
        self._others, batch = await self._call(self._poll)
        if batch is not None:
            self._listener.saved(batch)
        return dict.fromkeys(self._others, 0)

    async def forget(self, replicas: set[str]) -> None:
        """No replica vanishes here, since the kernel knows which processes live."""

    async def listen(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECS if self._others else 10 * _POLL_SECS)
            if self._others != set(await self.beat()):
                self._listener.replicas_changed()

    async def disconnect(self) -> None:
        with suppress(StoreError):
            await self._call(self._shut)

    async def close(self) -> None:
        await self.disconnect()
        self._thread.shutdown()
        if self._presence is not None:
            self._presence.close()

    async def _call(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except OSError as error:
            raise StoreError(str(error)) from None
        except (sqlite3.Error, UnicodeError) as error:
            # A full disk or a lock may pass. The plainest error code stands for a table or a column that is missing.
            if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorname != "SQLITE_ERROR":
                raise StoreError(str(error)) from None
            raise RefusedError(f"it is damaged, or is no state file: {error}") from None

    # The thread runs the rest.

    def _open(self) -> None:
        if os.path.exists(self.name) and not os.path.isfile(self.name):
            raise RefusedError("it is no regular file")
        os.makedirs(os.path.dirname(self.name), 0o700, exist_ok=True)
        if self._presence is None:
            self._presence = Presence(self.name + "-lock", self._replica)
            if self._presence.others() and not self._may_share:
                raise RefusedError(
                    "another router uses it; to take over from that one, start this one with --reuse-port"
                )
        with suppress(FileExistsError):
            os.close(os.open(self.name, os.O_CREAT | os.O_EXCL, 0o600))
        self._inode = os.stat(self.name).st_ino
        self._connection = sqlite3.connect(self.name, TIMEOUT_SECS, isolation_level=None)
        self._connection.execute("PRAGMA synchronous = EXTRA")
        with self._transaction("IMMEDIATE") as connection:
            if not os.path.getsize(self.name):
                for statement in _SCHEMA:
                    connection.execute(statement)
            if self._pragma("application_id") != _APPLICATION:
                raise RefusedError("it is no state file of fastlb")
            check_format(self._pragma("user_version"))
            if (verdict := connection.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise RefusedError(f"it is damaged: {' '.join(verdict.split())}")
            self._version = self._pragma("data_version")
        if os.stat(self.name).st_mode & 0o077:
            os.chmod(self.name, 0o600)

    def _shut(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _poll(self) -> tuple[set[str], Batch | None]:
        others = self._presence.others() if self._presence else set()
        if os.stat(self.name).st_ino != self._inode:
            raise StoreError("the file was replaced")
        return others, self._read() if self._pragma("data_version") != self._version else None

    def _read(self) -> Batch:
        """All records, and the homes since the last reading."""
        with self._transaction("DEFERRED") as connection:
            records = connection.execute("SELECT key, stamp, value, crc FROM records").fetchall()
            query = "SELECT number, home FROM homes WHERE number > ? ORDER BY number"
            homes = connection.execute(query, (self._last_home,)).fetchall()
            self._version = self._pragma("data_version")
        rows = [Row(*each[:3]) for each in records]
        for row, (*_, crc) in zip(rows, records, strict=True):
            if not isinstance(row.value, bytes) or _checksum(row) != crc:
                raise RefusedError(f"it is damaged: the record {row.key!r:.100} fails its checksum")
        self._last_home = homes[-1][0] if homes else self._last_home
        return Batch(rows, [home for _, home in homes])

    def _write(self, batch: Batch) -> None:
        with self._transaction("IMMEDIATE") as connection:
            connection.executemany("DELETE FROM records WHERE key = ? AND stamp <= ?", [row[:2] for row in batch.rows])
            kept = [(*row, _checksum(row)) for row in batch.rows if row.value]
            connection.executemany("INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?)", kept)
            connection.executemany("INSERT INTO homes (home) VALUES (?)", zip(batch.homes))
            connection.execute("DELETE FROM homes WHERE number <= (SELECT max(number) FROM homes) - ?", (MAX_HOMES,))

    @property
    def _open_connection(self) -> sqlite3.Connection:
        if self._connection is None:
            raise StoreError("the file is not open")
        return self._connection

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        with self._open_connection as connection:
            connection.execute(f"BEGIN {kind}")
            yield connection

    def _pragma(self, name: str) -> int:
        return int(self._open_connection.execute(f"PRAGMA {name}").fetchone()[0])


def _checksum(row: Row) -> int:
    """SQLite checks its pages' structure, but not their content."""
    return zlib.crc32(row.value, zlib.crc32(f"{row.key} {row.stamp}".encode()))
