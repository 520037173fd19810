"""The JSON of a load test's requests."""

import math
from dataclasses import dataclass
from hashlib import shake_128
from itertools import cycle
from typing import Any

import orjson

from perf.engine.spec import BLOCK_TOKENS, Request
from perf.replay.trace import TOKEN_BYTES, prompt_text

from .traffic import Turn

PATHS = {"chat": "/v1/chat/completions", "completions": "/v1/completions", "generate": "/generate"}
# With its space, each word has TOKEN_BYTES bytes, and is one token to the usual tokenizers.
_WORDS = (
    b"the and for are but not you all any can had her was one our out "
    b"day get has him his how man new now old see two way who did its "
)
# Table i turns a random byte into letter i of a word.
_LETTERS = [_WORDS[place::TOKEN_BYTES] * (256 * TOKEN_BYTES // len(_WORDS)) for place in range(TOKEN_BYTES)]


@dataclass(frozen=True)
class Bodies:
    api: str
    model: str | None
    shared_words: int
    scale: float  # All lengths but `shared_words` are multiplied by this.
    salt: int  # Bodies with another salt have other text, which no worker has cached.

    def output_tokens(self, turn: Turn) -> int:
        return self._scaled(turn.request.output_tokens)

    def of(self, turn: Turn) -> bytes:
        messages = [self._text(message) for message in (*turn.history, turn.request)]
        messages[0] = self._words("shared", self.shared_words).decode() + messages[0]
        body: dict[str, Any] = {"model": self.model} if self.model else {}
        if self.api == "generate":
            body["text"] = "".join(messages).rstrip()
            body["sampling_params"] = {"max_new_tokens": self.output_tokens(turn), "ignore_eos": True}
        else:
            if self.api == "chat":
                roles = zip(cycle(("user", "assistant")), messages)
                body["messages"] = [{"role": role, "content": text.rstrip()} for role, text in roles]
            else:
                body["prompt"] = "".join(messages).rstrip()
            body |= {"max_tokens": self.output_tokens(turn), "ignore_eos": True}
            body["stream_options"] = {"include_usage": True}
        return orjson.dumps({**body, "stream": True})

    def _scaled(self, length: int) -> int:
        return max(1, round(length * self.scale))

    def _text(self, message: Request) -> str:
        block_words = math.ceil(BLOCK_TOKENS * self.scale)
        scaled = message._replace(tokens=self._scaled(message.tokens))
        return prompt_text(scaled, lambda block: self._words(block, block_words)).decode()

    def _words(self, name: int | str, number: int) -> bytes:
        """No step is taken for each word, since a long prompt would then hold up the timing of other answers."""
        picks = shake_128(f"{self.salt} {name}".encode()).digest(number)
        text = bytearray(number * TOKEN_BYTES)
        for place, letters in enumerate(_LETTERS):
            text[place::TOKEN_BYTES] = picks.translate(letters)
        return bytes(text)
