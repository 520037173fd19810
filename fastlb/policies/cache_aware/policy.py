"""The `cache_aware` policy, as the router sees any policy. placer.py does its work."""

from collections.abc import Callable, Sequence
from time import monotonic

from ...roles import Role
from ..base import Policy, Prompt, Target
from ..options import PolicyOptions
from .least_context import LeastContext
from .placer import Placer


class CacheAware(Policy):
    """Chooses by cached prefix and queued work. It chooses at once: only the dispatcher makes a prompt wait."""

    def __init__(self, options: PolicyOptions, role: Role = "prefill", clock: Callable[[], float] = monotonic) -> None:
        self.placer = Placer(options, role, clock)

    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        return self.placer.choose(targets, prompt)

    def prefilled(self, target: Target, prompt: Prompt) -> None:
        self.placer.prefilled(prompt)

    def finished(self, target: Target, prompt: Prompt) -> None:
        self.placer.finished(prompt)

    def forget(self, target: Target) -> None:
        self.placer.forget(target)


class DecodeCacheAware(CacheAware):
    """Most decode workers keep no prefix cache, and are balanced by live context alone, which costs far less."""

    def __init__(self, options: PolicyOptions) -> None:
        super().__init__(options, "decode")
        self._cacheless = LeastContext()

    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        if targets[0].traits.caches:
            return self.placer.choose(targets, prompt)
        return self._cacheless.choose(targets, prompt)

    def prefilled(self, target: Target, prompt: Prompt) -> None:
        if self.placer.knows(prompt):
            self.placer.prefilled(prompt)

    def finished(self, target: Target, prompt: Prompt) -> None:
        if self.placer.knows(prompt):
            self.placer.finished(prompt)
        else:
            self._cacheless.finished(prompt)
