import json
import random

import pytest

from fastlb.http.chunks import chunk
from fastlb.http.transcript import Transcript

TEXTS = ["a", " the", '"', '":', "\\", '\\"', "\n\ndata: {", "é", "[", '"finish_reason":"stop"', '"tool_calls":[', ""]


def chat_event(finish=None, **delta):
    choice = {"index": 0, "delta": {"reasoning_content": None} | delta, "logprobs": None, "finish_reason": finish}
    return b"data: %b\n\n" % json.dumps({"id": "x", "choices": [choice]}, separators=",:").encode()


def said(stream):
    deltas = [json.loads(event[6:])["choices"][0]["delta"] for event in stream.split(b"\n\n")[:-1]]
    return [(name, letter) for delta in deltas for name, text in delta.items() for letter in text or ""]


@pytest.mark.parametrize("seed", range(20))
def test_it_says_what_the_stream_said(seed):
    rng, transcript, stream = random.Random(seed), Transcript(False), b""
    for _ in range(200):
        names = rng.choices([["content"], ["reasoning_content"], ["content", "reasoning_content"]], [9, 3, 1], k=3)
        events = [chat_event(**{name: rng.choice(TEXTS) for name in each}) for each in names[: rng.choice([1, 1, 3])]]
        if rng.random() < 0.8:
            assert transcript.takes(b"".join(map(chunk, events)))
        else:
            transcript.add(b"".join(events))
        stream += b"".join(events)
    assert said(transcript.events()) == said(stream)


def test_a_chat_takes_little_more_than_its_text():
    transcript = Transcript(False)
    for _ in range(2000):
        assert transcript.takes(chunk(chat_event(content=" the")))
        assert transcript.takes(chunk(chat_event(content='":')))
    assert transcript.size < 2000 * 7 + 200


def test_a_repeated_token_keeps_each_of_its_ids():
    transcript, event = Transcript(False), b'data: {"choices":[{"text":"a","finish_reason":null,"token_ids":[5]}]}\n\n'
    assert transcript.takes(chunk(event)) and transcript.takes(chunk(event))
    assert transcript.events() == 2 * event


@pytest.mark.parametrize("is_cumulative", [False, True])
@pytest.mark.parametrize("other", [chat_event("stop"), b'data: {"error":{"code":500}}\n\n', b"data: [DONE]\n\n"])
def test_only_tokens_pass_unseen(is_cumulative, other):
    transcript, token = Transcript(is_cumulative), chat_event(content="a")
    assert transcript.takes(chunk(token))
    assert not transcript.takes(chunk(other)) and not transcript.takes(chunk(token) + chunk(other))
    assert transcript.events() == token
