"""The sizes and speeds of an engine, and the requests that it gets."""

from dataclasses import dataclass
from typing import NamedTuple

BLOCK_TOKENS = 512
# Attention doubles a token's cost at this depth: 2 x 70e9 weights against 4 x 80 layers x 8,192 wide, a 70B model.
ATTENTION_TOKENS = 53_000


class Request(NamedTuple):
    at: float  # The request arrives this many seconds after the start of the trace.
    tokens: int
    blocks: tuple[int, ...]  # Equal ids stand for equal text, and the last block may be short.
    output_tokens: int = 1
    session: int | str | None = None  # A session's turn is not sent before the turn before it has its first token.
    media_seconds: float = 0  # The engine loads a video for this long before its scheduler sees the request.
    pause: float | None = None  # If set, it is sent this long after the whole answer to its session's last turn.


@dataclass(frozen=True)
class Spec:
    """Sizes and speeds are those of one data-parallel rank."""

    tokens_per_second: float = 20_000  # This is the speed of prefill at the start of a prompt.
    chunk_tokens: int = 8192
    cache_tokens: int = 1_000_000  # A prefill or plain engine has memory for this many tokens.
    decode_tokens: int = 10_000_000  # A decode engine has memory for this many.
    slots: int = 4096  # This many requests may hold memory at once.
    ranks: int = 1
    dp_attention: bool = False  # All ranks take each step together.
    stages: int = 1  # A pipeline is full only with this many steps in flight.
    step_seconds: float = 0.015  # Each step of prefill costs this much, whatever is in it.
    handshake_seconds: float = 0.03
    output_token_seconds: float = 0.02
    context_seconds: float = 0  # A step of decoding takes this much longer for each token in use.
    longest_prefix_first: bool = False  # This is --schedule-policy lpm.
    event_seconds: float | None = None  # A stream gets an event this often, besides its first and its last.

    def compute_seconds(self, start: int, stop: int) -> float:
        """Return the time that prefill needs for the tokens from `start` to `stop` of one prompt."""
        return (stop - start) * (1 + (start + stop) / 2 / ATTENTION_TOKENS) / self.tokens_per_second

    def transfer_seconds(self, tokens: int) -> float:
        return 0.02 + 0.48 * min(tokens / 128_000, 1)
