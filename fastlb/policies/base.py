"""What a routing policy sees, and what it must answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Role = Literal["prefill", "decode", "regular"]


@dataclass(slots=True, eq=False)
class Target:
    """A worker, or one data-parallel rank of it. Hashable by identity."""

    url: str
    rank: int | None = None
    load: int = 0  # requests in flight; the router counts them
    cache_tokens: int = field(default=0, kw_only=True)  # what its prefix cache holds; 0 if unknown


@dataclass(slots=True, eq=False)
class Prompt:
    """One try at one request. Hashable by identity."""

    content: bytes | memoryview  # the raw JSON of tools, system prompt and conversation, in that order
    scope: bytes = b""  # whatever separates caches: model, LoRA adapter, salt
    token_ids: bool = False  # whether `content` lists token ids rather than text
    routing_key: bytes | None = None  # the X-SMG-Routing-Key header


class Policy(ABC):
    """Chooses among the workers of one role. Every method runs on the router's loop and must not block."""

    @abstractmethod
    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        """Pick one of `targets`, which is never empty and is the same object until its members change."""

    def prefilled(self, target: Target, prompt: Prompt) -> None:  # noqa: B027
        """The prompt no longer waits for compute on `target`. Called once per choice, before `finished`."""

    def finished(self, target: Target, prompt: Prompt) -> None:  # noqa: B027
        """The request has left `target`, well or badly. Called once per choice."""

    def forget(self, target: Target) -> None:  # noqa: B027
        """`target` lost its cache: it was flushed, removed, restarted or switched. Its requests may still end later."""
