"""The top-level request fields that the router looks at, and how the engine reads their values.

Each stays raw: a field that is absent is empty, and so false.
"""

import re
from contextlib import suppress
from functools import cache

import msgspec
from msgspec import Raw

from .splice import Members, decode, items

ABSENT = Raw()
MAX_PROMPTS = 16384  # This is four times the engine's default limit.
_SMALL = 2**18  # A value of this many bytes has too few items to do harm.
_FIRST_LIST = re.compile(rb"\[\s*(?=\[\s*\d)")
_LIST_END = re.compile(rb"\](?:\s*,\s*(?=\[)|\s*(\]\Z)|())")  # The next list, the end, or something else follows.
_JSON_TRUE, _JSON_FALSE = Raw(b"true"), Raw(b"false")
_TRUE = frozenset((b"true", b"1", b"1.0", b"on", b"t", b"y", b"yes"))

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


class Fields(msgspec.Struct, gc=False):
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
    # What a merge depends on.
    return_logprob: Raw = ABSENT
    logprob_start_len: Raw = ABSENT
    token_ids_logprob: Raw = ABSENT
    return_routed_experts: Raw = ABSENT
    logprobs: Raw = ABSENT
    echo: Raw = ABSENT
    max_completion_tokens: Raw = ABSENT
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

    def neutralised(self) -> bytes:
        """Edits that undo the client's values for the router's fields."""
        if not (
            self.bootstrap_host
            or self.bootstrap_port
            or self.bootstrap_room
            or self.bootstrap_pair_key
            or self.decode_tp_size
            or self.routed_dp_rank
            or self.disagg_prefill_dp_rank
            or self.data_parallel_rank
            or self.http_worker_ipc
            or self.kv_hints
            or self.encoder_urls
            or self.encoder_handoff
        ):  # This test is ten times faster than the loop below.
            return b""
        return "".join(f',"{name}":null' for name in ROUTER_OWNED if getattr(self, name)).encode()


class Sampling(msgspec.Struct, gc=False):
    max_new_tokens: Raw = ABSENT
    n: Raw = ABSENT
    sampling_seed: Raw = ABSENT
    beam_width: Raw = ABSENT


class Session(msgspec.Struct, gc=False):
    id: Raw = ABSENT


class Item(msgspec.Struct, gc=False):
    """One answer of /generate, as far as a merge reads it. It is here because a struct cannot be compiled."""

    meta_info: Members = {}
    index: int = 0


read_item = msgspec.json.Decoder(Item).decode
read_session = msgspec.json.Decoder(Session).decode
read_fields = msgspec.json.Decoder(Fields).decode
read_sampling = msgspec.json.Decoder(Sampling).decode


class BadRequestError(Exception):
    """A request that no worker needs to see."""


def batch_items(batch: Raw) -> list[Raw]:
    """Raises BadRequestError for too many, before they are built: each takes 30 times its bytes."""
    if len(batch) <= _SMALL:
        found = items(batch)
        if len(found) <= MAX_PROMPTS:
            return found
    elif lists := _lists_of_ids(batch):
        return lists
    else:
        with suppress(msgspec.ValidationError):
            return list(filter(None, msgspec.structs.astuple(_bounded_list().decode(batch))))
    raise BadRequestError(f"A batch may hold at most {MAX_PROMPTS} prompts.")


def _lists_of_ids(batch: Raw) -> list[Raw] | None:
    """Split a batch of token ids at its brackets, without reading a number. The worker validates those."""
    view, lists = memoryview(batch), list[Raw]()
    if not (last := _FIRST_LIST.match(view)):
        return None
    for end in _LIST_END.finditer(view):
        if end[2] is not None or len(lists) == MAX_PROMPTS:
            break
        lists.append(Raw(view[last.end() : end.start() + 1]))
        if end[1]:
            return lists
        last = end
    return None


@cache
def _bounded_list() -> "msgspec.json.Decoder[msgspec.Struct]":
    slots = [(f"item{at}", Raw, ABSENT) for at in range(MAX_PROMPTS)]
    return msgspec.json.Decoder(msgspec.defstruct("Batch", slots, array_like=True, forbid_unknown_fields=True))


def is_true(value: Raw) -> bool:
    """Whether pydantic reads `value`, or any item of it, as true."""
    if not value or value == _JSON_FALSE:
        return False
    if value == _JSON_TRUE:
        return True
    text = bytes(memoryview(value)[:_SMALL]).lower()
    if text.startswith(b"["):
        return any(item.strip(b'" \t\r\n') in _TRUE for item in text[1:-1].split(b","))
    return text.strip(b'"') in _TRUE


def integer(value: Raw) -> int | None:
    """`value` as pydantic reads an integer: also from 2.0 and "2"."""
    if not 0 < len(value) < 64:
        return None
    try:
        number = decode(value)
        return int(number) if isinstance(number, bool) else msgspec.convert(_stripped(number), int, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _stripped(number: object) -> object:
    return number.strip().lstrip("+") if isinstance(number, str) else number
