"""/v1/embeddings."""

import base64
import struct
import uuid
from typing import Literal

import msgspec

from ..http.errors import HttpError
from .fields import Count, Document, typed
from .openai import check_model, usage
from .prompts import Given, read_prompts
from .runner import all_of
from .sampling import Sampling
from .scheduler import Scheduler, messages
from .tokenizer import Tokenizer


class Request(msgspec.Struct):
    input: Given
    model: str = "default"
    encoding_format: Literal["float", "base64"] = "float"
    routed_dp_rank: Count | None = None


async def embed(document: Document, tokenizer: Tokenizer, scheduler: Scheduler) -> Document:
    request, info = typed(document, Request), scheduler.info
    check_model(request.model, info)
    if info.model["is_generation"]:
        raise HttpError(400, "This is not an embedding model: start the workers with --is-embedding.")
    prompts = await read_prompts("input", request.input, tokenizer, info)

    async def vector(prompt: list[int]) -> list[float] | str:
        # The service would pass an empty token_type_ids on to the engine, which needs one type for each token.
        call = messages.EmbedRequest(
            request_id=uuid.uuid4().hex,
            tokenized={"input_ids": prompt},
            token_type_ids=[0] * len(prompt),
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
        "model": info.model["model_path"],
        "object": "list",
        "usage": usage(sum(map(len, prompts))),
    }
