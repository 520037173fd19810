"""How a line of the log is spelled, as text or as JSON."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime

TIME_FORMAT = "%Y-%m-%d %H:%M:%S"

_PLAIN_TEXT = re.compile(r"[\w./:@+-]+", re.ASCII)


def text_of(sent: bytes) -> str:
    """A path or a header's value, which may be in any encoding."""
    return sent.decode("ascii", "backslashreplace")


def quoted(text: str) -> str:
    """A client's or a worker's text, such that it can pass for neither another field nor another line."""
    return text if _PLAIN_TEXT.fullmatch(text) else json.dumps(text).replace("=", "\\u003d")


def json_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Report:
    """A log message with named values. Any handler shows them as text, and the JSON log makes them members."""

    def __init__(self, message: str, fields: Mapping[str, object]) -> None:
        self.message, self.fields = message, fields

    def __str__(self) -> str:
        return " ".join([f"{self.message}:", *(f"{name}={quoted(str(value))}" for name, value in self.fields.items())])
