"""Splitting a request with n > 1, which a pair refuses, into n requests of one sample each."""

import uuid

from msgspec import Raw

from .fields import MAX_PROMPTS, BadRequestError, integer, read_sampling
from .job import Job
from .splice import encode, extended, first_byte, items

MAX_SAMPLES = 1024
MAX_OPENAI_SAMPLES = 128  # the engine's own limit
_MAX_COPIED = 64 * 2**20  # bytes of parameters over all samples
_SEED_STRIDE = 0x9E3779B97F4A7C15  # the engine's, so that a seeded answer equals a plain server's


def check(job: Job) -> None:
    """Raises BadRequestError if the samples are too many to send as requests of their own."""
    limit = MAX_SAMPLES if job.dialect in ("generate", "vertex") else MAX_OPENAI_SAMPLES
    if job.samples > limit:
        raise BadRequestError(f"n must be at most {limit}, got {job.samples}.")
    if job.samples * job.size > MAX_PROMPTS:
        raise BadRequestError(f"n times the number of prompts must be at most {MAX_PROMPTS}.")
    if job.samples * (len(job.fields.sampling_params) + len(job.parameters)) > _MAX_COPIED:
        raise BadRequestError(f"n copies of the sampling parameters are over the limit of {_MAX_COPIED} bytes.")


def edits(job: Job, index: int) -> tuple[bytes, tuple[str, ...]]:
    """The edits that make this request one of its samples, and that sample's own rids."""
    if job.dialect in ("generate", "vertex"):
        given = job.fields.sampling_params
        each = items(given) if first_byte(given) == b"[" else [given]
        copies = [
            Raw(extended(one, _one_sample("sampling_seed", read_sampling(one).sampling_seed, index))) for one in each
        ]
        own = b',"sampling_params":' + encode(copies if first_byte(given) == b"[" else copies[0])
    else:
        own = _one_sample("seed", job.fields.seed, index)
    if not job.rids:
        return own, ()
    rids = tuple(uuid.uuid4().hex for _ in range(job.size))  # of one width: the engine aborts by prefix
    return own + b',"rid":' + encode(rids if job.batch else rids[0]), rids


def _one_sample(seed_name: str, given: Raw, index: int) -> bytes:
    seed = integer(given)
    if seed is None or not index:
        return b',"n":1'
    wrapped = (seed + index * _SEED_STRIDE + 2**63) % 2**64 - 2**63
    return b',"n":1,"%b":%d' % (seed_name.encode(), wrapped)
