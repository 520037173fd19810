"""Waiting for something to happen, without a fixed sleep."""

import asyncio
import inspect
import time

PATIENCE = 30  # Only a failing test waits this many seconds.


async def until(condition, patience=PATIENCE):
    """Poll a function, plain or async, until its result is true, and return that."""
    deadline = time.monotonic() + patience
    while True:
        result = condition()
        if result := (await result if inspect.isawaitable(result) else result):
            return result
        _check_deadline(deadline, condition)
        await asyncio.sleep(0.003)


def wait_until(condition, patience=150, pause=0.05):
    """Do as `until` does, in a test with no event loop. Such tests wait for real servers, which are slow."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        _check_deadline(deadline, condition)
        time.sleep(pause)
    return result


def _check_deadline(deadline, condition):
    assert time.monotonic() < deadline, f"never true: {inspect.getsource(condition).strip()}"


async def stays_pending(*tasks):
    """Whether none of these ends soon. A slow machine can make this true by mistake, but never false."""
    done, _ = await asyncio.wait(tasks, timeout=0.08)
    return not done
