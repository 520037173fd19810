"""Request traces: Mooncake's format, and the text that stands for their prompts."""

import lzma
from collections.abc import Callable
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Annotated

import msgspec

from perf.engine.spec import BLOCK_TOKENS, Request

TOKEN_BYTES = 4


class TraceError(ValueError):
    """The file is not a usable trace."""


class _Line(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # The unit is milliseconds.
    input_length: Annotated[int, msgspec.Meta(gt=0)]
    hash_ids: tuple[int, ...]
    output_length: Annotated[int, msgspec.Meta(ge=0)] = 1
    session_id: int | str | None = None


def read_trace(path: Path) -> list[Request]:
    """Read a Mooncake trace, plain or .xz, and sort it by time. A line may also name its `session_id`."""
    try:
        with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = [_parse(text, f"{path}, line {number}") for number, text in enumerate(file, 1) if text.strip()]
    except (OSError, EOFError, UnicodeError, lzma.LZMAError) as error:
        raise TraceError(f"cannot read {path} as UTF-8 JSON lines: {error}") from error
    if len({line.timestamp for line in lines}) < 2:
        raise TraceError(f"{path} needs requests at two or more different times")
    lines.sort(key=lambda line: line.timestamp)
    start = lines[0].timestamp
    return [
        Request((line.timestamp - start) / 1000, line.input_length, line.hash_ids, line.output_length, line.session_id)
        for line in lines
    ]


def _parse(text: str, place: str) -> _Line:
    try:
        line = msgspec.json.decode(text, type=_Line, strict=False)
    except msgspec.DecodeError as error:
        raise TraceError(f"{place}: {error} (a trace has one JSON object per line)") from error
    needed = -(-line.input_length // BLOCK_TOKENS)
    if len(line.hash_ids) != needed:
        raise TraceError(
            f"{place}: {line.input_length} tokens need {needed} hash_ids (one per {BLOCK_TOKENS}), "
            f"not {len(line.hash_ids)}"
        )
    return line


@lru_cache(maxsize=2**16)
def _block_text(block: int) -> bytes:
    word = blake2b(b"%d" % block, digest_size=8).hexdigest().encode()[:15] + b" "
    return word * (BLOCK_TOKENS * TOKEN_BYTES // len(word))


def prompt_text(request: Request, block_text: Callable[[int], bytes] = _block_text) -> bytes:
    """Return a prompt's text. Two texts agree exactly as far as their requests share blocks."""
    return b"".join(map(block_text, request.blocks))[: request.tokens * TOKEN_BYTES]
