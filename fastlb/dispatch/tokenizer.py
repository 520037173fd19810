"""Borrowing a worker's tokenizer for a stream that must go on elsewhere."""

from itertools import count
from typing import Any

from ..fleet.fleet import Fleet
from ..protocol.splice import encode
from .lease import Claim

_TRIES = 3
_SECS = 10.0
_turns = count()


class RefusedError(ValueError):
    """Asking again would not help."""


class WorkerTokenizer:
    """Asks workers that have the weights of a claim: those in service first, and the claim's own worker last."""

    def __init__(self, fleet: Fleet, claim: Claim, authorization: bytes) -> None:
        self._fleet, self._claim, self._authorization = fleet, claim, authorization
        self.patience = fleet.args.hold_timeout_secs if fleet.args.hold_for_workers else 0  # It may be down this long.

    async def tokenize(self, **request: object) -> list[int]:
        return list(await self._ask(b"/tokenize", request, "tokens"))

    async def detokenize(self, ids: list[int], skips_special: bool) -> str:
        return str(await self._ask(b"/detokenize", {"tokens": ids, "skip_special_tokens": skips_special}, "text"))

    async def _ask(self, path: bytes, request: dict[str, object], field: str) -> Any:
        claim, body, turn = self._claim, encode(request), next(_turns)
        alike = [each for each in self._fleet.lineup.standings.values() if each.weights == claim.standing.weights]
        ranks = {
            each.worker: (each.worker is claim.worker, bool(each.reasons), (at + turn) % len(alike))
            for at, each in enumerate(alike)
            if each.worker.is_up
        }
        why = "none is up"
        for worker in sorted(ranks, key=ranks.__getitem__)[:_TRIES]:
            try:
                reply = await worker.call(
                    "POST", path, body, authorization=self._authorization, timeout=_SECS, read_only=True
                )
            except OSError as error:
                why = str(error) or "it timed out"
            else:
                if reply.status == 200:
                    return reply.fields()[field]
                if 400 <= reply.status < 500 and reply.status != 429:
                    raise RefusedError(f"a worker gave {reply.status} for {path.decode()}")
                why = f"it gave {reply.status}"
        raise ConnectionError(f"no worker answered {path.decode()}: {why}")
