"""Through a pair, every route and shape gives the answer of a plain server."""

import pytest

from tests.standin import Flood, Hold, LateReply
from tests.support import BODIES, CHAT, GENERATE, STREAMED, essence, sampling, stays_pending, until

BATCH = {"text": ["one", "two two", "three three three"]}
IDS = {"input_ids": [5, 6, 7, 8]}
LOGPROBS = {"return_logprob": True, "logprob_start_len": 0}
ALL_LOGPROBS = {**LOGPROBS, "top_logprobs_num": 2, "token_ids_logprob": [9, 10], "return_text_in_logprobs": True}
EXPERTS = {"return_routed_experts": True}
COMPLETION = BODIES["/v1/completions"]
ECHO = {"echo": True, "logprobs": 2}
USAGE = {"stream_options": {"include_usage": True}}
SEEDED = {"temperature": 1, "seed": 7}


def samples(n, **params):
    return sampling(n=n, temperature=1, sampling_seed=7, **params)


SHAPES = {
    "/generate": {
        "text": GENERATE,
        "ids": IDS,
        "batch": BATCH,
        "batch of one": {"text": ["one"]},
        "batch of ids": {"input_ids": [[5, 6], [7, 8, 9]]},
        "null text beside ids": {"text": None, **IDS},
        "batch with own lengths": {**BATCH, "sampling_params": [{"max_new_tokens": n} for n in (1, 5, 3)]},
        "logprobs": GENERATE | LOGPROBS,
        "output logprobs only": {**GENERATE, "return_logprob": True},
        "logprobs from the middle": {**GENERATE, **LOGPROBS, "logprob_start_len": 3},
        "token logprobs without the prompt": {**GENERATE, "return_logprob": True, "token_ids_logprob": [9]},
        "all logprobs": GENERATE | ALL_LOGPROBS,
        "all logprobs of a batch": BATCH | ALL_LOGPROBS,
        "logprobs of some items": {**BATCH, "return_logprob": [False, True, False], "logprob_start_len": [0, 1, 0]},
        "switches present but off": {**IDS, "return_logprob": False, "return_routed_experts": False},
        "prompt that looks like keys": {"text": '"input_token_logprobs":[],"meta_info":{"}', **ALL_LOGPROBS},
        "no tokens": GENERATE | sampling(max_new_tokens=0),
        "no tokens, logprobs": GENERATE | LOGPROBS | sampling(max_new_tokens=0),
        "no tokens, output logprobs": {**GENERATE, "return_logprob": True, **sampling(max_new_tokens=0)},
        "no tokens, all logprobs": GENERATE | ALL_LOGPROBS | sampling(max_new_tokens=0),
        "no tokens for one item": {**BATCH, **LOGPROBS, "sampling_params": [{"max_new_tokens": n} for n in (2, 0, 1)]},
        "one token, all logprobs": GENERATE | ALL_LOGPROBS | sampling(max_new_tokens=1),
        "experts": IDS | EXPERTS,
        "experts of a batch": BATCH | EXPERTS | LOGPROBS,
        "experts from the middle": {**IDS, **EXPERTS, "routed_experts_start_len": 2},
        "experts of one token": IDS | EXPERTS | sampling(max_new_tokens=1),
        "n of 1": GENERATE | samples(1),
        "n": GENERATE | samples(3),
        "n without a seed": IDS | sampling(n=2, max_new_tokens=3),
        "n with a seed that wraps": GENERATE | sampling(n=4, temperature=1, sampling_seed=2**63 - 1),
        "n with seed 0": GENERATE | sampling(n=2, temperature=1, sampling_seed=0),
        "n with a rid": {**GENERATE, **samples(2), "rid": "mine"},
        "n of a batch": BATCH | samples(2),
        "n of a batch with rids": {**BATCH, **samples(2), "rid": ["a", "b", "c"]},
        "n for each item": {**BATCH, "sampling_params": [{"n": 2, "sampling_seed": seed} for seed in (1, 2, 3)]},
        "n with everything": BATCH | samples(2) | ALL_LOGPROBS | EXPERTS,
    },
    "/v1/completions": {
        "text": COMPLETION,
        "ids": {"prompt": [5, 6, 7]},
        "batch": {"prompt": ["one", "two"], **USAGE},
        "batch of ids": {"prompt": [[5, 6], [7]]},
        "logprobs": {**COMPLETION, "logprobs": 2},
        "echo": {**COMPLETION, "echo": True},
        "echo with logprobs": COMPLETION | ECHO,
        "echo with no top logprobs": {**COMPLETION, "echo": True, "logprobs": 0},
        "echo of one token": {**COMPLETION, **ECHO, "max_tokens": 1},
        "echo of a batch": {"prompt": ["one", "three"], **ECHO},
        "echo as pydantic reads it": {**COMPLETION, "echo": "true", "logprobs": "2"},
        "experts": COMPLETION | EXPERTS,
        "experts of one token": {**COMPLETION, **EXPERTS, "max_tokens": 1},
        "n": {**COMPLETION, **SEEDED, **USAGE, "n": 3},
        "n of a batch with echo": {"prompt": ["one", "three"], "n": 2, **ECHO, **SEEDED, **USAGE},
    },
    "/v1/chat/completions": {
        "text": CHAT | USAGE,
        "logprobs": {**CHAT, "logprobs": True},
        "experts": CHAT | EXPERTS,
        "experts in meta_info": {**CHAT, **EXPERTS, "return_meta_info": True},
        "n": {**CHAT, **SEEDED, "n": 3},
        "n with usage": {**CHAT, **SEEDED, **USAGE, "n": 3},
        "n with experts": {**CHAT, **SEEDED, **EXPERTS, "n": 2},
        "n as a string": {**CHAT, "temperature": 1, "seed": "7", "n": "2"},
        "n as a float": {**CHAT, **SEEDED, "n": 2.0},
        "n as null": {**CHAT, "n": None},
    },
    "/v1/responses": {"text": BODIES["/v1/responses"]},
    "/v1/messages": {"text": BODIES["/v1/messages"]},
    "/invocations": {"chat": CHAT, "chat n": {**CHAT, **SEEDED, "n": 2}, "completion": COMPLETION | ECHO},
}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(("path", "shape"), [(path, shape) for path in SHAPES for shape in SHAPES[path]])
async def test_answer_equals_a_plain_servers(pair, reference, path, shape, stream):
    body = {**SHAPES[path][shape], "stream": stream}
    expected = await reference.post(path, body)
    assert expected.status == 200
    assert essence(await pair.post(path, body)) == essence(expected)


@pytest.mark.parametrize("parameters", [None, {}, sampling(max_new_tokens=3), ALL_LOGPROBS, EXPERTS, samples(2)])
async def test_vertex_answer_equals_a_plain_servers(pair, reference, parameters):
    body = {**BODIES["/vertex_generate"], "parameters": parameters}
    assert essence(await pair.post("/vertex_generate", body)) == essence(await reference.post("/vertex_generate", body))


async def test_vertex_without_instances(pair):
    assert (await pair.post("/vertex_generate", {"instances": []})).json == []


async def test_generate_takes_put(pair, reference):
    assert essence(await pair.request("PUT", "/generate", GENERATE)) == essence(
        await reference.post("/generate", GENERATE)
    )


@pytest.mark.parametrize("stream", [1, "true", 0, "false", None])
async def test_stream_is_read_as_pydantic_reads_it(pair, reference, stream):
    path, body = "/v1/completions", {**COMPLETION, **ECHO, "n": 2, "stream": stream}
    assert essence(await pair.post(path, body)) == essence(await reference.post(path, body))


@pytest.mark.parametrize("incremental", [False, True])
async def test_every_event_carries_the_prompt_logprobs_of_its_item(deploy, reference, incremental):
    pair = await deploy(engine={"incremental": incremental})
    expected = (await reference.post("/generate", BATCH | ALL_LOGPROBS)).json
    events = (await pair.post("/generate", {**BATCH, **ALL_LOGPROBS, "stream": True})).events[:-1]
    assert len(events) > len(expected)
    for event in events:
        for key in ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs"):
            assert event["meta_info"][key] == expected[event["index"]]["meta_info"][key]


async def test_incremental_stream_gets_prefills_first_row_once(deploy, reference):
    pair = await deploy(engine={"incremental": True})
    expected = (await reference.post("/generate", GENERATE | ALL_LOGPROBS)).json["meta_info"]
    events = (await pair.post("/generate", STREAMED | ALL_LOGPROBS)).events[:-1]
    rows = [row for event in events for row in event["meta_info"]["output_token_ids_logprobs"]]
    assert rows == expected["output_token_ids_logprobs"]


async def test_long_answer_is_merged_whole(pair, reference):
    body = {"input_ids": list(range(700)), **ALL_LOGPROBS, **EXPERTS, **sampling(max_new_tokens=4), "stream": True}
    assert essence(await pair.post("/generate", body)) == essence(await reference.post("/generate", body))


@pytest.mark.parametrize("path", BODIES)
async def test_plain_worker_gets_the_clients_bytes_and_splits_n_itself(deploy, reference, path):
    router = await deploy(0, 0, 1)
    body = {**BODIES[path], "n": 2, **sampling(n=2)}
    assert essence(await router.post(path, body)) == essence(await reference.post(path, body))
    (call,) = router.plain.generations
    assert {name: value for name, value in call.json.items() if name != "return_cached_tokens_details"} == body


@pytest.mark.parametrize("body", [STREAMED, STREAMED | LOGPROBS, STREAMED | samples(2)], ids=["bare", "merge", "n"])
async def test_events_arrive_while_decode_still_runs(pair, body):
    hold = pair.decode.inject(Hold(after=3), times=2)
    reply = await pair.stream("/generate", body, events=2)
    assert all(event["meta_info"]["finish_reason"] is None for event in reply.events)
    hold.release()
    assert (await reply.read()).events[-1] == "[DONE]"


@pytest.mark.parametrize("fields", [{}, {"return_logprob": False, "return_routed_experts": False}])
async def test_request_without_a_merge_does_not_wait_for_prefills_reply(pair, fields):
    pair.prefill.inject(LateReply())
    pair.decode.inject(Hold(after=4))
    assert (await pair.stream("/generate", STREAMED | fields)).events[0]["text"]


async def test_prefill_is_read_to_its_end_while_decode_streams(pair):
    late, hold = pair.prefill.inject(LateReply()), pair.decode.inject(Hold(after=4))
    await pair.stream("/generate", STREAMED)
    late.release()
    await until(lambda: pair.prefill.generations[0].answered)
    hold.release()


@pytest.mark.parametrize("stream", [False, True])
async def test_merge_waits_for_a_prefill_reply_that_comes_after_decodes(pair, reference, stream):
    late, body = pair.prefill.inject(LateReply()), {**GENERATE, **LOGPROBS, "stream": stream}
    answer = pair.post("/generate", body)
    await late.hit.wait()
    assert await stays_pending(answer)
    late.release()
    assert essence(await answer) == essence(await reference.post("/generate", body))


async def test_experts_of_an_engine_whose_decode_repeats_the_prompt_rows(deploy, reference):
    pair = await deploy(engine={"version": "0.5.23"})
    assert essence(await pair.post("/generate", IDS | EXPERTS)) == essence(
        await reference.post("/generate", IDS | EXPERTS)
    )


async def test_decode_is_slowed_and_resumed_while_a_merge_waits_for_prefill(pair):
    late, flood = pair.prefill.inject(LateReply()), pair.decode.inject(Flood())
    connection = await pair.send("/generate", STREAMED | LOGPROBS)
    assert await flood.stalls_at() < 60_000_000
    late.release()
    assert (await (await connection.head()).read(events=1)).events[0]["meta_info"]["input_token_logprobs"]


@pytest.mark.parametrize("samples", [1, 12])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/generate", {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}),
        ("/generate", {"return_routed_experts": True}),
        ("/v1/chat/completions", {"n": 3, "seed": 1, "max_tokens": 12}),
    ],
)
async def test_tokens_that_are_patched_in_the_pipe_equal_a_plain_servers(deploy, reference, path, fields, samples):
    pair = await deploy(engine={"token_delay": 0.004})  # Each token then comes in a read of its own.
    body = BODIES[path] | fields | sampling(n=samples, sampling_seed=1, max_new_tokens=12) | {"stream": True}
    assert essence(await pair.post(path, body)) == essence(await reference.post(path, body))
