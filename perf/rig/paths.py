"""The scenarios beyond the usual ones: other routes, other fleets, and large or unusual requests and answers."""

import argparse
import base64
import inspect
import json
import random
from dataclasses import replace
from typing import Any

from perf.rig.scenarios import CHAT, SCENARIOS, SDK_HEADERS, WORDS, Scenario, chat, encode, ids

_RANDOM = random.Random(2)


def _text(size: int) -> str:
    return " ".join(_RANDOM.choices(WORDS, k=size // 7))


def _base64(size: int) -> str:
    return base64.b64encode(_RANDOM.randbytes(size * 3 // 4)).decode()


def _user(content: object) -> list[dict[str, object]]:
    return [{"role": "user", "content": content}]


def _plain(about: str, path: str, fields: dict[str, Any], answer: dict[str, Any]) -> Scenario:
    """The peers serve these routes only on plain workers."""
    return Scenario(f"{about}, plain workers", path, encode(fields), 64, fleet="plain", answer=encode(answer))


def _generated(**meta: object) -> dict[str, object]:
    """The fields are in SGLang's order."""
    first = {"id": "0", "finish_reason": {"type": "length", "length": 1}, "prompt_tokens": 250}
    last = {"completion_tokens": 1, "cached_tokens": 0}
    return {"text": " word", "output_ids": [7], "meta_info": first | {"weight_version": "default"} | meta | last}


def _large_answer(megabytes: int) -> Scenario:
    rows = [[-0.4375123977661133, 7, None]] * 35_000
    answer = json.dumps(_generated(output_token_logprobs=rows * megabytes), separators=(",", ":")).encode()
    return replace(ids(f"an unstreamed answer of {megabytes} MB", 2, 256), answer=answer)


def _tools_and_image() -> Scenario:
    fields = {name: {"type": "string", "description": _text(60)} for name in ("path", "query", "mode")}
    function = {"description": _text(300), "parameters": {"type": "object", "properties": fields}}
    tools = [{"type": "function", "function": {"name": f"tool_{number}", **function}} for number in range(20)]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + _base64(500_000)}}
    messages = _user([{"type": "text", "text": "@@@@@@@@ " + _text(200)}, image])
    body = encode({"max_tokens": 1, "tools": tools, "messages": messages})
    return Scenario("a chat with 20 tools and an image of 500 KB", CHAT, body, 8)


def _code() -> Scenario:
    """Brackets and quotes slow the search for the end of `messages`, so this has real code: Python's own."""
    source = "".join(inspect.getsource(module) for module in (argparse, inspect, random))[:240_000]
    turns = [source[at : at + 6000] for at in range(0, len(source), 6000)] + ["@@@@@@@@"]
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(turns)]
    return Scenario("256 KB chat of Python source", CHAT, encode({"max_tokens": 1, "messages": messages}), 8)


def _not_ascii() -> Scenario:
    """Python's json module, and so most clients, spell each of these characters as an escape."""
    text = "@@@@@@@@ " + "".join(_RANDOM.choices("路由器缓存令牌流工作节点 🙂", k=10_000))
    body = json.dumps({"model": "rig", "max_tokens": 1, "messages": _user(text)}).encode()
    return Scenario("a chat of 10,000 Chinese characters, escaped", CHAT, body, 8)


def _batch() -> Scenario:
    prompts = [_RANDOM.choices(range(150_000), k=256) for _ in range(256)]
    body = encode({"sampling_params": {"max_new_tokens": 1}, "input_ids": prompts})
    answer = json.dumps([_generated()] * len(prompts)).encode()
    return Scenario("a batch of 256 prompts of 256 token ids", "/generate", body, 8, answer=answer)


def _experts() -> Scenario:
    body = encode({"return_routed_experts": True, "sampling_params": {"max_new_tokens": 1}, "input_ids": [7] * 1024})
    answer = json.dumps(_generated(routed_experts=_base64(1_000_000))).encode()
    return Scenario("joining 1 MB of routed experts from each leg", "/generate", body, 8, answer=answer, joins=True)


_PROMPT = "@@@@@@@@ " + _text(1000)
_SAID = [{"type": "text", "text": " word"}]

PATHS = {
    "plain": replace(SCENARIOS["chat_small"], about="1 KB chat, plain workers", fleet="plain"),
    "messages": _plain(
        "1 KB on /v1/messages",
        "/v1/messages",
        {"max_tokens": 1, "messages": _user(_PROMPT)},
        {"id": "msg_0", "type": "message", "role": "assistant", "content": _SAID, "stop_reason": "max_tokens"},
    ),
    "responses": _plain(
        "1 KB on /v1/responses",
        "/v1/responses",
        {"max_output_tokens": 1, "input": _PROMPT},
        {"id": "resp_0", "object": "response", "status": "completed", "output": [{"content": _SAID}]},
    ),
    "embeddings": _plain(
        "an embedding of 1,024 numbers",
        "/v1/embeddings",
        {"input": _PROMPT},
        {"object": "list", "data": [{"index": 0, "embedding": [_RANDOM.gauss(0, 0.03) for _ in range(1024)]}]},
    ),
    "tenants": replace(
        SCENARIOS["chat_sdk"],
        about="1 KB chat with an SDK's headers, from 1,000 tenants in turn",
        headers=tuple(each.replace("sk-0123456789abcdef", "key-###") for each in SDK_HEADERS),
        fleet="tenants",
    ),
    "tls_clients": replace(SCENARIOS["chat_small"], about="1 KB chat, TLS to clients", fleet="tls_clients"),
    "tls_workers": replace(SCENARIOS["chat_small"], about="1 KB chat, TLS to workers", fleet="tls_workers"),
    "tls_tokens": chat("64 streams of 300 tokens, TLS to clients", 64, tokens=300, streamed=True, fleet="tls_clients"),
    "tls_connection": chat("1 KB chat, a new TLS connection for each", 8, reconnect=True, fleet="tls_clients"),
    "chat_code": _code(),
    "tools_image": _tools_and_image(),
    "not_ascii": _not_ascii(),
    "chunked": chat("256 KB chat, uploaded in chunks of 4 KB", 8, 256_000, 41, chunk=4096),
    "batch": _batch(),
    "samples_stream": chat("32 streamed chats with n = 8", 32, tokens=100, streamed=True, samples=8),
    "experts": _experts(),
    "answer_1mb": _large_answer(1),
    "answer_50mb": _large_answer(50),
}
EVERY_SCENARIO = SCENARIOS | PATHS
