"""Silence is a reason for suspicion, and no proof."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from tests.standin import Hold, Refuse, Stall
from tests.support import STREAMED, is_whole, sampling, stays_pending, tell, until

pytestmark = pytest.mark.usefixtures("brisk")

SILENT = "produced nothing"
PROBING = {"health_check_timeout_secs": 0.15}


def sendings(fleet, text):
    return [call.json["text"] for engine in fleet.decodes + fleet.plains for call in engine.generations].count(text)


async def send_until_out(fleet, engine, why=SILENT, **fields):
    """Send different streams until the worker is out. Returns their tasks, by their prompts."""
    tasks = {}

    async def is_out():
        text = f"prompt {len(tasks)}"
        tasks[text] = fleet.generate(text=text, **{"stream": True} | fields)
        await asyncio.sleep(0.02)
        return await fleet.is_out(engine, why)

    await until(is_out)
    return tasks


async def are_whole(tasks):
    return all([is_whole(await task, text) for text, task in tasks.items()])


async def stay_in_service(fleet, seconds=1.5):
    for _ in range(int(seconds / 0.05)):
        assert await fleet.healthy() == fleet.engines
        await asyncio.sleep(0.05)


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
    assert await are_whole(await send_until_out(fleet, sick))
    assert await fleet.share(sick) == 0
    assert len(await fleet.healthy()) == len(fleet.engines) - 1
    assert f"{sick.url} is out: it has {SILENT}" in caplog.text


async def test_unstreamed_request_stays_on_a_silent_worker_which_is_back_once_it_answers(deploy):
    fleet = await deploy(0, 0, 2, policy="round_robin")
    hold = fleet.plain.inject(Hold(), times=None)
    answer = fleet.generate(text="long")
    await hold.hit.wait()
    assert await are_whole(await send_until_out(fleet, fleet.plain))
    async with producing(fleet, fleet.plains[1]):
        await asyncio.sleep(2)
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


async def test_long_prefill_takes_nobody_out_and_restarts_nothing(deploy):
    fleet, prompt = await deploy(2, 2, policy="round_robin"), "long " * 20_000
    hold = fleet.prefill.inject(Hold(), times=None)  # The others wait behind it.
    tasks = {prompt: fleet.generate(text=prompt, stream=True)}
    await hold.hit.wait()
    for at in range(10):
        tasks[f"prompt {at}"] = fleet.generate(text=f"prompt {at}", stream=True)
        await stay_in_service(fleet, 0.15)
    hold.release()
    assert await are_whole(tasks) and {sendings(fleet, text) for text in tasks} == {1}


VIDEO = {"type": "video_url", "video_url": {"url": "https://media.example/a.mp4"}}
SLOW_STARTS = {
    "one prompt": [("/generate", {"text": "slow"})],
    "copies of a prompt": [("/generate", {"text": "slow"})] * 12,
    "videos beside the text": [("/generate", {"text": f"slow {at}", "video_data": "a.mp4"}) for at in range(12)],
    "videos in chats": [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"text": f"slow {at}"}, VIDEO]}]})
        for at in range(12)
    ],
}


class SlowStart(Stall):
    """An engine loads media before its scheduler sees the request."""

    async def on_request(self, call):
        if b"slow" in call.body:
            await self.wait()


@pytest.mark.parametrize("requests", SLOW_STARTS)
@pytest.mark.parametrize("counts", [(2, 3, 0), (0, 0, 3)], ids=["pairs", "plain"])
async def test_slow_first_token_takes_nobody_out_and_is_sent_once(deploy, counts, requests):
    fleet, loading = await deploy(*counts), SlowStart()
    for engine in fleet.engines:
        engine.inject(loading, times=None)
    slow = []
    for at, (path, body) in enumerate((SLOW_STARTS[requests] + [(None, None)] * 12)[:12]):
        slow += [fleet.post(path, body | {"stream": True})] if path else []
        assert is_whole(await fleet.generate(text=f"quick {at}"), f"quick {at}")
        await stay_in_service(fleet, 0.1)
    await stay_in_service(fleet, 0.7)
    loading.release()
    assert all(reply.status == 200 and reply.complete for reply in await asyncio.gather(*slow))
    assert sum(b"slow" in call.body for each in fleet.decodes + fleet.plains for call in each.generations) == len(slow)


async def test_workers_that_wait_for_a_full_partner_stay_in_service(deploy):
    fleet = await deploy(4, 1, policy="round_robin")
    fleet.decode.extra_load = {"num_waiting_reqs": 12}
    full, tasks = fleet.decode.inject(Hold(), times=None), {}
    for at in range(12):
        tasks[f"prompt {at}"] = fleet.generate(text=f"prompt {at}", stream=True)
        await stay_in_service(fleet, 0.15)
    full.release()
    assert await are_whole(tasks) and {sendings(fleet, text) for text in tasks} == {1}


@pytest.mark.parametrize("counts", [(2, 2, 0), (0, 0, 2)], ids=["decode", "plain"])
async def test_worker_that_never_generates_is_found_although_its_clients_give_up(deploy, counts):
    fleet = await deploy(*counts)
    sick, sent = fleet.decode or fleet.plain, 0
    sick.inject(Hold(), times=None)
    while not await fleet.is_out(sick, SILENT):
        asyncio.get_running_loop().call_later(0.2, fleet.generate(text=f"prompt {(sent := sent + 1)}").cancel)
        await asyncio.sleep(0.03)
    assert len(await fleet.healthy()) == len(fleet.engines) - 1


@pytest.mark.parametrize("is_full", [False, True])
async def test_handshakes_that_hang_are_found_although_clients_give_up_unless_decode_is_full(deploy, is_full):
    fleet = await deploy(3, 2, policy="round_robin")
    fleet.decode.inject(Hold(), times=None)
    fleet.decode.extra_load = {"num_waiting_reqs": 1 + is_full, "disaggregation": {"decode_transfer_queue_reqs": 1}}
    for at in range(60):
        asyncio.get_running_loop().call_later(0.3, fleet.generate(text=f"prompt {at}", stream=True).cancel)
        await asyncio.sleep(0.03)
    if is_full:
        assert await fleet.healthy() == fleet.engines
    else:
        await until(lambda: fleet.is_out(fleet.decode, "handshakes"))
        assert await fleet.healthy() == [engine for engine in fleet.engines if engine is not fleet.decode]


async def test_worker_that_is_silent_on_one_request_is_given_more_although_the_policy_avoids_it(deploy):
    fleet = await deploy(0, 0, 3)
    hold = fleet.plain.inject(Hold(), times=None)
    first = fleet.generate(text="first", stream=True)
    await hold.hit.wait()
    assert await are_whole(await send_until_out(fleet, fleet.plain) | {"first": first})


async def test_stream_moves_once_and_clears_its_first_worker_if_it_meets_the_same_again(deploy):
    fleet, loading = await deploy(0, 0, 2, policy="round_robin"), SlowStart()
    for engine in fleet.plains:
        engine.inject(loading, times=None)
    slow = {}
    while not await fleet.is_out(fleet.plain, SILENT):  # The slow prompts all meet one worker.
        text = f"slow {len(slow)}"
        slow[text] = fleet.generate(text=text, stream=True)
        await until(lambda text=text: sendings(fleet, text))
        await fleet.generate()
        await asyncio.sleep(0.05)
    await fleet.health_becomes(fleet.plain, True)
    loading.release()
    assert await are_whole(slow) and max(sendings(fleet, text) for text in slow) == 2


@pytest.mark.parametrize("role", ["prefill", "decode", "plain"])
async def test_hung_scheduler_is_called_hung_and_loses_all_requests_that_have_no_output(deploy, role):
    fleet = await deploy(*((0, 0, 2) if role == "plain" else (2, 2, 0)), policy="round_robin", **PROBING)
    (sick := getattr(fleet, role)).hang()
    tasks = {"first": fleet.generate(text="first")}
    await until(lambda: sick.jobs)
    tasks |= await send_until_out(fleet, sick, "hung", stream=False)
    await until(lambda: sick.has_failed_probe)
    while not all(task.done() for task in tasks.values()):
        assert is_whole(await fleet.generate()) and await fleet.is_out(sick, "hung")
    assert await are_whole(tasks) and len(await fleet.healthy()) == len(fleet.engines) - 1
    sick.heal()
    await fleet.health_becomes(sick, True)


async def test_router_whose_only_decode_worker_is_hung_stays_unready(deploy):
    pair = await deploy(health_check_interval_secs=0.05, **PROBING)
    pair.decode.hang()
    await until(lambda: pair.decode.has_failed_probe)
    await until(lambda: pair.is_out(pair.decode, "hung"))
    await asyncio.sleep(0.3)
    assert (await pair.get("/readiness")).status == 503


@pytest.mark.parametrize("case", ["no /ready", "no health checks", "paused alone"])
async def test_nothing_moves_without_proof_where_a_hang_may_be_a_pause(deploy, case):
    options = {"no /ready": {"engine": {"version": "0.5.16"}}, "no health checks": {"disable_health_check": True}}
    fleet = await deploy(0, 0, 2, policy="round_robin", **options.get(case, {}), **PROBING)
    hold = fleet.plain.inject(Hold(), times=None)
    tasks = {f"prompt {at}": fleet.generate(text=f"prompt {at}", stream=at < 4) for at in range(8)}
    await until(lambda: len(fleet.plain.jobs) == 4)
    await tell([fleet.plain], "/pause_generation", mode="in_place")
    async with producing(fleet, fleet.plains[1]):
        await asyncio.sleep(2.5)
    assert not await fleet.is_out(fleet.plain, "hung")
    hold.release()
    await tell([fleet.plain], "/continue_generation")
    assert await are_whole(tasks) and {sendings(fleet, text) for text in tasks} == {1}


async def test_pause_of_the_router_itself_is_blamed_on_nobody(deploy, monkeypatch, caplog):
    monkeypatch.setattr("fastlb.fleet.worker.ASK_SECS", 0.3)
    monkeypatch.setattr("fastlb.fleet.monitor.DEAD_SECS", 0.8)
    fleet = await deploy(0, 0, 2, policy="round_robin")
    hold, poll = fleet.plain.inject(Hold(), times=None), fleet.plain.inject(Stall(), "/v1/loads")
    tasks = {f"prompt {at}": fleet.generate(text=f"prompt {at}", stream=True) for at in range(8)}
    await poll.hit.wait()
    await until(lambda: len(fleet.plain.jobs) == 4)
    time.sleep(1.5)
    await asyncio.sleep(0.02)
    poll.release()
    hold.release()
    assert await are_whole(tasks) and {sendings(fleet, text) for text in tasks} == {1}
    assert "is out" not in caplog.text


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
    hold = fleet.plain.inject(Hold(), times=None)
    answer = fleet.generate(text="long")
    await hold.hit.wait()
    assert await are_whole(await send_until_out(fleet, fleet.plain))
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


TOOL = {"type": "function", "function": {"name": "read", "parameters": {"properties": {"file": {"type": "string"}}}}}
REQUESTS = {
    "media": lambda at: ("/generate", {"text": f"prompt {at}", "image_data": "a.png", "stream": True}),
    "equal prompts": lambda at: ("/generate", {"text": "prompt", "stream": True}),
    "a tool that takes a file": lambda at: (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": f"prompt {at}"}], "tools": [TOOL], "stream": True},
    ),
}


@pytest.mark.parametrize("kind", REQUESTS)
async def test_worker_that_never_generates_is_found_under_any_traffic_and_keeps_no_stream(deploy, kind):
    fleet = await deploy(0, 0, 3)
    fleet.plain.inject(Hold(), times=None)
    tasks = []
    async with producing(fleet, fleet.plains[1]), asyncio.timeout(10):
        while not await fleet.is_out(fleet.plain, SILENT):
            tasks.append(fleet.post(*REQUESTS[kind](len(tasks))))
            await asyncio.sleep(0.05)
        assert {reply.status for reply in await asyncio.gather(*tasks)} == {200}


@pytest.mark.parametrize("options", [{"engine": {"version": "0.5.16"}}, {"disable_retries": True}], ids=str)
async def test_no_stream_is_risked_on_a_silent_worker_if_it_could_not_move(deploy, options):
    fleet = await deploy(0, 0, 3, **options)
    hold, tasks = fleet.plain.inject(Hold(), times=None), {}
    for at in range(30):
        tasks[f"prompt {at}"] = fleet.generate(text=f"prompt {at}", stream=True)
        await asyncio.sleep(0.04)
    assert len(fleet.plain.generations) == 1
    hold.release()
    assert await are_whole(tasks)


async def test_silent_worker_is_taken_out_however_many_others_are(deploy):
    fleet = await deploy(0, 0, 4, policy="round_robin")
    for sick in fleet.plains[:2]:
        sick.inject(Hold(), times=None)
        assert await are_whole(await send_until_out(fleet, sick))
    assert await fleet.healthy() == fleet.plains[2:]


async def test_hung_scheduler_that_has_failed_another_router_s_probe_is_not_called_paused(deploy, monkeypatch):
    monkeypatch.setattr("fastlb.fleet.health.probes._FAILING_SECS", 0.1)
    fleet = await deploy(0, 0, 2, **PROBING)
    await until(lambda: len(fleet.plain.calls_to("/v1/loads")) > 3)
    fleet.plain.hang()
    await asyncio.sleep(0.6)
    fleet.plain.has_failed_probe = True
    await until(lambda: fleet.is_out(fleet.plain, "hung"))


@pytest.mark.parametrize("loads", [5, {"a": 1}, [{"num_waiting_reqs": 1e308, "timestamp": "x", "queues": []}] * 2])
async def test_odd_loads_are_no_trouble(deploy, caplog, loads):
    fleet = await deploy(0, 0, 1)
    fleet.plain.inject(Refuse(200, {"loads": loads}), "/v1/loads", times=None)
    await stay_in_service(fleet, 0.3)
    assert "Traceback" not in caplog.text
