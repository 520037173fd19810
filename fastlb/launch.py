"""Running a router until it is told to stop."""

import argparse
import asyncio
import signal
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

import uvloop

from .args import RouterArgs
from .options import declared
from .router import Router
from .tuning import tuned

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(**options: Any) -> None:
    """Run a router with these RouterArgs fields. Blocks."""
    flags = [flag for name, flag, _ in declared(RouterArgs) if name in options]
    launch_router(replace(RouterArgs(**options), given_flags=flags))


def launch_router(args: RouterArgs | argparse.Namespace) -> None:
    """Run a router in a loop of its own. Blocks.

    On the main thread, SIGTERM or Ctrl-C stops it gracefully, and a second one stops it now.
    """
    router = Router(args if isinstance(args, RouterArgs) else RouterArgs.from_cli_args(args))
    signals = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.getsignal(number) for number in signals}
    try:
        with tuned(), suppress(asyncio.CancelledError):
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
        # The first signal ends the serving, and the router drains. A second signal cancels the drain.
        with suppress(asyncio.CancelledError):
            await router.serve_forever()
        main.uncancel()
