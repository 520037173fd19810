"""Through fastlb, a prefill and decode pair answers as one plain server does."""

import anthropic
import openai
import pytest

from engine_launch import SMALL_MODEL

from ..answers import answer, assert_same, same_answer

TEXT, OTHER = "The capital of France is", "One, two, three,"
IDS, OTHER_IDS = [504, 3575, 282, 4649, 314], [2705, 28, 827]
TOO_LONG = "hi " * 3000
MESSAGES = [{"role": "user", "content": "Say hi"}]
LOGPROBS = {
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": 2,
    "token_ids_logprob": [5, 7],
    "return_text_in_logprobs": True,
}
OPENAI = {"model": SMALL_MODEL, "temperature": 0, "max_tokens": 3}
SEEDED = {"temperature": 1, "n": 3}


def params(**changes):
    return {"sampling_params": {"temperature": 0, "max_new_tokens": 3, **changes}}


def generate(**fields):
    return "/generate", {**params(), **fields}


def chat(**fields):
    return "/v1/chat/completions", {**OPENAI, "messages": MESSAGES, **fields}


def completions(**fields):
    return "/v1/completions", {**OPENAI, "prompt": TEXT, **fields}


def responses(**fields):
    body = {"model": SMALL_MODEL, "input": "Say hi", "temperature": 0, "max_output_tokens": 4, "store": False}
    return "/v1/responses", {**body, **fields}


def messages(**fields):
    return "/v1/messages", {**OPENAI, "messages": MESSAGES, **fields}


def vertex(*texts, **parameters):
    return "/vertex_generate", {"instances": [{"text": text} for text in texts], "parameters": params() | parameters}


SHAPES = {
    "text": generate(text=TEXT),
    "ids": generate(input_ids=IDS),
    "text batch": generate(text=[TEXT, OTHER]),
    "ids batch": generate(input_ids=[IDS, OTHER_IDS]),
    "batch of one": generate(text=[TEXT]),
    "stop string": generate(text=TEXT, **params(stop=".")),
    "logprobs": generate(text=TEXT, **LOGPROBS),
    "output logprobs only": generate(input_ids=IDS, return_logprob=True, top_logprobs_num=2),
    "chosen ids only": generate(input_ids=IDS, return_logprob=True, token_ids_logprob=[5, 7]),
    "logprobs from the middle": generate(text=TEXT, **LOGPROBS | {"logprob_start_len": 2}),
    "logprobs switched off": generate(text=TEXT, return_logprob=False, top_logprobs_num=0),
    "batch logprobs": generate(text=[TEXT, OTHER], **LOGPROBS),
    "options per item": generate(
        text=[TEXT, OTHER],
        return_logprob=[False, True],
        logprob_start_len=[0, 1],
        sampling_params=[params(max_new_tokens=count)["sampling_params"] for count in (2, 4)],
    ),
    "text that looks like a key": generate(text='"input_token_logprobs":[],"é":', **LOGPROBS),
    "no new tokens": generate(text=TEXT, **params(max_new_tokens=0)),
    "no new tokens, logprobs": generate(text=TEXT, **params(max_new_tokens=0), **LOGPROBS),
    "no new tokens, batch": generate(text=[TEXT, OTHER], **params(max_new_tokens=0), return_logprob=True),
    "one new token, logprobs": generate(text=TEXT, **params(max_new_tokens=1), **LOGPROBS),
    "n": generate(text=TEXT, **params(n=2)),
    "n, logprobs": generate(input_ids=IDS, **params(n=2), **LOGPROBS),
    "n, batch": generate(text=[TEXT, OTHER], **params(n=2)),
    "n, own rid": generate(text=TEXT, rid="mine", **params(n=2)),
    "n, seed": generate(text=OTHER, **params(**SEEDED, sampling_seed=7)),
    "chat": chat(),
    "chat logprobs": chat(logprobs=True, top_logprobs=2),
    "chat no new tokens": chat(max_tokens=0),
    "chat n": chat(n=2),
    "chat n as text": chat(n="2"),
    "chat n, seed": chat(**SEEDED, seed=7),
    "completions": completions(),
    "completions ids": completions(prompt=IDS),
    "completions batch": completions(prompt=[TEXT, OTHER]),
    "completions ids batch": completions(prompt=[IDS, OTHER_IDS]),
    "completions logprobs": completions(logprobs=2),
    "echo": completions(echo=True),
    "echo logprobs": completions(echo=True, logprobs=2),
    "echo logprobs 0": completions(echo=True, logprobs=0),
    "echo logprobs, one token": completions(echo=True, logprobs=1, max_tokens=1),
    "echo logprobs, batch": completions(prompt=[TEXT, OTHER], echo=True, logprobs=2),
    "echo logprobs, n, batch": completions(prompt=[TEXT, OTHER], echo=True, logprobs=1, n=2),
    "completions n, seed": completions(prompt=OTHER, **SEEDED, seed=2**63 - 1),
    "responses": responses(),
    "messages": messages(),
    "invocations chat": ("/invocations", chat()[1]),
    "invocations n": ("/invocations", chat(n=2)[1]),
    "invocations echo": ("/invocations", completions(echo=True, logprobs=1)[1]),
}
UNSTREAMED_SHAPES = {
    "chat meta_info": chat(logprobs=True, return_meta_info=True),
    "vertex": vertex(TEXT, OTHER),
    "vertex logprobs": vertex(TEXT, **LOGPROBS),
    "vertex n": vertex(TEXT, **params(n=2)),
}
# Each row ends with the status of its streamed form, since some routes send their 200 before they look at the request.
REFUSALS = {
    "too long": (*generate(text=TOO_LONG), 200),
    "too long, n": (*generate(text=TOO_LONG, **params(n=2)), 200),
    "too long, in a batch": (*generate(text=[TOO_LONG, TOO_LONG]), 200),
    "bad temperature": (*generate(text=TEXT, **params(temperature=-1)), 200),
    "unknown parameter": (*generate(text=TEXT, **params(nope=1)), 400),
    "no prompt": (*generate(), 200),
    "chat bad temperature": (*chat(temperature=-1), 400),
    "chat too long, n": (*chat(messages=[{"role": "user", "content": TOO_LONG}], n=2), 400),
    "completions too long": (*completions(prompt=TOO_LONG), 400),
    "responses too long": (*responses(input=TOO_LONG), 200),
    "messages too long": (*messages(messages=[{"role": "user", "content": TOO_LONG}]), 200),
}


def streamed(body):
    usage = {"stream_options": {"include_usage": True}} if "max_tokens" in body else {}
    return {**body, "stream": True, **usage}


@pytest.mark.parametrize("name", SHAPES | UNSTREAMED_SHAPES)
def test_reply(plain, routed, name):
    same_answer(plain, routed, *(SHAPES | UNSTREAMED_SHAPES)[name])


@pytest.mark.parametrize("name", SHAPES)
def test_stream(plain, routed, name):
    path, body = SHAPES[name]
    assert "error" not in str(same_answer(plain, routed, path, streamed(body))).replace("'error': None", "")


@pytest.mark.parametrize("name", REFUSALS)
def test_refusal(plain, routed, name):
    path, body, _ = REFUSALS[name]
    same_answer(plain, routed, path, body, status=400)


@pytest.mark.parametrize("name", REFUSALS)
def test_refusal_of_a_stream(plain, routed, name):
    path, body, status = REFUSALS[name]
    same_answer(plain, routed, path, streamed(body), status)


def test_refusal_by_the_scheduler(plain, routed):
    path, body = generate(text=TEXT, return_logprob=True, logprob_start_len=100)
    same_answer(plain, routed, path, body, status=400)
    # Only the reason counts in a stream: the plain server also sends a token computed from no prompt.
    expected, seen = (answer(http, path, streamed(body))["content"]["items"][None] for http in (plain, routed))
    assert seen["meta_info"]["finish_reason"] == expected["meta_info"]["finish_reason"]
    assert seen["meta_info"]["finish_reason"]["status_code"] == 400


def test_a_schema_error_keeps_its_status_and_shape(plain, routed):
    expected, seen = (answer(http, "/v1/chat/completions", OPENAI) for http in (plain, routed))
    for reply in (expected, seen):  # The message quotes the body, which has the router's fields.
        assert "'loc': ('body', 'messages')" in reply["content"].pop("message")
    assert_same(seen, expected)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize(
    "flaw",
    [b"oops", b'"\\x"', b'"\xff"', b'"open', b"{}}", b"[" * 100_000 + b"]" * 100_000],
    ids=["word", "escape", "byte", "quote", "brace", "nesting"],
)
def test_broken_json_inside_long_messages_is_refused_by_the_workers(plain, routed, path, flaw):
    messages = b'[{"role":"user","content":"%b"},%b]' % (b"word " * 1000, flaw)
    body = b'{"model":"m","messages":%b,"max_tokens":1,"stream":true}' % messages
    for _ in range(12):  # This many failures would take a worker out, if they counted against it.
        expected, seen = (
            http.post(path, content=body, headers={"content-type": "application/json"}) for http in (plain, routed)
        )
        assert (seen.status_code, seen.json()) == (400, expected.json())
    same_answer(plain, routed, *chat())


def test_seeded_samples_differ_from_each_other(routed):
    path, body = generate(text="Once upon a time", **params(temperature=1.5, n=4, sampling_seed=1))
    assert len({sample["text"] for sample in routed.post(path, json=body).json()}) > 1


def test_put_is_post(plain, routed):
    assert_same(answer(routed, *generate(text=TEXT), "PUT"), answer(plain, *generate(text=TEXT)))


def test_a_client_cannot_choose_the_room_or_the_rank(plain, routed):
    path, body = generate(text=TEXT)
    own = {"bootstrap_host": None, "bootstrap_port": [1], "bootstrap_room": 0, "routed_dp_rank": 5}
    assert_same(answer(routed, path, own | body), answer(plain, path, body))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client deems /v1/completions deprecated.
def test_the_openai_client(plain, routed):
    def ask(http):
        with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none", max_retries=0) as api:
            [model] = api.models.list().data
            request = {**OPENAI, "model": model.id}
            chunks = api.chat.completions.create(**request, messages=MESSAGES, stream=True)
            texts = ["".join(chunk.choices[0].delta.content or "" for chunk in chunks)]
            texts += [each.message.content for each in api.chat.completions.create(**chat(n=2)[1]).choices]
            texts.append(api.completions.create(**request, prompt=TEXT).choices[0].text)
            texts.append(api.responses.create(**responses()[1]).output_text)
            with pytest.raises(openai.BadRequestError, match="exceeds the maximum"):
                api.completions.create(**request, prompt=TOO_LONG)
            return texts

    assert ask(routed) == ask(plain) == ["Hello! How"] * 3 + [" Paris. Paris", "Hello! How can"]


def test_the_anthropic_client(plain, routed):
    def ask(http):
        request = {"model": SMALL_MODEL, "messages": MESSAGES}
        greedy = {**request, "max_tokens": 3, "extra_body": {"temperature": 0}}
        with anthropic.Anthropic(base_url=str(http.base_url), api_key="none", max_retries=0) as api:
            with api.messages.stream(**greedy) as stream:
                streamed_text = stream.get_final_text()
            text = api.messages.create(**greedy).content[0].text
            return streamed_text, text, api.messages.count_tokens(**request).input_tokens

    assert ask(routed) == ask(plain) == ("Hello! How", "Hello! How", 32)
