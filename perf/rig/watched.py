"""fastlb with a watch on its loop: `python -m perf.rig.watched FLAGS`.

For each line on standard input it prints the most CPU time, in seconds, that the loop's thread has used between two
ticks of a 1 ms timer since the last line. Other programs on the machine add little to that figure.
"""

import argparse
import asyncio
import os
import signal
import time

import uvloop

from fastlb import Router, RouterArgs
from fastlb.tuning import tuned


class Watch:
    def __init__(self) -> None:
        self._longest, self._last = 0.0, time.thread_time()

    def tick(self) -> None:
        last, self._last = self._last, time.thread_time()
        self._longest = max(self._longest, self._last - last)
        asyncio.get_running_loop().call_later(0.001, self.tick)

    def report(self) -> None:
        if not os.read(0, 1):
            raise SystemExit  # The rig has gone.
        print(max(self._longest, time.thread_time() - self._last), flush=True)
        self._longest = 0.0


async def serve(args: RouterArgs) -> None:
    loop, stopped, watch = asyncio.get_running_loop(), asyncio.Event(), Watch()
    loop.add_signal_handler(signal.SIGTERM, stopped.set)
    async with Router(args) as router:
        print(*(str(url).rpartition(":")[2] for url in (router.url, router.metrics_url)), flush=True)
        watch.tick()
        loop.add_reader(0, watch.report)
        await stopped.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    RouterArgs.add_cli_args(parser)
    with tuned():
        uvloop.run(serve(RouterArgs.from_cli_args(parser.parse_args())))
