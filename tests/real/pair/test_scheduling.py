"""What the router's queue does for real caches."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.waiting import wait_until

from ..answers import same_answer
from ..harness import pair_router, pd_router
from .test_answers import chat, completions, generate, params, streamed

METRICS_PORT = 29111  # These tests have a network of their own.


def ids(start):
    return list(range(start, start + 400))


@pytest.mark.parametrize("as_one_request", [False, True])
def test_a_group_of_eight_is_one_miss_and_seven_hits(fleet, plain, as_one_request):
    prompt = ids(3000 + 1000 * as_one_request)
    path, body = generate(input_ids=prompt)
    with pd_router(fleet) as http, ThreadPoolExecutor(8) as pool:
        if as_one_request:
            answers = http.post(path, json=generate(input_ids=prompt, **params(n=8))[1]).json()
        else:
            answers = list(pool.map(lambda _: http.post(path, json=body).json(), range(8)))
    assert sorted(answer["meta_info"]["cached_tokens"] for answer in answers) == [0] + [399] * 7
    assert {answer["text"] for answer in answers} == {plain.post(path, json=body).json()["text"]}


def counted(http):
    wait_until(lambda: not any(worker["load"] for worker in http.get("/workers").json()["workers"]))
    lines = http.get(f"http://127.0.0.1:{METRICS_PORT}/metrics").text.splitlines()
    samples = dict(line.rsplit(" ", 1) for line in lines)
    return [float(samples[f"fastlb_{kind}_tokens_total"]) for kind in ("prompt", "cached")]


def test_the_router_counts_what_prefill_counts(fleet, plain):
    requests = [generate(input_ids=ids(6000)), completions(prompt=ids(7000)), chat()]
    with pair_router(fleet, prometheus_port=METRICS_PORT) as http:
        for path, body in requests:
            first = same_answer(plain, http, path, body)
            tokens = (first.get("usage") or first["meta_info"])["prompt_tokens"]
            before = counted(http)
            same_answer(plain, http, path, streamed(body))
            assert [now - then for now, then in zip(counted(http), before, strict=True)] == [tokens, tokens - 1]
