"""The settings that policies read."""

from dataclasses import dataclass

ASSIGNMENT_MODES = ("random", "min_load", "min_group")


@dataclass(frozen=True, slots=True)
class PolicyOptions:
    """`RouterArgs` has a field of the same name for each of these settings, and takes its default from here."""

    cache_threshold: float = 0.3
    balance_abs_threshold: int = 64
    balance_rel_threshold: float = 1.5
    max_tree_size: int = 2**26
    eviction_interval_secs: float = 120
    assignment_mode: str = "random"
    max_idle_secs: float = 4 * 3600
