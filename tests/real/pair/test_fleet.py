"""The routes beside generation, and what only a real fleet shows: caches, aborts."""

import json
import os
import subprocess

import pytest

from engine_launch import SMALL_MODEL
from engine_launch.cpu.install import SHIM, engine_python

from ..answers import same_answer
from ..harness import client, engines, pair_router, pd_router, router
from .test_answers import MESSAGES, OPENAI, TEXT, generate, params

ENDLESS = {"text": TEXT, "stream": True, **params(max_new_tokens=1500, ignore_eos=True)}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": TEXT}),
        ("/v1/tokenize", {"prompt": [TEXT, "é"]}),
        ("/detokenize", {"tokens": [504, 3575]}),
        ("/v1/messages/count_tokens", {"model": SMALL_MODEL, "messages": MESSAGES}),
        ("/separate_reasoning", {"text": "<think>hm</think>yes", "reasoning_parser": "qwen3"}),
        ("/parse_function_call", {"text": "no call", "tool_call_parser": "qwen", "tools": []}),
    ],
)
def test_routes_that_any_worker_answers(plain, routed, path, body):
    same_answer(plain, routed, path, body)


def test_scores_come_from_a_plain_worker_beside_the_pair(fleet, plain):
    with router(fleet) as http:
        body = {"model": SMALL_MODEL, "query": TEXT, "items": [" Paris", " Rome"], "label_token_ids": [30, 28]}
        same_answer(plain, http, "/v1/score", body)


def test_embeddings_come_from_a_plain_worker_beside_the_pair(fleet, routed):
    request = {"model": SMALL_MODEL, "input": [TEXT, "Hello"]}
    refusal = routed.post("/v1/embeddings", json=request)
    assert refusal.is_error and "plain" in refusal.text
    with (
        engines(plain=1, engine_flags=["--is-embedding"]) as embedders,
        client(embedders.urls("plain")[0]) as direct,
        pair_router(fleet, worker_urls=embedders.urls("plain")) as http,
    ):
        assert len(same_answer(direct, http, "/v1/embeddings", request)["data"][1]["embedding"]) == 576
        same_answer(direct, http, "/invocations", request)
        same_answer(direct, http, "/encode", {"text": TEXT})
        for _ in range(2):
            assert http.post("/generate", json=generate(text=TEXT)[1]).json()["text"] == " Paris. Paris"


def test_information_in_minilbs_shapes(fleet, plain, routed):
    assert routed.get("/health").status_code == routed.get("/health_generate").status_code == 200
    assert routed.get("/v1/models").json()["data"][0]["id"] == SMALL_MODEL
    assert routed.get(f"/v1/models/{SMALL_MODEL}").json()["id"] == SMALL_MODEL
    for prefix in ("/", "/get_"):
        assert routed.get(f"{prefix}model_info").json()["model_path"] == SMALL_MODEL
        info = routed.get(f"{prefix}server_info")
        assert fleet.admin_key not in info.text
        assert [each["disaggregation_mode"] for each in info.json()["prefill"]] == ["prefill"]
        assert [each["disaggregation_mode"] for each in info.json()["decode"]] == ["decode"]
        assert "last_gen_throughput" in info.json()["internal_states"][0]


def test_the_bootstrap_port_is_read_from_the_worker(fleet, plain):
    with pair_router(fleet, prefill_urls=[(fleet.urls("prefill")[1], None)]) as http:
        same_answer(plain, http, *generate(text=TEXT))


def test_a_second_turn_finds_its_cache_among_two_prefill_workers(fleet):
    def turn(http, messages):
        reply = http.post("/v1/chat/completions", json={**OPENAI, "messages": messages}).json()
        cached = (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return reply["choices"][0]["message"], reply["usage"]["prompt_tokens"], cached

    # The number of chats is odd, so that taking turns between the workers would miss every cache.
    chats = [[{"role": "system", "content": f"You talk about {topic}. " * 12}, *MESSAGES] for topic in "ABC"]
    with pd_router(fleet) as http:
        assert http.post("/flush_cache").status_code == 200
        firsts = [turn(http, chat) for chat in chats]
        for chat, (message, prompt_tokens, _) in zip(chats, firsts, strict=True):
            assert turn(http, [*chat, message, *MESSAGES])[2] >= prompt_tokens
        assert http.post("/flush_cache?timeout=10").status_code == 200
        assert turn(http, chats[0])[2] == 0


def test_a_client_that_leaves_frees_the_workers(routed):
    with routed.stream("POST", "/generate", json=ENDLESS) as stream:
        next(stream.iter_lines())
    assert routed.post("/flush_cache?timeout=30").status_code == 200  # Only idle workers flush.


@pytest.mark.parametrize(("n", "abort"), [(1, {"rid": "single"}), (2, {"rid": "copies"}), (1, {"abort_all": True})])
def test_abort(routed, n, abort):
    body = {**ENDLESS, "rid": abort.get("rid"), "sampling_params": ENDLESS["sampling_params"] | {"n": n}}
    with routed.stream("POST", "/generate", json=body) as stream:
        lines = stream.iter_lines()
        next(lines)
        assert routed.post("/abort_request", json=abort).status_code == 200
        *events, done = [line.removeprefix("data: ") for line in lines if line]
    reasons = [json.loads(event)["meta_info"]["finish_reason"] for event in events]
    assert ([reason["type"] for reason in reasons if reason], done) == (["abort"] * n, "[DONE]")
    assert routed.post("/flush_cache?timeout=30").status_code == 200


def test_a_role_switch_with_the_wrong_key_keeps_the_worker(fleet, plain):
    with pair_router(fleet, worker_admin_api_key="wrong") as http:
        body = {"worker_url": fleet.urls("decode")[0], "new_role": "prefill"}
        assert http.post("/pd_role_switch", json=body).status_code == 409  # It is the last decode worker.
        assert http.post("/pd_role_switch", json=body | {"force": True}).status_code == 401
        same_answer(plain, http, *generate(text=TEXT))


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai-chat"])
def test_sglangs_benchmark_client(routed, tmp_path, backend):
    flags = f"--backend {backend} --base-url {str(routed.base_url).rstrip('/')} --dataset-name random-ids"
    flags += " --num-prompts 4 --random-input-len 16 --random-output-len 4 --random-range-ratio 1 --flush-cache"
    command = [engine_python(), "-m", "sglang.benchmark.server_traffic", *flags.split(), "--output-file", "result"]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": SHIM}, cwd=tmp_path, check=True)
    result = json.loads((tmp_path / "result").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (4, 16)
