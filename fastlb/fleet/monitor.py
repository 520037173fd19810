"""Watching one worker: noticing that it went away, came back or restarted."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import cast

from ..args import RouterArgs
from ..http.deadline import deadline
from ..http.upstream import is_our_limit
from ..roles import ROLE_NAMES
from .health.probes import Probes
from .reader import MovedError, Reader, UnfitError
from .reasons import Reason
from .restarts import Restarts
from .worker import Worker

log = logging.getLogger("fastlb.fleet")

POLL_SECS = 2.5  # This is short enough for the polls to share one connection.
DEAD_SECS = 60.0  # An HTTP side that has been silent for this long is proof that the worker's requests are lost.
_LONGEST_LOOK_SECS = 15.0  # If a poll took longer than this, the router itself was stopped for the rest.
_EAGER_POLL_SECS = 0.5
_SHORTEST_SECS = 0.05
_WAIT_GROWTH = 1.25


class _Sentinel(asyncio.Protocol):
    """A silent connection, which a worker's process cannot end without closing. So it tells of a death at once."""

    def __init__(self, lost: Callable[["_Sentinel"], None]) -> None:
        self._lost = lost
        self._transport: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._lost(self)

    def close(self) -> None:
        if self._transport is not None:
            self._transport.abort()


class Monitor:
    """Keeps what the router knows of one worker true.

    It polls the worker every few seconds, and at once when asked to. It reads the worker afresh whenever another
    process may have taken its place, and no request reaches the worker between that suspicion and its answer.
    """

    def __init__(
        self,
        worker: Worker,
        args: RouterArgs,
        reader: Reader,
        probes: Probes,
        restarts: Restarts,
        is_awaited: Callable[[], bool],
    ) -> None:
        self.reader = reader
        self.looked = asyncio.Event()  # This is set once the first reading has ended, in whatever way.
        self._worker, self._args, self._probes, self._restarts = worker, args, probes, restarts
        self._is_awaited = is_awaited
        self._looking = asyncio.Lock()
        self._sentinel: _Sentinel | None = None
        self._was_down = False
        self._unanswered_secs = 0.0
        self._looked_at = monotonic()
        self._stopped = False
        self._task = asyncio.gather(self._watch(), probes.run())

    def stop(self) -> "asyncio.Future[tuple[None, None]]":
        self._stopped = True
        self.looked.set()
        self._task.cancel()
        self._task.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._probes.stop()
        self._drop_sentinel()
        return self._task

    async def _watch(self) -> None:
        worker, args, wait = self._worker, self._args, _SHORTEST_SECS
        while True:
            worker.wanted.clear()
            try:
                await self.look(afresh=False)
            except Exception:  # Whatever a worker has said, it must still be watched.
                log.exception("Could not read %s", worker.url)
            if worker.is_up and self._sentinel is not None:
                wait = _SHORTEST_SECS
                await asyncio.sleep(0)  # Readings that end together then cost one new lineup, and not one each.
                pause = min(_EAGER_POLL_SECS if self._is_awaited() else POLL_SECS, args.health_check_interval_secs)
            else:
                wait = min(wait * _WAIT_GROWTH, args.worker_startup_check_interval)
                pause = wait if worker.process is None else min(wait, POLL_SECS)
            await asyncio.sleep(min(pause, _SHORTEST_SECS))  # Requests that find no worker ask all the time.
            with suppress(TimeoutError):
                async with asyncio.timeout(max(pause - _SHORTEST_SECS, 0)):
                    await worker.wanted.wait()

    async def look(self, afresh: bool = True) -> None:
        """Bring the worker's state up to date. Without `afresh`, a poll is enough unless something is in doubt."""
        worker = self._worker
        async with self._looking:
            signs_of_life = worker.pool.outputs, self.reader.answers
            try:
                in_doubt = afresh or not worker.is_up or Reason.RECHECKING in worker.reasons or self._sentinel is None
                if in_doubt or not await self._poll():
                    await self._read()
                self._unanswered_secs = 0.0
                self._restarts.note_alive(worker)
                worker.mark(Reason.UNRESPONSIVE, None)
                with suppress(OSError):
                    await self.reader.relabel(worker.client_key, again=False)
            except MovedError:
                pass
            except UnfitError as error:
                worker.mark(Reason.UNFIT, str(error))
                worker.mark(Reason.DOWN, None)
                worker.mark(Reason.RECHECKING, None)
            except OSError as error:
                self._judge(error, heard=(worker.pool.outputs, self.reader.answers) != signs_of_life)
                worker.mark(Reason.RECHECKING, None)
            finally:
                self._looked_at = monotonic()
                self.looked.set()
                if self._stopped:
                    self._drop_sentinel()

    async def _poll(self) -> bool:
        """Returns False if the worker must be read. Raises TimeoutError."""
        try:
            if await self.reader.poll():
                await self._probes.check_readiness(is_new=False)
                return True
            self._worker.recheck()
        except TimeoutError:
            raise
        except OSError:
            pass  # One bad answer proves nothing, so the reading decides.
        return False

    async def _read(self) -> None:
        worker = self._worker
        if self._sentinel is None:
            await self._open_sentinel()
        if Reason.RECHECKING in worker.reasons and await self.reader.is_same_process() and self._sentinel is not None:
            worker.mark(Reason.RECHECKING, None)  # It can serve now, while /server_info waits for a busy scheduler.
        key = worker.client_key
        is_new = await self.reader.read(self._was_down)
        self._was_down = False
        await self._probes.check_readiness(is_new or not worker.is_up)
        if self._sentinel is None:
            raise ConnectionError("it closed a connection while it was being read")
        if not worker.is_up:
            model = worker.info.model or "its model"
            log.info("%s is up, as a %s worker for %s", worker.url, ROLE_NAMES[worker.role], model)
        worker.mark(Reason.DOWN, None)
        worker.mark(Reason.UNFIT, None)
        if key == worker.client_key:  # Otherwise a request waits for a reading with its own key.
            worker.mark(Reason.RECHECKING, None)

    def _judge(self, error: OSError, heard: bool) -> None:
        worker, why = self._worker, f"it does not answer ({str(error) or 'timed out'})"
        if is_our_limit(error):
            return
        if not isinstance(error, TimeoutError):
            self._was_down = True
        # A slow answer from a worker that never went away may only mean that it is busy.
        if self._was_down or not worker.is_up or Reason.RECHECKING in worker.reasons:
            worker.mark(Reason.DOWN, why)
        if heard:
            self._unanswered_secs = 0.0
            worker.mark(Reason.UNRESPONSIVE, None)
        elif isinstance(error, TimeoutError) and not self._args.disable_health_check:
            worker.mark(Reason.UNRESPONSIVE, "its HTTP side has stopped answering")
            self._unanswered_secs += min(monotonic() - self._looked_at, _LONGEST_LOOK_SECS)
            if self._unanswered_secs > DEAD_SECS:
                worker.mark(Reason.DOWN, why)
                worker.pool.fail_all(TimeoutError(f"it has answered nothing for {DEAD_SECS:g} s"))

    async def _open_sentinel(self) -> None:
        self._sentinel = sentinel = _Sentinel(self._sentinel_lost)
        try:
            async with deadline(self._args.connect_timeout_secs):
                await self._worker.dialer.reconnect(lambda: sentinel)
        except (OSError, UnicodeError) as error:
            self._sentinel = None
            raise ConnectionError(f"cannot connect: {str(error) or 'timed out'}") from error

    def _sentinel_lost(self, sentinel: _Sentinel) -> None:
        """A restart can change the worker's bootstrap port, and brings its launch weights back."""
        if sentinel is self._sentinel:
            self._sentinel = None
            if self._worker.is_up:
                self._restarts.note_alive(self._worker)
            self._worker.pool.distrust_new_connections()
            self._worker.recheck()

    def _drop_sentinel(self) -> None:
        sentinel, self._sentinel = self._sentinel, None
        if sentinel is not None:
            sentinel.close()
