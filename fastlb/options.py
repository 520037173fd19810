"""How an option is declared once, and how its flag and its checks follow from that."""

import argparse
import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Option:
    help: str
    parse: Callable[[str], Any] = str
    flag: str | None = None  # by default the field's name with dashes; "" for none
    choices: Sequence[str] | None = None
    low: float | None = None
    high: float = math.inf
    cli_default: object = None
    many: bool = False  # takes a list, though its default is None
    repeated: str | None = None  # the values that each repeat of the flag takes
    env: str | None = None


def option(default: Any, help: str, parse: Callable[[str], Any] = str, **details: Any) -> Any:
    spec = Option(help, parse, **details)
    shown = not (spec.env or "").endswith("KEY")
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.copy(default), metadata={"option": spec})
    return field(default=default, repr=shown, metadata={"option": spec})


def word(text: str) -> str:
    """A choice, in any letter case and with dashes or underscores."""
    return text.strip().lower().replace("-", "_")


def declared(options: Any) -> list[tuple[str, str, Option]]:
    """Each field's name, flag (without its leading dashes) and declaration."""
    specs = [(each.name, each.metadata["option"]) for each in fields(options)]
    return [(name, name.replace("_", "-") if spec.flag is None else spec.flag, spec) for name, spec in specs]


def add_flag(parser: argparse.ArgumentParser, flag: str, spec: Option, default: object) -> None:
    default = spec.cli_default or default
    notes = [f"default: {default}"] if default and not isinstance(default, list) else []
    notes += [f"environment: {spec.env}"] if spec.env else []
    help = f"{spec.help} ({'; '.join(notes)})" if notes else spec.help
    if isinstance(default, bool):
        parser.add_argument(flag, action="store_true", help=help)
    elif spec.repeated:
        parser.add_argument(flag, action="append", nargs="+", metavar=tuple(spec.repeated.split()), help=help)
    elif isinstance(default, list | dict) or spec.many:
        parser.add_argument(flag, action="extend", nargs="*", type=spec.parse, metavar="VALUE", help=help)
    else:
        metavar = None if spec.choices else "N" if spec.parse in (int, float) else "VALUE"
        parser.add_argument(flag, type=spec.parse, choices=spec.choices, default=default, metavar=metavar, help=help)


def checked(flag: str, spec: Option, value: Any) -> Any:
    """`value` as the router uses it. Raises ValueError."""
    if spec.choices and isinstance(value, str):
        value = word(value)
        if value not in spec.choices:
            raise ValueError(f"--{flag} must be one of {', '.join(spec.choices)}, not {value!r}")
    if spec.parse is int and isinstance(value, float):  # as in 1e9
        value = int(value)
    if spec.low is not None and value is not None and not spec.low <= value <= spec.high:
        bounds = f"at least {spec.low}" if spec.high == math.inf else f"from {spec.low} to {spec.high}"
        raise ValueError(f"--{flag} must be {bounds}, not {value}")
    return value
