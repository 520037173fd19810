"""Collecting a request body that comes in several reads."""

import mmap
from contextlib import suppress

from .encoding import MARK_SIZE, Recoder, recoder_for
from .outbox import COPY_LIMIT

Body = bytes | bytearray | mmap.mmap

_HEAP_LIMIT = 8 * 2**20  # The allocator reuses blocks of up to this size: see tuning.py.
_PROOF = 2**20  # A client must send this much before it gets memory in larger steps.


class Upload:
    """Collects one body, whose `length` is 0 if it is not known in advance, and recodes it if it has a byte order mark.

    A large body needs fresh memory, and the kernel's page faults would cost more than all other work on it. So it gets
    a mapping of its own, in huge pages. Pages count only once they are written, so a claimed length holds no memory.
    """

    def __init__(self, length: int, coding: bytes) -> None:
        """`coding` is the Content-Encoding that the client declared."""
        self.size = 0
        self._coding = coding
        self._recoder: Recoder | None = None
        self._length = length
        self._bytes = bytearray()
        self._mapping: mmap.mmap | None = None

    def add(self, payload: bytes | memoryview) -> None:
        """Raises HttpError if the body is compressed, or is not what its mark says."""
        earlier, self.size = self.size, self.size + len(payload)
        if earlier < MARK_SIZE <= self.size:
            start = bytes(self._bytes) + bytes(payload[: MARK_SIZE - earlier])
            self._recoder = recoder_for(start, self._coding)
            if self._recoder is not None:
                self._bytes = bytearray(self._recoder.recode(start[:earlier]))
        if self._recoder is not None:
            self._bytes += self._recoder.recode(payload)
            return
        if self._mapping is not None:
            self._mapping.write(payload)
            return
        self._bytes += payload
        if self._length > _HEAP_LIMIT and self.size >= _PROOF:
            self._mapping = mmap.mmap(-1, self._length, mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # Only Linux has huge pages, and not every build of it.
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
            self._mapping.write(self._bytes)
            self._bytes.clear()

    def body(self) -> Body:
        """A small body is bytes, as if it had come in one read. Raises HttpError if it ends inside a character."""
        if self._recoder is not None:
            self._recoder.recode(b"", is_last=True)
        if self._mapping is None:
            return bytes(self._bytes) if self.size < COPY_LIMIT else self._bytes
        self._mapping.seek(0)  # A mapping's searches start at its position.
        return self._mapping


def as_utf8(body: bytes, coding: bytes) -> Body:
    """Treat a body that came in one read as an upload would. Raises HttpError."""
    upload = Upload(len(body), coding)
    upload.add(body)
    return upload.body()
