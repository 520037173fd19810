import random

import pytest

from fastlb.policies import Target
from fastlb.policies.cache_aware.account import Account
from fastlb.policies.cache_aware.prefix_index import PrefixIndex

from .rig import text

TEXT = text(0, 300_000)


def match(first, second):
    index = PrefixIndex(retained=2**30)
    index.remember(index.trace(first, b""), Account(Target("w")), choice=1, cached=0, conversation=0)
    return max(index.trace(second, b"").prefixes.values(), default=0)


@pytest.mark.parametrize("seed", range(3))
def test_a_later_turn_finds_exactly_where_the_last_one_ended(seed):
    rng = random.Random(seed)
    for _ in range(100):
        end = int(2048 * 100 ** rng.random())
        assert match(TEXT[:end] + b"]", TEXT[: end + int(50_000 ** rng.random())]) == end


def test_a_short_turn_is_found_to_within_128_bytes():
    for end in range(2048):
        assert end - 128 < match(TEXT[:end] + b"]", TEXT[:3000]) <= end


@pytest.mark.parametrize("seed", range(3))
def test_prompts_that_part_match_nearly_that_far_and_never_further(seed):
    rng = random.Random(seed)
    for _ in range(100):
        shared = int(16_384 * 15 ** rng.random())
        first, second = (TEXT[:shared] + letter * rng.randrange(2, 30_000) for letter in (b"X", b"Y"))
        assert shared * 7 / 8 <= match(first, second) <= shared
