"""Making the small writes of one turn of the loop together."""

import asyncio
from typing import Final
from weakref import WeakKeyDictionary

COPY_LIMIT: Final = 16 * 1024  # Below this size, joining is cheaper than a gathered write.
_MOST: Final = 64  # A larger batch saves no more, and would only keep its first writes waiting.
_FEW: Final = 2  # A lone request makes this many writes at once.
_SKIPPED: Final = 64  # After a batch of so few, this many writes wait for no other.
_ALL: Final = 2**60

Pieces = tuple[bytes | bytearray | memoryview, ...]


class Outbox:
    """Holds small writes until the loop has handled all that it has read, and makes all writes in their order.

    Writes in a row cost less than writes between other work: the kernel's code stays in the CPU's caches, and so does
    ours. But the wait costs a turn of the loop, so the outbox steps aside while its batches are small. Call `flush`
    before you close a transport or hand its socket over. A write to a transport that is closing is dropped.
    """

    def __init__(self, holds: bool = True) -> None:
        """A transport whose `write` runs its reader at once needs one that never `holds`, since that may write too."""
        self._transports: list[asyncio.Transport] = []
        self._messages: list[bytes] = []
        self._batched = 0  # This many writes have waited in this turn.
        self._to_skip = 0 if holds else _ALL

    def write(self, transport: asyncio.Transport, message: bytes) -> None:
        if self._to_skip:
            self._to_skip -= 1
            if not transport.is_closing():
                transport.write(message)
            return
        if not self._batched:
            asyncio.get_running_loop().call_soon(self._end_turn)
        self._batched += 1
        self._transports.append(transport)
        self._messages.append(message)
        if len(self._messages) >= _MOST or len(message) >= COPY_LIMIT:  # Back-pressure must see a large one at once.
            self.flush()

    def write_pieces(self, transport: asyncio.Transport, pieces: Pieces) -> None:
        self.flush()
        if not transport.is_closing():
            transport.writelines(pieces)

    def flush(self) -> None:
        if self._messages:
            transports, messages, self._transports, self._messages = self._transports, self._messages, [], []
            for at, transport in enumerate(transports):
                if not transport.is_closing():
                    transport.write(messages[at])

    def _end_turn(self) -> None:
        self.flush()
        self._batched, self._to_skip = 0, _SKIPPED if self._batched <= _FEW else 0


_outboxes: Final[WeakKeyDictionary[asyncio.AbstractEventLoop, Outbox]] = WeakKeyDictionary()


def running_outbox() -> Outbox:
    """All connections of one loop share an outbox."""
    loop = asyncio.get_running_loop()
    if (outbox := _outboxes.get(loop)) is None:
        outbox = _outboxes[loop] = Outbox()
    return outbox
