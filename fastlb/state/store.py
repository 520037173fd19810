"""What a router asks of a store."""

from typing import NamedTuple, Protocol

FORMAT = 2  # This is the newest version of what is stored. A router reads and writes every version up to it.
LIVE_SECS = 4.0  # A replica that has not called `beat` for this long has vanished: it is dead, or cut off.
TIMEOUT_SECS = 3.0


class StoreError(Exception):
    """The store cannot be used now."""


class RefusedError(StoreError):
    """The store cannot be used until someone has looked into it, so a router does not start with it."""


class Row(NamedTuple):
    """A record as a store sees it. It replaces a row that is no later, or with an empty `value` erases that."""

    key: str
    stamp: int
    value: bytes


class Batch(NamedTuple):
    rows: list[Row]
    homes: list[bytes]  # The store keeps the last MAX_HOMES of these, in their order.


class Listener(Protocol):
    """Hears what other replicas do. `saved` may also be given what the listener already has."""

    def saved(self, batch: Batch) -> None: ...
    def published(self, replica: str, gossip: bytes) -> None: ...
    def replicas_changed(self) -> None: ...


class Store(Protocol):
    """Keeps rows and homes, knows which replicas live, and carries their messages. Its methods raise StoreError.

    From `connect` on, the listener misses nothing that another replica saves, or else `listen` or `beat` raises.
    """

    name: str  # This names the store in logs and replies, and so holds no password.

    async def connect(self, listener: Listener) -> int:
        """Returns the format that the store is marked with. A new store has format 1, which every router can share."""

    async def load_rows(self) -> list[Row]: ...
    async def load_homes(self) -> list[bytes]: ...

    async def save(self, batch: Batch, format: int) -> None:
        """The rows and the mark of their format are saved together or not at all."""

    async def publish(self, gossip: bytes) -> None: ...

    async def beat(self) -> dict[str, float]:
        """Say that this replica lives. Returns the others that may, each with the seconds since it last said so."""

    async def forget(self, replicas: set[str]) -> None:
        """These replicas are dead, though they never said so."""

    async def listen(self) -> None:
        """Feed the listener until cancelled."""

    async def disconnect(self) -> None:
        """Drop the connection. This does not raise."""

    async def close(self) -> None:
        """Disconnect for good, and no longer count as live. This does not raise."""


def checked_format(found: int) -> int:
    if found > FORMAT:
        raise RefusedError(f"it has format {found}, which a newer fastlb wrote; this one reads up to {FORMAT}")
    if found < 1:
        raise RefusedError("it is damaged: it names no format")
    return found
