"""Which routers have one state file open."""

import fcntl
import os
import struct

_FLOCK = struct.Struct("hhqqi4x")  # This is Linux's `struct flock`: type, whence, start, length and pid.
_END = 2**62


class Presence:
    """Each router locks the byte of a file that its name gives. The kernel lifts the lock however the router ends."""

    def __init__(self, path: str, replica: str) -> None:
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
        fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, int(replica, 16), 1, 0))

    def others(self, start: int = 0, end: int = _END) -> set[str]:
        """The kernel names any one lock in a range, so the search goes on to both sides of that."""
        if start >= end:
            return set()
        wanted = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
        kind, _, at, length, _ = _FLOCK.unpack(fcntl.fcntl(self._file, fcntl.F_OFD_GETLK, wanted))
        if kind == fcntl.F_UNLCK:
            return set()
        return {f"{at:x}"} | self.others(start, at) | self.others(at + length if length else end, end)

    def close(self) -> None:
        self._file.close()
