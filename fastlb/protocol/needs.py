"""Reading the fields that all dialects share: rids, what separates caches, and features that a pair lacks."""

from typing import Final

from msgspec import Raw

from .bodies import BadRequestError, item_rids
from .fields import Fields
from .request import Needs
from .splice import decode, encode, first_byte, is_set
from .structs import read_session
from .values import batch_items, integer, is_true

_MAX_RIDS: Final = 2**21
_MAX_ADAPTER_NAMES: Final = 2**16  # bytes
_SMALL: Final = 2**13  # bytes
_LAST: Final = Raw(b'"last"')
_ROUTED_EXPERTS_SINCE: Final = (0, 5, 22)


def rids_of(given: Raw, size: int, batch: bool) -> tuple[str, ...]:
    if not given:
        return ()
    if len(given) * (size if first_byte(given) == b'"' else 1) > _MAX_RIDS:
        raise BadRequestError(f"The rids of all prompts together may take at most {_MAX_RIDS} bytes.")
    if first_byte(given) == b"[":
        batch_items(given)  # This refuses more rids than a batch can have.
    rid = decode(given)
    if isinstance(rid, str):
        return (rid, *item_rids(rid, size)) if batch else (rid,)
    return tuple(each for each in rid if isinstance(each, str)) if isinstance(rid, list) else ()


def scope_of(fields: Fields) -> bytes:
    model = bytes(fields.model)
    if b"\\" in model:  # An escape may stand for the colon.
        model = encode(decode(model))
    adapter = model.partition(b":")[2] if b":" in model else b""  # The model may be named "base:adapter".
    if not (adapter or fields.lora_path or fields.extra_key or fields.cache_salt):
        return b""
    parts = (fields.lora_path, fields.extra_key, fields.cache_salt)
    scope = [b'"' + adapter if adapter else b"", *(bytes(part) if is_set(part) else b"" for part in parts)]
    return b"\0".join((scope[0] or scope[1], *scope[2:])) if any(scope) else b""


def settings_of(fields: Fields) -> bytes:
    """What changes the tokens of a prompt without being part of it, in a form that can be added to its scope."""
    if not (fields.chat_template_kwargs or fields.reasoning_effort or fields.reasoning or fields.thinking):
        return b""
    parts = enumerate((fields.chat_template_kwargs, fields.reasoning_effort, fields.reasoning, fields.thinking))
    return b"".join([b"\0%d%b" % (at, bytes(memoryview(part)[:_SMALL])) for at, part in parts if is_set(part)])


def attachments_of(fields: Fields) -> tuple[list[Raw], int]:
    """The media beside a prompt's text, with the settings by which they are read, and about how many there are."""
    if not (fields.image_data or fields.video_data or fields.audio_data or fields.images):
        return [], 0
    media = [each for each in (fields.image_data, fields.video_data, fields.audio_data, fields.images) if is_set(each)]
    # A list of URLs is counted. Inline media are measured by their size instead.
    count = sum([bytes(each).count(b'"') // 2 if len(each) < _SMALL else 1 for each in media])
    return [fields.mm_processor_kwargs, fields.images_config, *media] if count else [], count


def rank_edits_of(fields: Fields) -> bytes:
    if not (fields.routed_dp_rank or fields.data_parallel_rank):
        return b""
    ranks = ((b"routed_dp_rank", fields.routed_dp_rank), (b"data_parallel_rank", fields.data_parallel_rank))
    return b"".join([b',"%b":%d' % (name, rank) for name, given in ranks if (rank := integer(given)) is not None])


def with_adapters(needs: Needs, fields: Fields) -> Needs:
    """A model's own name may hold a colon too, so both ways to split it are kept."""
    if len(fields.lora_path) + len(fields.model) > _MAX_ADAPTER_NAMES:
        return needs
    path, model = decode(fields.lora_path or b"null"), decode(fields.model or b"null")
    names = path if isinstance(path, list) else [path]
    if isinstance(model, str) and ":" in model:
        names += [model.partition(":")[2].strip(), model.rpartition(":")[2].strip()]
    return needs._replace(adapters=frozenset(name for name in names if isinstance(name, str)))


def with_top_logprobs(needs: Needs, count: Raw) -> Needs:
    if not count:
        return needs
    counts = batch_items(count) if first_byte(count) == b"[" else [count]
    most = max([0, *[integer(each) or 0 for each in counts]])
    return needs._replace(top_logprobs=most) if most else needs


def with_affinity(needs: Needs, name: Raw, feature: str) -> Needs:
    return needs._replace(affinity=decode(name), plain_only=feature) if first_byte(name) == b'"' else needs


def wants_routed_experts(fields: Fields) -> bool:
    return bool(fields.return_routed_experts) and is_true(fields.return_routed_experts)


def with_extras(needs: Needs, fields: Fields, max_tokens: Raw) -> Needs:
    """Add what /generate, chat and completions can all ask for."""
    if wants_routed_experts(fields):
        needs = needs._replace(pairs_since=_ROUTED_EXPERTS_SINCE, feature="return_routed_experts")
    if fields.return_sampling_mask and is_true(fields.return_sampling_mask):
        needs = needs._replace(prefers_plain=True)  # A pair that was not started for it refuses, and says why.
    if fields.return_indexer_topk and is_true(fields.return_indexer_topk):
        needs = needs._replace(plain_only="return_indexer_topk")
    if fields.return_hidden_states:
        # Prefill keeps no hidden states, so a pair has none for the prompt or for the first token.
        if fields.return_hidden_states == _LAST and integer(max_tokens) not in (0, 1):
            needs = needs._replace(prefers_plain=True)
        elif fields.return_hidden_states == _LAST or is_true(fields.return_hidden_states):
            needs = needs._replace(plain_only="return_hidden_states")
    if fields.session_params and first_byte(fields.session_params) == b"{":
        needs = with_affinity(needs, read_session(fields.session_params).id, "A session")
    return needs
