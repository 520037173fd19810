"""Asking a worker how many tokens a request had, reading that, and keeping it from a client that did not ask."""

import re
from typing import Final

from msgspec import Raw

from .faults import find_key
from .splice import is_set

# The router asks for some of these, as bits, with the edits at that place in ASKING.
ASK_CACHED: Final = 1
ASK_USAGE: Final = 2
_FOR_CACHED: Final = b',"return_cached_tokens_details":true'
_FOR_USAGE: Final = b',"stream_options":{"include_usage":true}'
ASKING: Final = [b"", _FOR_CACHED, _FOR_USAGE, _FOR_CACHED + _FOR_USAGE]
_PROMPT_KEY: Final = b'"prompt_tokens":'
_OUTPUT_KEY: Final = b'"completion_tokens":'
_LISTS: Final = (b"[", b'{"predictions"')
_CACHED_KEY: Final = b'"cached_tokens":'
_HITS: Final = b"hed_tokens"  # Compiled, `in` is fast if the first letter is rare.
_DETAILS_KEY: Final = b'"cached_tokens_details":{'
_TIER_KEYS: Final = (b'"device":', b'"host":', b'"storage":')
_ENDS: Final = 2048  # In a large answer, the counts stand within this many bytes of its start or its end.
NO_CHOICES: Final = b'"choices":[]'  # The events that carry counts have this, and no token has.
_EXTENSION: Final = b'"sglext":{' + _DETAILS_KEY
_DETAILS: Final = re.compile(rb'"sglext":\{"cached_tokens_details":\{[^{}]*\}([,}])')
# SGLang has only these two options for a stream, and ignores OpenAI's third.
_IDLE_OPTIONS: Final = re.compile(
    rb'\{(?:"(?:(?:include_usage|continuous_usage_stats)":(?:false|null)|include_obfuscation":\w++),?)*+\}'
)
_EACH: Final = [re.compile(rb'"%b_tokens": ?(\d+)' % kind) for kind in (b"prompt", b"cached", b"completion")]


class Counts:
    """A count of 0 is unknown, except that of the cached tokens, for which -1 is."""

    def __init__(self, prompt: int, cached: int, output: int) -> None:
        self.prompt: Final = prompt
        self.cached: Final = cached
        self.output: Final = output


NO_COUNTS: Final = Counts(0, -1, 0)


def wants_no_usage(stream_options: Raw) -> bool:
    """Whether asking for usage would replace no option of the client's."""
    return not is_set(stream_options) or _IDLE_OPTIONS.fullmatch(b"".join(bytes(stream_options).split())) is not None


def ends_of(answer: bytes) -> bytes:
    """The parts that can have counts. /generate has that of its prompt between its tokens and their logprobs."""
    if len(answer) <= 2 * _ENDS:
        return answer
    start, end = answer[:_ENDS], answer[-_ENDS:]
    if start.find(b'{"text":', 0, 24) < 0 or end.find(_PROMPT_KEY) >= 0:
        return start + end
    at = find_key(answer, _PROMPT_KEY, 0)
    return start + end if at < _ENDS - 32 else answer[at : at + _ENDS] + end


def output_in(answer: bytes) -> int:
    """The tokens of all answers in a whole batch, which /generate counts one by one."""
    if not answer.startswith(_LISTS):
        return max(_number_after(ends_of(answer), _OUTPUT_KEY), 0)
    total, at = 0, find_key(answer, _OUTPUT_KEY, 0)
    while at >= 0:
        total += _number_at(answer, at + len(_OUTPUT_KEY))
        at = find_key(answer, _OUTPUT_KEY, at + len(_OUTPUT_KEY))
    return total


def counts_in(answer: bytes, tells_misses: bool) -> Counts:
    """Text has its quotes escaped, so it holds no key. Without `tells_misses`, a reply may leave its hits out."""
    answer = ends_of(answer)
    prompt, output = _number_after(answer, _PROMPT_KEY), _number_after(answer, _OUTPUT_KEY)
    has_hits = _HITS in answer
    cached = _number_after(answer, _CACHED_KEY) if has_hits else -1
    if prompt <= 0:  # /v1/responses and /v1/messages have other names, and the second counts hits apart.
        read = _number_after(answer, b'"cache_read_input_tokens":')
        prompt, cached = _number_after(answer, b'"input_tokens":') + max(read, 0), max(cached, read)
        output = max(output, _number_after(answer, b'"output_tokens":'))
    elif cached < 0 and has_hits and (at := answer.rfind(_DETAILS_KEY)) >= 0:
        details = answer[at : answer.find(b"}", at)]
        cached = sum([max(_number_after(details, key), 0) for key in _TIER_KEYS])
    elif cached < 0 and tells_misses and b'usage"' not in answer and b'"output_ids"' in answer:
        tells_misses = False  # In /generate the count can be hidden between two long arrays.
    if prompt <= 0:
        return Counts(0, -1, max(output, 0))
    return Counts(prompt, cached if cached > 0 else 0 if tells_misses else -1, max(output, 0))


def totals_in(answer: bytes, last: Counts, is_whole: bool, prompts: int, answers: int) -> Counts:
    """The counts of all answers to a request. `last` are those of the last one, or else of all, as `usage` has them."""
    if is_whole and answer.startswith(_LISTS):
        prompt, cached, output = [sum(map(int, pattern.findall(answer))) for pattern in _EACH]
        samples = max(answers // prompts, 1)  # Each sample repeats its prompt's counts.
        return Counts(prompt // samples, cached // samples, output)
    if answers == 1:
        return last
    return counts_in(answer, False) if b'"usage"' in ends_of(answer) else NO_COUNTS


def _number_after(text: bytes, key: bytes) -> int:
    """The number after the last such key, or -1 if there is none."""
    at = text.rfind(key)
    return -1 if at < 0 else _number_at(text, at + len(key))


def _number_at(text: bytes, at: int) -> int:
    number, end = 0, min(len(text), at + 12)
    while at < end and (48 <= (byte := text[at]) <= 57 or byte == 32):
        if byte != 32:
            number = 10 * number + byte - 48
        at += 1
    return number


def answer_as_asked(answer: bytes) -> bytes:
    """An answer, or an event, without what ASK_CACHED has added."""
    at = answer.rfind(_EXTENSION)
    if at < 0 or (found := _DETAILS.match(answer, at)) is None:
        return answer
    return answer[: at - 1] + answer[found.end() :] if found[1] == b"}" else answer[: at + 10] + answer[found.end() :]


def stream_as_asked(stream: bytes, asks: int) -> bytes:
    """Whole events, without what the router has asked for."""
    kept: list[bytes] = []
    for event in stream.split(b"\n\n"):
        if NO_CHOICES in event and asks & ASK_CACHED and _EXTENSION in event:
            event = answer_as_asked(event)
            if b'"sglext"' not in event:
                continue
        elif NO_CHOICES in event and asks & ASK_USAGE and _PROMPT_KEY in event:
            continue
        kept.append(event)
    return b"\n\n".join(kept)
