"""`cache_aware` for decode workers, which keep no prefix cache."""

from collections.abc import Sequence

from .base import Policy, Prompt, Target
from .ranking import ID_BYTES_PER_TOKEN, TEXT_BYTES_PER_TOKEN, Account, Ranking

ANSWER_WORK = 2048  # the answer's length is unknown; some 500 tokens keep short prompts from counting as nothing


class LeastContext(Policy):
    """The worker that holds the least live context."""

    def __init__(self) -> None:
        self._ranking = Ranking()
        self._charges: dict[Prompt, tuple[Account, int]] = {}

    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        ranking = self._ranking
        if targets is not ranking.targets:
            ranking.offer(targets)
        size = len(prompt.content)
        if prompt.token_ids:
            size = size * TEXT_BYTES_PER_TOKEN // ID_BYTES_PER_TOKEN
        account, work = self._charges[prompt] = ranking.order[0], size + ANSWER_WORK
        ranking.add(account, work)
        return account.target

    def finished(self, target: Target, prompt: Prompt) -> None:
        account, work = self._charges.pop(prompt)
        self._ranking.add(account, -work)

    def forget(self, target: Target) -> None:
        self._ranking.forget(target)
