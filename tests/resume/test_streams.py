"""A stream that breaks goes on as if it had not, or else ends with an error."""

import asyncio

import pytest

from tests.standin import Cut, FailInside, Hold, Refuse, Stall
from tests.streams.support import lent
from tests.support import BODIES, Client, Deployment, bearer, stays_pending, tell, until

from .support import ASKS, TOKENS, answer_in, held_stream, inject_next

SPELLS = {"spells": True}
FLEETS = {"pair": (1, 2), "plain": (0, 0, 2)}


@pytest.fixture
def fleet(deploy):
    usual = {"resume_streams": True, "disable_circuit_breaker": True, "prometheus_port": 0}
    return lambda counts=(1, 2), engine=None, **options: deploy(
        *counts, engine=SPELLS | (engine or {}), **usual | options
    )


@pytest.fixture
def unbroken(cluster):
    async def answer(path, body, **engine):
        async with Client((await cluster.start(**SPELLS | engine)).url) as client:
            return answer_in(await client.post(path, body), engine.get("incremental"))

    return answer


async def broken(deployment, path, body, fault):
    engines = deployment.decodes or deployment.plains
    return await (await inject_next(engines, fault, lambda: deployment.post(path, body)))[1]


def ends_in_an_error(reply):
    return not reply.complete and "error" in reply.events[-1]


@pytest.mark.parametrize("counts", FLEETS.values(), ids=FLEETS)
@pytest.mark.parametrize("ask", ASKS)
async def test_a_cut_at_any_event_is_not_seen(fleet, unbroken, counts, ask):
    deployment, (path, body) = await fleet(counts), ASKS[ask]
    expected, cuts = await unbroken(path, body), 0
    for after in range(1, TOKENS + 5):
        cut = Cut(after, midway=after % 3 == 0)
        assert answer_in(await broken(deployment, path, body, cut)) == expected, after
        cuts += cut.hit.is_set()
    assert cuts > TOKENS // 3 and await deployment.metric("fastlb_resumes_total") > TOKENS // 4
    assert await deployment.metric("fastlb_endings_total", cause="completed", phase="done") == TOKENS + 4


@pytest.mark.parametrize("ask", ["text", "logprobs"])
async def test_incremental_streams_stay_incremental(fleet, unbroken, ask):
    deployment, (path, body) = await fleet((0, 0, 2), {"incremental": True}), ASKS[ask]
    expected = await unbroken(path, body, incremental=True)
    for after in range(1, TOKENS):
        assert answer_in(await broken(deployment, path, body, Cut(after)), True) == expected, after


@pytest.mark.parametrize("opens", [False, True])
async def test_reasoning_goes_on_as_reasoning_and_content_as_content(fleet, unbroken, opens):
    engine = {"extra_info": {"reasoning_parser": "qwen3"}, "opens_reasoning": opens}
    deployment, (path, body) = await fleet(engine=engine), ASKS["bare chat"]
    expected = await unbroken(path, body, **engine)
    assert expected[0]["delta"]["reasoning_content"] and expected[0]["delta"]["content"]
    for after in range(1, 24):
        assert answer_in(await broken(deployment, path, body, Cut(after))) == expected, after


@pytest.mark.parametrize("ask", ["text", "logprobs", "chat", "completion"])
@pytest.mark.parametrize("status", [500, 503])
async def test_a_workers_own_error_does_not_reach_the_client(fleet, unbroken, ask, status):
    deployment, (path, body) = await fleet(engine={"token_delay": 0.001}), ASKS[ask]
    reply = await broken(deployment, path, body, FailInside(status, "CUDA error", after=20))
    assert answer_in(reply) == await unbroken(path, body)
    assert [len(each.generations) for each in deployment.decodes] == [1, 1]


@pytest.mark.parametrize("ask", ["text", "chat"])
async def test_each_sample_goes_on_by_itself(fleet, unbroken, ask):
    deployment, (path, body) = await fleet(), ASKS[ask]
    body = body | {"n": 4, "seed": 1, "sampling_params": {"n": 4, "max_new_tokens": TOKENS, "sampling_seed": 1}}
    hold = deployment.decode.inject(Hold(after=10), times=None)
    reply = await deployment.stream(path, body, events=30)
    await hold.hit.wait()
    await deployment.decode.kill()
    assert answer_in(await reply.read()) == await unbroken(path, body)


@pytest.mark.parametrize("ask", ["text", "chat", "token ids"])
@pytest.mark.parametrize("event", ["death", "deadline"])
async def test_a_stream_process_hands_its_transcript_back(cluster, unbroken, ask, event):
    path, body = ASKS[ask]
    options = {"resume_streams": True, "stream_processes": 1, "engine": SPELLS | {"token_delay": 0.002}}
    async with Deployment.start(cluster, 1, 2, **options) as deployment:
        reply, engine, first = await held_stream(deployment, path, body)
        await lent(deployment)
        second = engine.generations[-1].fault = Hold(after=30)
        first.release()
        await second.hit.wait()
        await lent(deployment)
        await (engine.kill() if event == "death" else deployment.cordon(engine, "cordon?deadline_secs=0"))
        assert answer_in(await reply.read()) == await unbroken(path, body)


async def test_a_request_sees_only_two_workers_die(fleet):
    deployment = await fleet((1, 3))
    for engine in deployment.decodes:
        engine.inject(Hold(after=6))
    reply = await deployment.stream(*ASKS["text"])
    for _ in range(2):
        [engine] = await until(lambda: [each for each in deployment.decodes if each.alive and each.jobs])
        await engine.generations[-1].fault.hit.wait()
        await engine.kill()
    assert "Two workers died" in (await reply.read()).events[-1]["error"]["message"]


async def test_a_stream_can_break_twice_and_returns_to_its_prefill_worker(fleet, unbroken):
    deployment, (path, body) = await fleet((3, 2), policy="round_robin"), ASKS["logprobs"]
    for engine in deployment.decodes:
        engine.inject(Cut(after=7))
    assert answer_in(await deployment.post(path, body)) == await unbroken(path, body)
    assert sorted(len(each.generations) for each in deployment.prefills) == [0, 0, 3]


@pytest.mark.parametrize(
    ("ask", "fields"),
    [
        ("text", {"sampling_params": {"max_new_tokens": TOKENS, "regex": "a+"}}),
        ("text", {"sampling_params": {"max_new_tokens": TOKENS, "presence_penalty": 0.5}}),
        ("text", {"sampling_params": {"max_new_tokens": TOKENS, "stop_regex": "x"}}),
        ("text", {"return_routed_experts": True}),
        ("text", {"text": ["one", "two"]}),
        ("chat", {"logprobs": True}),
        ("chat", {"response_format": {"type": "json_object"}}),
        ("chat", {"tool_choice": "required"}),
        ("chat", {"user": "calls a tool"}),
        ("chat", {"frequency_penalty": "0.1"}),
        ("begun chat", {"continue_final_message": False}),
        ("/v1/messages", {"max_tokens": TOKENS}),
        ("/v1/responses", {"max_output_tokens": TOKENS}),
    ],
)
async def test_what_cannot_be_continued_rightly_ends_with_an_error(fleet, ask, fields):
    deployment, (path, body) = await fleet(), ASKS.get(ask) or (ask, BODIES[ask] | {"stream": True})
    reply = await broken(deployment, path, body | fields, Cut(after=8))
    assert ends_in_an_error(reply) and sum(len(each.generations) for each in deployment.decodes) == 1


async def test_options_that_an_sdk_sends_at_their_defaults_change_nothing(fleet, unbroken):
    deployment, (path, body) = await fleet(), ASKS["chat"]
    body = body | {"presence_penalty": 0.0, "repetition_penalty": 1.0, "logprobs": False, "tool_choice": "auto"}
    body |= {"response_format": {"type": "text"}, "regex": None, "tools": [{"type": "function"}]}
    assert answer_in(await broken(deployment, path, body, Cut(after=8))) == await unbroken(path, body)


async def test_a_workers_error_is_passed_on_where_the_stream_cannot_go_on(fleet):
    deployment, (path, body) = await fleet(engine={"extra_info": {"reasoning_parser": "gpt-oss"}}), ASKS["chat"]
    reply = await broken(deployment, path, body, FailInside(500, "CUDA error", after=20))
    assert reply.complete and b"CUDA error" in reply.body


@pytest.mark.parametrize("other", [{"label": "v2"}, {"incremental": True}], ids=["weights", "style"])
async def test_a_stream_goes_on_only_on_a_like_worker(cluster, fleet, other):
    deployment = await fleet((0, 0, 1))
    reply, engine, _ = await held_stream(deployment, *ASKS["text"])
    unlike = await cluster.start(**SPELLS | other)
    await deployment.add(unlike)
    await engine.kill()
    assert ends_in_an_error(await reply.read()) and not unlike.generations


@pytest.mark.parametrize("ask", ["text", "chat"])
async def test_a_stream_does_not_go_on_at_a_worker_that_is_updated_while_it_waits_there(fleet, brisk, ask):
    deployment = await fleet((0, 0, 2))
    reply, engine, _ = await held_stream(deployment, *ASKS[ask])
    [other] = [each for each in deployment.plains if each is not engine]
    waiting = other.inject(Hold())
    await engine.kill()
    await waiting.hit.wait()
    await tell([other], "/update_weight_version", new_version="v2", abort_all_requests=False)

    async def is_known():
        return "v2" in str(await deployment.worker(other))

    await until(is_known)
    waiting.release()
    assert ends_in_an_error(await reply.read()) and len(other.generations) == 1


async def test_a_stream_ends_with_an_error_if_no_worker_tokenizes(fleet, caplog):
    caplog.set_level("INFO", "fastlb.relay")
    deployment = await fleet()
    reply, engine, _ = await held_stream(deployment, *ASKS["chat"])
    for each in deployment.engines:
        each.inject(Refuse(500), "/tokenize", None)
    await engine.kill()
    assert ends_in_an_error(await reply.read()) and "no worker answered /tokenize" in caplog.text


async def test_past_the_budget_the_newest_stream_is_not_resumable_and_nobody_is_refused(fleet, brisk):
    deployment = await fleet((0, 0, 1), resume_buffer_bytes=30_000, max_buffered_bytes=30_000)
    path, body = ASKS["chat"]
    replies = [(await held_stream(deployment, path, body | {"user": "x" * 20_000}))[0] for _ in range(2)]
    await until(lambda: [bool(each.request.body.prefix) for each in deployment.router._relay.live] == [True, False])
    await deployment.add(await deployment.plain.cluster.start(**SPELLS))
    await deployment.plain.kill()
    assert answer_in(await replies[0].read()) and ends_in_an_error(await replies[1].read())


@pytest.mark.parametrize("moment", ["running", "waiting"])
@pytest.mark.parametrize("aborts_all", [False, True])
async def test_a_resumed_stream_can_be_aborted_and_keeps_its_output(fleet, moment, aborts_all):
    deployment = await fleet(retry_initial_backoff_ms=1 if moment == "running" else 20_000)
    reply, engine, _ = await held_stream(deployment, *ASKS["text"])
    [other] = [each for each in deployment.decodes if each is not engine]
    hold, id = other.inject(Hold(after=5)), reply.events[0]["meta_info"]["id"]
    await engine.kill()
    await until(lambda: deployment.metric("fastlb_resumes_total"))
    if moment == "running":
        await hold.hit.wait()
    await deployment.post("/abort_request", {"abort_all": True} if aborts_all else {"rid": id})
    last = answer_in(await reply.read())[0]
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    assert len(last["output_ids"]) == last["meta_info"]["completion_tokens"] == (14 if moment == "running" else 9)


async def test_a_tenant_is_charged_for_one_answer(fleet):
    deployment, (path, body) = await fleet(tenants={"a": {"keys": ["key"]}}, admin_api_key="admin"), ASKS["ids"]
    reply, engine, _ = await held_stream(deployment, path, body, headers=bearer("key"))
    await engine.kill()
    assert {event["meta_info"]["id"] for event in (await reply.read()).events[:-1]} == {"mine"}
    assert await deployment.metric("fastlb_tenant_prompt_tokens_total", tenant="a") == 2
    assert await deployment.metric("fastlb_tenant_output_tokens_total", tenant="a") == TOKENS


async def test_streams_leave_a_hung_worker(fleet, unbroken, brisk):
    deployment, (path, body) = await fleet(health_check_timeout_secs=0.2), ASKS["chat"]
    reply, engine, _ = await held_stream(deployment, path, body)
    engine.hang()
    assert answer_in(await reply.read()) == await unbroken(path, body)


# The idle timeout


@pytest.mark.parametrize("resumes", [False, True])
async def test_a_stalled_stream_is_ended_or_resumed(fleet, unbroken, resumes):
    deployment, (path, body) = await fleet(resume_streams=resumes, stream_idle_timeout_secs=0.4), ASKS["chat"]
    reply = await (await held_stream(deployment, path, body))[0].read()
    if resumes:
        assert answer_in(reply) == await unbroken(path, body)
    else:
        assert ends_in_an_error(reply) and "--stream-idle-timeout-secs" in reply.events[-1]["error"]["message"]


async def test_a_stream_that_flows_or_has_not_begun_is_not_idle(fleet):
    deployment = await fleet((0, 0, 1), {"token_delay": 0.04}, resume_streams=False, stream_idle_timeout_secs=0.8)
    hold, reply = deployment.plain.inject(Hold()), deployment.post(*ASKS["text"])
    await asyncio.sleep(1.2)
    hold.release()
    assert answer_in(await reply)


@pytest.mark.parametrize("direct", [False, True])
async def test_a_paused_worker_is_not_idle(fleet, brisk, direct):
    deployment = await fleet(resume_streams=False, stream_idle_timeout_secs=0.8)
    reply, _, hold = await held_stream(deployment, *ASKS["text"])
    await tell(deployment.engines if direct else [deployment], "/pause_generation", mode="in_place")
    hold.release()
    await asyncio.sleep(1.5)
    await tell(deployment.engines if direct else [deployment], "/continue_generation")
    assert answer_in(await reply.read())


# A cordon's deadline


async def test_at_a_deadline_all_that_can_move_does_and_the_rest_is_waited_for(fleet, unbroken, cluster):
    deployment, (path, body) = await fleet((1, 1)), ASKS["chat"]
    engine = deployment.decode
    stream = (await held_stream(deployment, path, body))[0]
    grammar, _, hold = await held_stream(deployment, path, body | {"regex": "a+"})
    engine.inject(Hold(after=3))
    whole = deployment.post(path, body | {"stream": False})
    await until(lambda: len(engine.jobs) == 3)
    await deployment.post(f"/workers/127.0.0.1:{engine.port}/cordon", {"deadline_secs": 0})
    await asyncio.sleep(0.6)
    assert len(engine.jobs) == 3  # There is nowhere to go.
    await deployment.add(await cluster.start("decode", **SPELLS))
    assert answer_in(await stream.read()) == await unbroken(path, body) and (await whole).status == 200
    await until(lambda: len(engine.jobs) == 1)
    hold.release()
    assert answer_in(await grammar.read())


async def test_nothing_moves_before_the_deadline_or_after_an_uncordon(fleet):
    deployment = await fleet()
    reply, engine, _ = await held_stream(deployment, *ASKS["text"])
    await deployment.cordon(engine, "cordon?deadline_secs=1")
    await deployment.cordon(engine, "uncordon")
    await deployment.cordon(engine, "cordon?deadline_secs=600")
    reading = asyncio.create_task(reply.read())
    await asyncio.sleep(1.3)
    assert await stays_pending(reading)
    await deployment.cordon(engine, "cordon?deadline_secs=0.1")
    assert answer_in(await reading)


async def test_a_prompt_leaves_a_cordoned_prefill_worker(fleet):
    deployment = await fleet((2, 1), resume_streams=False)
    holds = {engine: engine.inject(Hold()) for engine in deployment.prefills}
    reply = deployment.post(*ASKS["text"])
    [engine] = await until(lambda: [each for each, hold in holds.items() if hold.hit.is_set()])
    for each in deployment.prefills:
        each.heal()
    await deployment.cordon(engine, "cordon?deadline_secs=0")
    assert answer_in(await reply)


@pytest.mark.parametrize("deadline", [-1, "soon"])
async def test_a_bad_deadline_is_refused(pair, deadline):
    reply = await pair.post(f"/workers/127.0.0.1:{pair.decode.port}/cordon", {"deadline_secs": deadline})
    assert reply.status == 400 and "deadline_secs" in reply.text and not (await pair.worker(pair.decode))["cordoned"]


async def test_an_abort_reaches_a_stream_whose_seam_is_being_prepared(fleet):
    deployment = await fleet()
    reply, engine, _ = await held_stream(deployment, *ASKS["text"])
    stall = Stall()
    for each in deployment.engines:
        each.inject(stall, "/tokenize")
    await engine.kill()
    await stall.hit.wait()
    await deployment.post("/abort_request", {"rid": reply.events[0]["meta_info"]["id"]})
    stall.release()
    assert answer_in(await reply.read())[0]["meta_info"]["finish_reason"]["type"] == "abort"


async def test_a_stream_that_stalls_on_the_only_worker_ends(fleet):
    deployment = await fleet((1, 1), stream_idle_timeout_secs=0.4)
    assert ends_in_an_error(await (await held_stream(deployment, *ASKS["chat"]))[0].read())


async def test_a_moved_stream_waits_for_a_full_worker(fleet, unbroken, monkeypatch):
    monkeypatch.setattr("fastlb.dispatch.retry._BUSY_SECS", 0.01)
    deployment = await fleet((0, 0, 2))
    reply, engine, _ = await held_stream(deployment, *ASKS["chat"])
    next(each for each in deployment.plains if each is not engine).inject(Refuse(503), times=12)
    await deployment.cordon(engine, "cordon?deadline_secs=0")
    assert answer_in(await reply.read()) == await unbroken(*ASKS["chat"])


async def test_with_hold_for_workers_a_stream_outlives_a_restart_of_the_only_worker(fleet, unbroken):
    deployment = await fleet((0, 0, 1), hold_for_workers=True)
    reply, engine, _ = await held_stream(deployment, *ASKS["chat"])
    await engine.kill()
    await deployment.health_becomes(engine, False)
    await engine.start()
    assert answer_in(await reply.read()) == await unbroken(*ASKS["chat"])


async def test_a_chat_whose_ids_are_asked_for_by_a_header_is_not_resumed(fleet):
    deployment = await fleet()
    reply, engine, _ = await held_stream(deployment, *ASKS["chat"], headers={"X-SGLext-Return-Output-Ids": "1"})
    await engine.kill()
    assert ends_in_an_error(await reply.read())


async def test_the_template_is_tried_with_the_requests_own_switch_for_reasoning(fleet):
    deployment, (path, body) = await fleet(engine={"extra_info": {"reasoning_parser": "qwen3"}}), ASKS["chat"]
    await broken(deployment, path, body | {"thinking": {"type": "disabled"}}, Cut(after=8))
    [tried] = [
        call.json for each in deployment.engines for call in each.calls_to("/tokenize") if "messages" in call.json
    ]
    assert tried["thinking"] == {"type": "disabled"}


async def test_logprobs_without_ids_are_never_doubled(fleet, unbroken):
    deployment, (path, body) = await fleet(), ASKS["completion"]
    replies = [await broken(deployment, path, body | {"logprobs": 0}, Cut(after)) for after in range(1, TOKENS - 2)]
    whole, expected = [each for each in replies if each.complete], await unbroken(path, body | {"logprobs": 0})
    assert len(replies) / 2 < len(whole) < len(replies) and all(answer_in(each) == expected for each in whole)
