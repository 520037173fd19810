"""The prefill queue with no router around it, for benchmarks and tests that move the clock themselves."""

from collections.abc import Callable, Sequence

from fastlb.classes import DEFAULT_CLASS
from fastlb.dispatch.queue import Queue, Waiter
from fastlb.dispatch.scheduler import Scheduler
from fastlb.dispatch.shares import Clock, Share
from fastlb.policies import PolicyOptions, Prompt, Target
from fastlb.policies.cache_aware.placer import Placer


class PrefillQueue:
    """Joins a placer, a scheduler and a queue as the dispatcher does."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.placer = Placer(PolicyOptions(), "prefill", clock)
        self._share = Share("", DEFAULT_CLASS, Clock())
        self.queue: Queue[Waiter] = Queue(lambda waiter, wait: None)
        self.scheduler = Scheduler(self.placer, self.queue, lambda: None, is_on=True)
        self.waiting: dict[Prompt, Waiter] = {}

    def submit(self, targets: Sequence[Target], prompt: Prompt) -> Target | None:
        """None means that the prompt waits until `due` names it."""
        waiter = self.waiting.pop(prompt, None) or Waiter(self._share)
        if (line := self.scheduler.line_for(waiter, prompt, targets)) is None:
            self.queue.remove(waiter)
            return self.placer.choose(targets, prompt)
        self.queue.put(waiter, line)
        self.waiting[prompt] = waiter
        return None

    def due(self) -> Prompt | None:
        waiter = self.scheduler.due()
        return None if waiter is None else waiter.prompt

    def withdraw(self, prompt: Prompt) -> None:
        self.queue.remove(self.waiting[prompt])
        self.scheduler.withdraw(self.waiting.pop(prompt))
