"""`cache_aware` for decode workers that keep no prefix cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from ..prompt import Prompt
from ..target import Target
from .work import ID_BYTES_PER_TOKEN, TEXT_BYTES_PER_TOKEN

# The answer's length is unknown; some 500 tokens keep short prompts from counting as nothing.
ANSWER_BYTES: Final = 2048


@dataclass(slots=True, eq=False)
class _Context:
    target: Target
    size: int = 0
    offered: bool = True


class LeastContext:
    """Balances live context, which is the size of the prompts that a worker is decoding.

    Each worker has its turn, unless the lightest one seen lately holds less. That takes one comparison whatever the
    size of the fleet, and is nearly as even as a search for the lightest. A request counts from `choose` to `finished`,
    even if its worker is not on offer in between.
    """

    def __init__(self) -> None:
        self._targets: Sequence[Target] = ()
        self._contexts: dict[Target, _Context] = {}
        self._charges: dict[Prompt, tuple[_Context, int]] = {}
        self._offered: list[_Context] = []
        self._choices = 0  # A new offer keeps this count, so ties rotate even if each choice has a new offer.
        self._lightest = _Context(Target(""))

    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        if targets is not self._targets:
            self._offer(targets)
        size = len(prompt.content)
        if prompt.token_ids:
            size = size * TEXT_BYTES_PER_TOKEN // ID_BYTES_PER_TOKEN
        size += ANSWER_BYTES
        self._choices += 1
        chosen, other = self._offered[self._choices % len(self._offered)], self._lightest
        if other.size < chosen.size:
            chosen, other = other, chosen
        chosen.size += size
        self._lightest = other if other.size < chosen.size else chosen
        self._charges[prompt] = chosen, size
        return chosen.target

    def finished(self, prompt: Prompt) -> None:
        context, size = self._charges.pop(prompt)
        context.size -= size
        if context.size < self._lightest.size and context.offered:
            self._lightest = context

    def _offer(self, targets: Sequence[Target]) -> None:
        self._contexts = {target: context for target, context in self._contexts.items() if context.size}
        for context in self._contexts.values():
            context.offered = False
        offered = [self._contexts.setdefault(target, _Context(target)) for target in targets]
        for context in offered:
            context.offered = True
        self._offered = offered
        self._lightest = min(offered, key=lambda context: context.size)
        self._targets = targets
