"""State in a SQLite file."""

import asyncio
import fcntl
import os
import sqlite3
import struct
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

from ..fleet.homes import MAX_HOMES
from .store import TIMEOUT_SECS, Batch, Listener, RefusedError, Row, StoreError, checked_format

T = TypeVar("T")

_APPLICATION = int.from_bytes(b"fslb")
_POLL_SECS = 0.05
_SCHEMA = (
    "CREATE TABLE records (key TEXT PRIMARY KEY, stamp INTEGER NOT NULL, value BLOB NOT NULL, crc INTEGER NOT NULL)",
    "CREATE TABLE homes (number INTEGER PRIMARY KEY, home BLOB NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION}",
    "PRAGMA user_version = 1",
)
_FLOCK = struct.Struct("hhqqi4x")  # This is Linux's `struct flock`: type, whence, start, length and pid.
_END = 2**62


class Presence:
    """Each router locks the byte of a file that its name gives. The kernel lifts the lock however the router ends."""

    def __init__(self, path: str, replica: str) -> None:
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
        fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, int(replica, 16), 1, 0))

    def others(self, start: int = 0, end: int = _END) -> set[str]:
        """The kernel names any one lock in a range, so the search goes on to both sides of that."""
        if start >= end:
            return set()
        wanted = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
        kind, _, at, length, _ = _FLOCK.unpack(fcntl.fcntl(self._file, fcntl.F_OFD_GETLK, wanted))
        if kind == fcntl.F_UNLCK:
            return set()
        return {f"{at:x}"} | self.others(start, at) | self.others(at + length if length else end, end)

    def close(self) -> None:
        self._file.close()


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

    async def connect(self, listener: Listener) -> int:
        self._listener = listener
        try:
            return await self._call(self._open)
        except StoreError as error:
            raise RefusedError(str(error)) from None

    async def load_rows(self) -> list[Row]:
        return await self._call(self._read_rows)

    async def load_homes(self) -> list[bytes]:
        self._last_home = 0
        return await self._call(self._read_homes)

    async def save(self, batch: Batch, format: int) -> None:
        await self._call(lambda: self._write(batch, format))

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

    def _open(self) -> int:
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
        with self._transaction() as connection:
            if not os.path.getsize(self.name):
                for statement in _SCHEMA:
                    connection.execute(statement)
            if self._pragma("application_id") != _APPLICATION:
                raise RefusedError("it is no state file of fastlb")
            format = checked_format(self._pragma("user_version"))
            if (verdict := connection.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise RefusedError(f"it is damaged: {' '.join(verdict.split())}")
            self._version = self._pragma("data_version")
        if os.stat(self.name).st_mode & 0o077:
            os.chmod(self.name, 0o600)
        return format

    def _shut(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _poll(self) -> tuple[set[str], Batch | None]:
        others = self._presence.others() if self._presence else set()
        if os.stat(self.name).st_ino != self._inode:
            raise StoreError("the file was replaced")
        earlier, self._version = self._version, self._pragma("data_version")
        return others, Batch(self._read_rows(), self._read_homes()) if self._version != earlier else None

    def _read_rows(self) -> list[Row]:
        stored = self._open_connection.execute("SELECT key, stamp, value, crc FROM records").fetchall()
        rows = [Row(*each[:3]) for each in stored]
        for row, (*_, crc) in zip(rows, stored, strict=True):
            if not isinstance(row.value, bytes) or _checksum(row) != crc:
                raise RefusedError(f"it is damaged: the record {row.key!r:.100} fails its checksum")
        return rows

    def _read_homes(self) -> list[bytes]:
        """The homes since the last reading."""
        query = "SELECT number, home FROM homes WHERE number > ? ORDER BY number"
        homes = self._open_connection.execute(query, (self._last_home,)).fetchall()
        self._last_home = homes[-1][0] if homes else self._last_home
        return [home for _, home in homes]

    def _write(self, batch: Batch, format: int) -> None:
        with self._transaction() as connection:
            if checked_format(self._pragma("user_version")) != format:
                connection.execute(f"PRAGMA user_version = {format}")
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
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._open_connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def _pragma(self, name: str) -> int:
        return int(self._open_connection.execute(f"PRAGMA {name}").fetchone()[0])


def _checksum(row: Row) -> int:
    """SQLite checks its pages' structure, but not their content."""
    return zlib.crc32(row.value, zlib.crc32(f"{row.key} {row.stamp}".encode()))
