"""Sticky routing that separate routers agree on."""

from collections.abc import Sequence
from functools import partial

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from .base import Policy, Prompt, Target


class ConsistentHashing(Policy):
    """The routing key picks the worker by rendezvous hashing, and another policy routes requests without a key.

    Every target scores the key with a hash that is seeded by the target's URL and rank, and the highest score wins.
    The choice depends on nothing else, so routers with the same workers agree, and only the keys of a worker that
    joins or leaves move. Unlike a hash ring, this gives all workers equal shares and has no large table to rebuild
    when a retry offers fewer targets. It costs one short hash for each target.

    The hashes are a contract between routers: a release that changed them would disagree with the one before.
    """

    def __init__(self, keyless: Policy) -> None:
        self._keyless = keyless
        self._targets: Sequence[Target] = ()
        self._by_seed: dict[int, Target] = {}

    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        if not prompt.routing_key:
            return self._keyless.choose(targets, prompt)
        if targets is not self._targets:
            self._targets = targets
            self._by_seed = {xxh3_64_intdigest(f"{each.url}@{each.rank}".encode()): each for each in targets}
        key = xxh3_64_digest(prompt.routing_key)  # A long key is read only once.
        return self._by_seed[max(self._by_seed, key=partial(xxh3_64_intdigest, key))]

    def prefilled(self, target: Target, prompt: Prompt) -> None:
        if not prompt.routing_key:
            self._keyless.prefilled(target, prompt)

    def finished(self, target: Target, prompt: Prompt) -> None:
        if not prompt.routing_key:
            self._keyless.finished(target, prompt)

    def forget(self, target: Target) -> None:
        self._keyless.forget(target)
