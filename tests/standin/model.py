"""A model made of a hash: the answer follows from the prompt, the seed, the adapter and the weights."""

import base64
import struct
import zlib

# Some words imitate the framing and the keys that a router looks for.
WORDS = [
    *(" the", " cat", " sat", " on", " a", " mat", " and", " then", " ran", " far", " away", " é", " 猫"),
    *('"input_token_logprobs":[]', '"error":{', '"type":"abort"', "\n\ndata: [DONE]\n\n", '"index":7', "\\", "}"),
]
LAYERS, TOP_K = 2, 2


def digest(*parts):
    return zlib.crc32(repr(parts).encode())


def encode(text):
    return list(text.encode(errors="replace"))


def piece(token):
    return chr(token) if token < 256 else WORDS[(token - 256) % len(WORDS)]


def decode(tokens):
    return "".join(map(piece, tokens))


def sample(*state):
    return 256 + digest(*state) % (len(WORDS) * 100)


def logprob(*state):
    return -(digest(*state) % 100_000) / 7919


def experts(rows):
    """Base64 of int32 [rows, layers, top_k]. A row is 16 bytes, so two encodings cannot simply be joined."""
    values = [digest(row, slot) % 8 for row in rows for slot in range(LAYERS * TOP_K)]
    return base64.b64encode(struct.pack(f"<{len(values)}i", *values)).decode()
