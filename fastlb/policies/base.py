"""What a routing policy must answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from .prompt import Prompt
from .target import Target

__all__ = ["Policy", "Prompt", "Target"]


class Policy(ABC):
    """A policy chooses among the workers of one role.

    After each `choose`, the router calls `prefilled` once and then `finished` once, however the request ends. Every
    method runs on the router's loop and must not block.
    """

    @abstractmethod
    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        """Pick one of `targets`, which is never empty and is the same object until its members change."""

    def prefilled(self, target: Target, prompt: Prompt) -> None:  # noqa: B027
        """The prompt no longer waits for compute on `target`."""

    def finished(self, target: Target, prompt: Prompt) -> None:  # noqa: B027
        """The request has left `target`, whether it succeeded or failed."""

    def forget(self, target: Target) -> None:  # noqa: B027
        """`target` lost its cache: it was flushed, removed, restarted or switched. Its requests may still end later."""
