"""What has lately become of the requests that one engine process got. This module does no I/O."""

from collections import deque
from math import inf
from typing import Final

SHAKY: Final = 3  # A worker is shaky after this many setbacks, or failed transfers, in a row.
SPAN: Final = 50  # A rate of failure is taken over this many legs.


class Lapse:
    """One failure that counts against a worker.

    Something else may be its true cause, and is then its `witness`: the prompt, or the partner of a transfer. Lapses
    with one witness count once, until that witness has done well with another worker.
    """

    def __init__(self, sent_at: float, at: float, witness: object, is_untested: bool, words: str = "") -> None:
        self.sent_at, self.at = sent_at, at
        self.witness = witness  # None means that the failure is known to be the worker's own.
        self.is_untested = is_untested  # No retry shows whether the request would fail on a peer too.
        self.words = words  # The worker's error began with these.

    def confirm(self) -> None:
        self.witness = None


def count(lapses: list[Lapse]) -> int:
    """Partners may be broken together, as behind one firewall. So all that are still in doubt count as one."""
    prompts = {lapse.witness if isinstance(lapse.witness, tuple) else () for lapse in lapses if lapse.witness}
    return len(prompts) + len([lapse for lapse in lapses if lapse.witness is None])


class Legs:
    """How the latest legs ended. Those that the client or the router ended are left out."""

    def __init__(self, most_lapses: int) -> None:
        self.served: deque[float] = deque(maxlen=SPAN)  # It served a leg at each of these times.
        self._sent: deque[float] = deque(maxlen=SPAN)  # Those legs were sent at these.
        self.lapses: deque[Lapse] = deque(maxlen=max(most_lapses, SPAN))
        self.unmet: list[Lapse] = []  # These transfers have failed since its last good one.
        self.setbacks = 0  # It has not served this many legs in a row, for whatever cause.
        self.fails_often = False
        self.cannot_transfer = False
        self.mended_at = -inf  # It could not transfer until this time.

    @property
    def is_shaky(self) -> bool:
        return self.setbacks >= SHAKY or len(self.unmet) >= SHAKY or self.fails_often

    def serve(self, sent_at: float, now: float) -> None:
        self._sent.append(sent_at)
        self.served.append(now)
        self.setbacks = 0

    def set_back(self) -> None:
        self.setbacks += 1

    def excuse(self) -> None:
        self.setbacks = 0

    def miss(self, lapse: Lapse) -> None:
        if len(self.unmet) == SPAN:
            del self.unmet[SPAN // 2]  # The oldest stay, since their witnesses have had the most time to speak.
        self.unmet.append(lapse)
        self.lapses.append(lapse)

    def meet(self, now: float) -> None:
        """If it has failed with three partners in a row, it was likely the broken one, out or not."""
        if self.cannot_transfer or len({lapse.witness for lapse in self.unmet if lapse.witness}) >= SHAKY:
            self.mended_at = now
        self.unmet.clear()
        self.cannot_transfer = False

    def convict_of_transfers(self) -> None:
        self.cannot_transfer = True

    def note_rate(self, fails_often: bool) -> None:
        self.fails_often = fails_often

    def forget(self, before: float, words: str | None = None) -> None:
        for lapse in [lapse for lapse in self.lapses if lapse.at < before or lapse.words == words]:
            self.lapses.remove(lapse)

    def in_a_row(self) -> list[Lapse]:
        last_served = self.served[-1] if self.served else -inf
        return [lapse for lapse in self.lapses if lapse.at > last_served]

    def in_span(self) -> list[Lapse]:
        """The lapses among the last SPAN legs."""
        times = sorted([*self.served, *[lapse.at for lapse in self.lapses]])[-SPAN:]
        return [lapse for lapse in self.lapses if lapse.at >= times[0]]

    def tally(self, since: float, were_sent: bool) -> tuple[int, int]:
        """Of the legs that have ended since this time, or `were_sent` since: how many it failed, and their number."""
        failed = len([lapse for lapse in self.lapses if (lapse.sent_at if were_sent else lapse.at) >= since])
        return failed, failed + len([time for time in (self._sent if were_sent else self.served) if time >= since])


class Silence:
    """For how long a worker that has work has shown no progress, and which requests it owes."""

    def __init__(self) -> None:
        self.since = inf
        self.step_ends = 0.0  # Until this time, one long step of prefill may explain it.
        self.debts: dict[int, float] = {}  # Each of these prompts was first seen to be owed at this time.
        self.heard_at = 0.0  # The worker last made progress, or passed a probe, at this time.
        self.tells_pauses = False  # It has /ready, so a pause cannot be taken for a hang.
        self._outputs = 0
        self._busy_at = 0.0

    def follow(self, outputs: int, has_work: bool, patience: float, now: float) -> bool:
        """Returns whether there is progress. Work that its clients have given up counts for `patience` seconds."""
        has_progress, self._outputs = outputs != self._outputs, outputs
        if has_progress:
            self.heard_at = now
        if has_progress or now - self._busy_at > patience:
            self.restart()
        if has_work:
            self._busy_at, self.since = now, min(self.since, now)
        return has_progress

    def restart(self) -> None:
        self.since, self.step_ends = inf, 0.0
        self.debts.clear()

    def allow_step(self, until: float) -> None:
        self.step_ends = until

    def pass_probe(self, now: float) -> None:
        self.heard_at = now

    def note_ready_route(self, exists: bool) -> None:
        self.tells_pauses = exists
