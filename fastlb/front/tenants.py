"""Who the tenants are, and what each may use."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Final

from ..args import RouterArgs
from ..classes import CLASSES, DEFAULT_CLASS
from ..dispatch.gossip import Gossip
from ..dispatch.shares import Clock, Share
from ..formats.gossip import TokensUsed
from ..http.errors import RETRY_AFTER, HttpError
from ..http.limits import Budget
from ..protocol.namespace import Namespace
from ..telemetry.counters import Counters, TenantCounters
from ..tenant_args import MAX_NAME, THE_REST, TenantArgs

_CLASSES: Final = {name.encode(): index for index, name in enumerate(CLASSES)} | {b"": DEFAULT_CLASS}
_MOST_UNLISTED = 4096  # Past this many tenants that have no table, the idle ones are forgotten.


def class_named(header: bytes) -> int:
    """Raises HttpError."""
    if (class_ := _CLASSES.get(header.lower())) is None:
        raise HttpError(400, f"x-smg-priority must be one of {', '.join(CLASSES)}.")
    return class_


class Tenant:
    """One team's shares, limits and names. All callers who are no tenant have one whose name is empty."""

    def __init__(self, name: str, logged: str, clocks: list[Clock], charged: set["Tenant"]) -> None:
        self.name: Final = name
        self.logged: Final = logged
        self.shares: Final = [Share(name, class_, clock) for class_, clock in enumerate(clocks)]
        self.budget: Final = Budget()
        self.namespace = Namespace(name, None)
        self.counters = TenantCounters()
        self.max_class = 0
        self._most_requests = self._most_tokens = self._requests = 0
        self._used = 0.0  # These tokens count against its limit, and drain at that limit's rate.
        self._used_at = monotonic()
        self._untold = 0  # The replicas have yet to hear of this many.
        self._charged = charged

    def configure(self, options: TenantArgs, counters: TenantCounters, salt_key: str | None) -> None:
        self.counters, self.max_class = counters, CLASSES.index(options.max_class)
        self.namespace = Namespace(self.name, salt_key if options.private_cache else None)
        self._most_requests, self._most_tokens = options.max_concurrent_requests, options.tokens_per_minute
        for share in self.shares:
            share.weigh(options.weight)

    @property
    def has_token_limit(self) -> bool:
        return self._most_tokens > 0

    def begin(self, tokens: int, now: float) -> None:
        """Take a request that will have about this many tokens. Raises HttpError."""
        if 0 < self._most_requests <= self._requests:
            self.counters.count_refusal(is_for_tokens=False)
            raise HttpError(429, f"This tenant has its limit of {self._most_requests} requests at once.", RETRY_AFTER)
        if self._most_tokens and (excess := self.use(0, now) - self._most_tokens) >= 0:
            self.counters.count_refusal(is_for_tokens=True)
            retry_after = b"retry-after: %d\r\n" % (math.floor(60 * excess / self._most_tokens) + 1)
            raise HttpError(429, f"This tenant is past its limit of {self._most_tokens} tokens a minute.", retry_after)
        self._requests += 1
        self._charge(tokens, now)

    def end(self, difference: int, now: float) -> None:
        """A request has had this many more tokens than `begin` was told."""
        self._requests -= 1
        self._charge(difference, now)

    def _charge(self, tokens: int, now: float) -> None:
        if self._most_tokens:
            self.use(tokens, now)
            self._untold += tokens
            self._charged.add(self)

    def use(self, tokens: int, now: float) -> float:
        """Count these tokens against the limit. Returns how many count now."""
        left = max(self._used - (now - self._used_at) * self._most_tokens / 60, 0.0) if self._most_tokens else 0.0
        self._used, self._used_at = max(left + tokens, 0.0), now
        return self._used

    def take_untold(self) -> int:
        untold, self._untold = self._untold, 0
        return untold

    def is_idle(self, now: float) -> bool:
        return not (self._requests or self.budget.buffered or self.use(0, now))


class Tenants:
    """Finds the tenant of a key or a name. A tenant that stays in the config file keeps its object, and so its past."""

    def __init__(self, args: RouterArgs, counters: Counters, gossip: Gossip, spell: Callable[[str], str]) -> None:
        self.are_on = False  # Without this, requests have only classes.
        self._args, self._counters, self._gossip, self._spell = args, counters, gossip, spell
        self._clocks = [Clock() for _ in CLASSES]
        self._charged: set[Tenant] = set()
        self.nobody: Final = Tenant("", "-", self._clocks, self._charged)
        self._by_name = {"": self.nobody}
        self._by_key: dict[bytes, Tenant] = {}
        self._spellings: dict[str, str] = {}
        self._crowded_at = _MOST_UNLISTED
        self.configure()
        gossip.listen(TokensUsed, self._hear_replica)

    def configure(self) -> None:
        """Follow the router's options, which may have changed."""
        tables = self._args.tenants
        self.are_on = self._args.has_tenants
        self._counters.keep_tenants([*tables, THE_REST] if self.are_on else [])
        self._spellings = {name.lower(): name for name in tables if name != THE_REST}
        for tenant in self._by_name.values():
            self._configure(tenant)
        self._by_key = {key.encode(): self.named(name) for name, each in tables.items() for key in each.keys}

    def _configure(self, tenant: Tenant) -> None:
        tables = self._args.tenants
        table = tenant.name if tenant.name in tables else THE_REST
        options = tables.get(table) or (TenantArgs() if self.are_on else TenantArgs(max_class=CLASSES[0]))
        tenant.configure(options, self._counters.tenants.get(table) or TenantCounters(), self._args.cache_salt_key)

    def named(self, name: str) -> Tenant:
        if (tenant := self._by_name.get(name)) is None:
            tenant = self._by_name[name] = Tenant(name, self._spell(name), self._clocks, self._charged)
            self._configure(tenant)
        return tenant

    def in_header(self, value: bytes) -> Tenant:
        """A configured name may come in any letter case. Raises HttpError."""
        if not 0 < len(value) <= MAX_NAME or b"," in value:  # Two such headers are read as one, with a comma.
            raise HttpError(400, f"{self._args.tenant_header_name} must hold one name of 1 to {MAX_NAME} bytes.")
        name = value.decode(errors="backslashreplace")
        return self.named(self._spellings.get(name.lower(), name))

    def with_key(self, bearer: bytes, x_api_key: bytes) -> Tenant | None:
        """A dictionary compares two keys only once their secret hashes agree, so its timing tells nothing."""
        return self._by_key.get(bearer) or self._by_key.get(x_api_key)

    def sweep(self, now: float) -> bool:
        """Returns whether tenants were forgotten, whose objects must then no longer be used."""
        if self._charged:
            self._gossip.give_notice(TokensUsed({each.name: each.take_untold() for each in self._charged}))
            self._charged.clear()
        tables = self._args.tenants
        if len(self._by_name) <= self._crowded_at + len(tables):
            return False
        self._by_name = {
            name: each for name, each in self._by_name.items() if not name or name in tables or not each.is_idle(now)
        }
        self._crowded_at = len(self._by_name) + _MOST_UNLISTED
        return True

    def _hear_replica(self, replica: str, notice: TokensUsed) -> None:
        now = monotonic()
        for name, tokens in notice.tokens.items():
            self.named(name).use(tokens, now)
