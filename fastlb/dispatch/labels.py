"""Deciding whether an answer stands, when it does not carry the label that the router expected."""

import asyncio
from collections.abc import Callable

from ..fleet.registry import Fleet
from ..fleet.worker import Worker
from ..http.tasks import TaskSet
from .lease import Lease


class LabelCheck:
    """An answer stands if prefill's worker has the label that decode answered with, and neither worker is fenced.

    That holds for a request that ran across a pause and an update of both, which is the trainer's choice, as on one
    server. It fails for a pair of which only one side has been updated.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._fetches: dict[Worker, asyncio.Task[bool]] = {}
        self._tasks = TaskSet()

    def is_explained(self, lease: Lease, prefill_said: bytes | None, main_said: bytes) -> bool:
        """Whether the router already knows of an update that accounts for these labels."""
        standings = [self._fleet.standing(claim.worker) for claim in lease.claims]
        moved_on = main_said != lease.label and prefill_said in (None, lease.label, main_said)
        return moved_on and all(each.carried == main_said and not each.is_fenced for each in standings)

    def start(
        self, lease: Lease, prefill_said: bytes | None, main_said: bytes, has_output: bool, tell: Callable[[bool], None]
    ) -> None:
        """Ask the workers, and then `tell` whether the answer stands."""

        async def check() -> None:
            known = await asyncio.gather(*(self._fetch(claim.worker) for claim in lease.claims))
            standings = [self._fleet.standing(claim.worker) for claim in lease.claims]
            first, main = standings[0], standings[-1]
            if main_said != lease.label and not known[-1]:  # The worker may have restarted, and is being read.
                tell(False)
            elif lease.prefill is None or prefill_said == main_said:  # The answer is of one piece.
                tell(not any(each.is_fenced for each in standings))
            elif not known[0]:  # Prefill cannot be asked, so the answer stands only if nothing speaks against it.
                tell(prefill_said is None and main_said == lease.label)
            else:
                # A stream's first event may be older than the update, so there decode's present label decides.
                tell(first.carried == (main.carried if has_output else main_said) and not first.is_fenced)

        self._tasks.spawn(check())

    async def _fetch(self, worker: Worker) -> bool:
        """Many requests notice one update together, and share one question."""
        if worker not in self._fetches:
            self._fetches[worker] = asyncio.create_task(self._fleet.fetch_label(worker))
            self._fetches[worker].add_done_callback(lambda _: self._fetches.pop(worker))
        return await self._fetches[worker]

    async def close(self) -> None:
        await self._tasks.cancel()
