"""SGLang's default scheduling as arithmetic."""

from collections import deque
from functools import partial
from math import inf
from typing import Protocol

from .rank import Ending, Job, Rank, Stage
from .spec import Spec
from .timeline import Action, Timeline

_ROUNDING = 1e-6
_MOST_SORTED = 128  # SGLang serves a longer queue in order of arrival, whatever its policy.


class Owner(Protocol):
    def reserved(self, job: Job) -> None: ...
    def computed(self, job: Job) -> None: ...
    def between_steps(self, ranks: list[Rank]) -> None: ...
    def end(self, job: Job, ending: Ending) -> None: ...


class Scheduler:
    """Runs ranks that take their steps together: one, or all of an engine's under DP attention.

    Prompts are computed in order of arrival, in steps of at most one chunk for each rank. A step lasts as long as its
    fullest rank needs. The next step is planned while one runs, and a prompt enters the cache only when its last step
    ends, so equal prompts in one step or the next are each computed. Decoding stands still during those steps.

    Memory is given in order of arrival too, so a request that does not fit blocks all behind it. When the outputs have
    outgrown the memory, the youngest request is retracted.
    """

    def __init__(self, ranks: list[Rank], spec: Spec, timeline: Timeline, owner: Owner) -> None:
        self.ranks = ranks
        self.steps: deque[list[Job]] = deque()  # Each planned step lists the jobs that it completes.
        self.prefill_steps = 0
        self.decode_steps = 0.0
        self.is_stopped = False
        self.busy_since = 0.0  # The scheduler has done nothing but its present step since this time.
        self.counts: list[dict[Stage, int]] = []  # Each rank's queues had these lengths then.
        self._spec, self._timeline, self._owner = spec, timeline, owner
        self._free_at = self._done_at = self._decoded_at = self._told_at = 0.0
        self._wake_at = inf
        self._token_seconds = spec.output_token_seconds
        self._overdue: list[Action] = []

    @property
    def is_busy(self) -> bool:
        return self.is_stopped or bool(self.steps)

    def later(self, seconds: float, action: Action) -> None:
        """Do something after this time, or else once the scheduler runs again."""
        self._timeline.at(self._timeline.now + seconds, partial(self._do, action))

    def _do(self, action: Action) -> None:
        if self.is_stopped:
            self._overdue.append(action)
        else:
            self.decode()
            action()
            self.schedule()

    def stop(self) -> None:
        self.decode()
        if not self.is_busy:
            self._publish()
        self.is_stopped = True

    def resume(self) -> None:
        self.decode()
        self.is_stopped = False
        overdue, self._overdue = self._overdue, []
        for action in [*overdue, lambda: None]:
            self._do(action)

    def decode(self) -> None:
        """Credit the running jobs with the time that has passed. Call this before any change to them."""
        tokens = (self._timeline.now - self._decoded_at) / self._token_seconds
        self._decoded_at = self._timeline.now
        if tokens and not self.is_busy and any(rank.queues["running"] for rank in self.ranks):
            self.decode_steps += tokens
            for rank in self.ranks:
                for job in rank.queues["running"]:
                    job.generated += tokens
                    job.private_tokens += tokens
                rank.pool.grow(tokens * len(rank.queues["running"]))

    def schedule(self) -> None:
        """Call this after any change to the jobs."""
        if self.is_stopped:
            return
        for rank in self.ranks:
            self._reserve(rank)
        if self._timeline.now + _ROUNDING >= self._free_at:
            self._plan_steps()
        if not self.steps:
            self._plan_decoding()

    # Decode's admission

    def _reserve(self, rank: Rank) -> None:
        retracted, prealloc = rank.queues["retracted"], rank.queues["prealloc"]
        while (job := next(iter(retracted or prealloc), None)) and rank.admit(job, caches=False):
            if retracted:
                rank.move(job, "running")
            else:
                rank.move(job, "transfer")
                self._owner.reserved(job)

    # Prefill

    def _plan_steps(self) -> None:
        while len(self.steps) <= self._spec.stages and self._plan_step():
            pass

    def _plan_step(self) -> bool:
        completed: list[Job] = []
        if not (seconds := max(self._fill(rank, completed) for rank in self.ranks)):
            return False
        now, seconds = self._timeline.now, seconds + self._spec.step_seconds
        if not self.steps:
            self._publish()
        self.steps.append(completed)
        self._free_at = max(self._free_at, now) + seconds
        self._done_at = max(self._done_at, self._free_at + (self._spec.stages - 1) * seconds)
        self.later(self._done_at - now, self._end_step)
        if self._spec.stages > 1:  # The first stage takes more while the others still work.
            self.later(self._free_at - now, lambda: None)
        return True

    def _fill(self, rank: Rank, completed: list[Job]) -> float:
        seconds, room, waiting = 0.0, self._spec.chunk_tokens, rank.queues["waiting"]
        if self._spec.longest_prefix_first and len(waiting) <= _MOST_SORTED:
            for each in sorted(waiting, key=lambda job: (job not in rank.holders, -rank.pool.match(job.request))):
                waiting[each] = waiting.pop(each)
        while room and (job := next(iter(waiting), None)) and (job in rank.holders or rank.admit(job, caches=True)):
            rank.cache(job, job.planned)
            tokens = min(job.request.tokens - job.planned, room)
            seconds += self._spec.compute_seconds(job.planned, job.planned + tokens)
            job.planned += tokens
            rank.prefill_tokens += tokens
            room -= tokens
            if job.planned == job.request.tokens:
                rank.move(job, "computing")
                completed.append(job)
        return seconds

    def _end_step(self) -> None:
        self.prefill_steps += 1
        for job in self.steps.popleft():
            if job.rank is not None and job.stage == "computing":
                job.rank.cache(job, job.request.tokens)
                self._owner.computed(job)
        self._owner.between_steps(self.ranks)
        self._plan_steps()
        self._publish()

    def _publish(self) -> None:
        self.busy_since, self.counts = self._timeline.now, self.count()

    def count(self) -> list[dict[Stage, int]]:
        return [{stage: len(jobs) for stage, jobs in rank.queues.items()} for rank in self.ranks]

    # Decoding

    def _plan_decoding(self) -> None:
        tokens, used = inf, max(rank.pool.used for rank in self.ranks)
        self._token_seconds = self._spec.output_token_seconds + self._spec.context_seconds * used
        for rank in self.ranks:
            if running := rank.queues["running"]:
                tokens = min(tokens, *(job.request.output_tokens - job.generated for job in running))
                if len(running) > 1:
                    tokens = min(tokens, (rank.pool.capacity - rank.pool.used) / len(running))
        now = self._timeline.now
        seconds = min(max(tokens, 0) * self._token_seconds, self._spec.event_seconds or inf)
        if tokens < inf and now + seconds < self._wake_at:
            self._wake_at = now + seconds
            self.later(seconds, partial(self._wake, self._wake_at))

    def _wake(self, planned_for: float) -> None:
        if planned_for != self._wake_at:
            return
        self._wake_at, now = inf, self._timeline.now
        if tells := now + _ROUNDING >= self._told_at + (self._spec.event_seconds or inf):
            self._told_at = now
        for rank in self.ranks:
            running = rank.queues["running"]
            for job in list(running):
                if job.generated + _ROUNDING >= job.request.output_tokens:
                    self._owner.end(job, Ending("length"))
                elif tells:
                    job.tell(job)
            while len(running) > 1 and rank.pool.used + len(running) > rank.pool.capacity:
                job = next(reversed(running))
                rank.free(job)
                rank.move(job, "waiting" if job.room is None else "retracted")
