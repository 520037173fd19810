"""A request's prompts as token ids that the model can take."""

from typing import Any

from ..http.errors import HttpError
from .fields import invalid
from .sampling import check_tokens
from .scheduler import Facts
from .tokenizer import Prompts, Tokenizer, too_long

MAX_CALLS = 16_384  # to a scheduler, for one request

Given = str | list[int | str | list[int]]  # a text or its ids, or a list of either


def is_batch(given: Given) -> bool:
    return not (isinstance(given, str) or (given and isinstance(given[0], int)))


def each_prompt(given: Given) -> list[Any]:
    return list(given) if is_batch(given) else [given]


async def read_prompts(field: str, given: Given, tokenizer: Tokenizer, facts: Facts) -> Prompts:
    if not isinstance(given, str) and len(set(map(type, given))) > 1:
        raise invalid(field, "must be a text, a list of token ids, or a list of one of these")
    prompts = each_prompt(given)
    if len(prompts) > MAX_CALLS:
        raise invalid(field, f"has {len(prompts)} prompts, and the limit for gRPC workers is {MAX_CALLS}")
    if prompts and isinstance(prompts[0], str):
        prompts = await tokenizer.encode_all(prompts, facts.context_length)
    return checked(field, prompts, facts)


def checked(field: str, prompts: Prompts, facts: Facts) -> Prompts:
    if not (prompts and all(prompts)):
        raise invalid(field, "cannot be empty")
    for prompt in prompts:
        if len(prompt) >= facts.context_length:
            raise too_long(f"{len(prompt)} tokens", facts.context_length)
        check_tokens(field, prompt, facts)  # an id past the embedding table ends the engine
    return prompts


def check_room_for(new_tokens: int, prompt: list[int], facts: Facts) -> None:
    if len(prompt) + new_tokens > facts.context_length:
        raise HttpError(
            400,
            f"Requested token count exceeds the model's maximum context length of {facts.context_length} tokens:"
            f" {len(prompt)} are in the input, and {new_tokens} are for the completion.",
        )
