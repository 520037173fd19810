"""Workers die, stall and restart and clients leave, while thousands of requests go through."""

import asyncio
import gc
import itertools
import os
import random
from collections import Counter

import pytest

from tests.control.trainer import BASE, DESTROY, Trainer
from tests.standin import Cut, FailInside, Hold, Refuse, Reset, Stall
from tests.support import Deployment, expected_text, is_whole, request_bytes, sampling, until

SEED, REQUESTS, CLIENTS = 1, 2000, 16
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


@pytest.mark.timeout(240)  # It computes for several seconds, and CI runs it beside real engines on few cores.
async def test_every_request_is_answered_exactly_once_and_nothing_leaks(cluster, deploy):
    rng, outcomes, numbers = random.Random(SEED), Counter(), iter(range(REQUESTS))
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

    limits = {"request_timeout_secs": 1.5, "max_concurrent_requests": CLIENTS - 4, "cb_timeout_duration_secs": 0.1}
    # Not through `deploy`, which watches for crashes: this router must be gone before descriptors are counted.
    async with Deployment.start(cluster, prefills, decodes, health_check_interval_secs=0.1, **limits) as fleet:
        await asyncio.gather(*(client(fleet) for _ in range(CLIENTS)))
        await fleet.settled()
        for engine in cluster.engines:
            engine.heal()
        afterwards = await asyncio.gather(*(fleet.generate() for _ in range(CLIENTS - 4)))
        assert all(map(is_whole, afterwards))
    assert outcomes.total() == REQUESTS and outcomes["whole"] > REQUESTS * 0.7 and outcomes["failed"], outcomes
    await until(lambda: descriptors() <= at_the_start)


async def test_sick_workers_of_every_kind_hang_no_request_and_leak_no_load(cluster, deploy, brisk, monkeypatch):
    """One prefill and one decode worker stay well. The others fall ill and recover at random."""
    monkeypatch.setattr("fastlb.fleet.worker.ASK_SECS", 0.4)
    monkeypatch.setattr("fastlb.fleet.monitor.DEAD_SECS", 0.8)
    fleet = await deploy(3, 3, cb_timeout_duration_secs=0.2, request_timeout_secs=4, prometheus_port=0)
    rng, outcomes, stalls = random.Random(SEED), Counter(), []

    def silence(engine, fault, path):
        stalls.append(engine.inject(fault, path, times=None))

    ailments = [
        lambda engine: engine.inject(FailInside(after=3), times=None),
        lambda engine: engine.inject(Cut(1), times=None),
        lambda engine: engine.inject(Refuse(400), times=None),
        lambda engine: engine.inject(Refuse(404), "*", times=None),
        lambda engine: setattr(engine, "bootstrap_blocked", True),
        lambda engine: setattr(engine, "status", "draining"),
        lambda engine: silence(engine, Hold(), None),
        lambda engine: silence(engine, Stall(), "*"),
        lambda engine: engine.restart(),
        lambda engine: engine.restart(version=rng.choice(["1.0.1", "1.0.2"])),
    ]

    async def client(user):
        for turn in itertools.takewhile(lambda _: ailments, itertools.count()):
            body = {"text": f"{user} {turn}", "stream": rng.random() < 0.7, **rng.choice(SHAPES)}
            reply = await fleet.post("/generate", body)
            outcomes["refused" if reply.status in (400, 404) else outcome(reply, body)] += 1

    def cure(engine):
        engine.heal()
        engine.bootstrap_blocked, engine.status = False, "up"

    rng.shuffle(ailments)
    async with asyncio.TaskGroup() as group:
        for user in range(8):
            group.create_task(client(user))
        while ailments:
            cure(engine := rng.choice(fleet.prefills[1:] + fleet.decodes[1:]))
            if asyncio.iscoroutine(falling_ill := ailments.pop()(engine)):
                await falling_ill
            await asyncio.sleep(0.4)
        for engine in fleet.engines:
            cure(engine)
        for stall in stalls:
            stall.release()
    await fleet.settled()
    assert outcomes["whole"] > 0.6 * outcomes.total() > 0, outcomes
    assert await fleet.metric("fastlb_endings_total") - await fleet.metric("fastlb_endings_total", phase="control") == (
        outcomes.total()
    )
    assert [await fleet.metric(f"fastlb_requests_{name}") for name in ("active", "held")] == [0, 0]


@pytest.mark.parametrize("has_faults", [False, True], ids=["updates alone fail nothing", "with faults"])
async def test_no_answer_mixes_weights_whatever_the_operators_do(deploy, has_faults):
    fleet = await deploy(
        3, 3, engine={"token_delay": 0.001}, hold_timeout_secs=2 if has_faults else 20, max_concurrent_requests=6
    )
    rng, trainer, versions, served, running = random.Random(SEED), Trainer(fleet), [BASE], [], {}

    async def client(user):
        for turn in itertools.count():
            prompt, fields = (
                f"{user} {turn} " * rng.choice([1, 1000]),
                {"rid": f"{user}-{turn:06}", **rng.choice(SHAPES)},
            )
            running[user] = fields["rid"]
            reply = await fleet.generate(text=prompt, **fields)
            assert has_faults or reply.status == 200, reply
            results = [] if reply.status != 200 else reply.json if isinstance(reply.json, list) else [reply.json]
            texts = {each["text"] for each in results if each["meta_info"]["finish_reason"]["type"] == "length"}
            assert not texts or any(texts == {expected_text(prompt, weights)} for weights in versions), reply
            served.extend(texts)

    async def from_disk(engine):
        versions.append(f"/disk{len(versions)}")
        await trainer.from_disk(versions[-1], abort_all_requests=rng.random() < 0.5)

    async def broadcast(engine):
        await from_disk(engine)  # a broadcast changes some tensors only, so all must start alike
        await trainer.init()
        versions.append(f"{versions[-1]}+a+b")
        await trainer.batch("a", flush_cache=False)
        await trainer.batch("b")
        await trainer.call(DESTROY, group_name="g")

    async def pause(engine):
        await trainer.must("/pause_generation")
        await from_disk(engine)
        await trainer.must("/continue_generation")

    async def missed_update(engine):
        engine.inject(FailInside(400), "/update_weights_from_disk")
        await from_disk(engine)

    async def restart(engine):
        await engine.kill()
        await fleet.health_becomes(engine, False)  # a real one takes far longer to start than a connect to end
        await engine.start()

    async def rejoin(engine):
        await fleet.remove(engine)
        await fleet.add(engine)

    async def switch(engine):
        for role in ("decode", "prefill") if engine.role == "prefill" else ("prefill", "decode"):
            wish = {"new_role": role, "decode_cuda_graph_memory_gb": 0, "force": True}
            await trainer.call("/pd_role_switch", worker_url=engine.url, **wish)

    async def abort(engine):
        await trainer.must("/abort_request", rid=rng.choice(list(running.values())), abort_all=rng.random() < 0.3)

    async def fault(engine):
        engine.inject(rng.choice([Reset, FailInside])())

    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(client(user)) for user in range(8)]
        for _ in range(30):
            await asyncio.sleep(rng.random() / 30)
            faults = [missed_update, restart, switch, fault] * has_faults
            action = rng.choice([from_disk, broadcast, pause, rejoin, abort, *faults])
            await action(rng.choice(fleet.engines))
        await from_disk(None)
        await until(lambda: len(served) > 20)
        for task in clients:
            task.cancel()
    assert await trainer.serving(versions[-1])
