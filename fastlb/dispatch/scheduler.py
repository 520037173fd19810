"""The queue in front of prefill workers. docs/routing.md explains its rules."""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from math import inf
from statistics import fmean
from typing import Final

from ..policies.cache_aware.account import Account
from ..policies.cache_aware.job import ENDED, PARKED, PINNED, SENT, UNPLACED, Job
from ..policies.cache_aware.pace import MOST_CHUNKS
from ..policies.cache_aware.placer import Placer
from ..policies.options import PolicyOptions
from ..policies.prompt import Prompt
from ..policies.target import Target

# A job is overtaken only by those that arrive before each worker has done this many times its work.
_PATIENCE: Final = 4
_ALLOWANCE: Final = 0.05  # Each worker may run ahead by this share of its held work, so a long queue buys throughput.
TICK_SECS: Final = 0.001  # The loop's timers are no finer than this, so no job is held for a shorter time.
_LAST: Final = 2**63  # The engine gives this urgency to a request with no priority.

Entry = tuple[int, float, int, Job]  # The urgency, the key and a serial number order it.


class Scheduler(Placer):
    """Holds jobs until a worker is about to run dry, or until a sibling has filled the cache for them.

    A prompt is *held* from a `submit` that returns None until one that returns a target, or until `withdraw`. `due`
    names each held prompt whose turn has come, and the caller submits it again, with the targets that it may use by
    then. A held job is in one place: the shared heap, one worker's heap, a sibling's list, or the caller's hands. A
    withdrawn job stays in its heap, and is dropped when it comes to the top.
    """

    def __init__(self, options: PolicyOptions, clock: Callable[[], float]) -> None:
        super().__init__(options, "prefill", clock)
        self.held: dict[Job, Prompt] = {}
        self.wake_at = inf  # After `due` has returned None, nothing is due before this time unless a job ends.
        self._everyone: Sequence[Target] = ()
        self._may_hold = self._holds = False
        self._sends_all = False
        self._gives_way = False
        self._shared: list[Entry] = []
        self._pinned: dict[Account, list[Entry]] = {}
        self._opening: list[tuple[float, int, Account]] = []  # This heap has each account of `_pinned` at least once.
        self._parked: dict[Job, list[Job]] = {}
        self._overdue_at: dict[Job, float] = {}  # This has the sent jobs of `_parked`.
        self._held_work = 0
        self._least_held_work = 0  # No worker's opening time reckons with less held work than this.
        self._progress = 0.0  # The average worker has done this much work.
        self._speed = 0.0  # This is the speed of the last worker that changed and has one.
        self._serial = 0

    def offer(self, targets: Sequence[Target], may_hold: bool = True) -> None:
        """These are all the prefill targets in service. One that must always be open would draw every held job."""
        self._everyone, self._may_hold = targets, may_hold
        self._reconsider()

    def send_all(self) -> None:
        """Make every job due until none is held."""
        self._sends_all = True
        for sibling in list(self._parked):
            self._unpark(sibling)

    def give_way(self, gives_way: bool) -> None:
        """While this is set, nothing is held."""
        if gives_way != self._gives_way:
            self._gives_way = gives_way
            self._reconsider()
            if gives_way:
                self.send_all()

    def _reconsider(self) -> None:
        holds = self._may_hold and not self._gives_way and all(_gains_from_order(each) for each in self._everyone)
        if holds != self._holds:
            self._holds = holds
            self._all_changed(self._clock())

    # Arrival and release

    def submit(self, targets: Sequence[Target], prompt: Prompt) -> Target | None:
        now = self._clock()
        self._offer(targets, now)
        job = None
        if self.held:
            job = self._jobs.get(prompt)
        else:
            self._sends_all = self._gives_way
        if job is not None and job.state == PINNED and not job.account.place:  # It may no longer use its worker.
            self.withdraw(prompt)
            job = None
        if job is None:
            job = self._admit(prompt)
            job.arrival, job.urgency = self._progress, _urgency(job.account.target, prompt.priority)
            if _first(self._shared) is not None or not self._is_open(job.account, now):
                self._defer(job, prompt, now)
                return None
        else:
            self._unhold(job)
        if job.state == UNPLACED:
            sibling = self._place(job, prompt, now)
            if self._waits(job, sibling, now):
                self._hold(job, prompt)
                self._changed(job.account, now)
                return None
        was_crowded = bool(self._parked) and _is_crowded(job.account)
        target = self._send(job, now)
        if self._parked and job in self._parked:
            self._overdue_at[job] = job.account.pace.overdue_at(now)
        if self._parked and not was_crowded and _is_crowded(job.account):
            self.sweep()
        return target

    def _defer(self, job: Job, prompt: Prompt, now: float) -> None:
        cached = 0
        if not prompt.recomputes:
            path = self._index.trace(prompt.content, prompt.scope)
            cached, job.marks = self._affinity.best_match(path, now), path.known | path.new
        job.work = job.work_with(cached)
        self._hold(job, prompt)
        heappush(self._shared, self._entry(job))
        growth = _ALLOWANCE * (self._held_work - self._least_held_work)
        if growth > job.account.target.traits.chunk * len(self.ranking.order):  # A burst must not wait for replies.
            self._all_changed(now)

    def _waits(self, job: Job, sibling: Job | None, now: float) -> bool:
        """Park or pin a job that has just been placed, if it should not go yet."""
        may_park = not (self._sends_all or _is_crowded(job.account))
        if sibling is not None and may_park and (sibling.state == SENT or sibling.urgency <= job.urgency):
            job.state = PARKED
            self._parked.setdefault(sibling, []).append(job)
            if sibling.state == SENT and sibling not in self._overdue_at:
                self._overdue_at[sibling] = sibling.account.pace.overdue_at(now)
        elif self._is_open(job.account, now):
            return False
        else:
            self._pin(job)
        return True

    def due(self) -> Prompt | None:
        """While a worker is open, the lowest key goes, whether it is in the shared heap or in that worker's own."""
        now = self._clock()
        account, shared = self._next_to_open(), _first(self._shared)
        self.wake_at = inf if account is None else account.opens
        heap = self._pinned[account] if account is not None and self._is_open(account, now) else None
        if shared is not None and (heap is None or shared < heap[0]):
            if not self._everyone:  # The caller will find that no worker is left.
                return self.held[heappop(self._shared)[3]]
            self._offer(self._everyone, now)
            free = self.ranking.order[0]
            self.wake_at = min(self.wake_at, free.opens)
            if self._is_open(free, now):
                own = _first(self._pinned[free]) if free in self._pinned else None
                heap = self._pinned[free] if own is not None and own < shared else self._shared
        return None if heap is None else self.held[heappop(heap)[3]]

    def withdraw(self, prompt: Prompt) -> None:
        """Forget a prompt if it is held."""
        job = self._jobs.get(prompt)
        if job is not None and job in self.held:
            del self._jobs[prompt]
            self._index.release_last_prompt()
            self._unhold(job)
            if job.state == UNPLACED:
                job.state = ENDED
            else:
                self.end(job, False, 0, 0)

    def end(self, job: Job, answered: bool, tokens: int, cached_tokens: int) -> None:
        if answered:
            self._progress += job.work / (len(self._everyone) or 1)
        if self._parked and job in self._parked:
            self._unpark(job)
        super().end(job, answered, tokens, cached_tokens)

    def ran_dry(self, target: Target, at: float) -> bool:
        """The worker says that it had nothing to compute at this time. Returns whether it was closed all the same."""
        account, now = self.ranking.account_of(target), self._clock()
        was_closed = account.opens > at
        if not account.pace.run_dry(at, now):
            return False
        self._changed(account, now)
        return was_closed

    def sweep(self) -> None:
        """A sibling that is stalled, or whose worker is out, must not keep the others from other workers."""
        if self._parked:
            now = self._clock()
            self._offer(self._everyone, now)
            for job in [job for job in self._parked if self._is_stalled(job, now)]:
                self._writers.pop(job.number, None)
                self._unpark(job)

    def _is_stalled(self, job: Job, now: float) -> bool:
        is_passed = job.state == SENT and job.account.pace.has_passed(job)
        return is_passed or _is_crowded(job.account) or not job.account.place or now > self._overdue_at.get(job, inf)

    def backlog_secs(self) -> float | None:
        """The time that the workers need for all that is held or unanswered, once the speed of some is known."""
        now, accounts = self._clock(), [self.ranking.account_of(target) for target in self._everyone]
        speeds = [account.pace.speed for account in accounts if account.pace.speed]
        left = sum([account.backlog(now) - account.work + account.pace.unanswered for account in accounts])
        return (self._held_work + left) / fmean(speeds) / len(accounts) if speeds else None

    # The heaps

    def _hold(self, job: Job, prompt: Prompt) -> None:
        self.held[job] = prompt
        self._held_work += job.work

    def _unhold(self, job: Job) -> None:
        del self.held[job]
        self._held_work -= job.work
        self._least_held_work = min(self._least_held_work, self._held_work)

    def _entry(self, job: Job) -> Entry:
        self._serial += 1
        return job.urgency, job.arrival + _PATIENCE * job.work, self._serial, job

    def _pin(self, job: Job) -> None:
        job.state = PINNED
        heappush(self._pinned.setdefault(job.account, []), self._entry(job))

    def _unpark(self, sibling: Job) -> None:
        self._overdue_at.pop(sibling, None)
        for job in self._parked.pop(sibling):
            if job.state == PARKED:
                self._pin(job)
        self._note_opening(sibling.account)

    def _is_open(self, account: Account, now: float) -> bool:
        return account.opens <= now + TICK_SECS or self._sends_all

    def _all_changed(self, now: float) -> None:
        self._least_held_work = self._held_work
        for account in self.ranking.accounts.values():
            self._changed(account, now)

    def _changed(self, account: Account, now: float) -> None:
        if account.pace.speed:
            self._speed = account.pace.speed
        elif self._speed:
            account.pace.borrow(self._speed, now)
        if self._holds:
            chunk = account.target.traits.chunk
            allowance = min(_ALLOWANCE * self._held_work / (len(self._everyone) or 1), MOST_CHUNKS * chunk)
            account.opens = account.pace.opens(chunk, allowance)
        else:
            account.opens = -inf
        self.ranking.move(account, now)
        if self._pinned:
            self._note_opening(account)

    def _note_opening(self, account: Account) -> None:
        if account in self._pinned:
            self._serial += 1
            heappush(self._opening, (account.opens, self._serial, account))

    def _next_to_open(self) -> Account | None:
        """Of the workers that have jobs in their own heaps, the one that opens first."""
        while self._opening:
            opens, _, account = self._opening[0]
            if account in self._pinned and opens == account.opens:
                if _first(self._pinned[account]) is not None:
                    return account
                del self._pinned[account]
            heappop(self._opening)
        return None


def _first(heap: list[Entry]) -> Entry | None:
    while heap and heap[0][3].state == ENDED:
        heappop(heap)
    return heap[0] if heap else None


def _is_crowded(account: Account) -> bool:
    """Whether so much is ahead of a sibling that its prefix could be evicted before it runs."""
    return 0 < account.target.cache_tokens < 2 * account.pace.unanswered


def _gains_from_order(target: Target) -> bool:
    traits = target.traits
    return not (traits.shortest_first or traits.pooled or traits.in_lockstep)


def _urgency(target: Target, priority: int | None) -> int:
    traits = target.traits
    if not traits.priority_sign:
        return 0
    priority = traits.default_priority if priority is None else priority
    return _LAST if priority is None else traits.priority_sign * priority
