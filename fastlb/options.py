"""An option is declared once, and its flag and its checks follow from that declaration."""

import argparse
import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import cache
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
    live: bool = False  # A running router takes a new value from its config file.
    or_number: bool = False  # The option is a word or a number.
    gathers: bool = False  # The flag takes one value, and gives a list if it is repeated.


def option(default: Any, help: str, parse: Callable[[str], Any] = str, **details: Any) -> Any:
    spec = Option(help, parse, **details)
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.copy(default), repr=not spec.secret, metadata={"option": spec})
    return field(default=default, repr=not spec.secret, metadata={"option": spec})


def word(text: str) -> str:
    """Normalize a choice, which people may type in any letter case and with dashes or underscores."""
    return text.strip().lower().replace("-", "_")


def declared(options: Any) -> list[tuple[str, str, Option]]:
    """List each field's name, flag (without its leading dashes) and declaration."""
    specs = [(each.name, each.metadata["option"]) for each in fields(options)]
    return [(name, name.replace("_", "-") if spec.flag is None else spec.flag, spec) for name, spec in specs]


class _Store(argparse.Action):
    """Stores a value, and notes that its flag was given. So a flag wins over the config file even with its default."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, *_: Any) -> None:
        notes, name, gathers = self.const
        given = getattr(namespace, notes, [])
        if gathers and name in given:
            earlier = getattr(namespace, self.dest)
            value = [*(earlier if isinstance(earlier, list) else [earlier]), value]
        setattr(namespace, self.dest, value)
        setattr(namespace, notes, [*given, name])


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
        how: dict[str, Any] = {
            "action": _Store,
            "const": (f"{prefix}given_flags".replace("-", "_"), name, spec.gathers),
        }
        parser.add_argument(
            flag, type=spec.parse, choices=spec.choices, default=default, metavar=metavar, help=help, **how
        )


def checked(flag: str, spec: Option, value: Any) -> Any:
    """Return `value` as the router uses it. Raises ValueError, which starts with the flag if there is one."""
    subject = f"--{flag} must" if flag else "must"
    if spec.choices and isinstance(value, str | int):
        value = word(value) if isinstance(value, str) else value
        if value not in spec.choices:
            raise ValueError(f"{subject} be one of {', '.join(map(str, spec.choices))}, not {value!r}")
    if spec.parse is int and isinstance(value, float):  # Python programs write large counts as 1e9.
        value = int(value)
    if spec.low is not None and value is not None and not spec.low <= value <= spec.high:
        bounds = f"at least {spec.low}" if spec.high == math.inf else f"from {spec.low} to {spec.high}"
        raise ValueError(f"{subject} be {bounds}, not {value}")
    return value


def values_in(table: dict[str, Any], options: type, prefix: str = "") -> dict[str, Any]:
    """Read a table whose keys are flags or fields of `options`. Raises ValueError, with `prefix` and the key."""
    known, defaults, values = _by_key(options), options(), {}
    for key, given in table.items():
        if word(key) not in known:
            like = "".join(f"; is it {each}?" for each in get_close_matches(word(key), known, 1))
            raise ValueError(f"{prefix}{key} is no option{like}")
        name, spec = known[word(key)]
        if name in values:
            raise ValueError(f"{prefix}{key} is given twice")
        try:
            values[name] = _value_of(given, spec, getattr(defaults, name))
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{prefix}{key} {error}") from None
    return values


@cache
def _by_key(options: type) -> dict[str, tuple[str, Option]]:
    return {word(key): (name, spec) for name, flag, spec in declared(options) for key in (name, flag or name)}


def _value_of(given: Any, spec: Option, default: object) -> Any:
    if spec.negatable or isinstance(default, bool):
        if not isinstance(given, bool):
            raise ValueError("must be true or false")
        return given
    if isinstance(default, dict):
        if not isinstance(given, dict):
            raise ValueError("must be a table")
        return given
    if not (isinstance(default, list) or spec.many or (spec.gathers and isinstance(given, list))):
        return _scalar(given, spec)
    items = given if isinstance(given, list) else [given]
    return [
        _scalar(" ".join(map(str, each)) if spec.repeated and isinstance(each, list) else each, spec) for each in items
    ]


def _scalar(given: object, spec: Option) -> Any:
    """No message repeats a value that may be a secret."""
    is_number = spec.parse in (int, float)
    if isinstance(given, bool) or not isinstance(given, str | int | float if is_number or spec.or_number else str):
        raise ValueError("must be a number" if is_number else "must be a string, in quotes")
    try:
        value = spec.parse(str(int(given) if isinstance(given, float) and given.is_integer() else given))
    except ValueError:
        raise ValueError(f"must be a {'whole ' * (spec.parse is int)}number, not {given!r}") from None
    return checked("", spec, value)
