"""Tiny tokenizers. In the byte-level one, a token's id is its byte."""

import json

BOS, EOS, HELLO = 256, 257, 258
SIZE = 259
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"


def added(id, content, special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id, "content": content, "special": special, **flags}


def write(folder, vocabulary, config, **parts):
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    description = {
        "version": "1.0",
        "added_tokens": [added(BOS, "<s>"), added(EOS, "</s>"), added(HELLO, "HELLO", special=False)],
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "model": model,
        **dict.fromkeys(("padding", "normalizer", "pre_tokenizer", "post_processor")),
        **parts,
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(description))
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def byte_level(folder, **config):
    shifted = iter(range(256, 512))
    hidden = lambda byte: byte <= 32 or 127 <= byte <= 160 or byte == 173  # noqa: E731
    vocabulary = {chr(next(shifted) if hidden(byte) else byte): byte for byte in range(256)}
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return write(folder, vocabulary, config, pre_tokenizer=step, decoder=step)


def sentencepiece(folder):
    """As Llama 2's: bytes for rare characters, and a decoder that drops the first space."""
    names = {ord(" "): "▁", ord("a"): "a", ord("b"): "b"}
    vocabulary = {names.get(byte, f"<0x{byte:02X}>"): byte for byte in range(256)}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return write(folder, vocabulary, {}, decoder={"type": "Sequence", "decoders": steps})


def ids(text):
    return list(text.encode())
