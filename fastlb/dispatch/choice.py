"""Choosing the workers of one attempt."""

from ..args import RouterArgs
from ..fleet.lineup import Candidate, Lineup, Targets
from ..fleet.worker import Worker
from ..policies import Prompt, Role
from .lease import Chooser, Claim
from .retry import Retries
from .signal import Signal


class Choice:
    """Asks each role's policy, after it has narrowed the targets for a retry or around a shaky worker.

    A method returns claims for all the workers that it names or, if a policy raises, holds none.
    """

    def __init__(self, args: RouterArgs, released: Signal) -> None:
        self._prefill = Chooser("prefill", args.prefill_policy or args.policy, args)
        self._decode = Chooser("decode", args.decode_policy or args.policy, args)
        self.choosers: dict[Role, Chooser] = {
            "prefill": self._prefill,
            "decode": self._decode,
            "regular": Chooser("regular", args.policy, args),
        }
        self._released = released
        self._turns: dict[Worker, int] = {}  # Each shaky worker was last chosen at this count of choices.

    def pair(self, lineup: Lineup, prompt: Prompt, retries: Retries | None) -> tuple[Claim, Claim]:
        first = self._pick(self._prefill, lineup.prefill, lineup, prompt, retries)
        prefill = Claim(first, self._prefill, prompt, self._released)
        try:
            second = self._pick(self._decode, first.partners, lineup, prompt, retries)
        except Exception:
            prefill.release(served=False)
            raise
        return prefill, Claim(second, self._decode, prompt, self._released)

    def alone(self, role: Role, lineup: Lineup, prompt: Prompt, retries: Retries | None) -> Claim:
        chooser = self.choosers[role]
        return Claim(self._pick(chooser, lineup.alone[role], lineup, prompt, retries), chooser, prompt, self._released)

    def _pick(
        self, chooser: Chooser, targets: Targets, lineup: Lineup, prompt: Prompt, retries: Retries | None
    ) -> Candidate:
        if retries is not None:
            targets = retries.candidates(targets, lineup)
        elif lineup.shaky:
            return self._pick_within_shares(chooser, targets, lineup, prompt)
        return lineup.candidates[chooser.choose(targets, prompt)]

    def _pick_within_shares(self, chooser: Chooser, targets: Targets, lineup: Lineup, prompt: Prompt) -> Candidate:
        """A worker that fails fast is always the emptiest, so a shaky one gets only one of each round of choices."""
        self._turns = turns = {worker: self._turns.get(worker, -len(targets)) for worker in lineup.shaky}
        if lineup.without(targets, tuple(lineup.shaky)):
            early = [worker for worker, turn in turns.items() if chooser.choices - turn < len(targets) - 1]
            targets = lineup.without(targets, tuple(early))
        candidate = lineup.candidates[chooser.choose(targets, prompt)]
        if candidate.endpoint.worker in turns:
            turns[candidate.endpoint.worker] = chooser.choices
        return candidate
