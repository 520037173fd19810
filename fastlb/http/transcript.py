"""Keeping the events that a client has had, in little memory and at little cost for each token."""

import re
from typing import Final

from .chunks import are_tokens

_TEXT: Final = re.compile(rb'"(?:content|reasoning_content|text)":"((?:[^"\\]|\\.)*+)"')
_TOOL_CALL: Final = b'"tool_calls":['


class Transcript:
    """A stream that says what the client's has said, in fewer events.

    Each event of a cumulative stream repeats all before it, so only the last is kept. In other streams, a run of events
    that differ only in their text becomes one event with all that text. Nothing is parsed unless the stream breaks.
    """

    def __init__(self, is_cumulative: bool) -> None:
        self.is_cumulative: Final = is_cumulative
        self.is_kept = True
        self.is_lent = False  # A stream process has its latest part.
        self.has_ended = False  # The client has [DONE].
        self._last = b""
        self._kept = bytearray()  # Its last event lacks `_tail`, so that text can be added.
        self._head = self._tail = b""  # The events of the present run have these before and after their text.
        self._framed_tail = b""

    @property
    def size(self) -> int:
        return len(self._kept) + len(self._last)

    def takes(self, read: bytes) -> bool:
        """Keep a read of whole chunks if it holds only tokens. Any other must be looked at before the client has it."""
        if not self.is_kept or (self._head and self._extend(read, read.find(b"\n") + 1, len(read), self._framed_tail)):
            return True
        if not are_tokens(read):
            return False
        if self.is_cumulative:
            self._last = read
        elif read.find(_TOOL_CALL) >= 0:
            return False
        else:
            self._add_each(read)
        return True

    def add(self, events: bytes) -> None:
        self.has_ended = self.has_ended or events.endswith(b"data: [DONE]\n\n")
        if self.is_cumulative:
            if self.is_kept and events.find(b"data: {") >= 0:
                self._last = events
        elif events.find(_TOOL_CALL) >= 0:  # The client has a parser's JSON, and not what the model wrote.
            self.discard()
        elif self.is_kept:
            self._add_each(events)

    def _add_each(self, stream: bytes) -> None:
        at = stream.find(b"data: {")
        while at >= 0:
            end = stream.find(b"\n", at) + 2
            if end < at:
                return
            if not (self._head and self._extend(stream, at, end, self._tail)):
                self._begin_run(stream[at:end])
            at = stream.find(b"data: {", end)

    def _extend(self, stream: bytes, at: int, end: int, tail: bytes) -> bool:
        start, stop = at + len(self._head), end - len(tail)
        if start > stop or not (stream.startswith(tail, stop) and stream.startswith(self._head, at)):
            return False
        text = stream[start:stop]
        if b'"' in text and text.count(b'"') != text.count(b'\\"'):
            return False
        self._kept += text
        return True

    def _begin_run(self, event: bytes) -> None:
        """An event with more output after its text, such as ids or logprobs, stays an event of its own."""
        self._kept += self._tail
        found = None if event.startswith(b'data: {"text"') else _TEXT.search(event)
        tail = b"" if found is None else event[found.end(1) :]
        if found is None or b"[" in tail or b'":"' in tail:
            self._head = self._tail = b""
            self._kept += event
        else:
            self._head, self._tail = event[: found.start(1)], tail
            self._framed_tail = self._tail + b"\r\n"
            self._kept += event[: found.end(1)]

    def events(self) -> bytes:
        if not self.is_cumulative:
            return bytes(self._kept) + self._tail
        at = self._last.rfind(b"\ndata: {") + 1
        return self._last[at : self._last.find(b"\n", at) + 2]

    def discard(self) -> None:
        self.is_kept, self._kept = False, bytearray()
        self._last = self._head = self._tail = b""

    def lend(self) -> None:
        self.is_lent = True

    def take_back(self, events: bytes) -> None:
        self.is_lent = False
        self.add(events)
