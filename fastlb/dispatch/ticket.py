"""What a request asks of the dispatcher."""

from collections.abc import Iterable
from typing import Literal

from ..fleet.ledger import Process
from ..fleet.registry import Fleet
from ..fleet.worker import Endpoint, Worker
from ..policies import Prompt
from ..protocol.request import Body, RequestInfo
from ..roles import Role
from .failures import Failure
from .lease import Lease
from .retry import Retries

Wait = Literal[
    "queue",  # The request waits for admission.
    "hold",  # The gate is closed, or the workers that it needs are expected back.
    "turn",  # The prefill workers are busy, or one of them is computing the same prefix for another request.
    "backoff",
]


class Demand:
    """What all tickets of one request share. It is admitted once, and all its answers come from the same weights."""

    def __init__(
        self,
        info: RequestInfo,
        body: Body,
        role: Role | None,
        split: bool,
        routing_key: bytes | None,
        authorization: bytes,
        named: Endpoint | None = None,
    ) -> None:
        self.info = info
        self.role = role  # One worker of this role serves alone. None stands for a pair, wherever pairs serve.
        self.split = split  # Each sample has a ticket of its own.
        self.authorization = authorization
        self.named = named  # An admin chose this endpoint, whatever its state.
        self.weights: object = None  # The samples that run or have output use these weights.
        self.has_output = False
        self.lost_on: tuple[tuple[Worker, Process | None], ...] = ()  # These processes had an attempt that failed.
        self._body = body
        self._routing_key = routing_key
        self._users = 0
        self._running: dict[Lease, None] | None = None  # Most requests have one sample, and so never need this.

    @property
    def running(self) -> Iterable[Lease]:
        """The leases that the samples of a split request have now."""
        return self._running or ()

    def prompt(self) -> Prompt:
        info = self.info
        content, key = self._body.prompt, self._routing_key
        return Prompt(
            content, info.scope, info.token_ids, key, info.size, info.attachments, info.recomputes, info.priority
        )

    def use_weights(self, weights: object, lease: Lease) -> None:
        self.weights = weights
        self._running = self._running or {}
        self._running[lease] = None
        self._users += 1

    def follow_weights(self, weights: object) -> None:
        self.weights = weights

    def end_sample(self, lease: Lease, keeps_weights: bool) -> None:
        if self._running is not None:
            del self._running[lease]
        self._users -= not keeps_weights
        if not self._users:
            self.weights = None

    def keep_weights(self) -> None:
        self.has_output = True

    def note_loss(self, worker: Worker, process: Process | None) -> None:
        if (worker, process) not in self.lost_on:
            self.lost_on += ((worker, process),)


class Ticket:
    """One sample's claim to be served. A subclass hears the outcome.

    After `Dispatcher.submit` or `retry`, the ticket gets exactly one call of `on_granted` or `on_denied`, unless it is
    withdrawn first. That call may come at once.
    """

    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self.retries: Retries | None = None  # Most tickets never fail, and so never need this.

    def history(self, fleet: Fleet) -> Retries:
        if self.retries is None:
            self.retries = Retries(fleet)
        return self.retries

    def abort(self, at_once: bool) -> None:
        raise NotImplementedError

    def on_wait(self, wait: Wait) -> None:
        raise NotImplementedError

    def on_granted(self, lease: Lease) -> None:
        raise NotImplementedError

    def on_denied(self, failure: Failure) -> None:
        raise NotImplementedError

    def on_evicted(self, failure: Failure) -> None:
        """The dispatcher takes the lease back, so the attempt must end."""
        raise NotImplementedError
