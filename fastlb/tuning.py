"""Settings of the whole process that a busy router needs."""

import gc
import resource
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_GC_THRESHOLDS = (5000, 20, 50)


@contextmanager
def tuned() -> Iterator[None]:
    """Tune this process for a router that runs in the block, as far as that is safe for the rest of the program."""
    # Each stream takes three descriptors. The limit stays raised, because the program may come to depend on it.
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Once glibc has freed a block this large, it keeps smaller ones in its heap. Until then it hands each large
    # body's memory back to the kernel, and the page faults of the next cost as much as all our other work on it.
    bytes(8 * 2**20)
    with ExitStack() as undo:
        # Requests leave no cycles behind, so the collector would mostly walk the modules, the prefix index and a heap
        # inherited by fork. Another thread, such as a trainer's, may need it to free tensors, so it is then left alone.
        if threading.active_count() == 1:
            undo.callback(gc.set_threshold, *gc.get_threshold())
            undo.callback(gc.unfreeze)
            gc.set_threshold(*_GC_THRESHOLDS)
            gc.freeze()
        yield
