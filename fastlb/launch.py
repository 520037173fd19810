"""Running a router until it is told to stop."""

import argparse
import asyncio
import resource
import signal
import threading
from contextlib import suppress
from typing import Any

import uvloop

from .args import RouterArgs
from .router import Router

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(**options: Any) -> None:
    """Run a router with these RouterArgs fields. Blocks."""
    launch_router(RouterArgs(**options))


def launch_router(args: RouterArgs | argparse.Namespace) -> None:
    """Run a router in a loop of its own. Blocks.

    On the main thread, SIGTERM or Ctrl-C stops it gracefully, and a second one stops it now.
    """
    router = Router(args if isinstance(args, RouterArgs) else RouterArgs.from_cli_args(args))
    with suppress(ValueError, OSError):  # each stream takes three descriptors
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Once glibc has freed a block this large, it keeps smaller ones in its heap. Until then it hands each large
    # body's memory back to the kernel, and the page faults of the next cost as much as all our other work on it.
    bytes(8 * 2**20)
    signals = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.getsignal(number) for number in signals}
    try:
        with suppress(asyncio.CancelledError):
            uvloop.run(_run(router, signals))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


async def _run(router: Router, signals: tuple[signal.Signals, ...]) -> None:
    main = asyncio.current_task()
    assert main is not None
    for number in signals:
        asyncio.get_running_loop().add_signal_handler(number, main.cancel)
    async with router:
        with suppress(asyncio.CancelledError):  # the first signal; the second cancels the drain
            await router.serve_forever()
        main.uncancel()
