"""One stream while a stream process has it."""

import os
from collections.abc import Callable
from typing import Protocol

from ..http.bypass import is_bare
from ..http.client import ClientConnection
from ..http.upstream import WorkerConnection
from .wire import Return


class Stream(Protocol):
    """A running request, which may or may not be a stream that can be lent."""

    def piped(self) -> tuple[WorkerConnection, ClientConnection] | None:
        """The two ends, if all that is left to do is to forward whole events from one to the other."""

    def stream_lost(self) -> None:
        """End the request with an error, if it still runs."""


def ends_of(stream: Stream) -> tuple[WorkerConnection, ClientConnection] | None:
    """The two ends of a stream that can be lent now."""
    ends = stream.piped()
    if ends is None:
        return None
    ends[1].flush()
    return ends if is_bare(ends[1].transport) and is_bare(ends[0].transport) else None


class Loan:
    """Keeps the router from reading the worker and from writing to the client, until it ends with `end` or `lose`.

    The router goes on reading the client, so it still sees it leave. If the request ends meanwhile, the worker's
    connection calls `recall`, and the client's connection keeps its error event until the loan has ended.
    """

    def __init__(
        self, stream: Stream, worker: WorkerConnection, client: ClientConnection, recall: Callable[[], None]
    ) -> None:
        self.stream, self.worker, self._client = stream, worker, client
        worker.lend(recall)
        client.lend()
        self._transcript = worker.transcript
        if self._transcript is not None:
            self._transcript.lend()

    def end(self, returned: Return) -> None:
        _, unsent, unread, earlier, last, errno, kept = returned
        if self._transcript is not None:
            self._transcript.take_back(kept)
        self.worker.take_back(earlier, last)
        self._client.take_back(unsent)
        if unread and self.worker.transfer is not None:
            self.worker.data_received(unread)
        if errno and self.worker.transfer is not None:
            self.worker.fail(OSError(errno, os.strerror(errno)))

    def lose(self, may_be_torn: bool) -> None:
        """The process died, perhaps with tokens in hand. No error event can follow half of an event."""
        self.stream.stream_lost()
        if may_be_torn:
            self._client.cut()
        self._client.take_back(b"")
