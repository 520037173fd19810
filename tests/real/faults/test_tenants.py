"""Real engines honour what the router sets for tenants: salts, and names with a prefix."""

import pytest

from engine_launch import SMALL_MODEL

from ..answers import answer, assert_same
from ..harness import pair_router, router

TENANTS = {
    "tenants": {name: {"keys": [f"key-{name}"], "private_cache": True} for name in "ab"},
    "cache_salt_key": "secret",
}
A, B = ({"authorization": f"Bearer key-{name}"} for name in "ab")
ALONE = {"pd_disaggregation": False, "prefill_urls": [], "decode_urls": []}
GREEDY = {"sampling_params": {"max_new_tokens": 3, "temperature": 0}}
TEXT = "Tenants share the workers, but they need not share what those have cached. " * 4


@pytest.mark.parametrize("is_plain", [True, False], ids=["plain", "pair"])
def test_a_private_cache_is_hit_only_by_its_tenant_and_a_rid_comes_back(fleet, trio, plain, is_plain):
    with router(fleet, **ALONE, **TENANTS) if is_plain else pair_router(fleet, **TENANTS) as http:
        plain.load(0, "default")
        body = {"text": TEXT, "rid": "mine"} | GREEDY
        metas = [http.post("/generate", json=body, headers=each).json()["meta_info"] for each in (A, B, A)]
        assert [each["cached_tokens"] > 0 for each in metas] == [False, False, True]
        assert {each["id"] for each in metas} == {"mine"}

        http.headers.update(A)
        chat = {"model": SMALL_MODEL, "messages": [{"role": "user", "content": TEXT}], "max_tokens": 3, "rid": "mine"}
        chat |= {"temperature": 0, "stream": True}
        assert_same(answer(http, "/v1/chat/completions", chat), answer(plain.http, "/v1/chat/completions", chat))
        lines = http.post("/v1/chat/completions", json=chat).text.split("\n\n")[:-2]
        assert lines and all('"id":"mine"' in line for line in lines)


def test_a_session_goes_on_only_for_its_tenant(fleet, plain):
    with router(fleet, **ALONE, **TENANTS) as http:

        def turn(headers, **session):
            body = {"text": "One two", "session_params": {"id": "mine", **session}} | GREEDY
            return http.post("/generate", json=body, headers=headers)

        opening = {"session_id": "mine", "capacity_of_str_len": 1000}
        assert http.post("/open_session", json=opening, headers=A).json() == "mine"
        first = turn(A).json()["meta_info"]
        assert "does not exist" in turn(B, rid=first["id"]).text
        assert turn(A, rid=first["id"]).json()["meta_info"]["prompt_tokens"] > first["prompt_tokens"] + 3
        assert http.post("/close_session", json={"session_id": "mine"}, headers=A).status_code == 200
