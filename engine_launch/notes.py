"""What a machine remembers between launches: the workers that it may have left at routers, and their cordons.

A router forgets the cordon of a worker that leaves, so only the machine can bring it back.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, unquote

from engine_launch.process import log

CORDONED = "cordoned\n"


class Notes:
    """Each router has a folder with a file for each worker, so launchers that run side by side share no file."""

    def __init__(self, routers: Sequence[str]) -> None:
        home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "fastlb", "joined")
        self._folders = {router: home / quote(router, safe="") for router in routers}
        self._has_warned = False
        self.cordoned: dict[str, bool] = {}  # This has every noted worker, by its URL.
        for folder in self._folders.values():
            with suppress(OSError):
                for file in folder.iterdir():
                    worker = unquote(file.name)
                    self.cordoned[worker] = self.cordoned.get(worker) or file.read_text() == CORDONED

    def write(self, worker: str, *, cordoned: bool) -> None:
        self.cordoned[worker] = cordoned
        with self._at_best():
            for folder in self._folders.values():
                folder.mkdir(parents=True, exist_ok=True)
                (folder / quote(worker, safe="")).write_text(CORDONED if cordoned else "")

    def note_left(self, router: str, worker: str) -> None:
        if not self.cordoned.get(worker):
            with self._at_best():
                (self._folders[router] / quote(worker, safe="")).unlink(missing_ok=True)

    @contextmanager
    def _at_best(self) -> Iterator[None]:
        """A container may have no folder to write to, and must still serve."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                log.warning("cordons will not outlast this launch (%s): set XDG_STATE_HOME to another folder", error)
            self._has_warned = True
