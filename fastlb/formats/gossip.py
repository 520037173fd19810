"""What one router tells the others about its requests. It has hashes, counts and names, and never a prompt."""

import secrets
from collections.abc import Callable

import msgspec

from ..roles import Role


class Sent(msgspec.Struct, tag=0, array_like=True, gc=False):
    number: int
    url: str
    rank: int | None
    marks: dict[int, int]
    size: int
    tokens: float
    items: int
    cached: int
    conversation: int = 0


class Ended(msgspec.Struct, tag=1, array_like=True, gc=False):
    """The job's prefill is over."""

    number: int
    answered: bool
    tokens: int
    cached_tokens: int


class Finished(msgspec.Struct, tag=2, array_like=True, gc=False):
    """The job has left a worker that also decodes."""

    number: int


class CacheLost(msgspec.Struct, tag=3, array_like=True, gc=False):
    url: str


class TurnBegan(msgspec.Struct, tag=4, array_like=True, gc=False):
    """A conversation has memory on a worker. Routers of format 1 cannot read this item or the next two."""

    id: int
    url: str
    rank: int | None
    length: int
    tokens: int
    shared: int
    is_soon: bool


class TurnEnded(msgspec.Struct, tag=5, array_like=True, gc=False):
    id: int
    prompt: int  # This is -1 if the turn was not served.
    cached: int
    output: int


class FirstInLine(msgspec.Struct, tag=6, array_like=True, gc=False):
    """The key of the router's first job that waits for any prefill worker, less the progress that it has counted."""

    key: tuple[int, float] | None


Item = FirstInLine | Sent | Ended | Finished | CacheLost | TurnBegan | TurnEnded
Batch = tuple[int, list[tuple[Role, Item]]]  # The number shows whether a batch was lost.
Tell = Callable[[Item], None]


# A notice is a message of its own, since a router drops a whole message that it cannot read.


class AbortsHeard(msgspec.Struct, tag=True):
    """Engines have begun to abort the router's requests or, with a count, have aborted all of them."""

    requests: int | None


class AbortAsked(msgspec.Struct, tag=True):
    """A client has called /abort_request at the router, for this rid or, with None, for all requests."""

    rid: str | None
    is_known: bool = False  # That router has a request with this rid, so no engine has made it up.
    tenant: str = ""  # The caller is this tenant, and reaches only its own requests.
    model: str = ""  # An abort_all is for this model alone.


class TokensUsed(msgspec.Struct, tag=True):
    """Since its last such notice, the router has charged this much to each of these tenants' limits."""

    tokens: dict[str, int]


class OfModel(msgspec.Struct, tag=True):
    """A router that has several models wraps each one's messages in this."""

    model: str
    message: bytes


class LoadAsked(msgspec.Struct, tag=True):
    """An operator wants the status. Each replica answers with its `Load`, under this name."""

    name: str


class Load(msgspec.Struct, tag=True):
    name: str
    address: str  # This is the router's host and port.
    workers: dict[str, int]  # It has this many requests at each URL.
    cordoned: list[str]  # It sends nothing more to these.
    waiting: dict[str, dict[str, int]]  # This counts by model, and then by wait.


Notice = AbortsHeard | AbortAsked | TokensUsed | OfModel | LoadAsked | Load


def name_replica(format: int, has_models: bool) -> str:
    """The first of a name's 16 digits is the replica's format less 1, plus 4 if it serves several models."""
    return f"{(format - 1 + 4 * has_models) << 60 | secrets.randbits(60):x}"


def format_of(replica: str) -> int:
    """The newest format that a replica writes."""
    return (int(replica, 16) >> 60 & 3) + 1


def has_models(replica: str) -> bool:
    return bool(int(replica, 16) >> 60 & 4)
