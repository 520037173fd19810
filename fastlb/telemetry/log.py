"""Where the log goes."""

import logging
import logging.handlers
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import access


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return record.getMessage() if record.name == access.LOGGER.name else super().format(record)

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        return (
            line if line.isprintable() else line.encode("unicode_escape").decode()
        )  # A worker's words stay on one line.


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
        handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", access.TIME_FORMAT))
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.setLevel(before)
        for handler in handlers:
            logger.removeHandler(handler)
            handler.close()
