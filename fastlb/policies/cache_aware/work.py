"""How much work a prompt is. The unit is one token at the start of a prompt."""

import re
from typing import Final

from ..prompt import Prompt

# These first guesses hold until replies have counted some tokens.
TEXT_BYTES_PER_TOKEN: Final = 4
ID_BYTES_PER_TOKEN: Final = 6
_MEDIA_BYTES_PER_TOKEN: Final = 256

REQUEST_WORK: Final = 64  # Every prompt costs this much more, however short or well cached it is.
_ATTACHMENT_TOKENS: Final = 1000  # An image takes about this many tokens, even if its URL is all that we see.
_DOUBLING_DEPTH: Final = 50_000  # Attention makes a token twice as dear after this many others.

# A prompt of at least this size is sampled for base64, which marks an inline image.
_LARGE: Final = 8192
_BASE64: Final = re.compile(rb"[A-Za-z0-9+/]{128}")

_FIRST_BYTES: Final = 400_000.0  # A first guess weighs as much as this many bytes of replies.
_DECAY: Final = 0.99


def work_of(tokens: float, cached: float, items: int) -> int:
    depth = (tokens + cached) / (2 * items)
    return int((tokens - cached) * (1 + depth / _DOUBLING_DEPTH)) + REQUEST_WORK * items


class Rate:
    """The tokens for each byte of one kind of prompt, as a moving average over replies."""

    def __init__(self, bytes_per_token: int, least_attachments: int) -> None:
        self._tokens, self._bytes = _FIRST_BYTES / bytes_per_token, _FIRST_BYTES
        self._least_attachments = least_attachments

    def tokens_in(self, size: int, attachments: int) -> float:
        return size * self._tokens / self._bytes + self._attached(attachments)

    def learn(self, size: int, attachments: int, tokens: int) -> None:
        """No byte is several tokens, so any excess is that of an attachment that we did not see."""
        self._tokens = _DECAY * self._tokens + min(max(tokens - self._attached(attachments), 0), size)
        self._bytes = _DECAY * self._bytes + size

    def _attached(self, attachments: int) -> int:
        return _ATTACHMENT_TOKENS * max(attachments, self._least_attachments)


class Rates:
    """Text, token ids and inline media differ so much in their bytes for a token that each has its own rate."""

    def __init__(self) -> None:
        self.text = Rate(TEXT_BYTES_PER_TOKEN, 0)
        self.ids = Rate(ID_BYTES_PER_TOKEN, 0)
        self.media = Rate(_MEDIA_BYTES_PER_TOKEN, 1)
        self.unused = Rate(TEXT_BYTES_PER_TOKEN, 0)  # Other routers' replies go here, since their kind is unknown.

    def of(self, prompt: Prompt, size: int) -> Rate:
        """One sample finds media whenever they make up most of the prompt."""
        if size >= _LARGE and _BASE64.match(prompt.content, size // 2):
            return self.media
        return self.ids if prompt.token_ids else self.text
