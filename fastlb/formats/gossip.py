"""What one router tells the others about its requests. It has hashes, counts and rids, and never a prompt."""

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


Item = Sent | Ended | Finished | CacheLost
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


Notice = AbortsHeard | AbortAsked
