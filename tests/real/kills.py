"""Engines that are killed under greedy streams. It takes minutes, so it runs only if it is named:

python -m tests.real -s tests/real/kills.py
"""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.waiting import wait_until

from .faults.support import Engine
from .harness import engines, loop, router
from .resuming import MESSAGES, WIDE, chat, completion, generate

TOPICS = ["a dog", "the sea", "a robot", "two kings", "Paris", "a storm"]
ASKS = [
    *(partial(generate, text=f"Here is a long story about {each}. Once", tokens=60) for each in TOPICS[:3]),
    *(partial(chat, messages=[*MESSAGES, {"role": "user", "content": f"And {each}."}], tokens=60) for each in TOPICS),
    partial(generate, text=WIDE, tokens=60),
    partial(completion, tokens=60),
]


@pytest.mark.parametrize("counts", [{"prefill": 1, "decode": 2}, {"prefill": 0, "decode": 0, "plain": 2}], ids=str)
def test_streams_outlive_their_engine(counts, caplog):
    with engines(**counts) as fleet, ThreadPoolExecutor(len(ASKS)) as pool:
        loop.call_soon_threadsafe(fleet.stop_restarting)
        *_, spare, victim = [Engine(worker, fleet.admin_key, None) for worker in fleet.workers]
        with router(fleet, resume_streams=True, api_key=None, admin_api_key=None) as http:
            cordon = f"/workers/{spare.url.removeprefix('http://')}/"
            http.post(cordon + "cordon").raise_for_status()
            expected, seen, running = list(pool.map(lambda ask: ask(http), ASKS)), [], []
            for ask in ASKS:  # Each is at another token when the engine dies.
                seen.append([])
                running.append(pool.submit(ask, http, seen=seen[-1]))
                wait_until(lambda events=random.randint(2, 3): len(seen[-1]) >= events)  # noqa: B008
            http.post(cordon + "uncordon").raise_for_status()
            for pid in victim.pids(""):
                os.kill(pid, signal.SIGKILL)
            print(f"\n{counts}: killed after these numbers of events: {[len(each) for each in seen]}")
            answers = [each.result() for each in running]
    assert answers == expected and caplog.text.count("cause=lost") >= len(ASKS) - 3
