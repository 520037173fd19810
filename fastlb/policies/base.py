"""What a routing policy sees, and what it must answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Role = Literal["prefill", "decode", "regular"]

# Messages and docs use these words. The API keeps "regular", which is sglang-router's word.
ROLE_NAMES: dict[Role, str] = {"prefill": "prefill", "decode": "decode", "regular": "plain"}
ROLES_BY_WORD: dict[str, Role] = {word: role for role, name in ROLE_NAMES.items() for word in (role, name)}


@dataclass(slots=True, eq=False)
class Target:
    """A worker, or one data-parallel rank of it, that a policy may choose.

    The router keeps the fields current, and a policy only reads them. Targets compare and hash by identity.
    """

    url: str
    rank: int | None = None
    load: int = 0  # The router counts the requests in flight here.
    cache_tokens: int = field(default=0, kw_only=True)  # The prefix cache holds this many tokens; 0 means unknown.


@dataclass(slots=True, eq=False)
class Prompt:
    """What a policy may know of one attempt at one request.

    `content` is the raw JSON of the tools, the system prompt and the conversation, in that order, and is valid only
    during `choose`. The hooks get the same object as `choose` did. Prompts compare and hash by identity, so a policy
    can use one as the key to what it has charged.
    """

    content: bytes | memoryview
    scope: bytes = b""  # Prompts share a cache only within one scope: the same model, LoRA adapter and salt.
    token_ids: bool = False  # This is true if `content` lists token ids rather than text.
    routing_key: bytes | None = None  # The client sends this in the X-SMG-Routing-Key header.

    def release_content(self) -> None:
        """The router calls this when a stream begins, so that a long stream does not keep its prompt in memory."""
        self.content = b""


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
