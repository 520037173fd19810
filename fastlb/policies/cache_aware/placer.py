"""The books of `cache_aware`: which job went where, and what its reply taught."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Final, Protocol

from ...formats.gossip import Ended, Finished, Sent, Tell
from ...roles import Role
from ..options import PolicyOptions
from ..prompt import Prompt
from ..target import Target
from .account import Account
from .affinity import Affinity
from .job import ENDED, PLACED, SENT, Job
from .prefix_index import LOST, Path, PrefixIndex
from .ranking import Ranking
from .work import REQUEST_WORK, TEXT_BYTES_PER_TOKEN, Rates, work_of

# Each role has a factor and a tolerance for `Affinity`, and the share of a prompt that counts while it is decoded.
_WEIGHTS: Final[dict[Role, tuple[int, float, float]]] = {
    "prefill": (12, 1.0, 0.0),
    "regular": (6, 1.0, 1 / 16),
    "decode": (2, 1.25, 1.0),
}

# One generation of the index holds this many marks for each worker, within the two bounds.
MARKS_PER_WORKER = 2**13
MIN_MARKS, MAX_MARKS = 2**15, 2**18

WORTH_WAITING: Final = 256  # A sibling waits for no fewer tokens than this.
_IN_LOCKSTEP: Final = 8  # Where a reply takes several steps, it must save this many times the sibling's own tokens.
_TESTS_THE_CACHE: Final = 2048  # A shorter match may be a template's header, or less than a page of the cache.


class Watcher(Protocol):
    """The scheduler, which sets the time at which each account opens."""

    def account_changed(self, account: Account) -> None: ...
    def job_sent(self, job: Job, now: float) -> None: ...
    def job_ended(self, job: Job, answered: bool) -> None: ...


class Placer:
    """Places jobs on the workers of one role, and learns from their ends. It does no I/O, and is given its clock.

    A worker is charged for the uncached part of a job until `end`. If it decodes, it also carries a charge until
    `finish`. Each charge is kept on its job and released exactly, so a worker without jobs has no work. The jobs of
    other routers pass through the same methods, from `adopt` on.
    """

    def __init__(self, options: PolicyOptions, role: Role, clock: Callable[[], float] = monotonic) -> None:
        factor, tolerance, self._running_share = _WEIGHTS[role]
        self.ranking = Ranking()
        self.clock = clock
        self._prefills = role != "decode"
        self._retained = options.max_tree_size // TEXT_BYTES_PER_TOKEN
        self._index = PrefixIndex(self._retained)
        self._affinity = Affinity(options, self.ranking, self._index, factor, tolerance)
        self._rates = Rates()
        self._jobs: dict[Prompt, Job] = {}
        self._writers: dict[int, Job] = {}  # These jobs have not ended, and compute enough to be worth waiting for.
        self._tell: Tell | None = None
        self._watcher: Watcher | None = None
        self._speed = 0.0  # This is the speed of the last worker that changed and has one.
        self._choices = 0
        self._max_marks = MIN_MARKS
        self._written = 0  # All workers together were sent this many new tokens in the index's young generation.
        self._sweep_secs = float(options.eviction_interval_secs)
        self._next_sweep = clock() + self._sweep_secs

    # The hooks of a policy

    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        """The scheduler may have placed the prompt's job already."""
        now, job = self.clock(), None if self._watcher is None else self._jobs.get(prompt)
        if job is None:
            self.offer(targets, now)
            job = self.new_job(prompt)
            self.place(job, prompt, now)
        return self._send(job, now)

    def prefilled(self, prompt: Prompt) -> None:
        self._index.release_last_prompt()
        job = self._jobs[prompt] if self._running_share else self._jobs.pop(prompt)
        answered = prompt.answered and not self._running_share  # A decode worker shares the prompt, but not the reply.
        self.end(job, answered, prompt.tokens, prompt.cached_tokens)
        if self._tell is not None:
            self._tell(Ended(job.number, answered, prompt.tokens, prompt.cached_tokens))

    def finished(self, prompt: Prompt) -> None:
        if self._running_share:
            job = self._jobs.pop(prompt)
            self.finish(job)
            if self._tell is not None:
                self._tell(Finished(job.number))

    def forget(self, target: Target) -> None:
        if account := self.ranking.accounts.get(target):
            account.forget()

    def knows(self, prompt: Prompt) -> bool:
        return prompt in self._jobs

    # Other routers

    def share(self, tell: Tell | None) -> None:
        self._tell = tell

    def adopt(self, sent: Sent, target: Target) -> Job:
        """Account for a job of another router as for one of ours."""
        job = Job(self.ranking.account_of(target), self._rates.unused, sent.size, sent.items, 0)
        job.tokens, job.conversation = sent.tokens, sent.conversation
        self._bind(job, job.account, self._index.follow(sent.marks), sent.cached, False)
        self._send(job, self.clock())
        return job

    # For the scheduler

    def watch(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def conversation_of(self, prompt: Prompt) -> tuple[int, int]:
        """The conversation that last had the longest known prefix of a prompt, or 0, and that prefix's bytes."""
        prefixes = self._index.trace(prompt.content, prompt.scope).prefixes
        for prefix in reversed(prefixes):
            return prefix.conversation, prefixes[prefix]
        return 0, 0

    def estimate(self, job: Job, prompt: Prompt, now: float) -> None:
        """Give a job that is not placed yet the work that it would be on the worker with its best match."""
        cached = 0
        if not prompt.recomputes:
            path = self._index.trace(prompt.content, prompt.scope)
            cached, job.marks = self._affinity.best_match(path, now), path.known | path.new
        job.work = job.work_with(cached)

    def drop(self, prompt: Prompt) -> None:
        """Forget a job that was never sent."""
        job = self._jobs.pop(prompt)
        self._index.release_last_prompt()
        if job.stage == PLACED:
            self.end(job, False, 0, 0)

    def give_up_on(self, job: Job) -> None:
        """No sibling should wait for this job any more."""
        self._writers.pop(job.number, None)

    # A job's life

    def offer(self, targets: Sequence[Target], now: float) -> None:
        if targets is not self.ranking.targets:
            self.ranking.offer(targets, now)
            self._max_marks = min(max(MARKS_PER_WORKER * len(self.ranking.accounts), MIN_MARKS), MAX_MARKS)

    def new_job(self, prompt: Prompt) -> Job:
        size = len(prompt.content)
        job = Job(self.ranking.order[0], self._rates.of(prompt, size), size, prompt.items, prompt.attachments)
        self._jobs[prompt] = job
        return job

    def place(self, job: Job, prompt: Prompt, now: float) -> Job | None:
        """Choose the job's worker. Returns the sibling, if any, that is computing much of the same prompt there."""
        marks = job.marks
        path = self._index.trace(prompt.content, prompt.scope) if marks is None else self._index.follow(marks)
        account, cached, sibling = self.ranking.order[0], 0, None
        job.conversation, wanted = prompt.conversation, prompt.wanted
        is_bound = wanted is not None and self.ranking.account_of(wanted).place != 0
        if wanted is not None and is_bound:
            account = self.ranking.account_of(wanted)
        if path.prefixes and not prompt.recomputes:
            if is_bound:
                cached = self._affinity.cached_bytes(account, path.prefixes)
            else:
                account, cached = self._affinity.weigh(job, path, self._choices + 1, now)
            if cached and self._writers:
                sibling = self._sibling(job, account, path, cached)
            if sibling is None and job.tokens >= _TESTS_THE_CACHE:
                self._note_age(job, account, path)
        self._bind(job, account, path, cached, self._tell is not None)
        return sibling

    def _sibling(self, job: Job, account: Account, path: Path, cached: int) -> Job | None:
        traits = account.target.traits
        enough = max(WORTH_WAITING, job.tokens_in(job.size - cached) * (_IN_LOCKSTEP if traits.in_lockstep else 1))
        if traits.in_lockstep and job.tokens > 2 * traits.chunk:  # It finds most chunks of a twin ahead of it cached.
            return None
        for prefix in reversed(path.prefixes):
            writer = self._writers.get(prefix.writer)
            shared = min(path.prefixes[prefix], cached)
            if writer is not None and writer.account is account and job.tokens_in(shared - writer.cached) >= enough:
                return writer
        return None

    def _note_age(self, job: Job, account: Account, path: Path) -> None:
        for prefix, matched in reversed(path.prefixes.items()):
            used = prefix.cached_on.get(account)
            if used is not None:
                if prefix.writer not in self._writers and self._index.retention(account, used) != LOST:
                    job.matched, job.age = int(job.tokens_in(matched)), account.written - used
                return

    def _bind(self, job: Job, account: Account, path: Path, cached: int, keeps_marks: bool) -> None:
        self._choices += 1
        job.stage, job.account, job.cached, job.number = PLACED, account, cached, self._choices
        job.work = job.work_with(cached) if self._prefills else 0
        if self._running_share:
            job.running = int(job.tokens * self._running_share) + REQUEST_WORK
        account.work += job.work + job.running
        job.marks = path.known | path.new if keeps_marks else None
        new_tokens = int(job.tokens_in(job.size - cached))
        account.write(new_tokens)
        traits = account.target.traits
        if not traits.caches:
            return
        if new_tokens >= WORTH_WAITING and not (traits.pooled or self._running_share or job.items > 1):
            self._writers[job.number] = job
        self._written += new_tokens
        self._index.remember(path, account, job.number, cached, job.conversation)
        if self._index.size > self._max_marks or (self._written > self._retained and self._sweep_is_due()):
            self._index.age()
            self._written = 0

    def _send(self, job: Job, now: float) -> Target:
        account, marks = job.account, job.marks
        target = account.target
        job.stage = SENT
        account.pace.send(job, now)
        self.changed(account, now)
        if marks is not None and self._tell is not None:
            job.marks = None
            self._tell(
                Sent(
                    job.number,
                    target.url,
                    target.rank,
                    marks,
                    job.size,
                    job.tokens,
                    job.items,
                    job.cached,
                    job.conversation,
                )
            )
        if self._watcher is not None:
            self._watcher.job_sent(job, now)
        return target

    def end(self, job: Job, answered: bool, tokens: int, cached_tokens: int) -> None:
        """Release a placed job's charge for prefill. Only a prefill worker's good reply counts as `answered`."""
        account, now = job.account, self.clock()
        if answered:
            work = job.work
            if tokens:
                work = self._learn(job, tokens, cached_tokens)
                account.pace.prove_speed(job, work, now)
            account.pace.answer(job, work, account.target.traits.chunk, now)
        elif job.stage == SENT:
            account.pace.drop(job, now)
        job.stage = ENDED
        account.work -= job.work
        self._writers.pop(job.number, None)
        self.changed(account, now)
        if self._watcher is not None:
            self._watcher.job_ended(job, answered)

    def finish(self, job: Job) -> None:
        job.account.work -= job.running
        self.changed(job.account, self.clock())

    def _learn(self, job: Job, tokens: int, cached_tokens: int) -> int:
        """Returns the job's true work."""
        job.rate.learn(job.size, job.attachments, tokens)
        if job.matched >= _TESTS_THE_CACHE:
            job.account.learn_capacity(job.age, hit=cached_tokens / tokens >= job.matched / job.tokens / 2)
        return work_of(tokens, min(cached_tokens, tokens), 1)

    def changed(self, account: Account, now: float) -> None:
        if account.pace.speed:
            self._speed = account.pace.speed
        elif self._speed:
            account.pace.borrow(self._speed, now)
        if self._watcher is not None:
            self._watcher.account_changed(account)
        self.ranking.move(account, now)

    def _sweep_is_due(self) -> bool:
        """Tell whether to free the old generation, because the average worker has taken in `max_tree_size` since."""
        if self._written <= self._retained * len(self.ranking.order) or self.clock() < self._next_sweep:
            return False
        self._next_sweep = self.clock() + self._sweep_secs
        return True
