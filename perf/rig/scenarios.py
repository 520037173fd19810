"""The requests that are measured, and what a whole answer to each holds."""

import json
import random
from dataclasses import dataclass, replace
from typing import Any, Literal

CHAT = "/v1/chat/completions"
WORDS = ["the", "of", "router", "cache", "token", '"quoted"', "line\n", "naïve", "stream", "worker"]
PROMPT_LOGPROBS = 2048  # The stand-in prefill worker always returns this many.
# The openai package sends these from a traced service. The client numbers the trace and the id anew for each request.
SDK_HEADERS = (
    "Accept-Encoding: gzip, deflate",
    "Connection: keep-alive",
    "Authorization: Bearer sk-0123456789abcdef",
    *(f"X-Stainless-{each}" for each in ("Lang: python", "Package-Version: 2.8.1", "OS: Linux", "Arch: x64")),
    *(f"X-Stainless-{each}" for each in ("Runtime: CPython", "Runtime-Version: 3.12.3", "Async: async:asyncio")),
    "x-stainless-retry-count: 0",
    "x-stainless-read-timeout: 600",
    "x-request-id: req-@@@@@@@@",
    "traceparent: 00-4bf92f3577b34da6a3ce929d@@@@@@@@-00f067aa0ba902b7-01",
)

Fleet = Literal["pairs", "plain", "tls_clients", "tls_workers", "tenants"]  # The last three are pairs too.


@dataclass(frozen=True)
class Scenario:
    """One request that the client repeats on several connections, and the shape of a whole answer to it."""

    about: str
    path: str
    body: bytes
    connections: int
    tokens: int = 1
    streamed: bool = False
    samples: int = 1
    output_logprobs: bool = False
    prompt_logprobs: bool = False
    reconnect: bool = False
    step_us: int = 10_000  # A stream's tokens are this many microseconds apart.
    headers: tuple[str, ...] = ()
    chunk: int = 0  # If this is set, the body is sent in chunks of this size.
    fleet: Fleet = "pairs"
    answer: bytes = b""  # If this is set, the workers give it.
    joins: bool = False  # Prefill gives that answer too, and the client's holds both.

    @property
    def request(self) -> bytes:
        body, framing = self.body, f"Content-Length: {len(self.body)}"
        if self.chunk:
            pieces = [body[at : at + self.chunk] for at in range(0, len(body), self.chunk)]
            body = b"".join([b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""]])
            framing = "Transfer-Encoding: chunked"
        lines = [f"POST {self.path} HTTP/1.1", "Host: 127.0.0.1", "User-Agent: rig", "Accept: */*", *self.headers]
        return "\r\n".join([*lines, "Content-Type: application/json", framing, "", ""]).encode() + body

    @property
    def key(self) -> str:
        """The one that a tenant needs."""
        return "key-###" if self.fleet == "tenants" else ""

    @property
    def events(self) -> int:
        return self.tokens * self.samples + 1 if self.streamed else 0

    @property
    def unit(self) -> str:
        return "token" if self.streamed else "request"

    def is_whole(self, answer: bytes) -> bool:
        """Whether `answer` holds all that one plain server would have sent."""
        try:
            if self.answer and not self.joins:
                return bool(json.loads(answer) == json.loads(self.answer))
            if self.answer:
                return bool(json.loads(answer)) and round(len(answer) / len(self.answer)) == 2
            if not self.streamed:
                reply = json.loads(answer)
                items = reply if self.samples > 1 else [reply]
                return len(items) == self.samples and all(self._holds(item, self.tokens) for item in items)
            *events, done = filter(None, answer.split(b"\n"))
            items = [json.loads(event.removeprefix(b"data: ")) for event in events]
            complete = len(items) == self.events - 1 and done == b"data: [DONE]"
            return complete and all(self._holds(item, tokens) for tokens, item in enumerate(items, 1))
        except (ValueError, LookupError, TypeError):
            return False

    def _holds(self, item: Any, tokens: int) -> bool:
        if self.path == CHAT:
            return bool(item["choices"][0]["delta" if self.streamed else "message"]["content"] == " word")
        meta = item["meta_info"]
        return (
            len(item["output_ids"]) == tokens
            and (not self.output_logprobs or len(meta["output_token_logprobs"]) == tokens)
            and (not self.prompt_logprobs or len(meta["input_token_logprobs"]) == PROMPT_LOGPROBS)
        )


def chat(about: str, connections: int, size: int = 1000, turns: int = 1, **shape: Any) -> Scenario:
    """Make a conversation of about `size` bytes. The client numbers its last message."""
    rng = random.Random(1)
    texts = [" ".join(rng.choices(WORDS, k=size // turns // 7)) for _ in range(turns)]
    texts[-1] = "@@@@@@@@ " + texts[-1]
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    fields = {"max_tokens": shape.get("tokens", 1), "stream": shape.get("streamed", False), "messages": messages}
    if "samples" in shape:
        fields["n"] = shape["samples"]
    return Scenario(about, CHAT, encode(fields), connections, **shape)


def ids(about: str, connections: int, count: int, **shape: Any) -> Scenario:
    """Make a prompt of `count` token ids on /generate."""
    sampling = {"max_new_tokens": shape.get("tokens", 1)}
    fields: dict[str, Any] = {"sampling_params": sampling, "stream": shape.get("streamed", False)}
    if "samples" in shape:
        sampling["n"] = shape["samples"]
    if shape.get("output_logprobs"):
        fields["return_logprob"] = True
    if shape.get("prompt_logprobs"):
        fields["logprob_start_len"] = 0
    fields["input_ids"] = random.Random(1).choices(range(150_000), k=count)
    return Scenario(about, "/generate", encode(fields), connections, **shape)


def of_size(shape: str, size: int) -> Scenario:
    """Make a "chat" or "ids" request of `size` bytes, whose prompt is a short one repeated."""
    short = chat("", 1, 2000, 2) if shape == "chat" else ids("", 1, 256)
    start = short.body.index(b"[") + 1
    head, items, tail = short.body[:start], short.body[start:-2], short.body[-2:]
    repeats, padding = divmod(max(size - len(short.body), 0), len(items) + 1)
    return replace(short, body=b"".join([head, (items + b",") * repeats, items, b" " * padding, tail]))


def encode(fields: dict[str, Any]) -> bytes:
    return json.dumps({"model": "rig", **fields}, ensure_ascii=False).encode()


_MERGED = {"output_logprobs": True, "prompt_logprobs": True}

SCENARIOS = {
    "latency": chat("1 KB chat, one connection", 1),
    "chat_small": chat("1 KB chat, 64 connections", 64),
    "chat_sdk": chat("1 KB chat with an SDK's varying headers", 64, headers=SDK_HEADERS),
    "new_connection": chat("1 KB chat, a new connection for each", 64, reconnect=True),
    "chat_256k": chat("256 KB chat of 41 turns, 8 connections", 8, 256_000, 41),
    "ids_32k": ids("32,768 input_ids, 8 connections", 8, 32_768),
    "logprob": ids("2,048 prompt logprobs merged into 256 tokens, 8 connections", 8, 2048, tokens=256, **_MERGED),
    "logprob_stream": ids(
        "2,048 prompt logprobs merged into each of 50 events, 8 streams", 8, 2048, tokens=50, streamed=True, **_MERGED
    ),
    "rl": ids(
        "1,024 input_ids, n = 8, 256 tokens with logprobs, 8 connections",
        8,
        1024,
        tokens=256,
        samples=8,
        output_logprobs=True,
    ),
    "tokens": chat("256 streams at 100 tokens/s each", 256, tokens=100, streamed=True),
    "token_latency": chat("one stream at 1,000 tokens/s", 1, tokens=100, streamed=True, step_us=1000),
    "token_flood": chat("256 streams as fast as the workers can write", 256, tokens=100, streamed=True, step_us=100),
}
