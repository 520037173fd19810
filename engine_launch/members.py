"""Keeping this machine's workers on the lists of routers, and taking them off.

Every router is told everything. Calls can be repeated, so it does not matter which routers share a store.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Generic, NamedTuple, TypeVar

from engine_launch.args import LaunchError
from engine_launch.notes import Notes
from engine_launch.plan import WorkerSpec
from engine_launch.process import log
from engine_launch.remote import AwayError, Listing, RemoteRouter

REJOIN_SECS = 2.0

T = TypeVar("T")


class Outcome(NamedTuple, Generic[T]):
    answers: dict[RemoteRouter, T]
    failures: dict[RemoteRouter, LaunchError]

    def insist(self) -> dict[RemoteRouter, T]:
        """A start can do without routers that are away, but not without all, and not against a refusal."""
        for error in self.failures.values():
            if not isinstance(error, AwayError):
                raise error
        if not self.answers:
            raise LaunchError("; ".join(map(str, self.failures.values())))
        return self.answers


async def at_each(routers: Iterable[RemoteRouter], call: Callable[[RemoteRouter], Awaitable[T]]) -> Outcome[T]:
    """Call the routers side by side. The answers keep their order."""
    routers = list(routers)
    outcome: Outcome[T] = Outcome({}, {})
    for router, result in zip(routers, await asyncio.gather(*map(call, routers), return_exceptions=True), strict=True):
        if isinstance(result, LaunchError):
            outcome.failures[router] = result
        elif isinstance(result, BaseException):
            raise result
        else:
            outcome.answers[router] = result
    return outcome


class Members:
    def __init__(self, routers: Sequence[RemoteRouter]) -> None:
        self._routers = routers
        self.notes = Notes([router.url for router in routers])
        self._added: set[tuple[RemoteRouter, str]] = set()
        self._troubled: set[RemoteRouter] = set()

    async def expect(self, workers: Sequence[WorkerSpec]) -> None:
        """A cordoned worker joins before it loads. Later, requests could reach it between the two calls."""
        cordoned = [worker for worker in workers if self.notes.cordoned.get(worker.url)]
        for worker in workers:
            self.notes.write(worker.url, cordoned=worker in cordoned)
        for worker in cordoned:
            command = f"fastlb uncordon {self._routers[0].url} {worker.url}"
            log.warning("%s was cordoned, and stays so until you run: %s", worker.name, command)

        async def add(router: RemoteRouter) -> None:
            for worker in cordoned:
                await router.add(worker, cordoned=True)

        (await at_each(self._routers, add)).insist()

    @asynccontextmanager
    async def kept(self, workers: Sequence[WorkerSpec]) -> AsyncIterator[RemoteRouter]:
        """Add the workers, now and whenever a router lacks them. Gives the first router that took them."""
        first, *_ = (outcome := await self._join(workers)).insist()
        self._report(outcome)
        ending = asyncio.Event()

        async def rejoin() -> None:
            while not await is_set_within(ending, REJOIN_SECS):
                self._report(await self._join(workers))

        rejoining = asyncio.create_task(rejoin())
        try:
            yield first
        finally:
            ending.set()
            await rejoining  # An addition that is under way must not outlast the removal.

    async def remove(self, workers: Sequence[str]) -> Outcome[None]:
        # All routers are read first, since a removal at one replica erases the cordon at the others.
        listings, away = await self._read(workers)

        async def remove(router: RemoteRouter) -> None:
            for worker in workers:
                await router.remove(worker)
                self.notes.note_left(router.url, worker)

        answers, failures = await at_each(listings, remove)
        return Outcome(answers, away | failures)

    async def leave(self, workers: Sequence[str]) -> None:
        for router, error in (await self.remove(workers)).failures.items():
            commands = "".join(f"\n  fastlb remove {router.url} {worker}" for worker in workers)
            log.warning("%s. If it still lists these workers later, run:%s", error, commands)

    async def _join(self, workers: Sequence[WorkerSpec]) -> Outcome[None]:
        listings, away = await self._read([worker.url for worker in workers])

        def is_due(router: RemoteRouter, worker: str) -> bool:
            if (router, worker) in self._added:
                return listings[router][worker] is Listing.UNKNOWN  # With no --state, a restart makes it forget.
            return not self._is_dismissed(worker, listings)

        async def add(router: RemoteRouter) -> None:
            for worker in workers:
                if is_due(router, worker.url):
                    await router.add(worker, cordoned=self.notes.cordoned[worker.url])
                    self._added.add((router, worker.url))
                    log.info("%s has joined %s", worker.name, router.url)

        answers, failures = await at_each(listings, add)
        return Outcome(answers, away | failures)

    async def _read(self, workers: Sequence[str]) -> Outcome[dict[str, Listing]]:
        """Ask about these workers, and note their cordons. One router's cordon is enough."""

        async def read(router: RemoteRouter) -> dict[str, Listing]:
            return {worker: await router.listing(worker) for worker in workers}

        outcome = await at_each(self._routers, read)
        for worker in workers:
            said = {listings[worker] for listings in outcome.answers.values()}
            is_cordoned = Listing.CORDONED in said
            is_known = is_cordoned or Listing.MEMBER in said or self._is_dismissed(worker, outcome.answers)
            if is_known and is_cordoned != self.notes.cordoned.get(worker):
                self.notes.write(worker, cordoned=is_cordoned)
        return outcome

    def _is_dismissed(self, worker: str, listings: dict[RemoteRouter, dict[str, Listing]]) -> bool:
        """Whether an admin has removed it. At a router that it has not yet joined, an earlier launch may have."""
        return any(each[worker] is Listing.REMOVED for at, each in listings.items() if (at, worker) in self._added)

    def _report(self, outcome: Outcome[None]) -> None:
        for router, error in outcome.failures.items():
            if router not in self._troubled:
                log.warning("%s. It is asked again every %g s", error, REJOIN_SECS)
        for router in self._troubled.difference(outcome.failures):
            log.info("%s answers again", router.url)
        self._troubled = set(outcome.failures)


async def is_set_within(event: asyncio.Event, secs: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), secs)
    return event.is_set()
