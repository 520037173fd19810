"""The short way from a worker's stream to its client."""

from typing import Final

from .chunks import are_tokens, may_be_piped, payload_of
from .client import ClientConnection
from .transcript import Transcript

Patches = list[tuple[bytes, bytes]]  # Each token's event has the first bytes once, and the client gets the second.

_MOST_PATCHED: Final = 2**20  # More output than this from one read is made in slices, on the long way.


class Pipe:
    """Writes reads that need no look straight to the client. With no patches they go as they are, framing and all."""

    def __init__(self, client: ClientConnection, transcript: Transcript | None, patches: Patches | None) -> None:
        self.transcript: Final = transcript
        self.only_forwards: Final = patches is None
        self._client: Final = client
        self._patches: Final = patches or []
        self._growth: Final = sum([len(new) - len(old) for old, new in self._patches])

    def takes(self, read: bytes) -> bool:
        """A read that it does not take is left untouched."""
        if not may_be_piped(read):
            return False
        patched = b"" if self.only_forwards else self._patched(read)
        if not (patched or self.only_forwards) or not (self.transcript is None or self.transcript.takes(read)):
            return False
        if patched:
            self._client.stream(b"", patched, False)
        else:
            self._client.write(read)
        return True

    def _patched(self, read: bytes) -> bytes:
        if not are_tokens(read):
            return b""
        events = payload_of(read)
        count = 1 if events.find(b"\n") == len(events) - 2 else events.count(b"\n\n")
        if count * self._growth > _MOST_PATCHED:
            return b""
        for old, _ in self._patches:
            if events.count(old) != count:
                return b""
        for old, new in self._patches:
            events = events.replace(old, new, count)
        return events
