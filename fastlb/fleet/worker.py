"""One SGLang server, as the router knows it."""

import asyncio
import logging
import uuid
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic
from typing import Final, Protocol
from urllib.parse import unquote_to_bytes

from ..args import RouterArgs
from ..formats.records import Condition, Cordoned, Serial
from ..http.address import Address
from ..http.errors import StaleError
from ..http.fetch import JSON, Reply, bearer, fetch
from ..http.upstream import Message, Pool
from ..policies import Target
from ..protocol.counts import ASK_CACHED, ASK_USAGE
from ..protocol.routes import Access
from ..roles import Role
from .bootstrap import Bootstrap
from .connect import Dialer
from .gate import awaited_calls
from .health.breaker import Breaker
from .health.evidence import Legs, Silence
from .info import ServerInfo
from .ledger import Process, is_made_up
from .meter import Meter
from .reasons import Reason, Reasons, first_why
from .report import Report, Usage

log = logging.getLogger("fastlb.fleet")

ASK_SECS = 5.0  # A route that does not touch the scheduler answers within this time.
# A call to a path that starts so can make an engine abort requests, which it tells of within _ECHO_SECS of its answer.
_ABORTING: Final = (b"/abort_request", b"/pause_generation", b"/update_weight", b"/release_memory_occupation")
_ECHO_SECS: Final = 3.0
_OF_ONE_PROCESS: Final = (
    *(Reason.HUNG, Reason.UNHEALTHY, Reason.RESTARTED),
    *(Reason.ROLE_UNKNOWN, Reason.REFUSED_CALL, Reason.SUSPENDED),
)
_UNLOGGED: Final = (Reason.RECHECKING, Reason.SWITCHING)


def id_of(url: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, url))


class Owner(Protocol):
    """Hears of every change to a worker."""

    def changed(self) -> None: ...
    def cache_lost(self, worker: "Worker") -> None: ...
    def begun(self, worker: "Worker") -> None: ...


class Engine:
    """All that the router knows of one engine process, and that ends with it. A restart replaces the whole object."""

    def __init__(self, process: Process | None, is_first: bool, role: Role, args: RouterArgs) -> None:
        self.process = process  # This is None until the worker has been read.
        self.is_first = is_first  # This router has known no earlier process of the worker.
        self.condition = Condition("", role)
        self.loaded: dict[str, bytes] = {}  # The router has loaded these adapters, each with this body.
        self.legs, self.silence = Legs(args.cb_failure_threshold), Silence()
        self.meter = Meter()
        self.dropped_at: float | None = None  # A leg to it last ended with no output at this time.

    def is_among(self, serials: frozenset[Serial], on_trust: bool) -> bool:
        """Whether one of these stored serials is its own. Where the engine gives no proof, `on_trust` decides."""
        if self.process is None:
            return False
        own = self.process.serial
        return own in serials or (on_trust and is_made_up(own) and any(map(is_made_up, serials)))

    def assume(self, condition: Condition) -> None:
        self.condition = condition

    def note_drop(self) -> None:
        self.dropped_at = monotonic()


class Endpoint:
    """What a policy can choose: a worker, or one of its data-parallel ranks."""

    def __init__(self, worker: "Worker", rank: int | None) -> None:
        self.worker = worker
        self.rank = rank
        self.target = Target(worker.url, rank)  # A policy sees only this.
        self.prefix_tokens = 0  # Its prefix cache holds at least this many; 0 means unknown.
        self.usage = Usage()
        self.logged = ""  # The access log names the endpoint so.

    def describe(self) -> None:
        worker, rank = self.worker, self.rank
        self.target.cache_tokens = worker.info.cache_tokens * (worker.info.ranks if rank is None else 1)
        self.prefix_tokens = worker.info.prefix_tokens
        self.target.traits = worker.info.traits_as(worker.role, pooled=rank is None and worker.info.ranks > 1)
        name = "worker" if worker.role == "regular" else worker.role
        self.logged = f" {name}={worker.url}" + ("" if rank is None else f"@{rank}")

    def note_report(self, report: Report | None) -> None:
        usage = None if report is None else report.usages.get(self.rank)
        self.usage = replace(usage or Usage(), load=self.target.load)

    def count(self, step: int) -> None:
        """Only a lease calls this."""
        self.target.load += step
        self.worker.count(step)


class Worker:
    """A member of the fleet: its address, its connections, what it has said of itself, and its state.

    The state is `reasons`. It changes only through `mark`, which tells the owner, so nothing that follows from it can
    be out of date. Fences are not part of it, because the ledger derives them.
    """

    def __init__(self, address: Address, role: Role, dialer: Dialer, args: RouterArgs, owner: Owner) -> None:
        self.address = address
        self.url = str(address)
        self.id = id_of(self.url)
        self.role = role
        self.listed_role = role  # A role switch leaves this as it is.
        self.reasons: Reasons = {Reason.DOWN: "it has not answered yet"}
        self.load = 0
        self.moves_at = inf  # Its cordon has its deadline at this Unix time.
        self.report: Report | None = None  # Its last /v1/loads said this.

        self.dialer = dialer
        pool = partial(Pool, dialer.connect, connect_secs=args.connect_timeout_secs, path=address.path)
        # Generation travels in `pool`. Only a retry can hide that a worker had closed a pooled connection.
        self.pool = pool(reusing=args.retries_enabled)
        self.probes = pool()
        self.control = pool(reusing=False)  # No connection is stale, so no admin call is sent twice.
        self.host_line = b"host: %b\r\n" % address.authority.encode()
        self.api_key: str | None = None  # The worker's own key takes the place of the router's and of the client's.
        self.key_line = b""
        self.needs_auth = False  # The worker wants a key that only clients have.
        self.client_key = b""  # A client's key is borrowed for the router's own calls, and serves no other client.
        self.wanted = asyncio.Event()  # Its monitor polls it as soon as this is set.
        self.needs_probe = asyncio.Event()  # It is probed as soon as this is set.

        self.engine = Engine(None, False, role, args)
        self.info = ServerInfo()
        self.served_name: str | None = None  # An update from disk renames the model.
        self.card: dict[str, object] = {}  # Its /v1/models lists its model so.
        self.adapters: frozenset[str] = frozenset()
        self.asks = 0  # It must be asked for these counts, and what that adds can be taken out of its answers.
        self.reports_hits = False
        self.breaker = Breaker(args, self.mark)

        self.endpoints: list[Endpoint] = []
        self.room_mask = (1 << (30 if address.scheme == "grpc" else 62)) - 1  # The other half is room for a batch.
        self.bootstrap = Bootstrap()
        self._aborting_calls = 0
        self._told_to_abort_at = -inf
        self._args = args
        self._owner = owner
        self._derive()

    # State

    def mark(self, reason: Reason, why: str | None) -> None:
        """Give the worker a reason to get no new requests, or lift it with None."""
        if self.reasons.get(reason) == why:
            return
        if why is not None:
            self.reasons[reason] = why
            if reason not in _UNLOGGED:
                log.warning("%s is out: %s", self.url, why)
        else:
            past = self.reasons.pop(reason)
            if reason not in _UNLOGGED and reason is not Reason.DOWN:
                state = f"is still out: {first_why(self.reasons)}" if self.reasons else "is back"
                log.info("%s %s (it was out because %s)", self.url, state, past)
        self._owner.changed()

    @property
    def is_up(self) -> bool:
        return Reason.DOWN not in self.reasons and Reason.UNFIT not in self.reasons

    def recheck(self) -> None:
        """Keep requests from the worker until it has been read again."""
        if self.is_up:
            self.mark(Reason.RECHECKING, "it is being read again")
        self.wanted.set()

    @property
    def process(self) -> Process | None:
        return self.engine.process

    @property
    def suspended(self) -> frozenset[str]:
        """These parts of it alone were paused or released through the router."""
        return self.engine.condition.suspended

    def begin(self, process: Process) -> None:
        self.engine = Engine(process, self.process is None, self.listed_role, self._args)
        self.lose_cache()
        self.breaker.close(monotonic())
        for reason in _OF_ONE_PROCESS:
            self.mark(reason, None)
        self._owner.begun(self)

    def cordon(self, cordon: Cordoned | None) -> None:
        self.moves_at = inf if cordon is None or cordon.deadline is None else cordon.deadline
        self.mark(Reason.CORDONED, None if cordon is None else "it is cordoned")

    def assume(self, condition: Condition, on_trust: bool) -> bool:
        """Take a condition, except its role. Returns False, and takes nothing, if it describes another process."""
        if not self.engine.is_among(frozenset([condition.serial]), on_trust):
            return False
        self.engine.assume(condition)
        self.mark(Reason.SUSPENDED, f"it waits for {awaited_calls(self.suspended)}" if self.suspended else None)
        self.mark(Reason.REFUSED_CALL, condition.refused_call)
        self.mark(Reason.ROLE_UNKNOWN, condition.role_unknown)
        self.give_bootstrap(None, condition.bootstrap_port)
        return True

    def lose_cache(self) -> None:
        self._owner.cache_lost(self)

    # What it does

    def count(self, step: int) -> None:
        self.load += step

    def note_report(self, report: Report | None) -> None:
        self.report = report
        if report is not None:
            self.engine.meter.read(report, self.role)
        for endpoint in self.endpoints:
            endpoint.note_report(report)

    @property
    def waiting(self) -> int:
        """At its last poll, this many requests waited for its own compute or memory."""
        return 0 if self.report is None else self.report.waiting

    def sweep(self, now: float) -> None:
        self.pool.sweep(now)
        self.probes.sweep(now)
        self.control.sweep(now)

    # What it says

    def describe(self, info: ServerInfo, needs_auth: bool) -> None:
        self.info, self.needs_auth = info, needs_auth
        self._derive()

    def rename(self, served_name: str | None) -> None:
        if served_name != self.served_name:
            self.served_name = served_name
            self._owner.changed()

    def note_card(self, card: dict[str, object]) -> None:
        self.card = card

    def list_adapters(self, names: frozenset[str]) -> None:
        if names != self.adapters:
            self.adapters = names
            self._owner.changed()

    def note_adapter(self, name: str, body: bytes | None) -> None:
        """The router has loaded an adapter with this body or, with None, has unloaded it."""
        if body is None:
            self.engine.loaded.pop(name, None)
            self.list_adapters(self.adapters - {name})
        else:
            self.engine.loaded[name] = body
            self.list_adapters(self.adapters | {name})

    def take_role(self, role: Role) -> None:
        self.lose_cache()
        self.role = role
        self._derive()

    def give_bootstrap(self, host: str | None, port: int | None) -> None:
        self.bootstrap.give(host, port)
        self._derive()

    def endpoint_at(self, rank: int | None) -> Endpoint:
        return next((each for each in self.endpoints if each.rank == rank), self.endpoints[0])

    def _derive(self) -> None:
        info, self.reports_hits = self.info, self.info.reports_hits
        asks = (0 if info.streams_usage else ASK_USAGE) | (
            0 if info.reports_hits or self.role == "decode" else ASK_CACHED
        )
        self.asks = asks if info.version and self.address.scheme != "grpc" else 0
        ranks: list[int | None] = [None]
        by_rank = self._args.dp_aware
        if by_rank is None:
            by_rank = self.info.takes_ranks and self.address.scheme != "grpc"
        if by_rank and self.info.ranks > 1 and not self.info.is_elastic:  # Only the engine knows which ranks live.
            ranks = list(range(self.info.ranks))
        known = {endpoint.rank: endpoint for endpoint in self.endpoints}
        self.endpoints = [known.get(rank) or Endpoint(self, rank) for rank in ranks]
        for endpoint in self.endpoints:
            endpoint.describe()
        self.bootstrap.locate(self.address.host, self.dialer, self.info, self.role == "prefill")
        self._owner.changed()

    # Calls

    def give_key(self, api_key: str | None) -> None:
        self.api_key, self.key_line = api_key, bearer(api_key) if api_key else b""

    def _ordinary_key(self, clients: bytes) -> bytes:
        return self.key_line or (bearer(self._args.api_key) if self._args.api_key else clients)

    def borrow_key(self, authorization: bytes) -> None:
        self.client_key = authorization
        self.recheck()

    async def ask(self, target: bytes, timeout: float | None = None) -> Reply:
        """A GET that is safe to repeat, and so may use a pooled connection. Raises OSError."""
        key = self._ordinary_key(self.client_key)
        message = b"GET %b HTTP/1.1\r\n%b%b\r\n" % (target, self.host_line, key)
        return await self._fetch_pooled(message, timeout or ASK_SECS)

    async def _fetch_pooled(self, message: Message, timeout: float) -> Reply:
        try:
            return await fetch(self.probes, message, timeout)
        except StaleError:
            return await fetch(self.control, message, timeout)

    async def call(
        self,
        method: str,
        target: bytes,
        body: bytes | bytearray | memoryview = b"",
        *,
        access: Access = "normal",
        headers: bytes = JSON,
        authorization: bytes = b"",
        timeout: float | None = None,
        read_only: bool = False,
    ) -> Reply:
        """One request, with the key that `access` wants or else the client's `authorization` line. Raises OSError.

        A call that is `read_only` is safe to repeat, and so may use a pooled connection.
        """
        args, may_abort = self._args, unquote_to_bytes(target).startswith(_ABORTING)
        admin_key = (args.worker_admin_api_key or args.admin_api_key) if access in ("optional", "admin") else None
        ordinary = self._ordinary_key(authorization)
        # A worker that has no admin key wants the ordinary one, and says so before it does anything.
        for key in [bearer(admin_key), *filter(None, [ordinary])] if admin_key else [ordinary]:
            head = b"%b %b HTTP/1.1\r\n%b%b%bcontent-length: %d\r\n\r\n"
            head %= (method.encode(), target, self.host_line, headers, key, len(body))
            message, limit = (head, body), timeout or args.request_timeout_secs
            self._aborting_calls += may_abort
            try:
                reply = await (self._fetch_pooled(message, limit) if read_only else fetch(self.control, message, limit))
            finally:
                if may_abort:
                    self._aborting_calls, self._told_to_abort_at = self._aborting_calls - 1, monotonic()
            if reply.status != 401:
                break
        return reply

    def was_told_to_abort(self, now: float) -> bool:
        """Whether a call from this router may be the cause of an abort that the worker reports now."""
        return self._aborting_calls > 0 or now - self._told_to_abort_at < _ECHO_SECS

    def close(self, why: str) -> None:
        for pool in (self.pool, self.probes, self.control):
            pool.close(ConnectionAbortedError(why))
