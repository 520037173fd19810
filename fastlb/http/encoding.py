"""Request bodies that are not plain UTF-8: those with a byte order mark, and compressed ones."""

import codecs

from .errors import HttpError

MARK_SIZE = 4  # This many bytes at the start of a body tell its encoding.
# The mark of UTF-32 starts with that of UTF-16, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
}
_COMPRESSIONS = {b"\x1f\x8b": b"gzip", b"\x28\xb5\x2f\xfd": b"zstd"}


class Recoder:
    """Turns the pieces of one body into UTF-8 with no byte order mark, which is all that JSON parsers need take."""

    def __init__(self, encoding: str) -> None:
        self._name = encoding.removesuffix("-sig").upper()
        self._decoder = codecs.getincrementaldecoder(encoding)()

    def recode(self, piece: bytes | memoryview, is_last: bool = False) -> bytes:
        """Raises HttpError."""
        try:
            return self._decoder.decode(piece, is_last).encode()
        except UnicodeError:
            raise HttpError(
                400, f"The request body has the byte order mark of {self._name}, but is not that."
            ) from None


def recoder_for(start: bytes, declared: bytes) -> Recoder | None:
    """Return what a body that begins with `start` needs, if anything. Raises HttpError if the body is compressed.

    The bytes count for more than the `declared` Content-Encoding, which some clients set on a plain body.
    """
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return Recoder(encoding)
    if start.lstrip()[:1] in (b"{", b""):
        return None
    name = next((name for mark, name in _COMPRESSIONS.items() if start.startswith(mark)), declared.lower()[:40])
    if name not in (b"", b"identity"):
        message = f"The request body is compressed ({name.decode('latin-1')}), which the router does not take."
        raise HttpError(415, f"{message} Send it uncompressed.", b"accept-encoding: identity\r\n")
    return None
