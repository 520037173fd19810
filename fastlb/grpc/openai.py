"""What /v1/completions and /v1/chat/completions have in common."""

import json
import time
from typing import ClassVar

import msgspec

from .fields import Count, Document, Routed, invalid, unsupported
from .sample import Sample
from .sampling import Sampling
from .scheduler import SchedulerInfo
from .tokenizer import Tokenizer

_SAMPLING_FIELDS = (
    "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty logit_bias stop"
    " stop_token_ids ignore_eos no_stop_trim skip_special_tokens json_schema regex ebnf custom_params n"
)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIRequest(Routed):
    model: str = "default"
    min_tokens: Count = 0
    seed: int | None = None
    response_format: Document | None = None
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False


class OpenAIAnswer:
    """Reads the sampling fields of an OpenAI route, and puts a subclass's choices in their envelope."""

    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, request: OpenAIRequest, tokenizer: Tokenizer, info: SchedulerInfo) -> None:
        check_model(request.model, info)
        self._common, self._tokenizer, self._info = request, tokenizer, info
        self._created = int(time.time())

    def _read_sampling(self, document: Document, defaults: Document, max_new_tokens: int | None) -> Sampling:
        request = self._common
        given = defaults | {name: document[name] for name in _SAMPLING_FIELDS.split() if name in document}
        given |= {"sampling_seed": request.seed}
        given |= {"max_new_tokens": max_new_tokens, "min_new_tokens": request.min_tokens}
        return Sampling.of(given | _grammar(request.response_format or {"type": "text"}), self._info, "seed")

    def _choice(self, sample: Sample) -> Document:
        raise NotImplementedError

    def whole(self, samples: list[Sample]) -> object:
        return self._envelope(self.whole_kind, samples[0], [self._choice(sample) for sample in samples]) | {
            "usage": self._usage(samples),
            "metadata": {"weight_version": self._info.weight_version},
        }

    def closing_events(self, samples: list[Sample]) -> list[object]:
        by_default = self._info.settings.get("stream_response_default_include_usage")
        if not (self._common.stream_options.include_usage or by_default):
            return []
        return [self._envelope(self.chunk_kind, samples[0], []) | {"usage": self._usage(samples)}]

    def _chunk(self, sample: Sample, choice: Document) -> Document:
        chunk = self._envelope(self.chunk_kind, sample, [choice])
        return chunk | {"usage": self._usage([sample])} if self._common.stream_options.continuous_usage_stats else chunk

    def _envelope(self, kind: str, sample: Sample, choices: list[Document]) -> Document:
        model = self._common.model
        return {"id": sample.id, "object": kind, "created": self._created, "model": model, "choices": choices}

    def _usage(self, samples: list[Sample]) -> Document:
        cached = sum(each.cached_tokens for each in samples) if self._info.settings.get("enable_cache_report") else 0
        prompt, output = sum(len(each.params.prompt) for each in samples), sum(len(each.ids) for each in samples)
        return usage(prompt, output, cached, sum(each.reasoning_tokens for each in samples))


def usage(prompt: int, output: int = 0, cached: int = 0, reasoning: int = 0) -> Document:
    return {
        "prompt_tokens": prompt,
        "total_tokens": prompt + output,
        "completion_tokens": output,
        "prompt_tokens_details": {"cached_tokens": cached} if cached else None,
        "reasoning_tokens": reasoning,
        "completion_tokens_details": {"reasoning_tokens": reasoning} if reasoning else None,
    }


def ending(finish: Document | None) -> Document:
    return {"finish_reason": finish and finish["type"], "matched_stop": finish and finish.get("matched")}


def check_model(model: str, info: SchedulerInfo) -> None:
    if ":" in model and model != info.model["served_model_name"]:
        raise unsupported("model", "LoRA adapters, which the part after its colon names", "leave that part out")


def _grammar(form: Document) -> Document:
    match form:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": '{"type": "object"}'}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema",
            "schema": dict(schema),
        }:
            return {"json_schema": json.dumps(schema)}
        case {"type": "structural_tag"}:
            return {"structural_tag": json.dumps(form)}
    raise invalid("response_format", "must be of type text, json_object, structural_tag, or json_schema with a schema")
