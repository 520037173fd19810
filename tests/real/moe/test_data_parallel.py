import pytest

from ..answers import same_answer
from ..harness import router
from ..pair.test_answers import LOGPROBS, OTHER, TEXT, chat, completions, generate, messages, params, streamed


def meta_info(http, **fields):
    path, body = generate(**fields)
    reply = http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()["meta_info"]


@pytest.mark.parametrize("options", [{}, {"dp_aware": False}, {"test_external_dp_routing": True}], ids=str)
def test_answers_on_every_rank(fleet, plain, options):
    batch = generate(text=[TEXT, OTHER, TEXT], **LOGPROBS)
    requests = [generate(text=TEXT), batch, generate(text=TEXT, **params(n=3)), chat(), messages()]
    requests.append(completions(prompt=[TEXT, OTHER], echo=True, logprobs=1))
    with router(fleet, policy="round_robin", **options) as http:
        for path, body in requests:
            for each in (body, body, streamed(body), streamed(body)):
                same_answer(plain, http, path, each)
        assert {meta_info(http, text=TEXT)["dp_rank"] for _ in range(4)} == {0, 1}


def test_the_default_returns_a_prompt_to_the_prefill_rank_that_has_it(fleet):
    prompts = [list(range(start, start + 200)) for start in range(1000, 8000, 1000)]
    with router(fleet) as http:
        assert http.post("/flush_cache").status_code == 200
        assert [meta_info(http, input_ids=prompt)["cached_tokens"] for prompt in prompts] == [0] * 7
        assert [meta_info(http, input_ids=[*prompt, 5])["cached_tokens"] for prompt in prompts] == [200] * 7


def test_a_client_cannot_choose_the_rank(fleet):
    with router(fleet, dp_aware=True, policy="round_robin") as http:
        ranks = {meta_info(http, text=TEXT, routed_dp_rank=1, disagg_prefill_dp_rank=1)["dp_rank"] for _ in range(4)}
        assert ranks == {0, 1}


def test_a_refused_role_switch_gives_the_worker_its_ranks_back(fleet):
    with router(fleet, dp_aware=True, policy="round_robin") as http:
        body = {"worker_url": fleet.urls("decode")[0], "new_role": "prefill"}
        assert "last decode worker" in http.post("/pd_role_switch", json=body).text
        reply = http.post("/pd_role_switch", json=body | {"force": True})
        assert reply.status_code == 400 and "--enable-pd-role-switch" in reply.json()["message"]
        assert {meta_info(http, text=TEXT)["dp_rank"] for _ in range(2)} == {0, 1}
