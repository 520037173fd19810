"""What is stored: admins' decisions, what the workers could not tell a new router, and homes.

Class names, field names and the order of a tuple's fields are the format. A field that has a default can be added.
"""

from typing import NamedTuple

import msgspec

from ..roles import Role

Serial = float | str  # This tells the engine processes at one URL apart.


class Record(msgspec.Struct, frozen=True):
    """A record is found by its class and a name, which is a worker's URL unless its class says otherwise."""


class Added(Record, frozen=True, omit_defaults=True):
    role: Role
    bootstrap_host: str | None
    bootstrap_port: int | None
    api_key: str | None
    model: str | None = None  # This takes the place of the name that it serves. These three need --enable-igw.
    aliases: tuple[str, ...] = ()
    policy: str | None = None


class Removed(Record, frozen=True):
    """The worker stays out, although the command line or pod discovery lists it."""


class Cordoned(Record, frozen=True, omit_defaults=True):
    deadline: float | None = None  # Its requests move at this Unix time.


class Switching(Record, frozen=True):
    """The worker is switching roles, for as long as this replica lives."""

    replica: str


class Condition(Record, frozen=True):
    """What calls through the router have done to one engine process."""

    serial: Serial
    role: Role
    bootstrap_port: int | None = None
    suspended: frozenset[str] = frozenset()
    refused_call: str | None = None
    role_unknown: str | None = None
    released: frozenset[str] | None = None  # It has released these memory tags. None means those that `Pause` says.


class StaleAdapters(Record, frozen=True):
    """The worker may hold older adapters under the names of the present ones."""


class Adapter(Record, frozen=True):
    """The last load or unload of the LoRA adapter of this name."""

    body: bytes | None  # None stands for an unload.
    authorization: bytes  # This is the caller's key, where only callers have the workers' key.


class Group(Record, frozen=True):
    """The weight-update group of this name."""

    members: dict[str, Serial]


class Updating(Record, frozen=True):
    """The replica of this name is updating weights, pausing or releasing memory, for as long as it lives."""


class Pause(Record, frozen=True):
    """The fleet is paused, or has released memory. This record and the next two have the empty name."""

    parts: frozenset[str]
    serials: frozenset[Serial]  # These processes were told.


SavedLabel = tuple[str | None, str | None]  # A weight_version and a model_path.


class SavedProcess(NamedTuple):
    """What the ledger knows of one process. `fleet/ledger.py` explains the fields."""

    process: tuple[str, Serial, SavedLabel, float]  # Its URL, its serial, its label at launch and its start.
    reported: SavedLabel
    label: SavedLabel
    weights: SavedLabel
    fence: tuple[str, bool, bool] | None
    staged: SavedLabel | None
    stale: frozenset[str | None]
    relayed: bool
    member: bool


class SavedLedger(NamedTuple):
    updates: int
    processes: tuple[SavedProcess, ...]
    latest: SavedProcess | None


class Weights(Record, frozen=True):
    ledger: SavedLedger


class Tensors(Record, frozen=True):
    """The names of the tensors that were trained. They are many and seldom change, so `Weights` leaves them out."""

    names: frozenset[str]


OF_A_MODEL = (Adapter, Group, Updating, Pause, Weights, Tensors)  # The others are about a worker, of whatever model.


class Home(NamedTuple):
    """Where a session, a stored response or a routing key lives."""

    key: int
    url: str | None  # None stands for a session that was closed.
    rank: int | None
    since: float
