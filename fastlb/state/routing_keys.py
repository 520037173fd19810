"""The pins of the `manual` policy, as homes that are kept and shared."""

from time import time

from ..fleet.homes import key_of
from ..fleet.registry import Fleet
from ..policies import Target
from ..roles import Role

_MAX_RENEWAL_SECS = 3600.0


class RoutingKeys:
    """One role's pins. A pin that is in use is renewed now and then, so that other routers do not take it for idle."""

    def __init__(self, fleet: Fleet, role: Role) -> None:
        max_idle = fleet.args.max_idle_secs or float("inf")
        self._fleet, self._salt = fleet, key_of(role)
        self._renewal_secs = min(max_idle / 10, _MAX_RENEWAL_SECS)
        self._expiry_secs = max_idle + self._renewal_secs

    def find(self, key: int) -> Target | None:
        home = self._fleet.homes.find(key ^ self._salt)
        endpoint = self._fleet.endpoint_at(home) if home and time() - home.since <= self._expiry_secs else None
        return endpoint.target if endpoint else None

    def note(self, key: int, target: Target) -> None:
        home = self._fleet.homes.find(key ^ self._salt)
        if not home or (home.url, home.rank) != (target.url, target.rank) or time() - home.since > self._renewal_secs:
            self._fleet.homes.settle(key ^ self._salt, target.url, target.rank)
