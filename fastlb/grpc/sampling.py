"""Sampling parameters. The service checks none of them, and some values end its engine."""

from collections.abc import Collection
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ..http.errors import HttpError
from .fields import Count, Document, invalid, supported, typed, unsupported
from .scheduler import SchedulerInfo

_HUGE, _TINY = 1e30, 1e-30  # Both survive as 32-bit floats, where a 0 would mean "unset" for some fields.
_GREEDY = 1e-6  # SGLang samples greedily below this temperature.
_GRAMMARS = {"json_schema": "json_schema", "regex": "regex", "ebnf": "ebnf_grammar", "structural_tag": "structural_tag"}
_AS_THEY_ARE = (
    "temperature top_k min_p frequency_penalty presence_penalty max_new_tokens min_new_tokens stop_token_ids"
    " ignore_eos skip_special_tokens spaces_between_special_tokens no_stop_trim stream_interval custom_params"
)

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Scalar = bool | float | str | None
Stop = Annotated[str, Meta(max_length=4096)]


class Sampling(msgspec.Struct, forbid_unknown_fields=True):
    """The sampling parameters of one prompt. An instance that `of` returns is safe to send to the scheduler."""

    max_new_tokens: Count | None = None  # None asks for as many tokens as fit in the context.
    min_new_tokens: Count = 0
    temperature: Annotated[float, Meta(ge=0, le=_HUGE)] = 1
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = -1
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1
    logit_bias: dict[str, Annotated[float, Meta(ge=-_HUGE, le=_HUGE)]] = {}
    stop: Stop | Annotated[list[Stop], Meta(max_length=32)] = []
    stop_token_ids: frozenset[Count] = frozenset()
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    json_schema: str = ""
    regex: str = ""
    ebnf: str = ""
    structural_tag: str = ""
    stream_interval: Count | None = None
    custom_params: dict[str, Scalar | list[Scalar] | dict[str, Scalar]] | None = None
    # The remaining fields are accepted only with values that change nothing.
    n: Annotated[int, Meta(ge=1)] = 1
    sampling_seed: int | None = None
    beam_width: int = 1
    stop_regex: Any = None
    watermark: Any = None

    @classmethod
    def of(cls, given: Document, info: SchedulerInfo, seed_field: str) -> "Sampling":
        self = typed(supported(given), cls)
        greedy = self.temperature < _GREEDY or self.top_k == 1
        if self.sampling_seed is not None and not greedy:
            raise unsupported(seed_field, "seeds")
        if self.beam_width != 1:
            raise unsupported("beam_width", "beam search")
        if self.n != 1:  # The router has split every n that it could read.
            raise invalid("n", "must be a JSON integer, written the same for all prompts")
        if self.top_k == 0 and not greedy:
            raise invalid("top_k", "must be -1 (disable) or at least 1")
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise invalid("min_new_tokens", "(or `min_tokens`) must not be above the limit of new tokens")
        if len(self.grammar) > 1:
            raise HttpError(400, "Only one of json_schema, regex, ebnf, or structural_tag can be set.")
        for token in self.logit_bias:
            if not (token.isdecimal() and len(token) < 10 and int(token) < info.vocab_size):
                raise invalid("logit_bias", f"must have token ids below {info.vocab_size} as its keys")
        check_tokens("stop_token_ids", self.stop_token_ids, info)
        return self

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def grammar(self) -> dict[str, str]:
        return {theirs: getattr(self, ours) for ours, theirs in _GRAMMARS.items() if getattr(self, ours)}

    def wire_fields(self) -> Document:
        """Return every field of the message, because a field that is left out arrives as 0."""
        return {
            **{name: getattr(self, name) for name in _AS_THEY_ARE.split()},
            **self.grammar,
            "n": 1,
            "top_p": max(self.top_p, _TINY),
            "repetition_penalty": max(self.repetition_penalty, _TINY),
            "logit_bias": self.logit_bias,
            "stop": self.stops,
        }


def check_tokens(field: str, tokens: Collection[int], info: SchedulerInfo) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < info.vocab_size:
        raise invalid(field, f"holds a token id outside the vocabulary, which is 0 to {info.vocab_size - 1}")
