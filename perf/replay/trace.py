"""Request traces: Mooncake's format, generated agent sessions, and the text that stands for their prompts."""

import lzma
from hashlib import blake2b
from itertools import count
from pathlib import Path
from random import Random
from typing import Annotated, NamedTuple

import msgspec

BLOCK_TOKENS = 512
TOKEN_BYTES = 4


class Request(NamedTuple):
    at: float  # The request arrives this many seconds after the start of the trace.
    tokens: int
    blocks: tuple[int, ...]  # Equal ids stand for equal text, and the last block may be short.


class TraceError(ValueError):
    """The file is not a usable trace."""


class _Line(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # The unit is milliseconds.
    input_length: Annotated[int, msgspec.Meta(gt=0)]
    hash_ids: tuple[int, ...]


def read_trace(path: Path) -> list[Request]:
    """Read a Mooncake trace, plain or .xz, and sort it by time."""
    try:
        with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = [_parse(text, f"{path}, line {number}") for number, text in enumerate(file, 1) if text.strip()]
    except (OSError, EOFError, UnicodeError, lzma.LZMAError) as error:
        raise TraceError(f"cannot read {path} as UTF-8 JSON lines: {error}") from error
    if len({line.timestamp for line in lines}) < 2:
        raise TraceError(f"{path} needs requests at two or more different times")
    lines.sort(key=lambda line: line.timestamp)
    return [Request((line.timestamp - lines[0].timestamp) / 1000, line.input_length, line.hash_ids) for line in lines]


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


def agent_sessions(seconds: float = 1200, system_tokens: int = 12_000, seed: int = 0) -> list[Request]:
    """Generate sessions that share one system prompt and grow by a tool result each turn.

    On average a session starts every 2 s, has 12 turns that are 15 s apart, and grows by 1,400 tokens a turn.
    """
    rng = Random(seed)
    ids = count()
    system = [next(ids) for _ in range(system_tokens // BLOCK_TOKENS)]
    requests = []
    start = 0.0
    while start < seconds:
        at, tokens, blocks = start, system_tokens, list(system)
        for _ in range(rng.randint(2, 22)):
            tokens += 1 + min(int(rng.lognormvariate(6.75, 1)), 20_000)
            blocks += (next(ids) for _ in range(tokens // BLOCK_TOKENS - len(blocks)))
            short_block = [next(ids)] if tokens % BLOCK_TOKENS else []
            requests.append(Request(at, tokens, (*blocks, *short_block)))
            at += 5 + rng.expovariate(1 / 10)
        start += rng.expovariate(1 / 2)
    return sorted(request for request in requests if request.at < seconds)


def overlay(requests: list[Request], copies: int) -> list[Request]:
    """Make traffic for a fleet `copies` times as large, from copies of the trace that are shifted round in time.

    The copies share only the prefix that every request has.
    """
    span = requests[-1].at
    common = set(requests[0].blocks).intersection(*(request.blocks for request in requests))
    return sorted(
        (
            Request(
                (request.at + span * copy / copies) % span if copy else request.at,
                request.tokens,
                tuple(block * copies + (0 if block in common else copy) for block in request.blocks),
            )
            for copy in range(copies)
            for request in requests
        ),
        key=lambda request: request.at,
    )


def prompt_text(request: Request) -> bytes:
    """Return a prompt's text. Two texts agree exactly as far as their requests share blocks."""
    repeats = BLOCK_TOKENS * TOKEN_BYTES // 16
    words = (blake2b(b"%d" % block, digest_size=8).hexdigest().encode()[:15] + b" " for block in request.blocks)
    return b"".join(word * repeats for word in words)[: request.tokens * TOKEN_BYTES]
