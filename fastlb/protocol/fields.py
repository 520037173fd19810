"""The top-level request fields that the router looks at.

Each stays raw: a field that is absent is empty, and so false.
"""

from typing import Any, Final, TypedDict, cast

import msgspec
from msgspec import Raw

from .splice import Data, Members

ABSENT: Final = Raw()

# Only the router may set these: they name peers that an engine trusts, and some values end it.
ROUTER_OWNED = (
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "bootstrap_pair_key",
    "decode_tp_size",
    "routed_dp_rank",
    "disagg_prefill_dp_rank",
    "data_parallel_rank",
    "http_worker_ipc",
    "kv_hints",
    "encoder_urls",
    "encoder_handoff",
)


class Fields:
    # What nearly every request has.
    model: Raw = ABSENT
    messages: Raw = ABSENT
    stream: Raw = ABSENT
    max_tokens: Raw = ABSENT
    text: Raw = ABSENT
    input_ids: Raw = ABSENT
    sampling_params: Raw = ABSENT
    prompt: Raw = ABSENT
    input: Raw = ABSENT
    tools: Raw = ABSENT
    system: Raw = ABSENT
    instructions: Raw = ABSENT
    n: Raw = ABSENT
    seed: Raw = ABSENT
    rid: Raw = ABSENT
    request_id: Raw = ABSENT
    session_id: Raw = ABSENT
    # What a merge depends on.
    return_logprob: Raw = ABSENT
    logprob_start_len: Raw = ABSENT
    token_ids_logprob: Raw = ABSENT
    return_routed_experts: Raw = ABSENT
    logprobs: Raw = ABSENT
    echo: Raw = ABSENT
    max_completion_tokens: Raw = ABSENT
    max_output_tokens: Raw = ABSENT
    # What separates caches.
    lora_path: Raw = ABSENT
    extra_key: Raw = ABSENT
    cache_salt: Raw = ABSENT
    chat_template_kwargs: Raw = ABSENT
    reasoning_effort: Raw = ABSENT
    reasoning: Raw = ABSENT
    thinking: Raw = ABSENT
    mm_processor_kwargs: Raw = ABSENT
    images_config: Raw = ABSENT
    # What a prompt carries beside its text.
    image_data: Raw = ABSENT
    video_data: Raw = ABSENT
    audio_data: Raw = ABSENT
    images: Raw = ABSENT
    query: Raw = ABSENT
    documents: Raw = ABSENT
    items: Raw = ABSENT
    # What the scheduler reads, and what it asks of prefill.
    priority: Raw = ABSENT
    stream_options: Raw = ABSENT
    return_cached_tokens_details: Raw = ABSENT
    # What only a plain worker can do.
    session_params: Raw = ABSENT
    top_logprobs: Raw = ABSENT
    top_logprobs_num: Raw = ABSENT
    return_indexer_topk: Raw = ABSENT
    return_sampling_mask: Raw = ABSENT
    token_ids_logprob_rows: Raw = ABSENT
    return_hidden_states: Raw = ABSENT
    previous_response_id: Raw = ABSENT
    background: Raw = ABSENT
    store: Raw = ABSENT
    # Other shapes.
    input_embeds: Raw = ABSENT
    suffix: Raw = ABSENT
    instances: Raw = ABSENT
    parameters: Raw = ABSENT
    # ROUTER_OWNED.
    bootstrap_host: Raw = ABSENT
    bootstrap_port: Raw = ABSENT
    bootstrap_room: Raw = ABSENT
    bootstrap_pair_key: Raw = ABSENT
    decode_tp_size: Raw = ABSENT
    routed_dp_rank: Raw = ABSENT
    disagg_prefill_dp_rank: Raw = ABSENT
    data_parallel_rank: Raw = ABSENT
    http_worker_ipc: Raw = ABSENT
    kv_hints: Raw = ABSENT
    encoder_urls: Raw = ABSENT
    encoder_handoff: Raw = ABSENT


FIELD_NAMES: Final = [name for name in vars(Fields) if not name.startswith("_")]
# Compiled code reads a plain class's fields several times faster than a struct's, so only those present are decoded.
_PRESENT: Final = cast(Any, TypedDict)("Present", dict.fromkeys(FIELD_NAMES, Raw), total=False)
_decode: Final = msgspec.json.Decoder(_PRESENT).decode


def read_fields(document: Data) -> Fields:
    fields = Fields()
    present: Members = _decode(document)
    for name, value in present.items():
        setattr(fields, name, value)
    return fields
