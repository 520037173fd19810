"""Choosing the workers of one attempt."""

from typing import Final

from ..args import RouterArgs
from ..fleet.lineup import Candidate, Lineup, Targets
from ..fleet.worker import Worker
from ..policies import Prompt
from ..roles import Role
from .chooser import Chooser, PrefillChooser
from .lease import Books, Claim
from .retry import Retries

_WASTEFUL: Final = 16


class Choice:
    """Asks each role's policy, after it has narrowed the targets for a retry or around a shaky worker.

    A method returns claims for all the workers that it names. It holds none if a policy raises, or if it returns None,
    which means that the prompt waits for its turn.
    """

    def __init__(self, args: RouterArgs, prefill: PrefillChooser, books: Books) -> None:
        self._prefill = prefill
        self._decode = Chooser("decode", args.decode_policy or args.policy, args)
        self.choosers: dict[Role, Chooser] = {
            "prefill": self._prefill,
            "decode": self._decode,
            "regular": Chooser("regular", args.policy, args),
        }
        self._books = books
        self._turns: dict[Worker, int] = {}  # Each shaky worker was last chosen at this count of choices.

    def pair(self, lineup: Lineup, prompt: Prompt, retries: Retries | None) -> tuple[Claim, Claim] | None:
        first = self._pick(self._prefill, lineup.prefill, lineup, prompt, retries)
        if first is None:
            return None
        prefill = Claim(first, self._prefill, prompt, self._books)
        try:
            second = self._pick(self._decode, first.partners, lineup, prompt, retries)
            assert second is not None
        except Exception:
            prefill.release(served=False)
            raise
        return prefill, Claim(second, self._decode, prompt, self._books)

    def alone(self, role: Role, lineup: Lineup, prompt: Prompt, retries: Retries | None) -> Claim | None:
        chooser = self.choosers[role]
        candidate = self._pick(chooser, lineup.alone[role], lineup, prompt, retries)
        return None if candidate is None else Claim(candidate, chooser, prompt, self._books)

    def _pick(
        self, chooser: Chooser, targets: Targets, lineup: Lineup, prompt: Prompt, retries: Retries | None
    ) -> Candidate | None:
        if retries is not None:
            targets = retries.candidates(targets, lineup)
            for worker in self._turns:  # A retry must not bring a shaky worker's next turn any closer.
                self._turns[worker] += int(worker.role == chooser.role)
        elif lineup.shaky:
            return self._pick_within_shares(chooser, targets, lineup, prompt)
        return _chosen(chooser, targets, lineup, prompt)

    def _pick_within_shares(
        self, chooser: Chooser, targets: Targets, lineup: Lineup, prompt: Prompt
    ) -> Candidate | None:
        """A worker that fails fast is always the emptiest, so a shaky one gets only one of each round of choices."""
        self._turns = turns = {worker: self._turns.get(worker, -_round_of(worker, targets)) for worker in lineup.shaky}
        if lineup.without(targets, tuple(lineup.shaky)):
            early = [worker for worker, turn in turns.items() if chooser.choices - turn < _round_of(worker, targets)]
            targets = lineup.without(targets, tuple(early))
        candidate = _chosen(chooser, targets, lineup, prompt)
        if candidate is not None and candidate.endpoint.worker in turns:
            turns[candidate.endpoint.worker] = chooser.choices
        return candidate


def _round_of(worker: Worker, targets: Targets) -> int:
    """How many choices go to others before a shaky worker's next. A failed transfer has wasted a whole prefill."""
    return len(targets) * (_WASTEFUL if worker.legs.cannot_transfer else 1) - 1


def _chosen(chooser: Chooser, targets: Targets, lineup: Lineup, prompt: Prompt) -> Candidate | None:
    target = chooser.choose(targets, prompt)
    return None if target is None else lineup.candidates[target]
