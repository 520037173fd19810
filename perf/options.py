"""Argument types of the load tests' command lines."""

from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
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
        if not (value := kind(text)) > 0:
            raise ArgumentTypeError(f"{text} is not above zero")
        return value

    return number
