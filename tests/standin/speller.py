"""A model whose tokens are bytes, and whose next one follows from all before it. So its answers can be continued."""

import zlib

CHARACTERS = [each.encode() for each in 'abcdefg  "\\\n{}é猫😀']
ANSWER = b"\x01"  # A chat's template ends with this.
OPEN, CLOSE = "<think>", "</think>"
_REASONING_BYTES = 18


def next_byte(tokens, weights, seed, reasons, room):
    """No character begins that needs more than `room` tokens."""
    data = bytes(tokens)
    for character in CHARACTERS:
        for length in range(1, len(character)):
            if data.endswith(character[:length]):
                return character[length]
    _, is_chat, answer = data.partition(ANSWER)
    if is_chat and reasons and CLOSE.encode() not in answer:
        if len(answer) < len(OPEN):
            return ord(OPEN[len(answer)])
        if len(answer) >= _REASONING_BYTES:
            return ord(CLOSE[len(answer) - answer.find(b"<", 1) if b"<" in answer[1:] else 0])
    fitting = [each for each in CHARACTERS if len(each) <= max(room, 1)]
    return fitting[zlib.crc32(data + repr((weights, seed)).encode()) % len(fitting)][0]


def decode(tokens):
    """As tokenizers that fall back to bytes do, it gives one stand-in for each byte of a broken character."""
    text = bytes(tokens).decode(errors="surrogateescape")
    return "".join("\ufffd" if "\udc80" <= each <= "\udcff" else each for each in text)


def text_of(prompt, output):
    """An engine cuts as many characters as its prompt decodes to, and holds a broken character back."""
    return decode(prompt + output)[len(decode(prompt)) :].rstrip("\ufffd")


def parsed(text, starts_inside):
    """The reasoning and the content of an answer so far. The start of a marker is held back."""
    if not starts_inside:
        if not text.startswith(OPEN):
            return "", "" if OPEN.startswith(text) else text
        text = text.removeprefix(OPEN)
    reasoning, _, content = text.partition(CLOSE)
    return reasoning.partition("<")[0], content
