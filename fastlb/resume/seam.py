"""What the seams of all routes share."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import orjson
from msgspec import Raw

from ..protocol import events
from ..protocol.splice import NULL, Members, decode, encode, first_byte
from ..protocol.steps import Piece
from ..protocol.style import Style
from ..protocol.values import integer, is_true
from .rules import UnresumableError

Document = dict[str, Any]


class Tokenizer(Protocol):
    """A worker's own. Both calls raise OSError."""

    patience: float

    async def tokenize(self, **request: object) -> list[int]: ...
    async def detokenize(self, ids: list[int], skips_special: bool) -> str: ...


class Seam(ABC):
    """Joins what a client has of one answer to what the next attempt generates.

    The constructor judges the request, and `prepare` makes the `edits` for that attempt, whose events then go through
    `mend`. Each raises UnresumableError, or one of MISSHAPEN, rather than let the client have a wrong answer.
    """

    def __init__(self, request: Members, options: Members, style: Style) -> None:
        """`options` has the sampling parameters."""
        self.edits = b""
        self.carried = 0  # This many tokens of the answer are part of the next attempt's prompt.
        self.is_over = False  # Nothing is left to generate, so the client gets `ending`.
        self.is_torn = False  # The client's tokens end inside a character, so `mend` must wait for `repair`.
        self._request, self._options, self._style = request, options, style
        self._skips_special = is_true(options.get("skip_special_tokens", Raw(b"true")))
        self._stops = str(decode(options.get("stop", NULL)))
        self._ids: list[int] = []  # The client has these tokens, where the route shows them, and this text.
        self._text = ""
        self._gap = ""  # It lacks this much text of those tokens, and the next attempt will not send it.
        self._has_finished = False  # The client has a reason to finish.

    @abstractmethod
    async def prepare(self, sent: bytes, tokenizer: Tokenizer) -> None:
        """`sent` has the events that the client has."""

    @abstractmethod
    def mend(self, stream: bytes) -> bytes: ...

    @abstractmethod
    def ending(self, reason: str = "length") -> bytes:
        """The end of a stream that gets no more tokens."""

    @abstractmethod
    def _output_in(self, documents: list[Document]) -> tuple[list[int], str]:
        """The ids and the text of all these events."""

    def forget_request(self) -> None:
        """The next attempt has output, so it will not be sent again. The budget has no room for these copies."""
        self.edits, self._request, self._options = b"", {}, {}
        if not self.is_torn:
            self._ids, self._text = [], ""

    def _limits(self, most: str, default: int | None, least: str) -> Document:
        """Lower the limits on the answer's length, which have these names, by what was carried."""
        limit = integer(self._options[most]) if most in self._options else default
        self.is_over = self._has_finished or (limit is not None and limit <= self.carried)
        at_least = integer(self._options.get(least, NULL)) or 0
        lowered = {least: max(at_least - self.carried, 0)} if at_least else {}
        return lowered | {most: None if limit is None else limit - self.carried}

    def _edit(self, **fields: object) -> None:
        self.edits = b"," + encode(fields)[1:-1]

    async def _prompt_ids(self, prompt: Raw, tokenizer: Tokenizer) -> list[int]:
        ids: list[int] = await tokenizer.tokenize(prompt=prompt) if first_byte(prompt) == b'"' else decode(prompt)
        return ids

    # A character that the seam splits. An engine sends no text while its tokens end inside a character. Given those
    # tokens as a prompt, it leaves out as many characters as they decode to, with the stand-ins for broken ones.

    async def _decoded(self, ids: list[int], tokenizer: Tokenizer) -> str:
        # Some tokenizers drop the first space of what they decode.
        return (await tokenizer.detokenize(ids, self._skips_special)).lstrip()

    async def _look_for_tear(self, tokenizer: Tokenizer) -> None:
        decoded, text = await self._decoded(self._ids, tokenizer), self._text.lstrip()
        if decoded.endswith("\ufffd") and not self._has_finished:
            if not decoded.startswith(text):
                raise UnresumableError("its text is not that of its tokens")
            self._gap, self.is_torn = decoded[len(text) :], True

    def shows_text(self, stream: bytes) -> bool:
        return bool(self._output_in(documents_in(stream))[1])

    async def repair(self, stream: bytes, tokenizer: Tokenizer) -> None:
        """`stream` has the next attempt's first events, up to some text or to its end."""
        decoded = await self._decoded(self._ids + self._output_in(documents_in(stream))[0], tokenizer)
        self._gap, self.is_torn = decoded[len(self._text.lstrip()) :][: len(self._gap)], False
        if any(each in self._stops for each in self._gap if not each.isascii()):
            raise UnresumableError("a stop string may begin in the character at which it broke")


def documents_in(stream: bytes) -> list[Document]:
    return [orjson.loads(data) for data in data_in(stream)]


def data_in(stream: bytes) -> list[Piece]:
    return [data for _, data in events.split(stream) if data != events.DONE]


def event_of(document: object) -> bytes:
    return events.event(b"", encode(document))
