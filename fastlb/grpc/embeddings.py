"""/v1/embeddings."""

import base64
import struct
import uuid
from typing import Literal

import msgspec

from ..http.errors import HttpError
from .fields import Count, Document, typed
from .generation import all_of
from .openai import check_model, usage
from .prompts import Given, read_prompts
from .sampling import Sampling
from .scheduler import Scheduler, messages
from .tokenizer import Tokenizer


class Request(msgspec.Struct):
    input: Given
    model: str = "default"
    encoding_format: Literal["float", "base64"] = "float"
    routed_dp_rank: Count | None = None


async def embed(document: Document, tokenizer: Tokenizer, scheduler: Scheduler) -> Document:
    request, facts = typed(document, Request), scheduler.facts
    check_model(request.model, facts)
    if facts.model["is_generation"]:
        raise HttpError(400, "This is not an embedding model: start the workers with --is-embedding.")
    prompts = await read_prompts("input", request.input, tokenizer, facts)

    async def vector(prompt: list[int]) -> list[float] | str:
        call = messages.EmbedRequest(
            request_id=uuid.uuid4().hex,
            tokenized={"input_ids": prompt},
            token_type_ids=[0] * len(prompt),  # the service passes an empty list on as the types of no tokens
            sampling_params=Sampling(max_new_tokens=0).wire_fields(),
            data_parallel_rank=request.routed_dp_rank,
        )
        values = list((await scheduler.call("Embed", call)).embedding)
        if request.encoding_format == "float":
            return values
        return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()

    vectors = await all_of(map(vector, prompts))
    return {
        "data": [{"embedding": each, "index": index, "object": "embedding"} for index, each in enumerate(vectors)],
        "model": facts.model["model_path"],
        "object": "list",
        "usage": usage(sum(map(len, prompts))),
    }
