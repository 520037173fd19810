"""Nested objects of which the router reads a few members. They stand apart because mypyc cannot compile a struct."""

import msgspec
from msgspec import Raw

from .fields import ABSENT
from .splice import Members


class Sampling(msgspec.Struct, gc=False):
    max_new_tokens: Raw = ABSENT
    n: Raw = ABSENT
    sampling_seed: Raw = ABSENT
    beam_width: Raw = ABSENT


class Session(msgspec.Struct, gc=False):
    id: Raw = ABSENT


class Item(msgspec.Struct, gc=False):
    """One answer of /generate, as far as a merge reads it."""

    meta_info: Members = {}
    index: int = 0


read_item = msgspec.json.Decoder(Item).decode
read_session = msgspec.json.Decoder(Session).decode
read_sampling = msgspec.json.Decoder(Sampling).decode
