"""The queues and the memory of one data-parallel rank."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from .pool import Pool
from .spec import BLOCK_TOKENS, Request

RESERVE = 512  # An engine budgets this many tokens of output for each request that it admits.

Stage = Literal[
    "bootstrap",  # On prefill, it waits for decode to reserve its memory.
    "waiting",  # It waits for a step of prefill, or for the steps of its later chunks.
    "computing",  # Its last step of prefill is under way.
    "sending",  # On prefill, its KV cache is on its way.
    "prealloc",  # On decode, it waits for memory.
    "transfer",  # On decode, it has its memory and waits for its KV cache.
    "running",
    "retracted",  # On decode, it has given its memory up for older requests.
]


class Ending(NamedTuple):
    """An engine calls every bad end an abort. One that is an error has a status."""

    reason: Literal["length", "abort"]
    message: str = ""
    status: int | None = None


@dataclass(eq=False)
class Job:
    """One request on one engine. `tell` is called at its first token, now and then after that, and at its end."""

    request: Request
    tell: Callable[["Job"], object]
    room: int | None = None
    wanted_rank: int | None = None
    rank: "Rank | None" = None
    stage: Stage | None = None
    ending: Ending | None = None
    cached: int = 0
    planned: int = 0  # The prompt is cached, or has its place in a step, up to this token.
    generated: float = 0
    weights: list[str] = field(default_factory=list)  # These weights have had a part in its answer.
    locked_blocks: int = 0
    private_tokens: float = 0


class Rank:
    def __init__(self, memory: int, slots: int) -> None:
        self.pool = Pool(memory)
        self.queues: dict[Stage, dict[Job, None]] = {stage: {} for stage in get_args(Stage)}
        self.holders: set[Job] = set()  # These jobs have memory.
        self.prefill_tokens = 0
        self.slots = slots

    def move(self, job: Job, stage: Stage | None) -> None:
        if job.stage is not None:
            del self.queues[job.stage][job]
        job.stage = stage
        if stage is not None:
            self.queues[stage][job] = None

    def admit(self, job: Job, caches: bool) -> bool:
        """Give a job its memory if there is room, as there always is for a lone one."""
        pool, request = self.pool, job.request
        need = (pool.unlocked_tokens(request) if caches else request.tokens) + job.generated
        budget = pool.used + need + RESERVE * (len(self.holders) + 1)
        if self.holders and (budget > pool.capacity or len(self.holders) >= self.slots):
            return False
        self.holders.add(job)
        if caches:
            job.cached = job.planned = pool.match(request)
            job.locked_blocks = job.cached // BLOCK_TOKENS
            pool.lock(request, 0, job.locked_blocks)
        self.grow(job, request.tokens - job.locked_blocks * BLOCK_TOKENS + job.generated)
        return True

    def grow(self, job: Job, tokens: float) -> None:
        job.private_tokens += tokens
        self.pool.grow(tokens)

    def cache(self, job: Job, tokens: int) -> None:
        """Share the blocks that lie wholly in the prompt's first `tokens`."""
        request, start = job.request, job.locked_blocks
        stop = len(request.blocks) if tokens == request.tokens else tokens // BLOCK_TOKENS
        if stop > start:
            self.grow(job, start * BLOCK_TOKENS - min(stop * BLOCK_TOKENS, request.tokens))
            self.pool.lock(request, start, stop)
            job.locked_blocks = stop

    def free(self, job: Job) -> None:
        self.holders.discard(job)
        self.grow(job, -job.private_tokens)
        self.pool.unlock(job.request, job.locked_blocks)
        job.locked_blocks = 0
