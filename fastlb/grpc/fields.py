"""Reading a request's fields, and refusing those that a gRPC scheduler cannot honour."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from ..http.errors import HttpError
from ..protocol.bodies import read_body
from ..protocol.splice import Data

T = TypeVar("T")
Document = dict[str, Any]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]

# These fields are grouped by the feature that they need. A field is harmless while it is empty, false or null.
_UNSUPPORTED = {
    "images, audio and video": "image_data video_data audio_data",
    "embeddings as input": "input_embeds positional_embed_overrides embed_overrides",
    "reasoning parsing": "separate_reasoning max_thinking_tokens",
    "tool-call parsing": "functions",
    "LoRA adapters": "lora_path lora_id",
    "sessions": "session_params session_id",
    "separate caches": "cache_salt extra_key",
    "priorities": "priority",
    "this kind of sampling": "custom_logit_processor stop_regex watermark suffix",
    "this kind of output": "return_hidden_states return_routed_experts return_indexer_topk return_sampling_mask"
    " return_entropy return_bytes return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs"
    " return_cached_tokens_details return_spec_tokens_details return_input_ids_in_sglext return_output_ids_in_sglext"
    " multi_item_delimiter_indices token_indices_to_pool dimensions task",
}
_NEEDS = {name: need for need, names in _UNSUPPORTED.items() for name in names.split()}


class Routed(msgspec.Struct, kw_only=True):
    """The fields that every generation request may have, including those that the router adds."""

    stream: bool = False
    rid: str | list[str] | None = None
    bootstrap_host: str = ""
    bootstrap_port: Count = 0
    bootstrap_room: Count | list[Count] | None = None
    routed_dp_rank: Count | None = None


def unsupported(field: str, need: str, advice: str = "leave it out, or use HTTP workers") -> HttpError:
    return HttpError(400, f"`{field}` cannot be honoured: gRPC workers do not support {need}; {advice}.")


def invalid(field: str, why: str) -> HttpError:
    return HttpError(400, f"`{field}` {why}.")


def document_in(body: Data) -> Document:
    return supported(read_body(body, Document))


def supported(document: Mapping[str, Any]) -> Document:
    """Refuse any unsupported field, and return the members that are not null."""
    for name, value in document.items():
        if name in _NEEDS and (any(value) if isinstance(value, list) else value):
            raise unsupported(name, _NEEDS[name])
    return {name: value for name, value in document.items() if value is not None}


def typed(document: Document, kind: type[T]) -> T:
    """Convert a document as leniently as SGLang does, for which "2" and 2.0 are integers too."""
    try:
        return msgspec.convert(document, kind, strict=False)
    except msgspec.ValidationError as error:
        raise HttpError(400, f"Invalid request: {error}.") from None


def per_item(field: str, value: T | list[T], size: int) -> list[T]:
    if not isinstance(value, list):
        return [value] * size
    if len(value) != size:
        raise invalid(field, f"must have one entry for each of the {size} prompts, but has {len(value)}")
    return value
