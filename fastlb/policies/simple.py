"""Policies that never look at the prompt."""

from collections.abc import Sequence
from random import random

from .base import Policy, Prompt, Target


class Random(Policy):
    """Every worker has the same chance."""

    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        return targets[int(random() * len(targets))]


class RoundRobin(Policy):
    """The workers take turns."""

    def __init__(self) -> None:
        self._turn = -1

    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        self._turn += 1
        return targets[self._turn % len(targets)]


class PowerOfTwo(Policy):
    """Two different workers are drawn at random, and the one with fewer requests in flight is chosen."""

    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        count = len(targets)
        place = int(random() * count)
        first, second = targets[place], targets[(place + 1 + int(random() * (count - 1))) % count]
        return first if first.load <= second.load else second
