"""What the tests of held requests share."""

import random

from tests.standin import Hold
from tests.support import until

SMALL_STEPS = {"extra_info": {"chunked_prefill_size": 16}}  # One of these tests' prompts fills a worker.


def prompt(seed, size=2000):
    return "".join(random.Random(seed).choices("etaoin shrdlu", k=size))


def held(deployment):
    return deployment.router._dispatchers.base.scheduler.waiting


def release(holds):
    for hold in holds:
        hold.release()


def is_finished(reply):
    return reply.json["meta_info"]["finish_reason"]["type"] == "length"


def is_aborted(reply):
    return reply.json["meta_info"]["finish_reason"]["type"] == "abort"


async def decoding(fleet, count):
    """Start requests that pass prefill, and stay on decode."""
    holds, tasks = [engine.inject(Hold(after=2), times=None) for engine in fleet.decodes], []
    for at in range(count):
        tasks.append(fleet.generate(text=f"short {at}"))
        await until(lambda: sum(bool(job.sequences[0].output) for job in jobs(fleet.decodes)) == len(tasks))
    await until(lambda: not jobs(fleet.prefills))
    return holds, tasks


async def queueing(fleet, count):
    """Fill the one prefill worker, so that `count` requests are held behind one that runs."""
    hold = fleet.prefill.inject(Hold(), times=None)
    running = fleet.generate(text=prompt("running"))
    await hold.hit.wait()
    waiting = [fleet.generate(text=prompt(at)) for at in range(count)]
    await until(lambda: held(fleet) == count)
    return hold, running, waiting


def jobs(engines):
    return [job for engine in engines for job in engine.jobs]
