"""SGLang's prefill and decode workers as arithmetic, with its default scheduling. This module does no I/O."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain

from .timeline import Action, Timeline
from .trace import BLOCK_TOKENS, Request

# Attention doubles a token's cost at this depth: 2 x 70e9 weights against 4 x 80 layers x 8,192 wide, a 70B model.
ATTENTION_TOKENS = 53_000
DECODE_RESERVE = 512  # Decode reserves this many tokens beyond the prompt.


@dataclass(frozen=True)
class Engine:
    """The sizes and speeds that all workers of a fleet share."""

    tokens_per_second: float = 20_000  # This is the speed of prefill at the start of a prompt.
    chunk_tokens: int = 8192
    cache_tokens: int = 1_000_000
    decode_tokens: int = 10_000_000  # A decode worker has memory for this many.
    step_seconds: float = 0.015  # Each step of prefill costs this much, whatever is in it.
    handshake_seconds: float = 0.03
    output_token_seconds: float = 0.02

    def compute_seconds(self, start: int, stop: int) -> float:
        """Return the time that prefill needs for the tokens from `start` to `stop` of one prompt."""
        return (stop - start) * (1 + (start + stop) / 2 / ATTENTION_TOKENS) / self.tokens_per_second

    def transfer_seconds(self, tokens: int) -> float:
        return 0.02 + 0.48 * min(tokens / 128_000, 1)


class PrefixCache:
    """The cache drops the block that was used longest ago. As in a radix tree, leaves go before their roots."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._sizes: OrderedDict[int, int] = OrderedDict()

    def match(self, request: Request) -> int:
        """Return how many tokens need no computing. The last token always does, as it yields the first output."""
        hits = next((i for i, block in enumerate(request.blocks) if block not in self._sizes), len(request.blocks))
        return min(hits * BLOCK_TOKENS, request.tokens - 1)

    def insert(self, request: Request, tokens: int) -> None:
        """Keep the blocks that lie wholly in the prompt's first `tokens`."""
        sizes = self._sizes
        whole = len(request.blocks) if tokens == request.tokens else tokens // BLOCK_TOKENS
        for index in reversed(range(whole)):
            block = request.blocks[index]
            if block in sizes:
                sizes.move_to_end(block)
            else:
                sizes[block] = min(request.tokens - index * BLOCK_TOKENS, BLOCK_TOKENS)
                self._room -= sizes[block]
        while self._room < 0:
            self._room += sizes.popitem(last=False)[1]


@dataclass(eq=False)
class Job:
    """One request on a pair of workers. Whoever sends it gives the three actions, which are its answers."""

    request: Request
    prefill: "PrefillWorker"
    decode: "DecodeWorker"
    on_prefilled: Action
    on_first_token: Action
    on_last_token: Action
    cached: int = 0
    planned: int = 0  # The prompt is cached, or has its place in a step, up to this token.

    def start(self) -> None:
        self.decode.admit(self)


class PrefillWorker:
    """A prefill worker computes prompts in order of arrival, in steps of at most one chunk.

    Short prompts share a step, and a long one takes several. The next step is planned while one runs, and a prompt
    enters the cache only when its last step ends, so equal prompts in one step or the next are each computed. While a
    step runs, the worker answers nothing: a prompt whose transfer has ended waits for the end of that step.
    """

    def __init__(self, engine: Engine, timeline: Timeline) -> None:
        self.cache = PrefixCache(engine.cache_tokens)
        self.waiting: deque[Job] = deque()  # Only the first of these can have some of its steps planned.
        self._steps: deque[list[Job]] = deque()  # Each planned step lists the jobs that it completes.
        self._engine = engine
        self._timeline = timeline
        self._chunked: Job | None = None
        self._free_at = 0.0
        self._transferred: list[Job] = []

    @property
    def running(self) -> set[Job]:
        """These jobs have tokens in a planned step."""
        return {job for job in (self._chunked, *chain(*self._steps)) if job}

    def enqueue(self, job: Job) -> None:
        self.waiting.append(job)
        if not self._steps:
            self._plan()

    def _plan(self) -> None:
        while self.waiting and len(self._steps) < 2:
            completed, seconds = self._fill_step()
            self._steps.append(completed)
            self._free_at = max(self._free_at, self._timeline.now) + seconds
            self._timeline.at(self._free_at, self._end_step)

    def _fill_step(self) -> tuple[list[Job], float]:
        completed, seconds, room = [], self._engine.step_seconds, self._engine.chunk_tokens
        while room and self.waiting:
            job = self.waiting[0]
            if job is not self._chunked:
                job.cached = job.planned = self.cache.match(job.request)
            self.cache.insert(job.request, job.planned)
            tokens = min(job.request.tokens - job.planned, room)
            seconds += self._engine.compute_seconds(job.planned, job.planned + tokens)
            job.planned += tokens
            room -= tokens
            self._chunked = job if job.planned < job.request.tokens else None
            if not self._chunked:
                completed.append(self.waiting.popleft())
        return completed, seconds

    def _end_step(self) -> None:
        for job in self._steps.popleft():
            self.cache.insert(job.request, job.request.tokens)
            seconds = self._engine.transfer_seconds(job.request.tokens)
            self._timeline.at(self._timeline.now + seconds, partial(self._end_transfer, job))
        self._answer()
        self._plan()

    def _end_transfer(self, job: Job) -> None:
        self._transferred.append(job)
        if not self._steps:
            self._answer()
        job.decode.generate(job)

    def _answer(self) -> None:
        jobs, self._transferred = self._transferred, []
        for job in jobs:
            job.on_prefilled()


class DecodeWorker:
    """A decode worker reserves memory for a whole prompt before prefill may start it, and keeps it to the last token.

    It reserves in order of arrival, so a prompt that does not fit blocks all behind it.
    """

    def __init__(self, engine: Engine, timeline: Timeline) -> None:
        self.waiting: deque[Job] = deque()
        self.running: set[Job] = set()
        self._engine = engine
        self._timeline = timeline
        self._room = engine.decode_tokens

    def admit(self, job: Job) -> None:
        self.waiting.append(job)
        self._reserve()

    def generate(self, job: Job) -> None:
        seconds = job.request.output_tokens * self._engine.output_token_seconds
        self._timeline.at(self._timeline.now + seconds, partial(self._finish, job))
        job.on_first_token()

    def _reserve(self) -> None:
        while self.waiting and (_reservation(self.waiting[0]) <= self._room or not self.running):
            job = self.waiting.popleft()
            self.running.add(job)
            self._room -= _reservation(job)
            self._timeline.at(self._timeline.now + self._engine.handshake_seconds, partial(job.prefill.enqueue, job))

    def _finish(self, job: Job) -> None:
        self.running.remove(job)
        self._room += _reservation(job)
        self._reserve()
        job.on_last_token()


def _reservation(job: Job) -> int:
    return job.request.tokens + DECODE_RESERVE


def least_seconds(requests: Iterable[Request], engine: Engine, cache: PrefixCache) -> float:
    """Return how long one worker with `cache` would be busy with these requests, if every step were full."""
    seconds = 0.0
    for request in requests:
        cached = cache.match(request)
        cache.insert(request, request.tokens)
        seconds += engine.compute_seconds(cached, request.tokens)
        seconds += engine.step_seconds * (request.tokens - cached) / engine.chunk_tokens
    return seconds
