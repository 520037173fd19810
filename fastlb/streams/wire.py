"""What the router and a stream process tell each other.

Orders go to the process on a socket of packets. Reports come back on a stream socket, since they can be large. The two
also share one number in memory, the mark, which names the stream whose client may have only part of an event.
"""

import marshal
import struct
from typing import Final

# An order holds a stream's number, a number that stands for its worker, and whether it has a transcript and that is
# cumulative. It comes with the descriptors of the worker's and the client's socket, unless it is a recall.
ORDER: Final = struct.Struct("QQ??")
RECALL: Final = 0  # A recall has this in the worker's place.
MARK: Final = struct.Struct("Q")
_LENGTH: Final = struct.Struct("Q")

# A stream comes back as: its number, the bytes that the client must get next, the worker's bytes that were read and not
# forwarded, the last two reads that were forwarded, the errno of a read that failed, and the events of its transcript.
Return = tuple[int, bytes, bytes, bytes, bytes, int, bytes]
# A report holds: the process's CPU seconds, one stream of each worker that has had output, and the returned streams.
Report = tuple[float, list[int], list[Return]]


def framed(report: Report) -> bytes:
    body = marshal.dumps(report)
    return _LENGTH.pack(len(body)) + body


def take_report(received: bytearray) -> Report | None:
    """Remove the first report from `received`, if it is whole."""
    if len(received) < _LENGTH.size or len(received) < (end := _LENGTH.size + _LENGTH.unpack_from(received)[0]):
        return None
    report: Report = marshal.loads(received[_LENGTH.size : end])
    del received[:end]
    return report
