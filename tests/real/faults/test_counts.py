"""The router asks real engines for counts that their clients have not asked for. These run with no cache report."""

import pytest

from engine_launch import SMALL_MODEL

from ..answers import answer, assert_same
from ..harness import client, pair_router, router

TEXT = "The capital of France is Paris, and the capital of Italy is"
BODIES = {
    "/v1/completions": {"prompt": TEXT},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": TEXT}]},
}


@pytest.mark.parametrize("is_plain", [True, False], ids=["plain", "pair"])
def test_counts_are_learned_and_taken_out(fleet, trio, plain, is_plain):
    alone = {"pd_disaggregation": False, "prefill_urls": [], "decode_urls": []}
    with (
        router(fleet, **alone, prometheus_port=29999) if is_plain else pair_router(fleet, prometheus_port=29999)
    ) as http:
        plain.load(0, "default")
        for path, stream in [(path, stream) for path in BODIES for stream in (False, True)] * 2:
            body = BODIES[path] | {"model": SMALL_MODEL, "max_tokens": 3, "temperature": 0, "ignore_eos": True}
            body |= {"stream": stream}
            assert_same(answer(http, path, body), answer(plain.http, path, body))
        with client("http://127.0.0.1:29999") as metrics:
            counts = dict(line.rsplit(" ", 1) for line in metrics.get("/metrics").text.splitlines())
    assert float(counts["fastlb_output_tokens_total"]) == 24
    assert 0.6 < float(counts["fastlb_cached_tokens_total"]) / float(counts["fastlb_prompt_tokens_total"]) < 1
