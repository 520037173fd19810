"""Collecting output piece by piece, so that no step copies all of it."""

from io import SEEK_END, BytesIO

from ..protocol.events import whole_events_end
from ..protocol.steps import Piece

# A single piece stays as it is. BytesIO, unlike bytearray, hands its content over without a copy.
Buffer = bytes | BytesIO


def appended(buffer: Buffer, piece: Piece) -> Buffer:
    if isinstance(buffer, bytes):
        if not buffer:
            return piece if isinstance(piece, bytes) else bytes(piece)
        buffer = BytesIO(buffer)
        buffer.seek(0, SEEK_END)
    buffer.write(piece)
    return buffer


def size_of(buffer: Buffer) -> int:
    return len(buffer) if isinstance(buffer, bytes) else buffer.tell()


def content_of(buffer: Buffer) -> bytes:
    return buffer if isinstance(buffer, bytes) else buffer.getvalue()


def cut_at_event(unfinished: Buffer, payload: bytes, delimiter: bytes) -> tuple[bytes, Buffer]:
    """Continue an unfinished event with `payload`. Returns the events that are now whole, and the start of the next."""
    seam = unfinished[-2:] if isinstance(unfinished, bytes) else bytes(unfinished.getbuffer()[-2:])
    end = whole_events_end(seam + payload, delimiter) - len(seam) if payload.find(b"\n") >= 0 else 0
    if end <= 0:
        return b"", appended(unfinished, payload)
    return content_of(appended(unfinished, payload[:end])), payload[end:]
