"""The KV memory of one rank."""

from collections import Counter, OrderedDict

from .spec import BLOCK_TOKENS, Request


class Pool:
    """Running requests and cached prefixes share one pool.

    A block that a request has locked cannot go. Of the others, the one that was used longest ago goes first and, as in
    a radix tree, leaves go before their roots. Tokens that are in no block, such as outputs, are `private`.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0.0  # These tokens are private or locked.
        self._locks: Counter[int] = Counter()
        self._sizes: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._idle_tokens = 0

    def match(self, request: Request) -> int:
        """Return how many tokens need no computing. The last token always does, as it yields the first output."""
        tokens = 0
        for block in request.blocks:
            tokens += (size := self._sizes.get(block, 0))
            if size < BLOCK_TOKENS:
                break
        return min(tokens, request.tokens - 1)

    def unlocked_tokens(self, request: Request) -> int:
        """Return how much more would be in use if this prompt ran."""
        return request.tokens - sum(self._sizes[block] for block in request.blocks if block in self._locks)

    def grow(self, private_tokens: float) -> None:
        self.used += private_tokens
        while self._idle and self.used + self._idle_tokens > self.capacity:
            self._idle_tokens -= self._sizes.pop(self._idle.popitem(last=False)[0])

    def lock(self, request: Request, start: int, stop: int) -> None:
        """Cache the prompt's blocks from `start` to `stop`, and keep them until `unlock`."""
        for index, block in enumerate(request.blocks[start:stop], start):
            earlier = self._sizes.get(block, 0)  # A later turn may fill a short block up.
            size = self._sizes[block] = max(earlier, min(request.tokens - index * BLOCK_TOKENS, BLOCK_TOKENS))
            if block in self._idle:
                del self._idle[block]
                self._idle_tokens -= earlier
            self._locks[block] += 1
            self.used += size if self._locks[block] == 1 else size - earlier
        self.grow(0)

    def unlock(self, request: Request, stop: int) -> None:
        for block in reversed(request.blocks[:stop]):
            self._locks[block] -= 1
            if not self._locks[block]:
                del self._locks[block]
                self._idle[block] = None
                self._idle_tokens += self._sizes[block]
                self.used -= self._sizes[block]
        self.grow(0)

    def insert(self, request: Request) -> None:
        self.lock(request, 0, len(request.blocks))
        self.unlock(request, len(request.blocks))

    def flush(self) -> None:
        for block in self._idle:
            del self._sizes[block]
        self._idle.clear()
        self._idle_tokens = 0
