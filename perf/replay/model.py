"""A prefill worker as arithmetic: one prompt at a time, in order of arrival, over an LRU prefix cache."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from .trace import BLOCK_TOKENS, Request

# Attention doubles a token's cost at this depth: 2 x 70e9 weights against 4 x 80 layers x 8,192 wide, a 70B model.
ATTENTION_TOKENS = 53_000


class Prefill(NamedTuple):
    arrived: float
    done: float
    tokens: int
    cached: int


class PrefillModel:
    """One prefill worker's queue and cache. Prompts must be admitted in order of time."""

    def __init__(self, tokens_per_second: float, cache_tokens: int) -> None:
        self.tokens_per_second = tokens_per_second
        self.cache_tokens = cache_tokens
        self.busy_seconds = 0.0
        self._free_at = 0.0
        self._cache: OrderedDict[int, None] = OrderedDict()

    def admit(self, request: Request, now: float) -> Prefill:
        """Queue a prompt. Nothing overtakes it, so its hit and its end are already known."""
        hits = next((i for i, block in enumerate(request.blocks) if block not in self._cache), len(request.blocks))
        cached = min(hits * BLOCK_TOKENS, request.tokens - 1)
        for block in reversed(request.blocks):  # Leaves are evicted before their roots, as in a radix cache.
            self._cache[block] = None
            self._cache.move_to_end(block)
        while len(self._cache) * BLOCK_TOKENS > self.cache_tokens:
            self._cache.popitem(last=False)
        mean_depth = (cached + request.tokens) / 2
        seconds = (request.tokens - cached) * (1 + mean_depth / ATTENTION_TOKENS) / self.tokens_per_second
        self.busy_seconds += seconds
        self._free_at = max(now, self._free_at) + seconds
        return Prefill(now, self._free_at, request.tokens, cached)


def speed_for(load: float, requests: Sequence[Request], workers: int, cache_tokens: int) -> float:
    """Return the tokens per second at which a fleet with pooled caches is busy for the share `load` of the trace."""
    pooled = PrefillModel(1, workers * cache_tokens)
    for request in requests:
        pooled.admit(request, request.at)
    return pooled.busy_seconds / (workers * requests[-1].at * load)
