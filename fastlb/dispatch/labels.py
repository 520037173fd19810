"""Comparing the labels in an attempt's answers with the expected one, and whether an answer stands if they differ."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Final, Protocol

from ..fleet.fleet import Fleet
from ..fleet.worker import Worker
from ..http.tasks import TaskSet
from ..protocol.faults import label_in
from .lease import Lease

_WAIT_SECS: Final = 0.05  # An answer waits this long for prefill's label. Then the worker is asked instead.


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
        """Ask the workers for their labels, and then `tell` whether the answer stands."""
        self._tasks.spawn(self._check(lease, prefill_said, main_said, has_output, tell))

    async def _check(
        self, lease: Lease, prefill_said: bytes | None, main_said: bytes, has_output: bool, tell: Callable[[bool], None]
    ) -> None:
        """The first row that fits decides. Both legs were expected to say v1, and "?" is a worker that cannot be asked.

        Prefill said   Decode said   Prefill has   Decode has   The answer
        any            v2            any           ?            fails: decode may have restarted.
        v2             v2            any           any          stands unless a worker is fenced. So does a plain one's.
        nothing        v1            ?             any          stands: nothing speaks against it.
        any            any           ?             any          fails.
        v1             v2            v2            v2           stands: it ran across an update of both.
        v1             v2            v1            v2           fails: only decode was updated.
        v2             v1            v2            v2           stands only as a stream, whose first event is older.
        """
        known = await asyncio.gather(*[self._fetch(claim.worker) for claim in lease.claims])
        standings = [self._fleet.standing(claim.worker) for claim in lease.claims]
        first, main = standings[0], standings[-1]
        if main_said != lease.label and not known[-1]:
            tell(False)
        elif lease.prefill is None or prefill_said == main_said:
            tell(not any(each.is_fenced for each in standings))
        elif not known[0]:
            tell(prefill_said is None and main_said == lease.label)
        else:
            tell(first.carried == (main.carried if has_output else main_said) and not first.is_fenced)

    async def _fetch(self, worker: Worker) -> bool:
        """Many requests notice one update together, and share one question."""
        if worker not in self._fetches:
            self._fetches[worker] = asyncio.create_task(self._fleet.fetch_label(worker))
            self._fetches[worker].add_done_callback(partial(self._fetches.pop, worker))
        return await self._fetches[worker]

    async def close(self) -> None:
        await self._tasks.cancel()


class Listener(Protocol):
    """The output that waits for the verdict."""

    def labels_checked(self, agree: bool) -> None: ...


class Labels:
    """Says whether an attempt's output may go on. Prefill's label may come after the first tokens, but not the last.

    Labels that are not as expected are put to the `LabelCheck`, whose verdict goes to the listener. Once `are_settled`
    is set, there is nothing left to compare.
    """

    def __init__(self, lease: Lease, check: LabelCheck) -> None:
        self.are_settled = False
        self.are_in_doubt = False  # The workers are being asked.
        self._lease = lease
        self._check = check
        self._prefill: bytes | None = None
        self._main: bytes | None = None
        self._timer: asyncio.TimerHandle | None = None

    def hear_prefill(self, answer: bytes) -> None:
        self._prefill = label_in(answer)

    def hear_main(self, output: bytes) -> None:
        if self._main is None:
            self._main = label_in(output)

    def allow(self, listener: Listener, is_last: bool, comes_in_parts: bool, has_events: bool) -> bool:
        """With `has_events`, the client already has some of a stream."""
        lease, prefill, main = self._lease, self._prefill, self._main
        if self.are_in_doubt:
            return False
        if main is None and comes_in_parts and not is_last:  # The label may be in a later part.
            return True
        expected = lease.label
        if main == expected and prefill is None and lease.prefill is not None and lease.prefill.active:
            if is_last and self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(_WAIT_SECS, self._ask, listener, has_events)
            return not is_last
        as_expected = main == expected and (prefill == expected or lease.prefill is None)
        self.are_settled = main is None or as_expected or self._check.is_explained(lease, prefill, main)
        if not self.are_settled:
            self._ask(listener, has_events)
        return self.are_settled

    def _ask(self, listener: Listener, has_events: bool) -> None:
        self.close()
        if self._main is not None:
            self.are_in_doubt = True
            self._check.start(self._lease, self._prefill, self._main, has_events, partial(self._checked, listener))

    def _checked(self, listener: Listener, agree: bool) -> None:
        self.are_settled, self.are_in_doubt = True, False
        listener.labels_checked(agree)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
