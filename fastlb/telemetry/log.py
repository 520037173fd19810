"""Where the log goes, and the access log."""

import logging
import logging.handlers
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .counters import ENDED_BY, Cause, Phase

_TIME = "%Y-%m-%d %H:%M:%S"
_access = logging.getLogger("fastlb.access")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return record.getMessage() if record.name == _access.name else super().format(record)

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        return line if line.isprintable() else line.encode("unicode_escape").decode()  # a worker's words stay one line


@contextmanager
def logging_to(level: str | None, folder: str | None) -> Iterator[None]:
    """With neither, logging stays as the embedding program set it up."""
    if not (level or folder):
        yield
        return
    logger = logging.getLogger("fastlb")
    handlers: list[logging.Handler] = [] if logger.hasHandlers() else [logging.StreamHandler()]
    if folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        path = Path(folder, "fastlb.log")
        handlers.append(logging.handlers.TimedRotatingFileHandler(path, when="midnight", encoding="utf-8"))
    before = logger.level
    logger.setLevel((level or "info").upper())
    for handler in handlers:
        handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", _TIME))
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.setLevel(before)
        for handler in handlers:
            logger.removeHandler(handler)
            handler.close()


class AccessLog:
    """Lines go to `logging` in batches, as one record each sweep: a record costs a third of a request."""

    def __init__(self) -> None:
        self.enabled = _access.isEnabledFor(logging.INFO)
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
            stamp = time.strftime(f"{_TIME} ACCESS ")
            _access.info("%s", stamp + f"\n{stamp}".join(self._lines))
            self._lines.clear()
        self.enabled = _access.isEnabledFor(logging.INFO)
