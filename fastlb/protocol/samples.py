"""Splitting a request with n > 1, which a pair refuses, into n requests of one sample each."""

import uuid

from msgspec import Raw

from .bodies import BadRequestError
from .request import Body, RequestInfo
from .splice import encode
from .values import MAX_PROMPTS, integer

MAX_SAMPLES = 1024
MAX_OPENAI_SAMPLES = 128  # This is the engine's own limit.
_MAX_COPIED = 64 * 2**20  # All samples together may hold this many bytes of parameters.
_SEED_STRIDE = 0x9E3779B97F4A7C15  # The engine uses this stride, so a seeded answer equals a plain server's.


def check(info: RequestInfo, body: Body, max_samples: int) -> None:
    """Raises BadRequestError if the samples are too many to send as requests of their own."""
    if info.samples > max_samples:
        raise BadRequestError(f"n must be at most {max_samples}, got {info.samples}.")
    if info.samples * info.size > MAX_PROMPTS:
        raise BadRequestError(f"n times the number of prompts must be at most {MAX_PROMPTS}.")
    if info.samples * body.copied > _MAX_COPIED:
        raise BadRequestError(f"n copies of the sampling parameters are over the limit of {_MAX_COPIED} bytes.")


def own_rids(info: RequestInfo) -> tuple[bytes, tuple[str, ...]]:
    """Rids for one sample, and the edit that sets them.

    An engine aborts every rid with a given prefix. So each starts with the client's, which a trainer may abort at the
    engines, and all have one width, so that none is the prefix of another.
    """
    if not info.rids:
        return b"", ()
    rids = tuple(map(new_rid, (info.engine_rids * info.size)[: info.size]))
    return b',"rid":' + encode(rids if info.batch else rids[0]), rids


def new_rid(start: str) -> str:
    return f"{start[:128]}-{uuid.uuid4().hex}"


def one_sample(seed_name: str, given: Raw, index: int) -> bytes:
    seed = integer(given)
    if seed is None or not index:
        return b',"n":1'
    wrapped = (seed + index * _SEED_STRIDE + 2**63) % 2**64 - 2**63
    return b',"n":1,"%b":%d' % (seed_name.encode(), wrapped)
