"""Streams whose connection to their engine breaks at a given event. tests/real/kills.py kills engines instead."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.link import CuttingLink

from ..harness import pair_router, router, running
from ..resuming import WIDE, chat, completion, generate

CASES = {
    "generate": generate,
    "wide characters": partial(generate, text=WIDE, tokens=14),
    "stop string": partial(generate, stop=["a cat called", "named Whiskers was", "Whiskers. Wh"]),
    "wide completion": partial(completion, prompt=WIDE, tokens=14, return_token_ids=True),
    "completion": partial(completion, echo=True),
    "chat": chat,
    "chat with a stop string": partial(chat, stop=["cat named", "there was a m"]),
}


@pytest.fixture(scope="module", params=["decode", "plain"])
def cutting(fleet, request):
    role, options = request.param, {"resume_streams": True, "disable_circuit_breaker": True}
    with running(CuttingLink(int(fleet.urls(role)[0].rpartition(":")[2]))) as link:
        urls = [f"http://127.0.0.1:{link.port}"]
        alone = {"prefill_urls": [], "decode_urls": [], "pd_disaggregation": False, "worker_urls": urls}
        paired = role == "decode"
        with pair_router(fleet, decode_urls=urls, **options) if paired else router(fleet, **alone, **options) as http:
            yield http


@pytest.mark.parametrize("name", CASES)
def test_a_broken_stream_equals_an_unbroken_one(plain, cutting, caplog, name):
    ask, cuts = CASES[name], range(1, 6)
    with ThreadPoolExecutor(len(cuts)) as pool:
        answers = list(pool.map(lambda at: ask(cutting, {"x-request-id": f"cut-{at}-{hash(name)}"}), cuts))
    expected = ask(plain)
    assert answers == [expected] * len(cuts) and "cause=lost" in caplog.text
