"""A role's policy, as the dispatcher calls it."""

import logging
from collections.abc import Callable
from dataclasses import fields
from typing import Final

from ..args import RouterArgs
from ..fleet.lineup import Targets
from ..policies import CacheAware, Policy, PolicyOptions, Prompt, Target, make_policy
from ..policies.cache_aware.placer import Placer
from ..roles import Role
from ..telemetry.counters import Counters
from .scheduler import Scheduler

log: Final = logging.getLogger("fastlb.dispatch")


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

    def choose(self, targets: Targets, prompt: Prompt) -> Target | None:
        """None means that the prompt is held, which no policy may ask for."""
        self.choices += 1
        target: Target | None = self.policy.choose(targets, prompt)
        if target is None:
            raise TypeError(f"{self.name}.choose() returned None")
        return target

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


class PrefillChooser(Chooser):
    """Under `cache_aware` the scheduler may hold a prompt, and then the end of any prefill calls `wake`."""

    def __init__(self, args: RouterArgs, counters: Counters, wake: Callable[[], None]) -> None:
        super().__init__("prefill", args.prefill_policy or args.policy, args)
        self.scheduler = self.placer if isinstance(self.placer, Scheduler) else None
        self._holds = not args.disable_prefill_queue
        self._counters, self._wake = counters, wake

    def offer(self, targets: Targets) -> None:
        if self.scheduler is not None:
            self.scheduler.offer(targets, self._holds)

    def choose(self, targets: Targets, prompt: Prompt) -> Target | None:
        if self.scheduler is None or not self._holds:
            return super().choose(targets, prompt)
        target = self.scheduler.submit(targets, prompt)
        if target is not None:
            self.choices += 1
        return target

    def prefilled(self, target: Target, prompt: Prompt) -> None:
        self._counters.count_tokens(prompt.tokens, prompt.cached_tokens)
        if self.scheduler is None:
            super().prefilled(target, prompt)
        else:
            self.scheduler.prefilled(prompt)
            if self.scheduler.held:
                self._wake()
