"""Workers die, stall and restart and clients leave, while thousands of requests go through."""

import asyncio
import gc
import os
import random
from collections import Counter

import pytest

from tests.standin import Cut, FailInside, Refuse, Reset, Stall
from tests.support import Deployment, expected_text, is_whole, request_bytes, sampling, until

REQUESTS, CLIENTS = 2000, 24
FAULTS = [
    Reset,
    Stall,
    FailInside,
    lambda: FailInside(after=3),
    lambda: Refuse(503),
    lambda: Cut(1),
    lambda: Cut(2, True),
]
SHAPES = [{}, {}, {"return_logprob": True, "logprob_start_len": 0}, sampling(n=2)]


def descriptors():
    gc.collect()
    return len(os.listdir("/dev/fd"))


def outcome(reply, body):
    """Whole or failed. Anything in between, or anything of another request's, is an assertion error."""
    if reply.status != 200:
        assert reply.status in (429, 500, 502, 503, 504) and reply.complete and reply.json, reply
        return "failed"
    text, samples = expected_text(body["text"]), body.get("sampling_params", {}).get("n", 1)
    if body["stream"]:
        results = [event for event in reply.events if event != "[DONE]" and "error" not in event]
    else:
        results = reply.json if samples > 1 else [reply.json]
    assert all(text.startswith(result["text"]) for result in results), reply
    if body.get("return_logprob"):
        assert all(len(result["meta_info"]["input_token_logprobs"]) == len(body["text"]) for result in results)
    endings = [result["meta_info"]["finish_reason"] for result in results if result["meta_info"]["finish_reason"]]
    if not reply.complete or b'{"error"' in reply.body or any(ending["type"] == "abort" for ending in endings):
        return "failed"
    assert [result["text"] for result in results if result["meta_info"]["finish_reason"]] == [text] * samples, reply
    assert not body["stream"] or reply.events.index("[DONE]") == len(results)
    return "whole"


@pytest.mark.parametrize("seed", [1])
async def test_every_request_is_answered_exactly_once_and_nothing_leaks(cluster, deploy, seed):
    rng, outcomes, numbers = random.Random(seed), Counter(), iter(range(REQUESTS))
    prefills, decodes = [[await cluster.start(role) for _ in range(3)] for role in ("prefill", "decode")]
    at_the_start = descriptors()

    async def client(fleet):
        connection = None
        for number in numbers:
            await make_trouble(number)
            body = {"text": f"prompt {number}", "stream": rng.random() < 0.5, **rng.choice(SHAPES)}
            connection = connection or await fleet.connect()
            connection.send(request_bytes("POST", "/generate", body, {"x-request-id": number}))
            if rng.random() < 0.1:
                await asyncio.sleep(rng.random() / 50)
                outcomes["left"] += 1
            else:
                reply = await connection.reply()  # a second answer would be read as the next request's
                assert reply.headers["x-request-id"] == str(number)
                outcomes[outcome(reply, body)] += 1
                if reply.complete:
                    continue
            connection.close()
            connection = None

    async def make_trouble(number):
        engine = rng.choice(cluster.engines)
        if number % 10 == 0:
            engine.inject(rng.choice(FAULTS)())
        elif number % 45 == 1 and engine not in (prefills[0], decodes[0]):
            await (engine.kill() if engine.alive else engine.start())
        elif number % 45 == 2:
            engine.go_stale()

    limits = {"request_timeout_secs": 0.6, "max_concurrent_requests": CLIENTS - 4, "cb_timeout_duration_secs": 0.1}
    async with Deployment.start(cluster, prefills, decodes, health_check_interval_secs=0.1, **limits) as fleet:
        await asyncio.gather(*(client(fleet) for _ in range(CLIENTS)))
        await fleet.settled()
        for engine in cluster.engines:
            engine.heal()
        afterwards = await asyncio.gather(*(fleet.generate() for _ in range(CLIENTS - 4)))
        assert all(map(is_whole, afterwards))
    assert outcomes.total() == REQUESTS and outcomes["whole"] > REQUESTS * 0.7 and outcomes["failed"], outcomes
    await until(lambda: descriptors() <= at_the_start)
