"""Agents that outgrow a real engine's cache. It takes a quarter of an hour, so it runs only when it is named."""

import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from .harness import engines, router

AGENTS, TURNS, FIRST_TOKENS, OUTPUT_TOKENS, TOOL_TOKENS = 12, 16, 320, 4, 8


def roll_out(fleet, **options):
    """Returns the seconds that it took, the cache hit rate and each agent's tokens."""

    def agent(number):
        rng, counts = Random(number), []
        ids = [rng.randrange(100, 20_000) for _ in range(FIRST_TOKENS)]
        for _ in range(TURNS):
            sampling = {"max_new_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
            answer = http.post("/generate", json={"input_ids": ids, "sampling_params": sampling}, timeout=900).json()
            counts.append((answer["meta_info"]["cached_tokens"], len(ids)))
            ids += answer["output_ids"] + [rng.randrange(100, 20_000) for _ in range(TOOL_TOKENS)]
            time.sleep(0.1)
        return ids, counts

    with router(fleet, **options) as http, ThreadPoolExecutor(AGENTS) as pool:
        assert http.post("/flush_cache").status_code == 200
        began = time.monotonic()
        tokens, counts = zip(*pool.map(agent, range(AGENTS)), strict=True)
        cached, prompted = map(sum, zip(*(turn for each in counts for turn in each), strict=True))
        return time.monotonic() - began, cached / prompted, tokens


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("roles", [{"prefill": 0, "decode": 0, "plain": 1}, {"prefill": 1, "decode": 1}], ids=str)
def test_the_hold_keeps_the_cache_warm_and_changes_no_token(roles):
    with engines(**roles, engine_flags=["--max-total-tokens", "2560"]) as fleet:
        held, unheld = roll_out(fleet), roll_out(fleet, memory_hold_secs=0)
    print(f"\n{roles}: {held[0]:.0f} s and {held[1]:.0%} hits, against {unheld[0]:.0f} s and {unheld[1]:.0%}")
    assert held[1] > unheld[1] + 0.4 and held[2] == unheld[2]
