"""A request's prompts as token ids that the model can take."""

from typing import Any

from ..http.errors import HttpError
from ..protocol.values import MAX_PROMPTS
from .fields import invalid
from .sampling import check_tokens
from .scheduler import SchedulerInfo
from .tokenizer import Prompts, Tokenizer, too_long

Given = str | list[int | str | list[int]]  # A client gives a text, token ids, or a list of either.


def is_batch(given: Given) -> bool:
    return not (isinstance(given, str) or (given and isinstance(given[0], int)))


def each_prompt(given: Given) -> list[Any]:
    return list(given) if is_batch(given) else [given]


async def read_prompts(field: str, given: Given, tokenizer: Tokenizer, info: SchedulerInfo) -> Prompts:
    if not isinstance(given, str) and len(set(map(type, given))) > 1:
        raise invalid(field, "must be a text, a list of token ids, or a list of one of these")
    prompts = each_prompt(given)
    if len(prompts) > MAX_PROMPTS:
        raise invalid(field, f"has {len(prompts)} prompts, and the limit for gRPC workers is {MAX_PROMPTS}")
    if prompts and isinstance(prompts[0], str):
        prompts = await tokenizer.encode_all(prompts, info.context_length)
    return checked(field, prompts, info)


def checked(field: str, prompts: Prompts, info: SchedulerInfo) -> Prompts:
    if not (prompts and all(prompts)):
        raise invalid(field, "cannot be empty")
    for prompt in prompts:
        if len(prompt) >= info.context_length:
            raise too_long(f"{len(prompt)} tokens", info.context_length)
        check_tokens(field, prompt, info)  # An id past the embedding table ends the engine.
    return prompts


def check_room_for(new_tokens: int, prompt: list[int], info: SchedulerInfo) -> None:
    if len(prompt) + new_tokens > info.context_length:
        raise HttpError(
            400,
            f"Requested token count exceeds the model's maximum context length of {info.context_length} tokens:"
            f" {len(prompt)} are in the input, and {new_tokens} are for the completion.",
        )
