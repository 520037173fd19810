"""What clients get from gRPC workers, plain and paired."""

import base64
import struct

import pytest

from .scheduler import ANSWER, logprob
from .vocabulary import BOS, EOS, ids

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "hi"}]
OUTPUT = [*ids(ANSWER), EOS]


def generate(text="ab", **sampling):
    return {"text": text, "sampling_params": sampling}


def triples(text):
    return [[logprob(token), token, chr(token)] for token in ids(text)]


async def test_generate(front):
    reply = await front.json("/generate", {"text": "ab", "rid": "mine"})
    assert (reply["text"], reply["output_ids"]) == (ANSWER, OUTPUT)
    expected = {"id": "mine", "finish_reason": {"type": "stop", "matched": EOS}, "prompt_tokens": 2, "cached_tokens": 1}
    assert reply["meta_info"].items() >= (expected | {"completion_tokens": len(OUTPUT)}).items()
    assert [each.requests[0].tokenized.input_ids for each in front.schedulers] == [ids("ab")] * len(front.schedulers)


async def test_a_generate_stream_is_cumulative_and_never_splits_a_character(front):
    events = await front.events("/generate", generate())
    assert [event["output_ids"] for event in events] == [OUTPUT[: end + 1] for end in range(len(OUTPUT))]
    assert all(ANSWER.startswith(event["text"]) for event in events)
    assert [bool(event["meta_info"]["finish_reason"]) for event in events] == [False] * (len(OUTPUT) - 1) + [True]


async def test_an_incremental_worker_streams_deltas(start):
    front = await start(incremental_streaming_output=True)
    events = await front.events("/generate", generate() | {"return_logprob": True})
    assert "".join(event["text"] for event in events) == ANSWER
    assert [token for event in events for _, token, _ in event["meta_info"]["output_token_logprobs"]] == OUTPUT


@pytest.mark.parametrize(
    ("sampling", "text", "finish"),
    [
        ({"stop": "𠮷,"}, "Hé ", {"type": "stop", "matched": "𠮷,"}),
        ({"stop": ["x", "𠮷,"], "no_stop_trim": True}, "Hé 𠮷,", {"type": "stop", "matched": "𠮷,"}),
        ({"stop": ["é!", "okay"]}, ANSWER, {"type": "stop", "matched": EOS}),
        ({"stop_token_ids": ids(",")}, "Hé 𠮷", {"type": "stop", "matched": ord(",")}),
        ({"skip_special_tokens": False}, ANSWER, {"type": "stop", "matched": EOS}),
        ({"skip_special_tokens": False, "no_stop_trim": True}, ANSWER + "</s>", {"type": "stop", "matched": EOS}),
        ({"max_new_tokens": 2}, "H\ufffd", {"type": "length", "length": 2}),
        ({"max_new_tokens": 0}, "", {"type": "length", "length": 0}),
    ],
)
async def test_endings(front, sampling, text, finish):
    events = await front.events("/generate", generate(**sampling))
    assert all(text.startswith(event["text"]) for event in events)
    for last in (events[-1], await front.json("/generate", generate(**sampling))):
        assert (last["text"], last["meta_info"]["finish_reason"]) == (text, finish)


async def test_stop_strings_work_on_a_worker_without_a_tokenizer(start):
    front = await start(skip_tokenizer_init=True)
    reply = await front.json("/generate", generate(stop=" ") | {"return_logprob": True})
    assert (reply["text"], reply["output_ids"]) == ("Hé", ids("Hé "))
    assert len(reply["meta_info"]["output_token_logprobs"]) == reply["meta_info"]["completion_tokens"] == 4
    assert not front.worker.requests[0].sampling_params.stop


async def test_batches_and_samples_keep_their_order(front):
    body = {"text": ["a", "bc"], "sampling_params": [{"n": 2, "max_new_tokens": count} for count in (1, 3)]}
    expected = [(1, "H"), (1, "H"), (2, "Hé"), (2, "Hé")]
    summary = lambda answer: (answer["meta_info"]["prompt_tokens"], answer["text"])  # noqa: E731
    assert list(map(summary, await front.json("/generate", body))) == expected
    last = {event["index"]: summary(event) for event in await front.events("/generate", body)}
    assert last == dict(enumerate(expected))
    assert {request.sampling_params.n for request in front.worker.requests} == {1}


async def test_logprobs_of_the_prompt_and_the_output(front):
    body = {"input_ids": [ids("abc"), ids("de")], "sampling_params": {"max_new_tokens": 1}, "top_logprobs_num": 2}
    body |= {"return_logprob": [True, False], "logprob_start_len": 1, "return_text_in_logprobs": True}
    streamed = sorted(await front.events("/generate", body), key=lambda event: event["index"])
    for first, second in (await front.json("/generate", body), streamed):
        meta = first["meta_info"]
        assert meta["input_token_logprobs"] == [[None, ord("b"), "b"], *triples("c")]
        assert meta["input_top_logprobs"] == [None, triples("cd")]
        assert (meta["output_token_logprobs"], meta["output_top_logprobs"]) == (triples("H"), [triples("HI")])
        assert "output_token_logprobs" not in second["meta_info"]


async def test_logprobs_of_chosen_tokens(front):
    body = generate(max_new_tokens=2) | {"return_logprob": True, "token_ids_logprob": [64]}
    assert (await front.json("/generate", body))["meta_info"]["output_token_ids_logprobs"] == [[[-1, 64, None]]] * 2


async def test_completions(front):
    body = {"model": "any", "prompt": ["ab", "c"], "n": 2, "max_tokens": 3, "echo": True, "logprobs": 1}
    reply = await front.json(COMPLETIONS, body)
    assert [choice["text"] for choice in reply["choices"]] == ["abHé", "abHé", "cHé", "cHé"]
    assert (reply["model"], reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == ("any", 3, 12)
    logprobs = reply["choices"][1]["logprobs"]
    assert logprobs["tokens"] == list("abHé".encode().decode("latin-1"))
    assert logprobs["token_logprobs"] == [None, *map(logprob, ids("bHé"))]
    assert logprobs["top_logprobs"][:2] == [None, {"b": logprob(ord("b"))}]

    *chunks, closing = await front.events(COMPLETIONS, body | {"stream_options": {"include_usage": True}})
    parts = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == 1]
    assert "".join(part["text"] for part in parts) == "abHé"
    assert [token for part in parts for token in part["logprobs"]["tokens"]] == logprobs["tokens"]
    assert [part["finish_reason"] for part in parts] == [None, None, "length"]
    assert closing["usage"] == reply["usage"]


async def test_chat(front):
    body = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2}
    [choice] = (await front.json(CHAT, body))["choices"]
    assert front.worker.requests[0].tokenized.input_ids == [BOS, *ids("[user]hi[assistant]")]
    assert (choice["message"]["content"], choice["finish_reason"], choice["matched_stop"]) == (ANSWER, "stop", EOS)
    entries = choice["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == f"{ANSWER}</s>".encode()
    assert [each["token"] for each in entries[0]["top_logprobs"]] == ["H", "I"]

    first, *middle, last = (chunk["choices"][0] for chunk in await front.events(CHAT, body))
    assert (first["delta"]["role"], last["finish_reason"]) == ("assistant", "stop")
    assert [each["delta"]["content"] for each in middle] == [*ANSWER, ""]
    assert [entry for each in middle for entry in each["logprobs"]["content"]] == entries


async def test_usage_follows_the_workers_options(start):
    front = await start(enable_cache_report=True, stream_response_default_include_usage=True)
    body = {"prompt": "ab", "max_tokens": 2, "stream_options": {"continuous_usage_stats": True}}
    usages = [chunk["usage"] for chunk in await front.events(COMPLETIONS, body)]
    assert [each["total_tokens"] for each in usages] == [3, 4, 4]
    assert usages[-1]["prompt_tokens_details"] == {"cached_tokens": 1}


async def test_embeddings(start):
    front = await start(model={"is_generation": False})
    reply = await front.json("/v1/embeddings", {"input": ["bd", "f"]})
    assert [(each["index"], each["embedding"]) for each in reply["data"]] == [(0, [49, 50]), (1, [51])]
    assert reply["usage"]["total_tokens"] == 3
    [packed] = (await front.json("/v1/embeddings", {"input": [3, 4], "encoding_format": "base64"}))["data"]
    assert struct.unpack("<2f", base64.b64decode(packed["embedding"])) == (1.5, 2)
    assert "only makes embeddings" in (await front.post("/generate", generate())).text


async def test_tokenize_and_detokenize(plain):
    assert (await plain.json("/tokenize", {"prompt": ["é", "abcdef"]}))["tokens"] == [ids("é"), ids("abcdef")]
    assert (await plain.json("/v1/tokenize", {"messages": MESSAGES}))["count"] == 1 + len("[user]hi[assistant]")
    assert await plain.json("/detokenize", {"tokens": OUTPUT}) == {"text": ANSWER}
    assert await plain.json("/detokenize", {"tokens": [[BOS]], "skip_special_tokens": False}) == {"text": ["<s>"]}
