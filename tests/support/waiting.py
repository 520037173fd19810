import asyncio
import inspect

PATIENCE = 10  # seconds: only a failing test waits this long


async def until(condition, patience=PATIENCE):
    """Poll a function, plain or async, until its result is true, and return that."""
    deadline = asyncio.get_running_loop().time() + patience
    while True:
        result = condition()
        if result := (await result if inspect.isawaitable(result) else result):
            return result
        assert asyncio.get_running_loop().time() < deadline, f"never true: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.003)


async def stays_pending(*tasks):
    """Whether none of these ends soon. A slow machine can make this true by mistake, but never false."""
    done, _ = await asyncio.wait(tasks, timeout=0.08)
    return not done
