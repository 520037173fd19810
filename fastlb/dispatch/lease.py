"""The right of one attempt to use its workers."""

from time import monotonic
from typing import Final

from ..classes import DEFAULT_CLASS
from ..fleet.health.breaker import HALF_OPEN
from ..fleet.health.outliers import Outliers
from ..fleet.lineup import Candidate
from ..fleet.worker import Worker
from ..http.upstream import Transfer
from ..policies import Prompt
from ..protocol.counts import NO_COUNTS, Counts, counts_in
from ..protocol.style import Style
from ..roles import Role
from ..telemetry.counters import Counters
from .chooser import Chooser
from .signal import Signal

_now: Final = monotonic  # Compiled code calls this without looking it up in its module.


class Books:
    """Those who hear of the end of each claim."""

    def __init__(self, outliers: Outliers, counters: Counters, released: Signal) -> None:
        self.outliers = outliers
        self.counters = counters
        self.released = released


class Claim:
    """One worker's share of a lease. It counts as load from its making until `release`, which acts only once.

    If a policy chose the worker, the policy hears `prefilled` and then `finished`, each once.
    """

    def __init__(self, candidate: Candidate, chooser: Chooser | None, prompt: Prompt, books: Books) -> None:
        self.endpoint = endpoint = candidate.endpoint
        self.worker = worker = endpoint.worker
        self.role = worker.role
        self.process = worker.process
        self.standing = candidate.standing
        self.sent_at = _now()
        self.active = True
        self.has_output = False
        self.counts = self.totals = NO_COUNTS  # The second is for all answers together, and is read only for tenants.
        self.carried = 0
        self._chooser = chooser
        self.prompt = prompt
        self._queued = True
        self._on_trial = worker.breaker.state == HALF_OPEN
        self._books = books
        self._decode: Worker | None = None  # A claim on a prefill worker has this partner.
        endpoint.count(1)
        if self._on_trial:
            worker.breaker.count_trial(1)

    @property
    def url(self) -> str:
        return self.worker.url

    @property
    def served_name(self) -> str:
        return self.worker.served_name or self.worker.info.model or ""

    @property
    def host_line(self) -> bytes:
        return self.worker.host_line

    @property
    def repeats_prompt_rows(self) -> bool:
        """Before SGLang 1.0, decode's routed experts start with rows for the prompt, which hold nothing."""
        return self.worker.info.older_than(1)

    @property
    def style(self) -> Style:
        return self.standing.style

    def carry(self, tokens: int) -> None:
        """The worker takes this many tokens of the answer for part of the prompt."""
        self.carried = tokens

    def send(self, transfer: Transfer, fresh: bool) -> None:
        if fresh:
            self.worker.pool.send_fresh(transfer)
        else:
            self.worker.pool.send(transfer)

    def hear(self) -> None:
        self.has_output = True
        self.worker.pool.hear()

    def asks_among(self, wanted: int) -> int:
        return wanted & self.worker.asks

    def read_counts(self, answer: bytes, tells_misses: bool, total: int = 0) -> None:
        """This is the worker's good answer, or the end of it. Of a batch, only the `total` output counts."""
        tells_misses = tells_misses or self.worker.reports_hits
        counts = counts_in(answer, tells_misses) if self.prompt.items == 1 else NO_COUNTS
        if self.carried and counts.prompt > self.carried:
            prompt = counts.prompt - self.carried
            counts = Counts(prompt, min(counts.cached, prompt), counts.output + self.carried)
        self.counts = counts
        output = max(counts.output, total)
        tokens, cached = (counts.prompt, counts.cached) if counts.cached >= 0 else (0, 0)
        if self.role == "prefill":
            self.prompt.note_reply(tokens, cached)
        if self.role == "decode":
            self._books.counters.count_tokens(0, 0, output)
        else:
            self.worker.engine.meter.count_prompt(tokens, cached)
            self._books.counters.count_tokens(tokens, cached, output if self._decode is None else 0)

    def note_totals(self, totals: Counts) -> None:
        self.totals = totals

    def priority_edit(self, class_: int) -> bytes:
        """The values are less than 10 apart, at which an engine would preempt."""
        sign = self.endpoint.target.traits.priority_sign
        return b',"priority":%d' % (sign * (class_ - DEFAULT_CLASS)) if sign else b""

    def begin_stream(self) -> None:
        """The prompt is no longer needed, and a plain worker has shown that its prefill is over."""
        self.prompt.release_content()
        if self._chooser is not None and self.role == "regular":
            self._queued = False
            self._chooser.prefilled(self.endpoint.target, self.prompt)

    def release(self, served: bool) -> None:
        if not self.active:
            return
        self.active = False
        chooser, target = self._chooser, self.endpoint.target
        self.endpoint.count(-1)
        if served:
            self._note_served()
        elif not self.has_output:
            self.worker.engine.note_drop()
        if self._on_trial:
            self.worker.breaker.count_trial(-1)
        if chooser is not None:
            if self._queued:
                chooser.prefilled(target, self.prompt)
            chooser.finished(target, self.prompt)
        self._books.released.fire()

    def pair_with(self, decode: Worker) -> None:
        self._decode = decode

    def _note_served(self) -> None:
        outliers, worker, now = self._books.outliers, self.worker, _now()
        outliers.served(worker, self._on_trial or bool(self.standing.reasons), self.sent_at, now)
        if self._decode is not None:
            outliers.transferred(worker, self._decode, self.sent_at, now)
        if outliers.awaits_witnesses:
            outliers.served_prompt(worker, self.prompt.likeness(), now)


class Lease:
    """Names the workers of one attempt and their room. Its claims are the only thing that counts load.

    The main claim is on the worker that gives the answer: a decode worker, or one that serves alone.
    """

    def __init__(
        self,
        prefill: Claim | None,
        main: Claim,
        prefill_edits: bytes,
        main_edits: bytes,
        has_waited: bool,
        updates: int,
    ) -> None:
        if prefill is not None:
            prefill.pair_with(main.worker)
        self.prefill = prefill
        self.main = main
        self.prefill_edits = prefill_edits
        self.main_edits = main_edits
        self.since = main.sent_at
        self.has_waited = has_waited  # Its ticket came from the queue.
        self.updates = updates  # The fleet had taken this many weight updates, which may keep the label.

    @property
    def label(self) -> bytes | None:
        """The `weight_version` that the answers of both legs should carry, if the workers have one."""
        if self.prefill is not None and self.prefill.standing.carried is None:
            return None
        return self.main.standing.carried

    @property
    def claims(self) -> list[Claim]:
        return [self.main] if self.prefill is None else [self.prefill, self.main]

    def sides(self, role: Role | None) -> tuple[Claim, Claim | None]:
        """The claim on the worker of this role, and the other one."""
        if self.prefill is not None and role == "prefill":
            return self.prefill, self.main
        return self.main, self.prefill

    def uses(self, worker: Worker) -> bool:
        return any(claim.active and claim.worker is worker for claim in self.claims)

    @property
    def logged(self) -> str:
        main = self.main.endpoint.logged
        return main if self.prefill is None else self.prefill.endpoint.logged + main
