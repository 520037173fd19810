"""An option is declared once, and its flag and its checks follow from that declaration."""

import argparse
import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Option:
    """An option's declaration, which is kept in the metadata of its dataclass field.

    The flag, the checks of the value and the row in docs/options.md are all made from it, so they cannot disagree.
    """

    help: str
    parse: Callable[[str], Any] = str
    flag: str | None = None  # None means the field's name with dashes, and "" means that there is no flag.
    choices: Sequence[str] | None = None
    low: float | None = None
    high: float = math.inf
    cli_default: object = None  # The flag has this default in place of the field's.
    many: bool = False  # The option takes a list, though its default is None.
    repeated: str | None = None  # The flag may be repeated, and these words name its values in the help.
    negatable: bool = False  # The option is a switch that has a --no- form, and is None if neither form is given.
    secret: bool = False  # The value is left out of the repr.
    env: str | None = None  # This environment variable gives the value if the option is not set.
    policies: Sequence[str] = ()  # If any are named, only these policies read the option.
    ignored: str | None = None  # The option is accepted but has no effect, for this reason.


def option(default: Any, help: str, parse: Callable[[str], Any] = str, **details: Any) -> Any:
    spec = Option(help, parse, **details)
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.copy(default), metadata={"option": spec})
    return field(default=default, repr=not spec.secret, metadata={"option": spec})


def word(text: str) -> str:
    """Normalize a choice, which people may type in any letter case and with dashes or underscores."""
    return text.strip().lower().replace("-", "_")


def declared(options: Any) -> list[tuple[str, str, Option]]:
    """List each field's name, flag (without its leading dashes) and declaration."""
    specs = [(each.name, each.metadata["option"]) for each in fields(options)]
    return [(name, name.replace("_", "-") if spec.flag is None else spec.flag, spec) for name, spec in specs]


def add_flag(parser: argparse.ArgumentParser, prefix: str, name: str, spec: Option, default: object) -> None:
    flag = f"--{prefix}{name}"
    default = spec.cli_default or default
    notes = [f"default: {default}"] if default and not isinstance(default, list) else []
    notes += [f"environment: {spec.env}"] if spec.env else []
    help = f"{spec.help} ({'; '.join(notes)})" if notes else spec.help
    if spec.negatable:
        dest = parser.add_argument(flag, action="store_true", default=None, help=help).dest
        parser.add_argument(f"--{prefix}no-{name}", action="store_false", default=None, dest=dest, help=f"Never {flag}")
    elif isinstance(default, bool):
        parser.add_argument(flag, action="store_true", help=help)
    elif spec.repeated:
        parser.add_argument(flag, action="append", nargs="+", metavar=tuple(spec.repeated.split()), help=help)
    elif isinstance(default, list | dict) or spec.many:
        parser.add_argument(flag, action="extend", nargs="*", type=spec.parse, metavar="VALUE", help=help)
    else:
        metavar = None if spec.choices else "N" if spec.parse in (int, float) else "VALUE"
        parser.add_argument(flag, type=spec.parse, choices=spec.choices, default=default, metavar=metavar, help=help)


def checked(flag: str, spec: Option, value: Any) -> Any:
    """Return `value` as the router uses it. Raises ValueError."""
    if spec.choices and isinstance(value, str):
        value = word(value)
        if value not in spec.choices:
            raise ValueError(f"--{flag} must be one of {', '.join(spec.choices)}, not {value!r}")
    if spec.parse is int and isinstance(value, float):  # Python programs write large counts as 1e9.
        value = int(value)
    if spec.low is not None and value is not None and not spec.low <= value <= spec.high:
        bounds = f"at least {spec.low}" if spec.high == math.inf else f"from {spec.low} to {spec.high}"
        raise ValueError(f"--{flag} must be {bounds}, not {value}")
    return value
