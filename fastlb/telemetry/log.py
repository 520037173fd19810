"""Where the log goes."""

import json
import logging
import logging.handlers
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import access
from .lines import TIME_FORMAT, Report, json_time
from .stderr import StderrHandler


class _TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", TIME_FORMAT)

    def format(self, record: logging.LogRecord) -> str:
        return record.getMessage() if record.name == access.LOGGER.name else super().format(record)

    def formatMessage(self, record: logging.LogRecord) -> str:
        """A worker's words stay on one line."""
        line = super().formatMessage(record)
        return line if line.isprintable() else line.encode("unicode_escape").decode()


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if record.name == access.LOGGER.name:
            return record.getMessage()
        line: dict[str, object] = {"time": json_time(record.created), "level": record.levelname, "logger": record.name}
        if isinstance(record.msg, Report):
            line |= {"message": record.msg.message, **record.msg.fields}
        else:
            line["message"] = record.getMessage()
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, separators=(",", ":"))


class _LastResort(StderrHandler):
    """Stands in for `logging.lastResort`, which would block: it writes the warnings that no other handler gets."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING and not _is_heard(logging.getLogger(record.name)):
            super().emit(record)


def _is_heard(logger: logging.Logger) -> bool:
    if any(not isinstance(handler, _LastResort) for handler in logger.handlers):
        return True
    return logger.propagate and logger.parent is not None and _is_heard(logger.parent)


@contextmanager
def _handled_by(logger: logging.Logger, handlers: list[logging.Handler]) -> Iterator[None]:
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
            handler.close()


@contextmanager
def logging_to(level: str | None, folder: str | None, form: str = "text") -> Iterator[None]:
    """With no option set, records go where the embedding program sends them. Its handlers are called in the loop."""
    logger = logging.getLogger("fastlb")
    if not (level or folder or form == "json"):
        with _handled_by(logger, [] if logger.hasHandlers() else [_LastResort()]):
            yield
        return
    handlers: list[logging.Handler] = []
    if folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        path = Path(folder, "fastlb.log")
        handlers.append(logging.handlers.TimedRotatingFileHandler(path, when="midnight", encoding="utf-8"))
    before, last_resort = logger.level, logging.lastResort
    if not _is_heard(logger):
        handlers.append(StderrHandler())
        if form == "json":  # The warnings of libraries, such as asyncio's, must take that form too.
            logging.lastResort = handlers[-1]
    logger.setLevel((level or "info").upper())
    for handler in handlers:
        handler.setFormatter(_JsonFormatter() if form == "json" else _TextFormatter())
    try:
        with _handled_by(logger, handlers):
            yield
    finally:
        logger.setLevel(before)
        if logging.lastResort in handlers:
            logging.lastResort = last_resort
