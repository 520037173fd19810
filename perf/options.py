"""Argument types of the load tests' command lines."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TypeVar

Number = TypeVar("Number", int, float)


def names_from(known: Sequence[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        chosen = list(dict.fromkeys(text.lower().replace(",", " ").split()))
        if not chosen or not set(chosen) <= set(known):
            raise ArgumentTypeError(f"{text!r} is not a choice of {', '.join(known)}")
        return chosen

    return names


def positive(kind: type[Number]) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not 0 < (value := kind(text)) < math.inf:
            raise ArgumentTypeError(f"{text} is not a finite number above zero")
        return value

    return number


def at_least(least: Number) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not least <= (value := type(least)(text)) < math.inf:
            raise ArgumentTypeError(f"{text} is not a finite number of at least {least:g}")
        return value

    return number


def picture(text: str) -> Path:
    """A picture is drawn after a long run, so whatever would prevent it must show now."""
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg") or not path.parent.is_dir():
        raise ArgumentTypeError(f"{text}: name a .png or .svg file in a folder that exists")
    import_module("matplotlib")
    return path
