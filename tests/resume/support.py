"""Streams that break, and what a client makes of them."""

import asyncio

from tests.standin import Hold
from tests.support import CHAT, GENERATE, until

TOKENS = 36
USAGE = {"stream": True, "max_tokens": TOKENS, "stream_options": {"include_usage": True}}
LIMIT = {"stream": True, "sampling_params": {"max_new_tokens": TOKENS}}
LOGPROBS = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "token_ids_logprob": [65]}
COMPLETION = {"model": "m", "prompt": "Once upon"} | USAGE
ASKS = {
    "text": ("/generate", GENERATE | LIMIT),
    "ids": ("/generate", {"input_ids": [72, 105], "rid": "mine"} | LIMIT),
    "logprobs": ("/generate", GENERATE | LIMIT | LOGPROBS),
    "completion": ("/v1/completions", COMPLETION),
    "echo": ("/v1/completions", COMPLETION | {"echo": True, "logprobs": 1, "return_token_ids": True}),
    "token ids": ("/v1/completions", COMPLETION | {"return_token_ids": True, "prompt": [72, 105]}),
    "chat": ("/v1/chat/completions", CHAT | USAGE),
    "bare chat": ("/v1/chat/completions", CHAT | {"stream": True, "max_completion_tokens": TOKENS, "seed": 5}),
    "begun chat": (
        "/v1/chat/completions",
        USAGE
        | {"messages": [*CHAT["messages"], {"role": "assistant", "content": "Hi"}], "continue_final_message": True},
    ),
}


def answer_in(reply, is_incremental=False):
    """All that a client learns from a whole stream, however that was cut into events."""
    assert reply.complete and reply.events.index("[DONE]") == len(reply.events) - 1, reply.body[-400:]
    answers, names = {}, {}
    for event in reply.events[:-1]:
        parts = [event] if "meta_info" in event else event["choices"] or [{"index": "usage", **event["usage"]}]
        for part in parts:
            index = part.pop("index", 0)
            names.setdefault(index, set()).add(part["meta_info"].pop("id") if "meta_info" in part else event["id"])
            part.get("meta_info", {}).pop("cached_tokens", None)
            if "delta" in part:
                part["delta"] = {name: text for name, text in part["delta"].items() if text is not None}
            is_delta = is_incremental or "meta_info" not in part
            answers[index] = _added(answers.get(index), part) if is_delta else part
    assert all(len(ids) == 1 for ids in names.values()), names
    return answers


def _added(old, new):
    if old is None or new is None:
        return new if old is None else old
    if isinstance(old, dict):
        is_repeated = ("input_", "weight_version")
        return {
            key: new[key] if key.startswith(is_repeated) else _added(old.get(key), new.get(key)) for key in old | new
        }
    return old + new if isinstance(old, str | list) else new


async def inject_next(engines, fault, start):
    """Give the fault to whichever engine gets the request that `start` sends. Returns that engine and the request."""
    before = [len(each.generations) for each in engines]
    gate = Hold()
    for each in engines:
        each.inject(gate)
    running = asyncio.ensure_future(start())
    await gate.hit.wait()
    [engine] = [each for each, count in zip(engines, before, strict=True) if len(each.generations) > count]
    for each in engines:
        each.heal()
    engine.generations[-1].fault = fault
    gate.release()
    return engine, running


async def held_stream(deployment, path, body, after=9, headers=None):
    """A stream that stops after some tokens. Returns its reply, its engine and what holds it."""
    hold, engines = Hold(after), deployment.decodes or deployment.plains
    engine, starting = await inject_next(engines, hold, lambda: deployment.stream(path, body, headers))
    await hold.hit.wait()
    reply = await starting
    await until(lambda: not any(each.jobs for each in deployment.prefills))
    return reply, engine, hold
