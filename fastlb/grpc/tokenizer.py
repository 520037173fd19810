"""Text to token ids and back, as SGLang's own tokenizer would."""

import asyncio
import json
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import orjson
import tokenizers

from ..http.errors import HttpError
from .template import ChatTemplate

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
)
# For these tokenizer classes the config's add_bos_token counts, whatever tokenizer.json adds.
_BOS_BY_CONFIG = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")
# Byte-level BPE spells a printable Latin-1 byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}

_SHORT = 2048  # A prompt of fewer characters is encoded at once, which takes less than a turn to a thread.

Prompts = list[list[int]]


class Tokenizer:
    """A model's tokenizer and chat template, read from its files.

    It never truncates or pads: a prompt that is too long is refused. Encoding runs in threads, so that a long prompt
    holds up no stream.
    """

    def __init__(self, folder: Path, template: ChatTemplate | None) -> None:
        description = orjson.loads((folder / "tokenizer.json").read_bytes())
        config = _json_in(folder / "special_tokens_map.json") | _json_in(folder / "tokenizer_config.json")
        self.template = template or _own_template(folder, config)
        self.named_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.special_ids = {token["id"] for token in description.get("added_tokens", ()) if token["special"]}
        whole = description | {"truncation": None, "padding": None}  # Some files would cut prompts silently.
        loaded: Any = tokenizers.Tokenizer.from_str(orjson.dumps(whole).decode())
        # Since version 1.0, the library's tokenizers have a compile step.
        self._inner = inner = loaded.compile() if hasattr(loaded, "compile") else loaded
        self._byte_level = b'"ByteLevel"' in orjson.dumps(description.get("decoder"))
        # Then a token that is whole characters has the same text wherever it stands.
        self.needs_no_context = (description.get("decoder") or {}).get("type") == "ByteLevel"
        vocabulary, model = inner.get_vocab(), _json_in(folder / "config.json")
        model |= model.get("text_config") or {}
        self._longest_token = max(map(len, vocabulary))
        # The model's vocabulary may be padded beyond the tokenizer's.
        self.vocab_size: int = model.get("vocab_size") or max(vocabulary.values()) + 1
        self.ending_ids = self.special_ids | _eos_ids(model) | _eos_ids(_json_in(folder / "generation_config.json"))
        bos = inner.token_to_id(self.named_tokens.get("bos_token", ""))
        self._prefix: list[int] | None = None  # If this is set, it replaces the special tokens of tokenizer.json.
        if str(config.get("tokenizer_class")).startswith(_BOS_BY_CONFIG):
            self._prefix = [] if bos is None or config.get("add_bos_token") is False else [bos]
        self._running: dict[Hashable, asyncio.Future[Prompts]] = {}
        self.token_text: Callable[[int], str] = cache(lambda token: self.decode([token], skip_special=False))

    def encode(self, text: str, limit: int, add_special: bool = True) -> list[int]:
        """This blocks, but lets other threads run. `limit` is the most tokens that the caller can use."""
        if len(text) > limit * self._longest_token:
            raise too_long(f"{len(text)} characters", limit)
        prefix = self._prefix if add_special else []
        # Unlike encode, encode_batch releases the GIL in every version.
        [encoding] = self._inner.encode_batch([text], add_special_tokens=prefix is None)
        if len(encoding) > limit:  # The check comes first, because building the list holds the GIL.
            raise too_long(f"{len(encoding)} tokens", limit)
        return [*(prefix or ()), *encoding.ids]

    async def encode_all(self, texts: Sequence[str], limit: int, add_special: bool = True) -> Prompts:
        key = (*texts, limit, add_special)
        return await self.in_thread(
            key, sum(map(len, texts)), lambda: [self.encode(text, limit, add_special) for text in texts]
        )

    async def in_thread(self, key: Hashable, size: int, work: Callable[[], Prompts]) -> Prompts:
        """The legs and samples of a request arrive together, and share the work that has one `key`."""
        if size < _SHORT:
            return work()
        running = self._running.get(key)
        if running is None:
            running = self._running[key] = asyncio.get_running_loop().run_in_executor(None, work)
            # The exception is fetched here, because every waiter may have left.
            running.add_done_callback(lambda _: self._running.pop(key).exception())
        await asyncio.wait([running])
        return running.result()

    def decode(self, ids: Sequence[int], skip_special: bool) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=skip_special))

    def token_bytes(self, token: int) -> bytes:
        """With a byte-level vocabulary, the result is exact even for a part of a character."""
        piece = self._inner.id_to_token(token) if self._byte_level else None
        if piece and all(letter in _BYTE_OF for letter in piece):
            return bytes(_BYTE_OF[letter] for letter in piece)
        return self.token_text(token).encode()


def too_long(size: str, limit: int) -> HttpError:
    return HttpError(400, f"The input ({size}) is longer than the model's context length ({limit} tokens).")


def _json_in(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}  # Unlike orjson, json reads Infinity.


def _eos_ids(config: dict[str, Any]) -> set[int]:
    ids = config.get("eos_token_id")
    return {ids} if isinstance(ids, int) else set(ids or ())


def _own_template(folder: Path, config: dict[str, Any]) -> ChatTemplate | None:
    if (file := folder / "chat_template.jinja").exists():
        return ChatTemplate.in_file(file)
    return ChatTemplate.in_config(config) or ChatTemplate.in_config(_json_in(folder / "chat_template.json"))
