"""The pins of the `manual` policy, as homes that are kept and shared."""

from time import time

from ..fleet.homes import key_of
from ..fleet.registry import Registry
from ..policies import Target
from ..roles import Role

_MAX_RENEWAL_SECS = 3600.0


class RoutingKeys:
    """One role's pins. A pin that is in use is renewed now and then, so that other routers do not take it for idle."""

    def __init__(self, registry: Registry, model: str, role: Role) -> None:
        max_idle = registry.args.max_idle_secs or float("inf")
        self._homes, self._workers, self._salt = registry.homes, registry.workers, key_of(model + role)
        self._renewal_secs = min(max_idle / 10, _MAX_RENEWAL_SECS)
        self._expiry_secs = max_idle + self._renewal_secs

    def find(self, key: int) -> Target | None:
        home = self._homes.find(key ^ self._salt)
        worker = self._workers.get(home.url or "") if home and time() - home.since <= self._expiry_secs else None
        return worker.endpoint_at(home.rank).target if home and worker else None

    def note(self, key: int, target: Target) -> None:
        home = self._homes.find(key ^ self._salt)
        if not home or (home.url, home.rank) != (target.url, target.rank) or time() - home.since > self._renewal_secs:
            self._homes.settle(key ^ self._salt, target.url, target.rank)
