"""Silence is a reason for suspicion, and no proof."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.standin import Hold, Stall
from tests.support import STREAMED, is_whole, sampling, stays_pending, tell, until

pytestmark = pytest.mark.usefixtures("brisk")

SILENT = "produced nothing"


@asynccontextmanager
async def producing(fleet, *engines):
    """Keep these engines producing, through the router, with requests that name them."""

    async def keep_busy(engine):
        path = f"/workers/{(await fleet.worker(engine))['id']}/generate"
        while True:
            await fleet.post(path, STREAMED)
            await asyncio.sleep(0.02)

    tasks = [asyncio.create_task(keep_busy(engine)) for engine in engines]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


@pytest.mark.parametrize("fault", ["never generates", "frozen"])
@pytest.mark.parametrize("role", ["prefill", "decode", "plain"])
async def test_silent_worker_gets_nothing_new_and_its_waiting_streams_move(deploy, caplog, role, fault):
    counts = {"prefill": (2, 3, 0), "decode": (3, 2, 0), "plain": (0, 0, 2)}[role]
    fleet = await deploy(*counts, policy="round_robin")
    sick = getattr(fleet, role)
    sick.inject(*((Hold(), None) if fault == "never generates" else (Stall(), "*")), times=None)
    answers = []
    while not await fleet.is_out(sick, SILENT):
        answers.append(fleet.generate(stream=True))
        await asyncio.sleep(0.02)
    assert all(map(is_whole, await asyncio.gather(*answers)))
    assert await fleet.share(sick) == 0
    assert len(await fleet.healthy()) == len(fleet.engines) - 1
    assert f"{sick.url} is out: it has {SILENT}" in caplog.text


async def test_unstreamed_request_stays_on_a_silent_worker_which_is_back_once_it_answers(deploy):
    fleet = await deploy(0, 0, 2, policy="round_robin")
    hold = fleet.plain.inject(Hold(after=3))
    answer = fleet.generate(text="long")
    await hold.hit.wait()
    async with producing(fleet, fleet.plains[1]):
        await until(lambda: fleet.is_out(fleet.plain, SILENT))
        await asyncio.sleep(0.3)
    hold.release()
    assert is_whole(await answer, "long")
    assert [call.json["text"] for engine in fleet.engines for call in engine.generations].count("long") == 1
    await fleet.health_becomes(fleet.plain, True)


async def test_worker_whose_counters_move_is_not_silent(deploy):
    fleet = await deploy(0, 0, 2, policy="round_robin", engine={"counts_steps": True, "token_delay": 0.01})
    answer = fleet.generate(**sampling(max_new_tokens=120))
    await until(lambda: fleet.plain.generations)
    async with producing(fleet, fleet.plains[1]):
        while not answer.done():
            assert await fleet.healthy() == fleet.engines
            await asyncio.sleep(0.05)


async def test_long_prefill_is_never_restarted(deploy):
    fleet, prompt = await deploy(2, 2, policy="round_robin"), "long " * 20_000
    hold = fleet.prefill.inject(Hold())
    answer = fleet.generate(text=prompt, stream=True)
    await hold.hit.wait()
    fleet.prefill.inject(Hold(), times=None)  # The others wait behind it, and may move.
    others = []
    while not await fleet.is_out(fleet.prefill, SILENT):
        others.append(fleet.generate(stream=True))
        await asyncio.sleep(0.02)
    assert all(map(is_whole, await asyncio.gather(*others)))
    hold.release()
    assert is_whole(await answer, prompt)
    assert [call.json["text"] for engine in fleet.prefills for call in engine.generations].count(prompt) == 1


async def test_when_a_whole_role_is_silent_the_router_waits(deploy):
    fleet, hold = await deploy(2, 2, policy="round_robin"), Hold()
    for engine in fleet.prefills:
        engine.inject(hold, times=None)
    answers = [fleet.generate(stream=True) for _ in range(4)]
    await asyncio.sleep(1.2)
    assert await fleet.healthy() == fleet.engines
    hold.release()
    assert all(map(is_whole, await asyncio.gather(*answers)))
    assert sum(len(engine.generations) for engine in fleet.prefills) == 4


async def test_silence_is_not_judged_without_health_checks(deploy):
    fleet = await deploy(0, 0, 2, policy="round_robin", disable_health_check=True)
    hold = fleet.plain.inject(Hold())
    answer = fleet.generate(stream=True)
    await hold.hit.wait()
    async with producing(fleet, fleet.plains[1]):
        await asyncio.sleep(1.2)
    assert await fleet.healthy() == fleet.engines and not answer.done()


async def test_dead_http_side_is_proof_even_for_the_only_worker(deploy, monkeypatch):
    monkeypatch.setattr("fastlb.fleet.worker.ASK_SECS", 0.3)
    monkeypatch.setattr("fastlb.fleet.monitor.DEAD_SECS", 0.8)
    pair = await deploy()
    pair.decode.inject(Hold(after=3))
    running = await pair.stream("/generate", STREAMED)
    pair.decode.inject(Stall(), "*", times=None)
    assert not (await running.read()).complete and "answered nothing" in running.events[-1]["error"]["message"]
    pair.decode.heal()
    await pair.health_becomes(pair.decode, True)


@pytest.mark.parametrize("version", ["1.0.1", "0.5.16"])
@pytest.mark.parametrize("stream", [False, True])
async def test_engines_that_a_trainer_paused_directly_lose_nothing(deploy, version, stream):
    checks = {"health_check_interval_secs": 0.05, "health_check_timeout_secs": 0.05, "hold_timeout_secs": 0.2}
    fleet, hold = await deploy(2, 2, policy="round_robin", engine={"version": version}, **checks), Hold(after=3)
    for engine in fleet.decodes:
        engine.inject(hold)
    answers = [fleet.generate(stream=stream) for _ in range(2)]
    await until(lambda: all(engine.jobs for engine in fleet.decodes) and not any(e.jobs for e in fleet.prefills))
    await tell(fleet.engines, "/pause_generation", mode="in_place")
    hold.release()
    answers += [fleet.generate(stream=stream) for _ in range(2)]
    await asyncio.sleep(0.6)
    answers.append(fleet.generate(stream=stream))
    await asyncio.sleep(0.6)
    assert await stays_pending(*answers)
    await tell(fleet.engines, "/continue_generation")
    assert all(map(is_whole, await asyncio.gather(*answers)))
    assert sum(len(engine.generations) for engine in fleet.decodes) == 5


async def test_busy_scheduler_is_not_taken_for_a_dead_http_side(deploy, monkeypatch):
    monkeypatch.setattr("fastlb.fleet.reader._READ_SECS", 0.1)
    monkeypatch.setattr("fastlb.fleet.monitor.DEAD_SECS", 0.4)
    fleet = await deploy(0, 0, 1, engine={"extra_info": {"tokenizer_worker_num": 2}})
    hold = fleet.plain.inject(Hold(after=3))
    answer = fleet.generate(stream=True)
    await hold.hit.wait()
    await fleet.post("/pause_generation", {"mode": "retract"})
    stall = fleet.plain.inject(Stall(), "/server_info", times=None)
    await asyncio.sleep(0.8)
    fleet.plain.heal()
    stall.release()
    hold.release()
    await fleet.post("/continue_generation", {})
    assert (await answer).complete


async def test_removing_a_worker_that_is_only_slow_lets_its_request_finish(deploy):
    fleet = await deploy(0, 0, 2, policy="round_robin")
    hold = fleet.plain.inject(Hold(after=3))
    answer = fleet.generate(text="long")
    await hold.hit.wait()
    async with producing(fleet, fleet.plains[1]):
        await until(lambda: fleet.is_out(fleet.plain, "produced nothing"))
    await fleet.remove(fleet.plain)
    hold.release()
    assert (await answer).status == 200
    assert [call.json["text"] for each in fleet.engines for call in each.generations].count("long") == 1


async def test_long_outage_does_not_delay_the_return(deploy, monkeypatch):
    monkeypatch.setattr("fastlb.fleet.monitor._WAIT_GROWTH", 10_000)
    fleet = await deploy(0, 0, 2, worker_startup_check_interval=600)
    await fleet.plain.kill()
    await fleet.health_becomes(fleet.plain, False)
    await asyncio.sleep(0.2)
    await fleet.plain.start()
    await fleet.health_becomes(fleet.plain, True)
