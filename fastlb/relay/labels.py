"""Comparing the labels in an attempt's answers with the one that its lease expects."""

import asyncio
from functools import partial
from typing import Final, Protocol

from ..dispatch.labels import LabelCheck
from ..dispatch.lease import Lease
from ..protocol.faults import label_in

_WAIT_SECS: Final = 0.05  # An answer waits this long for prefill's label. Then the worker is asked instead.


class Listener(Protocol):
    """The attempt whose output waits."""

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

    def allow(self, listener: Listener, is_last: bool, prefill_runs: bool, is_flowing: bool, has_events: bool) -> bool:
        """With `has_events`, the client already has some of a stream."""
        lease, prefill, main = self._lease, self._prefill, self._main
        if self.are_in_doubt:
            return False
        if main is None and is_flowing and not is_last:  # The label may be in a later part.
            return True
        expected = lease.label
        if main == expected and prefill is None and prefill_runs:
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
