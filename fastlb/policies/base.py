"""What a routing policy must answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from .prompt import Prompt
from .target import Target

__all__ = ["ROLES_BY_WORD", "ROLE_NAMES", "Policy", "Prompt", "Role", "Target"]

Role = Literal["prefill", "decode", "regular"]

# Messages and docs use these words. The API keeps "regular", which is sglang-router's word.
ROLE_NAMES: dict[Role, str] = {"prefill": "prefill", "decode": "decode", "regular": "plain"}
ROLES_BY_WORD: dict[str, Role] = {word: role for role, name in ROLE_NAMES.items() for word in (role, name)}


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
