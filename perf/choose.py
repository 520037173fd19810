"""What a routing policy costs, in microseconds per request: `choose` alone, with its two hooks, and with a queue."""

import argparse
import random
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from statistics import median
from time import perf_counter_ns

from fastlb.policies import POLICY_NAMES, PolicyOptions, Prompt, Target, Traits, make_policy
from fastlb.roles import Role
from perf.prefill_queue import PrefillQueue

SIZES = {"1 KB": 1024, "256 KB": 256 * 1024}
FLEETS = (2, 8, 64, 256)
IN_FLIGHT_PER_WORKER = 2
SESSIONS = 16
QUEUES = (100, 2000, 20_000)

Traffic = Callable[[bytes], Iterator[bytes]]


def unrelated(text: bytes) -> Iterator[bytes]:
    return (b"%16d%b" % (number, text[16:]) for number in count())


def shared_system_prompt(text: bytes) -> Iterator[bytes]:
    cut = len(text) * 3 // 4
    return (b"%b%16d%b" % (text[:cut], number, text[cut + 16 :]) for number in count())


def growing_chats(text: bytes) -> Iterator[bytes]:
    """Yield interleaved chats, each of which grows from 3/4 to 5/4 of the size in 9 turns."""
    for first in count(0, SESSIONS):
        for sixteenths in range(12, 21):
            for session in range(first, first + SESSIONS):
                yield b"%16d%b" % (session, (text + text)[16 : len(text) * sixteenths // 16])


CASES: dict[str, tuple[Role, Traffic]] = {
    "prefill, unrelated prompts": ("prefill", unrelated),
    "prefill, one system prompt": ("prefill", shared_system_prompt),
    "prefill, growing chats": ("prefill", growing_chats),
    "decode": ("decode", unrelated),
}


def measure(name: str, role: Role, contents: Iterator[bytes], workers: int, requests: int) -> tuple[float, float]:
    """Return the mean microseconds in `choose`, and in all three calls, on a fleet that is kept busy."""
    policy = make_policy(name, role, PolicyOptions())
    targets = tuple(Target(f"worker-{number}", traits=Traits(caches=role != "decode")) for number in range(workers))
    in_flight: deque[tuple[Target, Prompt]] = deque()
    choosing = releasing = 0
    for number in range(-workers * IN_FLIGHT_PER_WORKER, requests):
        if number == 0:
            choosing = releasing = 0
        prompt = Prompt(memoryview(next(contents)), routing_key=b"%d" % (number % 1000))
        start = perf_counter_ns()
        target = policy.choose(targets, prompt)
        choosing += perf_counter_ns() - start
        prompt.content = b""
        target.load += 1
        in_flight.append((target, prompt))
        if len(in_flight) > workers * IN_FLIGHT_PER_WORKER:
            target, prompt = in_flight.popleft()
            target.load -= 1
            start = perf_counter_ns()
            policy.prefilled(target, prompt)
            policy.finished(target, prompt)
            releasing += perf_counter_ns() - start
    return choosing / requests / 1000, (choosing + releasing) / requests / 1000


def measure_queue(contents: Iterator[bytes], workers: int, held: int, requests: int) -> float:
    """Return the scheduler's mean microseconds from a request's arrival to its reply, while `held` others wait."""
    now = 0.0
    queue = PrefillQueue(lambda: now)
    targets = tuple(Target(f"worker-{number}", traits=Traits(chunk=64)) for number in range(workers))
    queue.scheduler.offer(targets)
    in_flight: deque[Prompt] = deque()
    spent = replies = 0
    while replies < held + requests:
        arriving = [Prompt(memoryview(next(contents))) for _ in range(held - len(queue.waiting))]
        start = perf_counter_ns()
        in_flight.extend(prompt for prompt in arriving if queue.submit(targets, prompt))
        now += 0.01 / workers
        answered = in_flight.popleft()
        answered.note_reply(256, 0)
        queue.placer.prefilled(answered)
        while prompt := queue.due():
            if queue.submit(targets, prompt):
                in_flight.append(prompt)
        replies += 1
        spent += perf_counter_ns() - start if replies > held else 0
    return spent / requests / 1000


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m perf.choose", description=__doc__)
    parser.add_argument("--policy", choices=POLICY_NAMES, default="cache_aware")
    parser.add_argument("--requests", type=int, default=20_000, help="per round at 1 KB; a tenth of that at 256 KB")
    parser.add_argument("--rounds", type=int, default=5, help="the median is printed")
    options = parser.parse_args(argv)
    if options.requests < 10 or options.rounds < 1:
        parser.error("give at least 10 requests and 1 round")
    print(f"{'choose (with hooks), µs':<36}" + "".join(f"{f'{workers} workers':>14}" for workers in FLEETS))
    for label, size in SIZES.items():
        text = bytes(random.Random(0).choices(b"etaoin shrdlu", k=size))
        requests = options.requests if size == SIZES["1 KB"] else options.requests // 10
        for case, (role, traffic) in CASES.items():
            rounds = [
                [measure(options.policy, role, traffic(text), workers, requests) for workers in FLEETS]
                for _ in range(options.rounds)
            ]
            cells = (map(median, zip(*fleet, strict=True)) for fleet in zip(*rounds, strict=True))
            row = "".join(f"{f'{alone:.1f} ({whole:.1f})':>14}" for alone, whole in cells)
            print(f"{label:<8}{case:<28}{row}", flush=True)
    if options.policy == "cache_aware":
        for held in [each for each in QUEUES if each <= options.requests]:
            times = (measure_queue(unrelated(text[:1024]), workers, held, options.requests) for workers in FLEETS)
            print(f"{'1 KB':<8}{f'prefill, {held:,} held':<28}" + "".join(f"{each:>14.1f}" for each in times))


if __name__ == "__main__":
    main()
