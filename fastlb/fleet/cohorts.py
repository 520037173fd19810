"""Which prefill and decode workers may be paired. This module does no I/O."""

from collections import defaultdict
from collections.abc import Container
from posixpath import normpath
from typing import NamedTuple

from ..roles import Role
from .info import ServerInfo
from .ledger import Label
from .transfer import Settings


class Cohort(NamedTuple):
    """All that the workers of a pair have in common."""

    weights: Label
    checkpoint: str | None  # This is None where a weight version names the weights, wherever they lie.
    transfer: Settings
    release: tuple[int, ...]

    @classmethod
    def of(cls, weights: Label, label: Label, info: ServerInfo, same_weights: list[str]) -> "Cohort":
        def checkpoint(path: str | None) -> str | None:
            return path and (same_weights[0] if normpath(path) in same_weights else normpath(path))

        weights = Label(weights.version, checkpoint(weights.path))
        return cls(weights, None if label.is_named else checkpoint(label.path), info.transfer, info.version)


Kind = tuple[Role, Cohort]


def form_cohorts(kinds: set[Kind]) -> dict[Kind, Cohort]:
    """Pair like with like. Those that find no partner try again among themselves, across SGLang releases."""
    found = {kind: kind[1] for kind in kinds if _has_partner(kind, kinds)}
    left: defaultdict[Kind, list[Kind]] = defaultdict(list)
    for role, cohort in kinds - found.keys():
        left[role, cohort._replace(release=())].append((role, cohort))
    return found | {kind: loose[1] for loose, alike in left.items() if _has_partner(loose, left) for kind in alike}


def _has_partner(kind: Kind, among: Container[Kind]) -> bool:
    return (other_role(kind[0]), kind[1]) in among


def other_role(role: Role) -> Role:
    return "decode" if role == "prefill" else "prefill"


def mismatch(ours: Cohort, theirs: Cohort) -> str | None:
    """How two workers with the same label were launched so that they can never be paired, if they were."""
    if ours.weights != theirs.weights:
        return None
    if ours.checkpoint != theirs.checkpoint:
        return (
            f"its model_path is {ours.checkpoint}, and theirs is {theirs.checkpoint}; if those hold the same weights,"
            " give the workers one --weight-version, or give the router"
            f" --same-weights {ours.checkpoint} {theirs.checkpoint}"
        )
    if ours.transfer == theirs.transfer:
        return None
    flags = zip(ours.transfer, theirs.transfer, strict=False)
    differences = [f"its {flag} is {own}, and theirs is {other}" for (flag, own), (_, other) in flags if own != other]
    return "; ".join([*differences, "SGLang transfers no KV cache between such workers"])
