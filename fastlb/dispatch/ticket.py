"""What a request asks of the dispatcher."""

from math import inf
from time import monotonic
from typing import Final

from ..classes import BULK
from ..fleet.fleet import Fleet
from ..fleet.health.evidence import SHAKY
from ..fleet.ledger import Process
from ..fleet.lineup import Lineup, Standing
from ..fleet.worker import Endpoint, Worker
from ..policies import Prompt
from ..policies.cache_aware.work import Rate, Rates
from ..protocol.dialects import output_limit
from ..protocol.request import Body, RequestInfo
from ..protocol.values import MAX_PROMPTS
from ..roles import Role
from .caches import Conversation
from .failures import ERROR, LOST, STALE, TRANSFER, Failure
from .lease import Claim, Lease
from .placement import usable
from .queue import Waiter
from .retry import Retries
from .shares import Share

MAX_DEATHS: Final = 2  # A request is sent no further once this many workers have died while they had it.
_LONG_ANSWER: Final = 1024.0


class Demand:
    """What all tickets of one request share. It sees to it that all their answers come from the same weights."""

    def __init__(
        self,
        fleet: Fleet,
        info: RequestInfo,
        body: Body,
        role: Role | None,
        split: bool,
        routing_key: bytes | None,
        authorization: bytes,
        share: Share,
        rates: Rates,
        named: Endpoint | None = None,
    ) -> None:
        self.fleet = fleet
        self.info = info
        self.role = role  # One worker of this role serves alone. None stands for a pair, wherever pairs serve.
        self.split = split  # Each sample has a ticket of its own.
        self.authorization = authorization
        self.share = share
        self.answers = min(info.size if split else info.size * info.samples, MAX_PROMPTS)  # Each ticket has this many.
        self.work = 0  # With tenants, each ticket charges the share this much.
        self.charged = 0
        self.may_wait = share.class_ == BULK  # It waits in the router while the workers that decode are full.
        self.named = named  # An admin chose this endpoint, whatever its state.
        self.weights: object = None  # The samples of a split request that run or have output use these weights.
        self.has_output = False
        self.lost_on: tuple[tuple[Worker, Process | None], ...] = ()  # These processes had an attempt that failed.
        self._body = body
        self._routing_key = routing_key
        self._rates = rates
        self._rate: Rate | None = None
        self._length = self._tokens = 0
        self._users = 0  # This many samples run or have output.
        # This says of each running sample whether it `is_bound`. Most requests have one sample, and never need it.
        self._running: dict[Lease, bool] | None = None

    @property
    def is_free(self) -> bool:
        """Whether more than one worker could serve it."""
        return self.named is None and not self.info.needs.affinity

    def prompt(self) -> Prompt:
        info = self.info
        content, key, priority = self._body.prompt, self._routing_key, self.priority
        return Prompt(content, info.scope, info.token_ids, key, info.size, info.attachments, info.recomputes, priority)

    @property
    def priority(self) -> int | None:
        """With tenants, a client's own `priority` counts for nothing."""
        return None if self.work else self.info.priority

    def estimate(self) -> int:
        """About how many tokens its prompts have."""
        if self._rate is None:
            self._length = len(self._body.prompt)
            self._rate = self._rates.of(self.prompt(), self._length)
            self._tokens = int(self._rate.tokens_in(self._length, self.info.attachments))
        return self._tokens

    def learn(self, lease: Lease) -> None:
        """A sample has been served. Only requests that were estimated teach, which spares all others the cost."""
        if self._rate is None:
            return
        main = lease.main.totals if lease.main.totals.prompt else lease.main.counts
        counts = lease.prefill.counts if lease.prefill is not None and lease.prefill.counts.prompt else main
        if counts.prompt:
            self._rate.learn(self._length, self.info.attachments, counts.prompt)
            self.share.learn(counts, main.output // self.answers)

    def likely_output(self) -> int:
        """About how many tokens all its answers will have. Until some are known, each is taken to use its limit."""
        limit, share = output_limit(self._body.fields), self.share
        each = min(float(limit) or share.mean_output, share.mean_output if share.has_learned else _LONG_ANSWER)
        return int(each) * self.answers * (self.info.samples if self.split else 1)

    # Fair shares

    def compete(self) -> None:
        """The router has tenants, so this request waits for capacity, and counts against its tenant's share."""
        tickets = self.info.samples if self.split else 1
        self.may_wait, self.work = True, self.share.work_of(self.estimate() // tickets, self.answers)

    def charge(self, rank: int) -> None:
        self.charged += self.work
        self.share.charge(self.work, sets_clock=rank > 2 * self.share.class_)

    def note_home(self, name: str, lease: Lease) -> None:
        """Later requests that name this stored answer go to the worker that made it."""
        self.fleet.sessions.settle(name, lease.main.endpoint)

    def note_loss(self, worker: Worker, process: Process | None) -> None:
        if (worker, process) not in self.lost_on:
            self.lost_on += ((worker, process),)

    # The weights of a split request

    def begin_sample(self, lease: Lease, is_retry: bool) -> None:
        self.weights = self._weights_of(lease.main.standing)
        self._running = self._running or {}
        self._running[lease] = is_retry and self.has_output
        self._users += 1

    def is_bound(self, lease: Lease) -> bool:
        """Whether the router sent this sample again after others had output, so that only their weights will do."""
        return self._running is not None and self._running.get(lease, False)

    def note_output(self) -> None:
        self._follow_weights()
        self.has_output = True

    def end_sample(self, lease: Lease, keeps_weights: bool) -> None:
        if self._running is not None:
            del self._running[lease]
        self._users -= not keeps_weights
        if not self._users:
            self.weights = None

    def with_its_weights(self, lineup: Lineup) -> Lineup:
        self._follow_weights()
        return lineup.only(self.weights, lambda standing: self._weights_of(standing) == self.weights)

    def _follow_weights(self) -> None:
        """A trainer may update the workers under a sample that runs. As on one server, its siblings follow it."""
        for lease in self._running or ():
            standing = self.fleet.standing(lease.main.worker)
            if lease.main.worker.process is lease.main.process and not (standing.is_fenced or self.is_bound(lease)):
                self.weights = self._weights_of(standing)
                return

    def alike_in(self, lineup: Lineup, lease: Lease) -> Lineup:
        """The workers on which the answer of this lease could go on."""
        weights, style = lease.main.standing.weights, lease.main.style
        if lease.updates != self.fleet.ledger.updates:
            return lineup.only(None, lambda standing: False)
        return lineup.only(
            (weights, style),
            lambda each: each.weights == weights and (each.style == style or each.worker.role == "prefill"),
        )

    def _weights_of(self, standing: Standing) -> object:
        """An update may keep the workers' label, so the count of updates is part of what names the weights."""
        return standing.weights, self.fleet.ledger.updates


class Ticket(Waiter):
    """One sample's wish for workers, with what its failed attempts have taught. A subclass hears the outcome.

    After `Dispatcher.submit` or `retry`, the ticket gets exactly one call of `on_granted` or `on_denied`, unless it is
    withdrawn first. That call may come at once.
    """

    def __init__(self, demand: Demand) -> None:
        super().__init__(demand.share)
        self.demand = demand
        self.needs_capacity = demand.may_wait  # It waits for that only once.
        self.retries: Retries | None = None  # Most tickets never fail, and so never need this.
        self.resumes: Lease | None = None  # Its stream began under this lease, and broke.
        self._goes_at = 0.0  # Once it has waited for memory, it goes at this time whether or not there is room.

    def join(self, conversation: Conversation | None) -> None:
        self.conversation = conversation

    def pass_capacity(self) -> None:
        self.needs_capacity = False

    def begin_memory_wait(self) -> None:
        self._goes_at = self._goes_at or monotonic() + self.demand.fleet.args.memory_hold_secs

    @property
    def patience(self) -> float:
        """For how much longer it may wait for memory. The loop's timers can be a little early."""
        return self._goes_at - monotonic() - 0.002 if self._goes_at else inf

    @property
    def has_begun(self) -> bool:
        """Whether part of its request has run, so that it needs the present weights."""
        return self.demand.weights is not None or self.resumes is not None

    def resume_after(self, lease: Lease) -> None:
        """Its client is in the middle of an answer, so it goes first in its class, and to its warm prefill worker."""
        self.resumes, self._goes_at, self.needs_capacity = lease, monotonic(), False
        self.give_rank(2 * self.share.class_)
        self.history().note_resume(lease.prefill)

    def would_mix_weights(self, lease: Lease, is_stream: bool) -> bool:
        """Whether output must not begin, for what is known of its workers. It may have waited out their pause.

        A retry that adds to earlier output needs workers that were not updated at all. Any other needs its pair to be
        updated together, which is checked here only for streams, since not all of those carry a label.
        """
        fleet, adds_to_output = self.demand.fleet, self.resumes is not None or self.demand.is_bound(lease)
        if not (is_stream or adds_to_output):
            return False
        main_is_updated = _is_updated(lease.main, fleet)
        prefill_is_updated = main_is_updated if lease.prefill is None else _is_updated(lease.prefill, fleet)
        if not adds_to_output:
            return main_is_updated != prefill_is_updated
        return main_is_updated or prefill_is_updated or lease.updates != fleet.ledger.updates

    def history(self) -> Retries:
        if self.retries is None:
            self.retries = Retries(self.demand.fleet)
        return self.retries

    def accept(self, lease: Lease, served: bool) -> None:
        """The output of this lease goes to the client, so the ticket will not be tried again. It may be a refusal."""
        if self.retries is not None and served:
            self.retries.served([claim.worker for claim in lease.claims])
        if self.demand.split:
            self.demand.note_output()

    def blame(self, lease: Lease, failure: Failure, may_retry: bool) -> bool:
        """Tell `Outliers` of a failure. Returns whether the worker that failed is new to this ticket."""
        culprit, partner = lease.sides(failure.role)
        if failure.kind in (LOST, STALE, ERROR, TRANSFER):
            self.demand.note_loss(culprit.worker, culprit.process)
            if len(self.demand.lost_on) >= MAX_DEATHS and failure.kind in (LOST, STALE):
                culprit.worker.recheck()
        return self.history().note(failure, culprit, partner, may_retry)

    def contests(self, claim: Claim) -> bool:
        """Whether a refusal should be put to another worker, because this one has served nothing lately."""
        demand, fleet = self.demand, self.demand.fleet
        if not (demand.is_free and fleet.args.retries_enabled) or (self.retries is not None and self.retries.contested):
            return False
        is_shaky = claim.worker.engine.legs.setbacks + 1 >= SHAKY
        return is_shaky and bool(usable(fleet.lineup, demand.info.needs, demand.role).peers(claim.worker))

    def abort(self, at_once: bool) -> None:
        raise NotImplementedError

    def on_granted(self, lease: Lease) -> None:
        raise NotImplementedError

    def on_denied(self, failure: Failure) -> None:
        raise NotImplementedError

    def on_evicted(self, failure: Failure) -> None:
        """The dispatcher takes the lease back, so the attempt must end."""
        raise NotImplementedError

    def move(self, failure: Failure) -> bool:
        """Give the lease back if the answer can go on elsewhere. Returns whether that has begun."""
        raise NotImplementedError

    def quiet_secs(self, now: float, grain: float, is_paused: bool) -> float:
        """For how long its stream has waited for its worker. This may be too little by `grain`."""
        raise NotImplementedError


def _is_updated(claim: Claim, fleet: Fleet) -> bool:
    standing = fleet.lineup.standings.get(claim.worker)
    return standing is not None and standing is not claim.standing and standing.weights != claim.standing.weights
