"""Whether prefill has room for a prompt, and whose turn it is. docs/routing.md explains the rules. It does no I/O."""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from math import inf
from statistics import fmean
from typing import Final, Generic

from ..formats.gossip import FirstInLine
from ..policies import Prompt, Target
from ..policies.cache_aware.account import Account
from ..policies.cache_aware.job import PLACED, SENT, UNPLACED, Job
from ..policies.cache_aware.pace import MOST_CHUNKS
from ..policies.cache_aware.placer import Placer, Watcher
from .queue import USUAL_RANK, Line, Queue, W

_ALLOWANCE: Final = 0.05  # Each worker may run ahead by this share of the waiting work, which buys throughput.
TICK_SECS: Final = 0.001  # The loop's timers are no finer than this, so no job waits for a shorter time.
_GOSSIP_SECS: Final = 0.015  # A replica's word arrives within this time.
_YIELD_SECS: Final = 0.1  # An open worker is left this long to replicas that have earlier jobs.
_FLOOD_SECS: Final = 5.0  # A shorter backlog comes and goes with the chance of arrivals.
_LAST: Final = 2**55  # The engine puts a request with no priority last. Larger priorities count as this one.


class Scheduler(Watcher, Generic[W]):
    """Makes a prompt wait until a worker is about to run dry, or until a sibling has filled the cache for it.

    `line_for` is asked before the policy chooses. If it names a line, the caller puts the waiter there in `queue`.
    `due` names a waiter whose turn has come, for which the caller asks `line_for` again. A waiter that ends its wait in
    any other way must be withdrawn. A worker is *open* while it should be sent more: see `Pace.opens`.
    """

    def __init__(self, placer: Placer, queue: Queue[W], wake: Callable[[], None], is_on: bool) -> None:
        """`wake` is called when a job's end may have made a waiter due. Unless it `is_on`, nothing ever waits."""
        self.waiting = 0
        self.wake_at = inf  # After `due` has returned None, nothing is due before this time unless a job ends.
        self._placer, self._queue, self._wake, self._is_on = placer, queue, wake, is_on
        self._clock = placer.clock
        self._everyone: Sequence[Target] = ()
        self._closes_workers = False  # Without this every worker is open, and only siblings wait.
        self._sends_all = self._gives_way = self._has_short_steps = False
        self._still_until = 0.0
        self._awaited_workers: set[Account] = set()
        self._openings: list[tuple[float, int, Account]] = []  # This heap has each awaited worker at least once.
        self._awaited_jobs: dict[Job, float] = {}  # Each of these jobs is taken for stalled at this time.
        self._waiting_work = 0
        self._allowed_for = 0  # Every worker's opening time includes the allowance for at least this much waiting work.
        self._progress = 0.0  # The average worker has done this much work.
        self._serial = 0
        self._tell: Callable[[FirstInLine], None] | None = None
        self._sent_at = self._burst_at = -inf
        self._told: tuple[int, float] | None = None
        self._rivals: dict[str, tuple[int, float]] = {}  # Each replica's first job for any worker has this key.
        if is_on:
            placer.watch(self)

    def offer(self, targets: Sequence[Target]) -> None:
        """Take all prefill targets in service. If one of them cannot be closed none is, or it would get every job."""
        self._everyone = targets
        closes = self._is_on and not self._gives_way and all(_gains_from_order(each) for each in targets)
        if closes != self._closes_workers:
            self._closes_workers = closes
            self._all_changed(self._clock())

    def send_all(self) -> None:
        """Make every waiter due, until none is left."""
        self._sends_all, self._still_until = True, 0.0
        for job in list(self._awaited_jobs):
            self._stop_awaiting(job)
        self._wake()

    def give_way(self, gives_way: bool) -> None:
        """While this is set, nothing waits. Opening only the dry worker would send it every waiter, warm or not."""
        if gives_way != self._gives_way:
            self._gives_way = gives_way
            self.offer(self._everyone)
            if gives_way:
                self.send_all()

    def shorten_steps(self, is_wanted: bool) -> None:
        """What a worker has been sent cannot be overtaken. So it gets less, at some cost in throughput.

        That cost would make a backlog of its own, so there must be a long one already.
        """
        is_wanted = is_wanted and (self._queue.count("capacity") > 0 or (self.backlog_secs() or 0.0) > _FLOOD_SECS)
        if is_wanted != self._has_short_steps:
            self._has_short_steps = is_wanted
            self._all_changed(self._clock())

    def stand_still(self, seconds: float) -> None:
        """For this time, no waiter is due."""
        self._still_until = self._clock() + seconds

    # The test for room

    def line_for(self, waiter: W, prompt: Prompt, targets: Sequence[Target]) -> Line | None:
        """None means that the prompt may go now, to the target that the policy then chooses."""
        if not self._is_on:
            return None
        now, placer, job = self._clock(), self._placer, waiter.job
        placer.offer(targets, now)
        if not self.waiting:
            self._sends_all = self._gives_way
        if job is not None and job.stage == PLACED and not job.account.place:  # It may no longer use its worker.
            self.withdraw(waiter)
            job = None
        if job is not None:
            self._end_wait(waiter, job)
        else:
            job = placer.new_job(prompt)
            by_rank = 4 * _LAST * (waiter.rank - USUAL_RANK)
            job.arrive(self._progress, by_rank + urgency_at(job.account.target, prompt.priority))
            if (
                self._queue.has("turn")
                or (self._tell is not None and self._begins_burst(job, now))
                or not self._is_open(job.account, now)
            ):
                self._wait_for_any_worker(waiter, job, prompt, now)
                return "turn"
        line = self._place(job, prompt, now) if job.stage == UNPLACED else None
        if line is not None:
            self._begin_wait(waiter, job, prompt)
            placer.changed(job.account, now)
        return line

    def _wait_for_any_worker(self, waiter: W, job: Job, prompt: Prompt, now: float) -> None:
        self._placer.estimate(job, prompt, now)
        self._begin_wait(waiter, job, prompt)
        growth = _ALLOWANCE * (self._waiting_work - self._allowed_for)
        if growth > job.account.target.traits.chunk * len(self._placer.ranking.order):
            self._all_changed(now)  # A burst must not wait for replies before the workers get their allowance.

    def _place(self, job: Job, prompt: Prompt, now: float) -> Line | None:
        sibling, account = self._placer.place(job, prompt, now), job.account
        may_wait = not (self._sends_all or _is_crowded(account, 0))
        if sibling is not None and may_wait and (sibling.stage == SENT or sibling.urgency <= job.urgency):
            self._awaited_jobs.setdefault(sibling, account.pace.overdue_at(now) if sibling.stage == SENT else inf)
            return sibling
        if self._is_open(account, now):
            return None
        self._awaited_workers.add(account)
        return account

    def _is_open(self, account: Account, now: float) -> bool:
        return account.opens <= now + TICK_SECS or self._sends_all

    def _begin_wait(self, waiter: W, job: Job, prompt: Prompt) -> None:
        waiter.note_job(job, prompt)
        self.waiting += 1
        self._waiting_work += job.work

    def _end_wait(self, waiter: W, job: Job) -> None:
        waiter.note_job(None, None)
        self.waiting -= 1
        self._waiting_work -= job.work
        if self._tell is not None and not self.waiting:
            self._tell(FirstInLine(None))
            self._told = None
        self._allowed_for = min(self._allowed_for, self._waiting_work)

    def withdraw(self, waiter: W) -> None:
        job, prompt = waiter.job, waiter.prompt
        if job is not None and prompt is not None:
            self._end_wait(waiter, job)
            self._placer.drop(prompt)
            self._wake()

    # Whose turn it is

    def due(self) -> W | None:
        """The first in order among those who wait for an open worker, or for any worker while one is open."""
        now = self._clock()
        if self._tell is not None:
            self._tell_first(self._tell)
        self.wake_at = self._still_until if self._still_until > now else inf
        if not self.waiting or self._still_until > now:
            return None
        lines: list[Line] = []
        if (account := self._next_to_open()) is not None:
            self.wake_at = account.opens
            lines += [account] if self._is_open(account, now) else []
        if self._queue.has("turn"):
            if not self._everyone:  # The caller will find that no worker is left.
                return self._queue.first(["turn"])
            self._placer.offer(self._everyone, now)
            freest = self._placer.ranking.order[0]
            opens = freest.opens if self._tell is None else self._opens_for_us(freest)
            self.wake_at = min(self.wake_at, opens)
            lines += ["turn", freest] if opens <= now + TICK_SECS or self._sends_all else []
        return self._queue.first(lines)

    def _next_to_open(self) -> Account | None:
        while self._openings:
            opens, _, account = self._openings[0]
            if account in self._awaited_workers and opens == account.opens:
                if self._queue.has(account):
                    return account
                self._awaited_workers.remove(account)
            heappop(self._openings)
        return None

    def _note_opening(self, account: Account) -> None:
        self._serial += 1
        heappush(self._openings, (account.opens, self._serial, account))

    def sweep(self) -> None:
        """A sibling that is stalled, or whose worker is out, must not keep the others from other workers."""
        if self._awaited_jobs:
            now = self._clock()
            self._placer.offer(self._everyone, now)
            for job in [job for job, overdue_at in self._awaited_jobs.items() if now > overdue_at or _is_stalled(job)]:
                self._placer.give_up_on(job)
                self._stop_awaiting(job)

    def _stop_awaiting(self, job: Job) -> None:
        """Those who waited for this job's reply now wait only for its worker."""
        del self._awaited_jobs[job]
        for waiter in self._queue.in_line(job):
            self._queue.put(waiter, job.account)
        self._awaited_workers.add(job.account)
        self._note_opening(job.account)

    # Other replicas

    def share(self, tell: Callable[[FirstInLine], None] | None) -> None:
        self._tell = tell

    def hear(self, replica: str, key: tuple[int, float] | None) -> None:
        """A key counts from the progress of its own router, so no clocks need agree."""
        self._rivals.pop(replica, None)
        if key is not None:
            self._rivals[replica] = key[0], key[1] + self._progress
        self._wake()

    def _first_key(self) -> tuple[int, float] | None:
        first = self._queue.first(["turn"])
        return None if first is None or first.job is None else self._queue.places[first].key[:2]

    def _begins_burst(self, job: Job, now: float) -> bool:
        """Replicas that get a burst would all fill the same workers before they had heard of each other's jobs."""
        is_large = 4 * job.tokens >= job.account.target.traits.chunk
        if is_large and now - self._sent_at < _GOSSIP_SECS:
            self._burst_at = now
        return is_large and (self._burst_at == now or bool(self._rivals))

    def _opens_for_us(self, account: Account) -> float:
        own = self._first_key()
        if self._rivals and own is not None and min(self._rivals.values()) < own:
            return max(account.opens, self._burst_at) + _YIELD_SECS
        return max(account.opens, self._burst_at + _GOSSIP_SECS)

    def _tell_first(self, tell: Callable[[FirstInLine], None]) -> None:
        if (key := self._first_key()) != self._told:
            self._told = key
            tell(FirstInLine(key and (key[0], key[1] - self._progress)))

    # What the placer reports

    def account_changed(self, account: Account) -> None:
        opens = -inf
        if self._closes_workers:
            chunk = account.target.traits.chunk
            allowance = min(_ALLOWANCE * self._waiting_work / (len(self._everyone) or 1), MOST_CHUNKS * chunk)
            opens = account.pace.opens_late(chunk) if self._has_short_steps else account.pace.opens(chunk, allowance)
        account.open_at(opens)
        if self._awaited_workers and account in self._awaited_workers:
            self._note_opening(account)

    def job_sent(self, job: Job, now: float) -> None:
        self._sent_at = now
        if self._awaited_jobs:
            if job in self._awaited_jobs:
                self._awaited_jobs[job] = job.account.pace.overdue_at(now)
            if _is_crowded(job.account, 0) and not _is_crowded(job.account, job.work):
                self.sweep()

    def job_ended(self, job: Job, answered: bool) -> None:
        if answered:
            self._progress += job.work / (len(self._everyone) or 1)
        if self._awaited_jobs and job in self._awaited_jobs:
            self._stop_awaiting(job)
        if self.waiting:
            self._wake()

    def _all_changed(self, now: float) -> None:
        self._allowed_for = self._waiting_work
        for account in self._placer.ranking.accounts.values():
            self._placer.changed(account, now)

    # For the dispatcher's sweep and its metrics

    def ran_dry(self, target: Target, at: float) -> bool:
        """The worker says that it had nothing to compute at this time. Returns whether it was closed all the same."""
        account, now = self._placer.ranking.account_of(target), self._clock()
        was_closed = account.opens > at
        if not account.pace.run_dry(at, now):
            return False
        self._placer.changed(account, now)
        return was_closed

    def backlog_secs(self) -> float | None:
        """The time that the workers need for all that waits or is unanswered, once the speed of some is known."""
        now, accounts = self._clock(), [self._placer.ranking.account_of(target) for target in self._everyone]
        speeds = [account.pace.speed for account in accounts if account.pace.speed]
        left = sum([account.backlog(now) - account.work + account.pace.unanswered for account in accounts])
        return (self._waiting_work + left) / fmean(speeds) / len(accounts) if speeds else None


def _is_stalled(job: Job) -> bool:
    is_passed = job.stage == SENT and job.account.pace.has_passed(job)
    return is_passed or _is_crowded(job.account, 0) or not job.account.place


def _is_crowded(account: Account, without: int) -> bool:
    """Whether a worker has so much to compute, `without` some work, that a prefix may be evicted before its reuse."""
    return 0 < account.target.cache_tokens < 2 * (account.pace.unanswered - without)


def _gains_from_order(target: Target) -> bool:
    traits = target.traits
    return not (traits.shortest_first or traits.pooled or traits.in_lockstep)


def urgency_at(target: Target, priority: int | None) -> int:
    traits = target.traits
    if not traits.priority_sign:
        return 0
    priority = traits.default_priority if priority is None else priority
    return _LAST if priority is None else min(max(traits.priority_sign * priority, -_LAST), _LAST - 1)
