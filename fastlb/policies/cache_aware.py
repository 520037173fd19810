"""Send a prompt where its prefix is warm, unless the queue there costs more than the cache saves."""

from collections import OrderedDict
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from .base import Policy, Prompt, Target
from .options import PolicyOptions


class CacheAware(Policy):
    def __init__(self, options: PolicyOptions) -> None:
        self._options = options
        self._homes: OrderedDict[int, Target] = OrderedDict()

    def choose(self, targets: Sequence[Target], prompt: Prompt) -> Target:
        key = xxh3_64_intdigest(prompt.content[:128], xxh3_64_intdigest(prompt.scope))
        target = min(targets, key=lambda target: target.load)
        home = self._homes.pop(key, None)
        if home and home in targets and home.load - target.load <= self._options.balance_abs_threshold:
            target = home
        self._homes[key] = target
        if len(self._homes) > self._options.max_tree_size // 1024:
            self._homes.popitem(last=False)
        return target
