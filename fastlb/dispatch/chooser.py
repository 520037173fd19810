"""A role's policy, as the dispatcher calls it."""

import logging
from dataclasses import fields
from math import ceil
from typing import Final

from ..args import RouterArgs
from ..fleet.lineup import Candidate, Lineup, Targets
from ..fleet.worker import Worker
from ..policies import CacheAware, Policy, PolicyOptions, Prompt, Target, make_policy
from ..policies.cache_aware.placer import Placer
from ..roles import Role

log: Final = logging.getLogger("fastlb.dispatch")

_WASTEFUL: Final = 16  # A failed transfer wastes a whole prefill, so such a worker's share is this many times smaller.


class Chooser:
    """The policy of one role. A user's policy may raise in any hook, and the load must still be released."""

    def __init__(self, role: Role, policy: str | Policy, args: RouterArgs) -> None:
        options = PolicyOptions(**{each.name: getattr(args, each.name) for each in fields(PolicyOptions)})
        self.role = role
        self.name = policy if isinstance(policy, str) else type(policy).__name__
        self.choices = self.finishes = 0
        # With `CacheAware` named in the type, compiled code calls the default policy directly.
        self.policy: CacheAware | Policy = make_policy(policy, role, options) if isinstance(policy, str) else policy
        self.placer: Placer | None = self.policy.placer if isinstance(self.policy, CacheAware) else None
        self.goes_by_key = policy in ("consistent_hashing", "manual")
        self._first_tries = 0
        self._chosen_at: dict[Worker, int] = {}  # Each shaky worker was last chosen at this count of first tries.

    def within_shares(self, targets: Targets, lineup: Lineup) -> Targets:
        """A worker that fails fast is always the emptiest, so a shaky one gets only its ranks' share of first tries."""
        shaky = {worker: _others_between(worker, targets) for worker in lineup.shaky if worker.role == self.role}
        self._chosen_at = {worker: self._chosen_at.get(worker, -others) for worker, others in shaky.items()}
        if not lineup.without(targets, tuple(shaky)):
            return targets
        early = [worker for worker, others in shaky.items() if self._first_tries - self._chosen_at[worker] < others]
        return lineup.without(targets, tuple(early))

    def choose(self, targets: Targets, lineup: Lineup, prompt: Prompt, is_retry: bool) -> Candidate:
        self.choices += 1
        candidate = lineup.candidates[self.policy.choose(targets, prompt)]
        if not is_retry:
            self._first_tries += 1
            if self._chosen_at and candidate.endpoint.worker in self._chosen_at:
                self._chosen_at[candidate.endpoint.worker] = self._first_tries
        return candidate

    def prefilled(self, target: Target, prompt: Prompt) -> None:
        try:
            self.policy.prefilled(target, prompt)
        except Exception:
            log.exception("The policy failed in prefilled()")

    def finished(self, target: Target, prompt: Prompt) -> None:
        self.finishes += 1
        try:
            self.policy.finished(target, prompt)
        except Exception:
            log.exception("The policy failed in finished()")

    def forget(self, target: Target) -> None:
        try:
            self.policy.forget(target)
        except Exception:
            log.exception("The policy failed in forget()")


def _others_between(worker: Worker, targets: Targets) -> int:
    """How many first tries go to other workers between two that this shaky one gets."""
    return ceil(len(targets) / len(worker.endpoints)) * (_WASTEFUL if worker.engine.legs.cannot_transfer else 1) - 1
