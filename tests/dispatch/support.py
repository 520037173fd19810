"""What the tests of held requests share."""

import random

SMALL_STEPS = {"extra_info": {"chunked_prefill_size": 16}}  # One of these tests' prompts fills a worker.


def prompt(seed, size=2000):
    return "".join(random.Random(seed).choices("etaoin shrdlu", k=size))


def held(deployment):
    return len(deployment.router._dispatcher.turns.prompts)


def release(holds):
    for hold in holds:
        hold.release()


def is_finished(reply):
    return reply.json["meta_info"]["finish_reason"]["type"] == "length"


def is_aborted(reply):
    return reply.json["meta_info"]["finish_reason"]["type"] == "abort"
