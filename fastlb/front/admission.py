"""How many requests may run, and how fast they may start."""

import asyncio
import math
from time import monotonic

from ..args import RouterArgs
from ..dispatch.failures import EXPIRED, REJECTED, Failure
from ..dispatch.queue import Queue, Wait, Waiter


class Applicant(Waiter):
    """A request that asks for admission. It gets one of these two calls, perhaps at once, unless it leaves first."""

    model: str

    def give_urgency(self, urgency: int) -> None:
        self.urgency = urgency

    def on_admitted(self) -> None:
        raise NotImplementedError

    def on_refused(self, failure: Failure) -> None:
        raise NotImplementedError


class Admission:
    """Admits each request once, for all models, within the limits. A request keeps its slot until it leaves.

    Those that must wait are served when a request leaves, and when the bucket has a token again.
    """

    def __init__(self, args: RouterArgs) -> None:
        self.queue: Queue[Applicant] = Queue(self._expire)
        self.running: set[Applicant] = set()  # This stays empty where there are no limits.
        self.admitted = 0
        self._args = args
        self._tokens, self._filled = math.inf, monotonic()
        self._least_urgency = 0  # No waiter has been less urgent than this.
        self._waking: asyncio.TimerHandle | None = None
        self.configure()

    def configure(self) -> None:
        """Follow the router's options, which may have changed. Requests that ran without limits are not counted."""
        args = self._args
        self._cap = args.max_concurrent_requests if args.max_concurrent_requests > 0 else math.inf
        self._rate = float(args.rate_limit_tokens_per_second or 0)
        self.is_limited = args.max_concurrent_requests > 0 or self._rate > 0
        self._burst = max(self._rate, 1.0)  # The bucket holds one second's worth.
        self._tokens = min(self._tokens, self._burst) if self._rate else 1.0
        if self._waking is not None:  # It was set by the earlier rate.
            self._waking.cancel()
            self._waking = None
        self._wake()

    def enter(self, request: Applicant) -> None:
        if not self.is_limited or (not self.queue.places and self._take_slot(request)):
            self.admitted += 1
            request.on_admitted()
            return
        is_full = self.queue.count_of(request.share) >= self._args.queue_size
        refused = self._last_with(request) if is_full else None
        if refused is not request:
            self._least_urgency = max(self._least_urgency, request.urgency)
            self.queue.put(request, "queue", self._args.queue_timeout_secs)
            self._wake()
        if refused is not None:
            refused.on_refused(Failure(REJECTED, 429, "The router is at its limit, and its queue is full."))

    def _last_with(self, request: Applicant) -> Applicant:
        """Of a new request and the waiters of its share, the one that would go last."""
        if request.urgency >= self._least_urgency:
            return request
        others = [each for each in reversed(self.queue.places) if each.share is request.share]
        return max([request, *others], key=lambda each: each.urgency)

    def sweep(self, now: float) -> None:
        self.queue.promote_starved(self.running, now)

    def leave(self, request: Applicant) -> None:
        if self.running or self.queue.places:
            self.running.discard(request)
            self.queue.remove(request)
            self._wake()

    def _take_slot(self, request: Applicant) -> bool:
        now = monotonic()
        self._tokens, self._filled = min(self._burst, self._tokens + (now - self._filled) * self._rate), now
        if len(self.running) >= self._cap or self._tokens < 1:
            return False
        self._tokens -= self._rate > 0
        self.running.add(request)
        return True

    def _wake(self) -> None:
        if self.queue.places and len(self.running) < self._cap and self._waking is None:
            until_token = max((1 - self._tokens) / self._rate, 0.001) if self._tokens < 1 else 0
            self._waking = asyncio.get_running_loop().call_later(until_token, self._serve)

    def _serve(self) -> None:
        self._waking = None
        while (request := self.queue.first(["queue"])) is not None and self._take_slot(request):
            self.queue.remove(request)
            self.admitted += 1
            request.on_admitted()
        self._wake()

    def _expire(self, request: Applicant, wait: Wait) -> None:
        request.on_refused(Failure(EXPIRED, 429, "The request waited in the queue for --queue-timeout-secs."))
