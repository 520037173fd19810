"""The limits that all connections of a server share."""

from time import monotonic

from .errors import RETRY_AFTER, HttpError


class Budget:
    """Counts the bodies of some clients. They may take no more than is left for all others, so they never take all."""

    def __init__(self) -> None:
        self.buffered = 0

    def add(self, size: int) -> None:
        self.buffered += size


class Limits:
    """The time and size limits of one server, and its count of the request bodies in memory.

    Connections read the fields for every request, so this is a concrete class, whose fields mypyc reads directly.
    `buffered` is the sum of all charges that have not been released. A charge counts even if it raises.
    """

    def __init__(self, timeout: float, max_body: int, max_buffered: int) -> None:
        self.timeout = timeout
        self.buffered = 0
        self.draining = False  # While this is set, every new answer closes its connection.
        self.now = monotonic()  # This is the time of the last sweep, which saves each request a look at the clock.
        self._max_body = self.max_buffered = 0
        self.set_sizes(max_body, max_buffered)

    def set_sizes(self, max_body: int, max_buffered: int) -> None:
        self._max_body, self.max_buffered = min(max_body, max_buffered), max_buffered

    def set_time(self, now: float) -> None:
        self.now = now

    def drain(self) -> None:
        self.draining = True

    def check_size(self, size: int) -> None:
        if size > self._max_body:
            flag = "--max-buffered-bytes" if self._max_body == self.max_buffered else "--max-payload-size"
            raise HttpError(413, f"The request body is over the limit of {self._max_body} bytes ({flag}).")

    def charge(self, size: int, body_size: int) -> None:
        """Count `size` more bytes of a body that now has `body_size`. Raises HttpError if a limit is passed."""
        self.buffered += size
        if body_size > self._max_body or self.buffered > self.max_buffered:
            self.check_size(body_size)
            if size:
                held = f"The router already holds {self.max_buffered} bytes of request bodies (--max-buffered-bytes)."
                raise HttpError(429, held, RETRY_AFTER)

    def check_budget(self, budget: Budget, body_size: int) -> None:
        """Raises HttpError, unless this body is the budget's only one."""
        if budget.buffered > max(body_size, self.max_buffered - self.buffered):
            raise HttpError(429, "This tenant's request bodies take its share of --max-buffered-bytes.", RETRY_AFTER)

    def release(self, size: int) -> None:
        self.buffered -= size
