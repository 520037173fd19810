"""One SGLang server, as the router knows it."""

import asyncio
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from ..args import RouterArgs
from ..http.address import Address, bracketed
from ..http.fetch import JSON, Reply, fetch
from ..http.upstream import Connect, Pool
from ..policies import Role, Target
from ..protocol.routes import Access
from .breaker import OPEN, Breaker
from .card import Card

OUT_OF_STEP = -1  # as Worker.weights: no known version


class Label(NamedTuple):
    """What an update says about its weights."""

    version: str | None
    path: str | None  # if they come from disk

    def matches(self, other: "Label") -> bool:
        if self.version and other.version and self.version != other.version:
            return False
        if self.path and other.path:
            return self.path == other.path
        return bool(self.version and other.version)


NO_LABEL = Label(None, None)


@dataclass(slots=True, eq=False)
class Seat(Target):
    """A target, with the worker that it is (a rank of)."""

    worker: "Worker" = field(kw_only=True)
    logged: str = ""  # how the access log names it


class Worker:
    def __init__(
        self,
        address: Address,
        role: Role,
        bootstrap_port: int | None,
        connect: Connect,
        args: RouterArgs,
        changed: Callable[[], None],
    ) -> None:
        self.address = address
        self.url = str(address)
        self.id = str(uuid.uuid5(uuid.NAMESPACE_URL, self.url))
        self.role = role
        self.given_role = role  # before any switch
        self.given_port = bootstrap_port
        self.connect = connect
        self.pool = Pool(connect)
        self.control = Pool(connect, reusing=False)  # never stale, so that no admin call is sent twice
        self.host_line = b"host: %b\r\n" % address.authority.encode()
        self.room_mask = 2 ** (30 if address.scheme == "grpc" else 62) - 1  # half of the field, so a batch fits too
        self.card = Card()
        self.bootstrap_edits = b""
        self.seats: list[Seat] = []
        self.breaker = Breaker(args, changed)
        self.life = 0  # how often it has been read afresh; it loses all state in between
        self.absent: str | None = "it has not answered yet"  # why it cannot be used at all
        self.doubted = False  # what is known of it may be out of date, and it is being read again
        self.locked = False  # it wants a key that only clients have
        self.lent_key = b""  # a client's, for reading it and nothing else
        self.healthy = True
        self.switching = False
        self.resting: set[str] = set()  # the calls that it waits for, after one that stopped it alone
        self.stuck: str | None = None  # why its role is in doubt
        self.weights = 0  # how many of the fleet's updates it holds
        self.ahead = NO_LABEL  # of a checkpoint that it loaded while fenced, and that the fleet may load next
        self.fence: str | None = None  # why its weights may not serve
        self.adapters: dict[str, bytes] = {}
        self.suspect = asyncio.Event()  # set to have it looked at now
        self._args = args
        self.seat_ranks()

    @property
    def load(self) -> int:
        return sum(seat.load for seat in self.seats)

    @property
    def bootstrap_port(self) -> int | None:
        return (self.given_port or self.card.bootstrap_port) if self.role == "prefill" else None

    @property
    def barred(self) -> str | None:
        """Why it gets no request, even as a last resort."""
        if self.resting and not self.absent:
            return f"it waits for {' and '.join(sorted(self.resting))}"
        passing = "it is switching roles" if self.switching else "it is being read again" if self.doubted else None
        return self.absent or self.fence or self.stuck or passing

    @property
    def ejected(self) -> str | None:
        """Why it gets no request while another worker can."""
        if not self.healthy:
            return "it fails its health checks"
        return "its circuit breaker is open" if self.breaker.state == OPEN else None

    def seat_ranks(self) -> None:
        """Derive the seats and the bootstrap fields from the card and the role."""
        ranks = list(range(self.card.ranks)) if self._args.dp_aware and self.card.ranks > 1 else [None]
        known = {seat.rank: seat for seat in self.seats}
        self.seats = [known.get(rank) or Seat(self.url, rank, worker=self) for rank in ranks]
        for seat in self.seats:
            seat.cache_tokens = self.card.cache_tokens * (self.card.ranks if seat.rank is None else 1)
            name = "worker" if self.role == "regular" else self.role
            seat.logged = f" {name}={self.url}" + ("" if seat.rank is None else f"@{seat.rank}")
        peer = {"bootstrap_host": bracketed(self.address.host), "bootstrap_port": self.bootstrap_port}
        self.bootstrap_edits = b',%b,"bootstrap_room":' % orjson.dumps(peer)[1:-1]

    async def call(
        self,
        method: str,
        target: bytes,
        body: bytes | bytearray = b"",
        *,
        access: Access = "normal",
        headers: bytes = JSON,
        authorization: bytes = b"",
        timeout: float | None = None,
    ) -> Reply:
        """One request, with the key that `access` wants or else the client's `authorization` line. Raises OSError."""
        args = self._args
        admin_key = (args.worker_admin_api_key or args.admin_api_key) if access in ("optional", "admin") else None
        ordinary = bearer(args.api_key) if args.api_key else authorization
        # A worker that has no admin key wants the ordinary one, and says so before it does anything.
        for key in [bearer(admin_key), *filter(None, [ordinary])] if admin_key else [ordinary]:
            head = b"%b %b HTTP/1.1\r\n%b%b%bcontent-length: %d\r\n\r\n"
            head %= (method.encode(), target, self.host_line, headers, key, len(body))
            reply = await fetch(self.control, (head, body), timeout or args.request_timeout_secs)
            if reply.status != 401:
                break
        return reply

    def close(self, why: str) -> None:
        self.breaker.reset()
        self.pool.reusing = False
        for pool in (self.pool, self.control):
            pool.fail_all(ConnectionAbortedError(why))


def bearer(key: str) -> bytes:
    return b"authorization: Bearer %b\r\n" % key.encode()
