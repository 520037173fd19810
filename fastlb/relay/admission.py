"""How many requests may run, and how fast they may start."""

import asyncio
import math
from time import monotonic

from ..args import RouterArgs
from ..telemetry.counters import Histogram
from .exchange import Exchange


class Admission:
    def __init__(self, args: RouterArgs, waits: Histogram) -> None:
        self.queue: dict[Exchange, None] = {}  # in order of arrival
        self._args = args
        self._waits = waits
        self._running = 0
        self._cap = args.max_concurrent_requests if args.max_concurrent_requests > 0 else math.inf
        self._rate = args.rate_limit_tokens_per_second or 0
        self._burst = self._tokens = max(self._rate, 1)  # one second's worth
        self._filled = monotonic()
        self._timer: asyncio.Handle | None = None

    @classmethod
    def if_limited(cls, args: RouterArgs, waits: Histogram) -> "Admission | None":
        return cls(args, waits) if args.max_concurrent_requests > 0 or args.rate_limit_tokens_per_second else None

    def enter(self, exchange: Exchange) -> None:
        if not self.queue and self._take():
            exchange.admitted = True
            exchange.start()
        elif len(self.queue) < self._args.queue_size:
            self.queue[exchange] = None
            self._wake_soon()
        else:
            exchange.end_with_error(429, "The router is at its limit, and its queue is full.", "rejected")

    def leave(self, exchange: Exchange) -> None:
        if exchange.admitted:
            self._running -= 1
            if self.queue:
                self._wake_soon()
        elif self.queue.pop(exchange, False) is None:
            self._waits.observe(monotonic() - exchange.started)

    def _take(self) -> bool:
        if self._running >= self._cap:
            return False
        if self._rate:
            now = monotonic()
            self._tokens = min(self._burst, self._tokens + (now - self._filled) * self._rate)
            self._filled = now
            if self._tokens < 1:
                return False
            self._tokens -= 1
        self._running += 1
        return True

    def _wake_soon(self, delay: float = 0) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay, self._serve_queue)

    def _serve_queue(self) -> None:
        while self.queue:
            exchange = next(iter(self.queue))
            waited = monotonic() - exchange.started
            left = self._args.queue_timeout_secs - waited
            if self._take():
                del self.queue[exchange]
                self._waits.observe(waited)
                exchange.admitted = True
                exchange.start()
            elif left <= 0:
                exchange.end_with_error(429, "The request waited in the queue for --queue-timeout-secs.", "timeout")
            else:
                next_token = (1 - self._tokens) / self._rate if self._running < self._cap else left
                self._wake_soon(max(min(left, next_token), 0.001))
                return
