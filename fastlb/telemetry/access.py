"""The access log: one line for each request."""

import logging
import time
from typing import Final

from .counters import ENDED_BY, Cause, Phase

LOGGER: Final = logging.getLogger("fastlb.access")
TIME_FORMAT: Final = "%Y-%m-%d %H:%M:%S"


class AccessLog:
    """Lines go to `logging` in batches, as one record each sweep: a record costs a third of a request."""

    def __init__(self) -> None:
        self.enabled = LOGGER.isEnabledFor(logging.INFO)
        self._lines: list[str] = []

    def write(self, request: str, id: str, status: int, seconds: float, cause: Cause, phase: Phase, by: str) -> None:
        """`request` and `id` must be quoted already, where they hold a client's text."""
        ender = ENDED_BY[cause] if by or ENDED_BY[cause] != "worker" else "router"
        self._lines.append(
            f"{request} status={status} ms={int(seconds * 1000)} id={id}"
            f" ended_by={ender} cause={cause} phase={phase}{by}"
        )

    def flush(self) -> None:
        if self._lines:
            stamp = time.strftime(f"{TIME_FORMAT} ACCESS ")
            LOGGER.info("%s", stamp + f"\n{stamp}".join(self._lines))
            self._lines.clear()
        self.enabled = LOGGER.isEnabledFor(logging.INFO)
