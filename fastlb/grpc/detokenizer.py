"""Turning output tokens into text as they come: whole characters only, and nothing of a stop string."""

from collections.abc import Sequence

from .tokenizer import Tokenizer

# As in SGLang, the first output is decoded after this many prompt tokens, because a leading space depends on them.
_CONTEXT = 5
_BROKEN = "\ufffd"


class Detokenizer:
    """Turns one sample's tokens into text, a token at a time.

    It decodes a short window of recent tokens, because a token's text depends on the tokens before it. `add` returns
    whole characters only, and never returns a character twice.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special else set()
        self._window = [token for token in prompt[-_CONTEXT:] if token not in self._skipped]
        while self._decode().startswith(_BROKEN):  # Half a character would spoil the bytes after it.
            del self._window[0]
        self._context = len(self._window)  # This many tokens at the window's start serve only as context.
        self._given = len(text := self._decode())  # This many characters of the window's text are not new.
        self._is_whole = not text.endswith(_BROKEN)  # The context ends with a whole character.

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        is_alone = self._tokenizer.needs_no_context and self._is_whole and self._context == len(self._window)
        if is_alone and _BROKEN not in (text := self._tokenizer.token_text(token)):
            return text
        self._window.append(token)
        text = self._decode()
        new = text[self._given :].rstrip(_BROKEN)
        self._given += len(new)
        if new and not text.endswith(_BROKEN):
            del self._window[: self._context]
            self._context, self._given, self._is_whole = len(self._window), len(self._decode()), True
        return new

    def rest(self) -> str:
        """Return the text that was held back because its bytes never made a whole character."""
        return self._decode()[self._given :]

    def _decode(self) -> str:
        return self._tokenizer.decode(self._window, skip_special=False)


class StopFilter:
    """Holds text back for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self.matched: str | None = None
        self.held = ""
        self._stops, self._keep_stop = stops, keep_stop

    def add(self, new: str) -> str:
        if not self._stops:
            return new
        text, self.held = self.held + new, ""
        for stop in self._stops:
            if (at := text.find(stop)) >= 0:
                self.matched = stop
                return text[: at + len(stop) if self._keep_stop else at]
        safe = min(_start_of_overlap(text, stop) for stop in self._stops)
        self.held = text[safe:]
        return text[:safe]


def _start_of_overlap(text: str, stop: str) -> int:
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
