"""What one router tells the others about its jobs. It holds hashes and counts, and never a prompt."""

from collections.abc import Callable

import msgspec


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


class Aborts(msgspec.Struct, tag=4, array_like=True, gc=False):
    """Engines have begun to abort the router's requests or, with a count, have aborted all of them."""

    requests: int | None


Item = Sent | Ended | Finished | CacheLost | Aborts
Tell = Callable[[Item], None]
