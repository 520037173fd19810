"""Requests that wait in the router for a prefill worker."""

import asyncio
import base64
import random
from collections import Counter

import pytest

from tests.standin import FailInside, Hold, Stall
from tests.support import CHAT, error_message, essence, sampling, until

from .support import SMALL_STEPS, held, is_aborted, is_finished, prompt, release


async def test_decode_reserves_nothing_for_a_held_request_and_the_shortest_goes_first(busy):
    pair, holds, tasks = await busy(fields=lambda at: {"text": prompt(at, [2000, 9000, 3000, 6000][at])})
    assert len(pair.decode.generations) == 1
    release(holds)
    assert all(map(is_finished, await asyncio.gather(*tasks)))
    assert [len(call.json["text"]) for call in pair.prefill.generations] == [2000, 3000, 6000, 9000]


@pytest.mark.parametrize(("enabled", "order"), [(True, [0, 3, 2, 1]), (False, [0, 1, 2, 3])])
async def test_priority_counts_where_the_engines_use_it(busy, enabled, order):
    engine = {"extra_info": SMALL_STEPS["extra_info"] | {"enable_priority_scheduling": enabled}}
    pair, holds, tasks = await busy(fields=lambda at: {"priority": at}, engine=engine)
    release(holds)
    await asyncio.gather(*tasks)
    assert [call.json["priority"] for call in pair.prefill.generations] == order


@pytest.mark.parametrize(
    "options",
    [
        {"disable_prefill_queue": True},
        {"policy": "round_robin"},
        {"engine": {"extra_info": SMALL_STEPS["extra_info"] | {"schedule_policy": "shortest-prefill-first"}}},
        {"engine": {"extra_info": SMALL_STEPS["extra_info"] | {"pp_size": 2}}},
        {"engine": {"extra_info": SMALL_STEPS["extra_info"] | {"enable_dp_attention": True}, "dp_size": 2}},
    ],
    ids=["the flag", "another policy", "shortest-prefill-first", "a pipeline", "DP attention"],
)
async def test_what_turns_the_queue_off(deploy, options):
    pair = await deploy(**{"engine": SMALL_STEPS} | options)
    hold = pair.prefill.inject(Hold(), times=None)
    tasks = [pair.generate(text=prompt(at)) for at in range(6)]
    await until(lambda: len(pair.prefill.jobs) == 6, patience=3)
    hold.release()
    await asyncio.gather(*tasks)


async def test_a_group_is_one_miss_and_seven_hits(deploy):
    pair = await deploy(4, 2)
    reply = await pair.generate(text=prompt(0, 4000), **sampling(n=8))
    assert Counter(answer["meta_info"]["cached_tokens"] > 0 for answer in reply.json) == {False: 1, True: 7}


@pytest.mark.parametrize("ending", ["failure", "abort", "client leaves"])
async def test_siblings_go_when_their_first_copy_ends_badly(pair, ending):
    hold = pair.prefill.inject(Hold())
    first = pair.generate(text=prompt(0), rid="first")
    await hold.hit.wait()
    siblings = [pair.generate(text=prompt(0)) for _ in range(3)]
    await until(lambda: held(pair) == 3)
    if ending == "failure":
        next(iter(pair.prefill.jobs)).call.connection.reset()
    elif ending == "abort":
        await pair.post("/abort_request", {"rid": "first"})
    else:
        first.cancel()
    async with asyncio.timeout(3):
        assert all(map(is_finished, await asyncio.gather(*siblings)))
    await asyncio.wait([first])


async def test_a_prompt_that_waits_for_decode_does_not_idle_its_prefill_worker(deploy, monkeypatch):
    monkeypatch.setattr("fastlb.policies.cache_aware.pace.BLIND_SECS", 60.0)
    pair = await deploy(engine=SMALL_STEPS)
    no_room = pair.decode.inject(Hold())
    long = pair.generate(text=prompt(0, 20_000))
    await no_room.hit.wait()
    async with asyncio.timeout(10):
        assert is_finished(await pair.generate(text=prompt(1, 200)))
    no_room.release()
    assert is_finished(await long)


async def test_no_sibling_waits_for_a_leader_that_is_not_computing(pair):
    loading = pair.prefill.inject(Stall())
    leader = pair.generate(text=prompt(0, 40_000) + "What is in this video?")
    await loading.hit.wait()
    async with asyncio.timeout(10):
        assert is_finished(await pair.generate(text=prompt(0, 40_000) + "Who wrote this?"))
    loading.release()
    assert is_finished(await leader)


@pytest.mark.parametrize("call", ["/update_weights_from_disk", "/release_memory_occupation"])
async def test_a_drain_waits_for_the_held_samples_of_a_request_that_has_begun(pair, call):
    hold = pair.prefill.inject(Hold())
    group = pair.generate(text=prompt(0, 4000), **sampling(n=4))
    await until(lambda: held(pair) == 3)
    change = pair.post(call, {"model_path": "/new"})
    await until(lambda: pair.router._fleet.gate.draining)
    hold.release()
    assert len({answer["text"] for answer in (await group).json}) == 1
    assert (await change).status == 200


async def test_no_sibling_waits_where_the_cache_is_off(deploy):
    pair = await deploy(engine={"extra_info": {"disable_radix_cache": True}})
    hold = pair.prefill.inject(Hold(), times=None)
    group = pair.generate(text=prompt(0), **sampling(n=8))
    await until(lambda: len(pair.prefill.jobs) == 8, patience=3)
    hold.release()
    await group


async def test_a_held_request_can_be_aborted_or_left(busy):
    pair, holds, (running, aborted, left, kept) = await busy(fields=lambda at: {"rid": f"r{at}"})
    await pair.post("/abort_request", {"rid": "r1"})
    left.cancel()
    assert is_aborted(await aborted)
    await until(lambda: held(pair) == 1)
    release(holds)
    assert is_finished(await running) and is_finished(await kept)
    assert [call.json["rid"] for call in pair.prefill.generations] == ["r0", "r3"]


async def test_a_held_request_times_out(busy):
    pair, _, tasks = await busy(request_timeout_secs=0.6)
    assert {reply.status for reply in await asyncio.gather(*tasks)} == {504}
    assert not held(pair)


async def test_held_requests_outlive_their_worker(busy, cluster):
    pair, holds, (running, *waiting) = await busy()
    await pair.add(other := await cluster.start("prefill", **SMALL_STEPS))
    await pair.remove(pair.prefill)
    assert all(map(is_finished, await asyncio.gather(*waiting))) and len(other.generations) == 3
    release(holds)
    assert is_finished(await running)


async def test_held_requests_fail_when_no_worker_is_left(busy):
    pair, _, tasks = await busy()
    await pair.prefill.kill()
    assert {reply.status for reply in await asyncio.gather(*tasks)} == {503}


async def test_held_bodies_count_as_buffered(busy):
    pair, holds, tasks = await busy(max_buffered_bytes=400_000, fields=lambda at: {"text": prompt(at, 90_000)})
    assert "--max-buffered-bytes" in error_message(await pair.generate(text=prompt("more", 90_000)))
    release(holds)
    await asyncio.gather(*tasks)


async def test_queue_size_does_not_bound_the_queue(busy):
    _, holds, tasks = await busy(waiting=40, queue_size=2, max_concurrent_requests=1000)
    release(holds)
    assert all(map(is_finished, await asyncio.gather(*tasks)))


async def test_a_pause_that_aborts_ends_held_requests_too(busy):
    pair, _, tasks = await busy()
    await pair.post("/pause_generation", {"mode": "abort"})
    assert all(map(is_aborted, await asyncio.gather(*tasks)))
    await pair.post("/continue_generation", {})


async def test_nothing_held_is_sent_during_a_pause(busy):
    pair, holds, tasks = await busy()
    await pair.post("/pause_generation", {"mode": "in_place"})
    pair.router._dispatchers.base.scheduler.send_all()  # Otherwise no turn would come, since prefill is stuck.
    await until(lambda: not held(pair))
    assert len(pair.prefill.generations) == 1
    release(holds)
    await pair.post("/continue_generation", {})
    assert all(map(is_finished, await asyncio.gather(*tasks)))


@pytest.mark.parametrize("path", ["/generate", "/v1/chat/completions", "/v1/completions"])
@pytest.mark.parametrize("stream", [False, True])
async def test_true_hits_are_counted_and_the_client_sees_nothing_of_it(deploy, reference, path, stream):
    pair = await deploy(prometheus_port=0)
    body = {"/generate": {"text": prompt(0)}, "/v1/completions": {"prompt": prompt(0)}}.get(path, CHAT)
    body = body | {"stream": stream}
    for _ in range(2):
        assert essence(await pair.post(path, body)) == essence(await reference.post(path, body))
    await pair.settled()
    (tokens,) = map(len, pair.prefill.cache)
    assert await pair.metric("fastlb_prompt_tokens_total") == 2 * tokens
    assert await pair.metric("fastlb_cached_tokens_total") == tokens - 1


@pytest.mark.parametrize("usage", [False, True])
async def test_prefills_refusal_has_only_the_events_that_the_client_asked_for(pair, usage):
    pair.prefill.inject(FailInside(400, "too long"))
    body = CHAT | {"stream": True, "stream_options": {"include_usage": usage}}
    reply = await pair.post("/v1/chat/completions", body)
    assert "too long" in reply.text and ("prompt_tokens" in reply.text) is usage


def image(seed):
    return "data:image/png;base64," + base64.b64encode(random.Random(seed).randbytes(20_000)).decode()


@pytest.mark.parametrize("media", [image, "https://files.example/scans/{}.png".format], ids=["inline", "by URL"])
@pytest.mark.parametrize("field", ["image_data", "video_data", "audio_data"])
async def test_one_instruction_with_new_media_spreads_and_the_same_media_stay(deploy, field, media):
    fleet = await deploy(4, 1)
    bodies = [{"text": prompt("instruction"), field: media(seed)} for seed in range(16)]
    homes = [await fleet.served_by(body) for body in bodies]
    assert set(Counter(homes).values()) == {4}
    assert [await fleet.served_by(body) for body in bodies[::-3]] == homes[::-3]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": prompt(0)}]}, "reasoning_effort"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": prompt(0)}]}, "chat_template_kwargs"),
        ("/v1/messages", {"messages": [{"role": "user", "content": prompt(0)}], "max_tokens": 2}, "thinking"),
        ("/v1/responses", {"input": prompt(0)}, "reasoning"),
        ("/v1/embeddings", {"input": prompt(0)}, "image_data"),
        ("/v1/rerank", {"query": "which?"}, "documents"),
        ("/v1/score", {"query": "which?"}, "items"),
    ],
)
async def test_whatever_changes_the_tokens_changes_the_key(deploy, path, body, field):
    fleet = await deploy(0, 0, 4)
    for seed in (1, 2, 3, 4, 2, 2):
        await fleet.post(path, body | {field: [prompt(seed, 300)]})
    assert sorted(len(engine.calls_to(path)) for engine in fleet.plains) == [1, 1, 1, 3]


@pytest.mark.parametrize("caches", [False, True])
async def test_a_conversation_stays_on_a_decode_worker_that_has_a_cache(deploy, caches):
    fleet = await deploy(1, 3, engine={"extra_info": {"disaggregation_decode_enable_radix_cache": caches}})
    homes = {await fleet.served_by({"text": prompt(0, 2000 * turn)}, among=fleet.decodes) for turn in range(1, 7)}
    assert len(homes) == (1 if caches else 3)


async def test_a_decode_cache_gives_way_to_load(deploy):
    fleet = await deploy(1, 2, engine={"extra_info": {"disaggregation_decode_enable_radix_cache": True}})
    holds = [each.inject(Hold(after=1), times=None) for each in fleet.decodes]
    tasks = [fleet.generate(text=prompt(0, 2000 + 10 * at)) for at in range(20)]
    await until(lambda: sum(len(each.jobs) for each in fleet.decodes) == 20)
    assert min(len(each.jobs) for each in fleet.decodes) >= 7
    release(holds)
    await asyncio.gather(*tasks)
