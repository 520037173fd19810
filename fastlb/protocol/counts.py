"""Asking prefill how many tokens a prompt had, and how many it found in its cache. /generate always says."""

from typing import Final

from msgspec import Raw

from . import events

_ASK_CACHED: Final = b',"return_cached_tokens_details":true'
_ASK_USAGE: Final = b',"stream_options":{"include_usage":true}'
_ASK_BOTH: Final = _ASK_CACHED + _ASK_USAGE
_PROMPT_KEY: Final = b'"prompt_tokens":'
_CACHED_KEY: Final = b'"cached_tokens":'
_DETAILS_KEY: Final = b'"cached_tokens_details":{'
_TIER_KEYS: Final = (b'"device":', b'"host":', b'"storage":')
_ENDS: Final = 2048  # In a large answer, the counts stand within this many bytes of its start or its end.


def edits_for(stream: bool, has_cached: bool, stream_options: Raw) -> bytes:
    """What prefill's copy of a chat or a completion needs, beyond what the client asks for itself."""
    if stream and not (stream_options and b'"include_usage":true' in b"".join(bytes(stream_options).split())):
        return _ASK_USAGE if has_cached else _ASK_BOTH
    return b"" if has_cached else _ASK_CACHED


def counts_in(answer: bytes) -> tuple[int, int]:
    """The prompt's tokens and its cached tokens, or (0, 0) if the answer does not say. Text has its quotes escaped."""
    if len(answer) > 2 * _ENDS:
        answer = answer[:_ENDS] + answer[-_ENDS:]
    tokens = _number_after(answer, _PROMPT_KEY)
    if tokens <= 0:
        return 0, 0
    if b"cached_tokens" not in answer:
        # OpenAI's routes leave out a count of zero. In /generate it is hidden between two long arrays.
        return (tokens, 0) if b'usage"' in answer or b'"output_ids"' not in answer else (0, 0)
    cached = _number_after(answer, _CACHED_KEY)
    if cached < 0:
        details = answer.partition(_DETAILS_KEY)[2].partition(b"}")[0]
        cached = sum(max(_number_after(details, key), 0) for key in _TIER_KEYS)
    return tokens, cached


def _number_after(text: bytes, key: bytes) -> int:
    """The number after the last such key, or -1 if there is none."""
    _, found, rest = text.rpartition(key)
    number, at, end = 0, 0, min(len(rest), 12)
    while at < end and (48 <= (byte := rest[at]) <= 57 or byte == 32):
        if byte != 32:
            number = 10 * number + byte - 48
        at += 1
    return number if found else -1


def as_client_asked(stream: bytes, edits: bytes) -> bytes:
    """Prefill's failed stream, which the client gets, without the events that only `edits` asked for."""
    unasked = [key for ask, key in ((_ASK_USAGE, _PROMPT_KEY), (_ASK_CACHED, _DETAILS_KEY)) if ask in edits]
    if not unasked:
        return stream
    parts = [(before, bytes(data)) for before, data in events.split(stream)]
    return b"".join([events.event(before, data) for before, data in parts if not any(key in data for key in unasked)])
