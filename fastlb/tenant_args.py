"""The options of one tenant, which are its table in the config file."""

from dataclasses import dataclass, replace
from typing import Any

from .classes import CLASSES
from .options import option, values_in, word

THE_REST = "*"  # This table has the defaults of all tenants, and is that of each caller who has none.
MAX_NAME = 128


# fmt: off
@dataclass(frozen=True)
class TenantArgs:
    keys: list[str] = option([], "Keys by which it is known", secret=True)
    weight: float = option(1.0, "Its share of a busy fleet, within each class", float, low=0.001, high=10**6)
    max_class: str = option("default", "Highest class of its requests", word, choices=CLASSES)
    max_concurrent_requests: int = option(0, "Requests that it may have in each router; 0 for no limit", int, low=-1)
    tokens_per_minute: int = option(0, "Prompt and output tokens that it may use; 0 for no limit", int, low=0)
    private_cache: bool = option(False, "Share no cached prefix with other tenants")
# fmt: on


def tenants_of(tables: dict[str, Any], named_keys: list[str], own_keys: list[str]) -> dict[str, TenantArgs]:
    """Join the tables with the ID:KEY pairs of --tenant-api-key. No key may be among `own_keys`. Raises ValueError."""
    rest = _read(THE_REST, tables.get(THE_REST, {}), TenantArgs())
    tenants = {name.strip(): _read(name, table, rest) for name, table in tables.items()}
    if len({name.lower() for name in tenants}) < len(tables):
        raise ValueError("tenants has two names that differ only in their letter case or spaces")
    spellings = {name.lower(): name for name in tenants}
    for pair in named_keys:
        name, colon, key = (part.strip() for part in pair.partition(":"))
        if not (name and colon and key):
            raise ValueError("--tenant-api-key takes ID:KEY")
        name = spellings.setdefault(name.lower(), name)
        earlier = tenants.get(name, rest)
        tenants[name] = replace(earlier, keys=[*earlier.keys, key])
    _check(tenants, own_keys)
    return tenants


def _read(name: str, table: object, rest: TenantArgs) -> TenantArgs:
    if isinstance(table, TenantArgs):
        return table
    if not isinstance(table, dict):
        raise ValueError(f"tenants.{name} must be a table")
    tenant = replace(rest, **values_in(table, TenantArgs, f"tenants.{name}."))
    return replace(tenant, keys=[key.strip() for key in tenant.keys])


def _check(tenants: dict[str, TenantArgs], own_keys: list[str]) -> None:
    if THE_REST in tenants and tenants[THE_REST].keys:
        raise ValueError(f'tenants."{THE_REST}" takes no keys: callers who are no tenant use --api-key')
    owners = dict.fromkeys(own_keys, "the router's own")
    for name, tenant in tenants.items():
        if not (0 < len(name) <= MAX_NAME and name.isprintable()):
            raise ValueError(f"a tenant's name must have 1 to {MAX_NAME} printable characters, not {name!r}")
        for key in tenant.keys:
            if not (key and key.isprintable()):
                raise ValueError(f"tenants.{name}.keys has a key that is empty, or holds a control character")
            if (owner := owners.setdefault(key, f"tenants.{name}'s")) != f"tenants.{name}'s":
                raise ValueError(f"tenants.{name}.keys has a key that is also {owner}")
