"""SGLang 0.5.23 through fastlb: gRPC workers, plain and paired, and the HTTP pair answer as its plain HTTP server."""

import base64
import json
import os
import signal
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import openai
import pytest

from engine_launch import SMALL_MODEL
from tests.support.waiting import wait_until

from .answers import answer, assert_same, same_answer
from .harness import client, engines, pd_router, router
from .pair.test_answers import IDS, MESSAGES, OTHER, OTHER_IDS, TEXT, chat, completions, generate, params, streamed
from .test_launch import FASTLB_UP, processes, unroutable_connects

# SGLang gives completion_tokens_details as null or not at all.
NOT_COMPARED = {"num_retractions", "weight_versions", "completion_tokens_details"}
LOGPROBS = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "return_text_in_logprobs": True}
PARTS = [{"role": "user", "content": [{"type": "text", "text": "Say"}, {"type": "text", "text": "hi"}]}]
EOS, VOCABULARY = 2, 49152
SHAPES = {
    "text": generate(text=TEXT, return_prompt_token_ids=True),
    "ids batch": generate(input_ids=[IDS, OTHER_IDS]),
    "n, batch": generate(text=[TEXT, OTHER], **params(n=2, max_new_tokens=2)),
    "stop string over two tokens": generate(text=TEXT, **params(stop=["is.", "never"])),
    "stop string kept": generate(text=TEXT, **params(stop="ari", no_stop_trim=True)),
    "stop token": generate(text=TEXT, **params(stop_token_ids=[30])),
    "end token, shown": generate(text=TEXT, **params(logit_bias={EOS: 100}, skip_special_tokens=False)),
    "split characters": generate(text="😀😀😀😀", **params(max_new_tokens=5)),
    "penalties": generate(text=TEXT, **params(repetition_penalty=2, frequency_penalty=2)),
    "logprobs": generate(text=[TEXT, OTHER], **LOGPROBS),
    "logprobs from the end": generate(text=TEXT, **LOGPROBS | {"logprob_start_len": len(IDS)}),
    "chosen ids": generate(text=TEXT, return_logprob=True, token_ids_logprob=[5, 7]),
    "scoring": generate(text=TEXT, **params(max_new_tokens=0), **LOGPROBS),
    "chat": chat(logprobs=True, top_logprobs=2),
    "chat n, parts": chat(n=2, messages=PARTS),
    "chat to its end": chat(logit_bias={EOS: 100}),
    "chat continued": chat(messages=[*MESSAGES, {"role": "assistant", "content": "Hi,"}], continue_final_message=True),
    "completions": completions(prompt=[TEXT, OTHER], logprobs=1, return_token_ids=True),
    "echo": completions(prompt=IDS, echo=True, logprobs=2, n=2),
}
# Each of these would end or hang a scheduler that got it.
HARMFUL = [
    generate(text=""),
    generate(input_ids=[VOCABULARY]),
    generate(text=TEXT, **params(logit_bias={VOCABULARY: 1})),
    generate(text=TEXT, return_logprob=True, top_logprobs_num=VOCABULARY + 1),
    generate(text=TEXT, return_logprob=True, token_ids_logprob=[VOCABULARY]),
]


def carried(value):
    if isinstance(value, dict):
        return {key: carried(item) for key, item in value.items() if key not in NOT_COMPARED}
    return [carried(item) for item in value] if isinstance(value, list) else value


def running(http):
    return sum(load["num_running_reqs"] for load in http.get("/v1/loads").json()["loads"])


@pytest.fixture(scope="module")
def plain():
    with engines(prefill=0, decode=0, plain=1, engine_version="0.5.23") as fleet:
        yield client(fleet.urls("plain")[0], fleet.admin_key)


@pytest.fixture(scope="class")
def routers():
    with (
        engines(prefill=1, decode=1, plain=1, grpc=True) as fleet,
        pd_router(fleet) as paired,
        router(fleet, pd_disaggregation=False, prefill_urls=[], decode_urls=[]) as alone,
    ):
        yield {"plain": alone, "paired": paired}


@pytest.fixture(scope="class")
def http_pair():
    with engines(prefill=1, decode=1, engine_version="0.5.23") as fleet, router(fleet) as http:
        yield http


class TestGrpcWorkers:
    @pytest.fixture(params=["plain", "paired"])
    def routed(self, routers, request):
        return routers[request.param]

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("name", SHAPES)
    def test_greedy_answers(self, plain, routers, name, stream):
        path, body = SHAPES[name]
        with ThreadPoolExecutor() as pool:
            ask = lambda http: carried(answer(http, path, streamed(body) if stream else body))  # noqa: E731
            expected, alone, paired = pool.map(ask, (plain, routers["plain"], routers["paired"]))
        assert expected["status"] == 200
        assert_same({"plain": alone, "paired": paired}, {"plain": expected, "paired": expected})

    def test_the_tokenizer_is_the_servers(self, plain, routers):
        text = "Ünï 𠮷 12345  two  spaces\r\n\t<|im_end|> it's"
        tokens = plain.post("/tokenize", json={"prompt": text}).json()["tokens"]
        assert routers["plain"].post("/tokenize", json={"prompt": text}).json()["tokens"] == tokens
        same_answer(plain, routers["plain"], "/detokenize", {"tokens": tokens})

    def test_the_openai_client(self, routed):
        with openai.OpenAI(base_url=str(routed.base_url.join("/v1")), api_key="none", max_retries=0) as api:
            [model] = api.models.list().data
            chunks = api.chat.completions.create(**chat(model=model.id)[1], stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello! How"

    def test_refusals_leave_the_workers_serving(self, routed):
        by_the_scheduler = generate(text=TEXT, return_logprob=True, logprob_start_len=100)
        for path, body in [*HARMFUL, by_the_scheduler]:
            assert routed.post(path, json=body).status_code == 400, body
        assert routed.post("/generate", json=generate(text=TEXT)[1]).json()["text"] == " Paris. Paris"

    def test_a_client_that_leaves_frees_the_worker(self, routed):
        path, body = generate(text=TEXT, **params(max_new_tokens=2000, ignore_eos=True))
        with routed.stream("POST", path, json=streamed(body)) as reply:
            lines = reply.iter_lines()
            next(lines)
            wait_until(lambda: running(routed))
        assert routed.post("/flush_cache?timeout=20").status_code == 200  # A flush waits for idle workers.

    def test_an_abort_keeps_the_output_so_far(self, routed):
        path, body = generate(text=TEXT, rid="mine", **params(max_new_tokens=2000, ignore_eos=True))
        with routed.stream("POST", path, json=streamed(body)) as reply:
            lines = filter(None, reply.iter_lines())
            next(lines)
            assert routed.post("/abort_request", json={"rid": "mine"}).status_code == 200
            *_, last, done = lines
        last = json.loads(last.removeprefix("data: "))
        assert (last["meta_info"]["finish_reason"]["type"], done) == ("abort", "data: [DONE]")
        assert last["text"].startswith(" Paris")
        assert routed.post("/flush_cache?timeout=20").status_code == 200

    def test_information(self, plain, routed):
        assert routed.get("/health_generate").status_code == 200
        assert_same(answer(routed, "/v1/models", None, "GET"), answer(plain, "/v1/models", None, "GET"))
        model, expected = routed.get("/model_info").json(), plain.get("/model_info").json()
        role = routed.get("/workers").json()["workers"][0]["worker_type"]
        expected["disaggregation_mode"] = "null" if role == "regular" else role  # One worker answers for the fleet.
        assert model == {name: expected[name] for name in model}
        info = routed.get("/server_info").json()
        for worker in info["prefill"] + info["decode"] + info.get("regular", []):
            assert (worker["version"], worker["served_model_name"]) == ("0.5.23", SMALL_MODEL)
            assert "admin_api_key" not in worker


class TestHttpPair:
    @pytest.mark.parametrize("name", ["text", "n, batch", "logprobs", "chosen ids", "scoring", "chat", "echo"])
    def test_greedy_answers(self, plain, http_pair, name):
        path, body = SHAPES[name]
        same_answer(plain, http_pair, path, body)
        same_answer(plain, http_pair, path, streamed(body))


def test_embeddings():
    options = {"prefill": 0, "decode": 0, "plain": 1, "engine_flags": ["--is-embedding"]}
    with (
        engines(**options, engine_version="0.5.23") as reference,
        engines(**options, grpc=True) as fleet,
        router(fleet) as routed,
        client(reference.urls("plain")[0]) as plain,
    ):
        body = {"model": SMALL_MODEL, "input": [TEXT, OTHER]}
        first = same_answer(plain, routed, "/v1/embeddings", body)["data"][0]["embedding"]
        [packed] = routed.post("/v1/embeddings", json={"input": IDS, "encoding_format": "base64"}).json()["data"]
        assert struct.unpack(f"<{len(first)}f", base64.b64decode(packed["embedding"])) == pytest.approx(first, abs=1e-3)


def test_the_demo_runs_on_grpc_workers_and_leaves_nothing(tmp_path):
    before = processes(), unroutable_connects()
    command = [FASTLB_UP, "--grpc", "--demo", "--log-dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path, process_group=0) as launcher:
        try:
            shown = "".join(takewhile(lambda line: not line.endswith("Try:\n"), launcher.stdout))
            assert "load balancer" in shown.partition("?\n")[2].lower()
            curl = launcher.stdout.readline().strip() + " --silent --max-time 120"
            assert b"Paris" in subprocess.check_output(curl, shell=True)
        finally:
            os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.returncode == 0
    assert processes() <= before[0] and unroutable_connects() == before[1]
