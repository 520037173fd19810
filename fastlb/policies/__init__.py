"""Policies choose the worker that gets a request. They do no I/O."""

from ..compiled import search_path

__path__[:0] = search_path(__name__)  # Python tries the compiled modules first, if the install built them.

from ..roles import Role
from .base import Policy, Prompt, Target
from .cache_aware.policy import CacheAware, DecodeCacheAware
from .consistent_hashing import ConsistentHashing
from .manual import Manual
from .options import ASSIGNMENT_MODES, PolicyOptions
from .simple import PowerOfTwo, Random, RoundRobin
from .target import Traits

__all__ = [
    "ASSIGNMENT_MODES",
    "POLICY_NAMES",
    "CacheAware",
    "Policy",
    "PolicyOptions",
    "Prompt",
    "Target",
    "Traits",
    "make_policy",
]

POLICY_NAMES = ("random", "round_robin", "cache_aware", "power_of_two", "manual", "consistent_hashing")


def make_policy(name: str, role: Role, options: PolicyOptions) -> Policy:
    """Return a new policy for the workers of one role."""
    match name:
        case "random":
            return Random()
        case "round_robin":
            return RoundRobin()
        case "cache_aware":
            return DecodeCacheAware(options) if role == "decode" else CacheAware(options, role)
        case "power_of_two":
            return PowerOfTwo()
        case "manual":
            return Manual(options)
        case "consistent_hashing":
            return ConsistentHashing(keyless=make_policy("cache_aware", role, options))
    raise ValueError(f"policy {name!r} is not one of {', '.join(POLICY_NAMES)}")
