"""Answering a request in a task, which suits everything but the hot path."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any, TypeVar

from .client import ClientConnection
from .errors import HttpError, ShutdownError

log = logging.getLogger("fastlb.http")

T = TypeVar("T")


class TaskSet:
    """Keeps tasks alive until they end, since the event loop holds them only weakly."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def join(self) -> None:
        """Wait for the tasks that run now."""
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def cancel(self) -> None:
        """Cancel the tasks that run now, and wait until they have ended."""
        for task in self._tasks:
            task.cancel()
        await self.join()


class RequestTask(ABC):
    """One request that a coroutine answers.

    A subclass writes its answer in `answer`. If that raises, `fail` is called once, with an HttpError: the one that
    was raised, a ShutdownError for a cancellation, or a 500 for anything else. The task is cancelled when the client
    leaves, unless it `outlives_client`. Once `left` is set, neither method may write to the client.
    """

    _task: asyncio.Task[None]

    def __init__(self, client: ClientConnection, route: str, outlives_client: bool = False) -> None:
        self.client, self.route = client, route
        self.left = False
        self._outlives_client = outlives_client
        self._pressure_changed = asyncio.Event()

    @abstractmethod
    async def answer(self) -> None: ...

    @abstractmethod
    def fail(self, error: HttpError) -> None: ...

    def start(self, tasks: TaskSet) -> None:
        self._task = tasks.spawn(self._run())
        self.client.attach(self)

    async def writable(self) -> None:
        """Wait until the client's buffer has room."""
        while self.client.full:
            self._pressure_changed.clear()
            await self._pressure_changed.wait()

    def client_left(self) -> None:
        self.left = True
        if not self._outlives_client:
            # A task that is cancelled before its first step never runs, so `fail` would not be called.
            self._task.get_loop().call_soon(self._task.cancel)

    def client_pressure_changed(self) -> None:
        self._pressure_changed.set()

    async def _run(self) -> None:
        try:
            await self.answer()
        except HttpError as error:
            self.fail(error)
        except asyncio.CancelledError:
            self.fail(ShutdownError())
        except Exception:
            log.exception("%s failed", self.route)
            self.fail(HttpError(500, "The router failed; its log says why."))
