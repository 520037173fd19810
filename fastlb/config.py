"""The file that --config names."""

import tomllib
from pathlib import Path
from typing import Any

from .foreign_flags import is_ignored, is_refused, lacks
from .options import values_in, word

_NOT_IN_A_FILE = ("config", "given_flags", "ignored_flags")


def mistake(path: str, why: object) -> ValueError:
    return ValueError(f"--config {path}: {why}")


def read_config(path: str) -> str:
    """Raises ValueError."""
    try:
        return Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise mistake(path, f"it cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise mistake(path, "it must be saved as UTF-8") from None


def options_in(text: str, options: type) -> dict[str, Any]:
    """The fields of `options` that a file sets. The peers' flags fare as on the command line. Raises ValueError."""
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"it is not TOML: {error}") from None
    flags = {key: word(key).replace("_", "-") for key in table}
    ignored = [flag for key, flag in flags.items() if is_ignored(flag, table[key])]
    for key, flag in flags.items():
        if word(key) in _NOT_IN_A_FILE:
            raise ValueError(f"{key} cannot be set in a file")
        if is_refused(flag) and flag not in ignored:
            raise ValueError(lacks([key]))
    values = values_in({key: value for key, value in table.items() if flags[key] not in ignored}, options)
    return values | {"ignored_flags": ignored}
