"""What a scheduler is sent, and what it is spared."""

import json

import pytest

from .scheduler import CONTEXT
from .vocabulary import BOS, SIZE, ids

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
SCHEMA = {"type": "object", "properties": {"b": {}, "a": {}}}


def generate(**fields):
    return "/generate", {"text": "ab", **fields}


def sampling(**fields):
    return generate(sampling_params=fields)


def chat(**fields):
    return CHAT, {"messages": MESSAGES, **fields}


def completions(**fields):
    return COMPLETIONS, {"prompt": "ab", **fields}


async def sent(front, path, body):
    await front.json(path, body)
    return front.worker.requests[-1]


async def test_defaults_are_spelled_out(plain):
    for request, limit in [
        (generate(), 128),
        (completions(), 16),
        (chat(), None),
        (sampling(max_new_tokens=None), None),
    ]:
        call = await sent(plain, *request)
        params = call.sampling_params
        assert (params.temperature, params.top_p, params.top_k, params.repetition_penalty, params.n) == (1, 1, -1, 1, 1)
        assert (params.skip_special_tokens, params.spaces_between_special_tokens) == (True, True)
        assert (params.max_new_tokens if params.HasField("max_new_tokens") else None) == limit
        assert call.logprob_start_len == -1


@pytest.mark.parametrize("request_with", [sampling, chat, completions])
async def test_every_sampling_field_arrives(plain, request_with):
    fields = {"temperature": 0, "top_p": 0.5, "top_k": 3, "min_p": 0.25, "frequency_penalty": -1, "presence_penalty": 2}
    fields |= {"repetition_penalty": 1.5, "logit_bias": {"7": 2}, "stop": ["x"], "stop_token_ids": [9]}
    fields |= {"ignore_eos": True, "no_stop_trim": True, "skip_special_tokens": False}
    params = (await sent(plain, *request_with(**fields, custom_params={"a": "b"}))).sampling_params
    assert {name: getattr(params, name) for name in fields} == fields
    assert params.custom_params["a"] == "b"


async def test_a_tiny_top_p_does_not_become_unset(plain):
    assert 0 < (await sent(plain, *sampling(top_p=1e-60))).sampling_params.top_p < 1e-20


async def test_the_models_defaults_apply_where_sglang_applies_them(start):
    model = {"default_sampling_params_json": {"temperature": 0.5}, "preferred_sampling_params": {"temperature": 0.25}}
    front = await start(model=model)
    for request, expected in [(chat(), 0.5), (chat(temperature=0), 0), (completions(), 1), (generate(), 0.25)]:
        assert (await sent(front, *request)).sampling_params.temperature == expected


async def test_grammars(plain):
    tag = {"type": "structural_tag", "structures": [], "triggers": []}
    for request, kind, value in [
        (sampling(regex="a+"), "regex", "a+"),
        (sampling(json_schema="{}", regex=""), "json_schema", "{}"),
        (completions(ebnf='root ::= "a"'), "ebnf_grammar", 'root ::= "a"'),
        (chat(response_format={"type": "json_object"}), "json_schema", '{"type": "object"}'),
        (chat(response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}), "json_schema", SCHEMA),
        (chat(response_format=tag), "structural_tag", tag),
    ]:
        params = (await sent(plain, *request)).sampling_params
        assert params.WhichOneof("constraint") == kind
        assert getattr(params, kind) == (value if isinstance(value, str) else json.dumps(value))


async def test_harmless_values_pass(front):
    for request in [
        chat(tools=TOOLS, tool_choice="none", separate_reasoning=False, user="me", max_tokens="2", stop=None),
        chat(tools=[], seed=1, temperature=0, top_logprobs=None, stream_options=None),
        generate(image_data=None, lora_path=[None], return_routed_experts=False, sampling_params=None),
    ]:
        await front.json(*request)


REFUSALS = [
    (generate(image_data="a.png"), "image_data"),
    (generate(lora_path="x"), "lora_path"),
    (generate(return_routed_experts=True), "return_routed_experts"),
    (generate(cache_salt="x"), "cache_salt"),
    (generate(return_logprob=True, logprob_start_len=0, token_ids_logprob=[1]), "token_ids_logprob"),
    (generate(return_logprob=True, token_ids_logprob=[SIZE]), "token_ids_logprob"),
    (generate(return_logprob=True, top_logprobs_num=SIZE + 1), "top logprobs"),
    (generate(text=["a", "b"], return_logprob=[True]), "return_logprob"),
    (generate(text=""), "`text` cannot be empty"),
    (generate(text=[]), "`text` cannot be empty"),
    (generate(text=None), "input_ids"),
    (generate(text=None, input_ids=[SIZE]), "input_ids"),
    (generate(text=None, input_ids=[-1]), "input_ids"),
    (generate(text=None, input_ids=[1, [2]]), "input_ids"),
    (generate(text="a" * CONTEXT), f"({CONTEXT} tokens) is longer"),
    (generate(text="a" * CONTEXT * 6), "characters) is longer"),
    (sampling(max_new_tokens=CONTEXT), "context length"),
    (sampling(temperature=-1), "temperature"),
    (sampling(temperature="nan"), "temperature"),
    (sampling(top_k=0), "top_k"),
    (sampling(min_new_tokens=129), "min_new_tokens"),
    (sampling(logit_bias={str(SIZE): 1}), "logit_bias"),
    (sampling(stop_regex="a"), "stop_regex"),
    (sampling(sampling_seed=1), "sampling_seed"),
    (sampling(regex="a", ebnf="b"), "Only one"),
    (sampling(nope=1), "nope"),
    (generate(text=["a", "b"], sampling_params=[{"n": 2}, {"n": 3}]), "`n`"),
    (chat(n=0), "$.n"),
    (chat(n=129), "n must be at most 128"),
    (chat(tools=TOOLS), "`tools`"),
    (chat(tool_choice="required"), "tool_choice"),
    (chat(separate_reasoning=True), "separate_reasoning"),
    (chat(messages=[{"role": "user", "content": [IMAGE]}]), "messages[0].content[0]"),
    (chat(messages=[{"role": "narrator", "content": ""}]), "messages[0].role"),
    (chat(messages=[]), "messages"),
    (chat(chat_template_kwargs={"chat_template": "x"}), "chat_template"),
    (chat(response_format={"type": "json_schema"}), "response_format"),
    (chat(model="tiny:adapter"), "`model`"),
    (chat(seed=0), "`seed`"),
    (completions(max_tokens=0), "max_tokens"),
    (completions(suffix="x"), "suffix"),
]


@pytest.mark.parametrize("stream", [False, True])
async def test_refusals_name_the_field_and_reach_no_scheduler(front, stream):
    for (path, body), words in REFUSALS:
        reply = await front.post(path, body | {"stream": stream})
        assert reply.status == 400 and words in reply.text, (words, reply)
    assert not any(each.requests for each in front.schedulers)


@pytest.mark.parametrize("flaw", [b"oops", b'"\xff"', b"[" * 100_000 + b"]" * 100_000], ids=["word", "byte", "nesting"])
async def test_broken_json_inside_long_messages_is_a_400(front, flaw):
    reply = await front.post(CHAT, b'{"messages":[{"role":"user","content":"%b"},%b]}' % (b"a " * 2000, flaw))
    assert reply.status == 400 and "Bad request body" in reply.text
    assert not any(each.requests for each in front.schedulers)


async def test_other_routes_say_that_they_need_http_workers(plain):
    for path in ("/v1/responses", "/v1/messages", "/v1/rerank"):
        reply = await plain.post(path, {"input": "a"})
        assert reply.status == 404 and f"gRPC workers do not serve {path}" in reply.text
    assert "--is-embedding" in (await plain.post("/v1/embeddings", {"input": "a"})).text


async def test_a_reasoning_worker_wants_to_be_told_not_to_parse(start):
    front = await start(reasoning_parser="qwen3")
    assert "`separate_reasoning`" in (await front.post(*chat())).text
    await front.json(*chat(separate_reasoning=False))
    assert "enable_thinking" in (await front.post(*chat(separate_reasoning=False, regex="a"))).text
    thinking = chat(separate_reasoning=False, regex="a", chat_template_kwargs={"enable_thinking": True})
    assert (await sent(front, *thinking)).require_reasoning


async def test_a_pair_gets_rooms_that_fit_and_never_meets_twice_in_one(start):
    front = await start("prefill", "decode")
    await front.json(*generate(text=["a", "b", "c"], sampling_params={"n": 2}, bootstrap_room=2**62))
    prefill, decode = (
        {call.disaggregated_params.bootstrap_room: call.tokenized.input_ids for call in each.requests}
        for each in front.schedulers
    )
    assert prefill == decode and len(decode) == 6
    peer = front.worker.requests[0].disaggregated_params
    assert (peer.bootstrap_host, peer.bootstrap_port) == ("127.0.0.1", 8998)
    for request in (sampling(n="2"), generate(return_logprob=True, top_logprobs_num=129)):
        assert (await front.post(*request)).status == 400


async def test_ranks_are_pinned(start):
    front = await start(dp_size=2, options={"dp_aware": True, "policy": "round_robin"})
    calls = [await sent(front, *generate()) for _ in range(2)]
    assert {call.data_parallel_rank for call in calls if call.HasField("data_parallel_rank")} == {0, 1}


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        (
            {"messages": [{"role": "User", "content": [{"type": "text", "text": x} for x in "ab"]}]},
            "[user]a b[assistant]",
        ),
        ({"messages": [*MESSAGES, {"role": "assistant", "content": "so"}]}, "[user]hi[user]so[assistant]"),
        (
            {"messages": [*MESSAGES, {"role": "assistant", "content": "so"}], "continue_final_message": True},
            "[user]hi[assistant]so",
        ),
    ],
)
async def test_messages_are_prepared_as_by_sglang(plain, fields, prompt):
    assert (await sent(plain, *chat(**fields))).tokenized.input_ids == [BOS, *ids(prompt)]


async def test_a_template_of_ones_own(start, tmp_path):
    file = tmp_path / "own.jinja"
    file.write_text(
        "{% if fail %}{{ raise_exception('no such thing') }}{% elif peek %}{{ messages.__class__.__name__ }}{% endif %}"
        "{% for part in messages[0].content %}{% generation %}{{ part | tojson }}{% endgeneration %}{% endfor %}"
        "{{ messages[1].tool_calls[0].function.arguments.x }} {{ enable_thinking }} {{ mood }} {# no image #}"
    )
    front = await start(options={"chat_template": str(file)}, default_chat_template_kwargs={"mood": "calm"})
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "<é>"}]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 5}'}}]},
        {"role": "tool", "content": "done"},
    ]
    call = await sent(front, *chat(messages=messages, reasoning_effort="none"))
    assert bytes(list(call.tokenized.input_ids)).decode() == '{"type": "text", "text": "<é>"}5 False calm '
    for variable, words in [("fail", "no such thing"), ("peek", "unsafe")]:
        reply = await front.post(*chat(messages=messages, chat_template_kwargs={variable: True}))
        assert reply.status == 400 and words in reply.text
