"""The router learns each reply's tokens, and the client sees nothing of that."""

import pytest

from fastlb.protocol import counts
from tests.support import BODIES, CHAT, STREAMING_PATHS, essence, until

FIVE_TOKENS = {"max_tokens": 5, "max_output_tokens": 5, "sampling_params": {"max_new_tokens": 5}}
COUNTED = ("/generate", "/v1/chat/completions", "/v1/completions")


@pytest.mark.parametrize("roles", [(0, 0, 1), (1, 1, 0)], ids=["plain", "pair"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", STREAMING_PATHS)
@pytest.mark.parametrize("stream_processes", [0, 1])
async def test_every_route_is_counted_and_answers_as_a_plain_server(deploy, reference, roles, path, stream):
    fleet = await deploy(*roles, engine={"token_delay": 0.002}, prometheus_port=0)
    body = BODIES[path] | {"stream": stream} | FIVE_TOKENS
    for _ in range(2):
        assert essence(await fleet.post(path, body)) == essence(await reference.post(path, body))
    await fleet.settled()
    assert await fleet.metric("fastlb_output_tokens_total") == 10
    if path in COUNTED:
        (tokens,) = {len(each) for each in (fleet.prefill or fleet.plain).cache}
        assert await fleet.metric("fastlb_prompt_tokens_total") == 2 * tokens
        assert await fleet.metric("fastlb_cached_tokens_total") == tokens - 1


@pytest.mark.parametrize(
    "fields",
    [
        {"stream_options": {"include_usage": True}},
        {"stream_options": {"include_usage": 1}},
        {"stream_options": {"include_usage": False}},
        {"return_cached_tokens_details": True},
        {"return_routed_experts": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("stream", [False, True])
async def test_client_gets_the_counts_that_it_asks_for(deploy, reference, fields, stream):
    fleet, body = await deploy(0, 0, 1), CHAT | fields | {"stream": stream}
    for _ in range(2):
        assert essence(await fleet.post("/v1/chat/completions", body)) == essence(
            await reference.post("/v1/chat/completions", body)
        )


async def test_engine_that_sends_usage_by_default_is_not_asked(deploy):
    fleet = await deploy(0, 0, 1, engine={"extra_info": {"stream_response_default_include_usage": True}})
    await fleet.post("/v1/chat/completions", CHAT | {"stream": True})
    await until(lambda: fleet.plain.generations)
    assert "stream_options" not in fleet.plain.generations[0].json


HITS = b'"cached_tokens_details":{"device":5,"host":2}'


@pytest.mark.parametrize(
    ("answer", "as_asked"),
    [
        (b'{"a":1,"sglext":{%b}}' % HITS, b'{"a":1}'),
        (b'{"a":1,"sglext":{%b,"input_ids":[1]}}' % HITS, b'{"a":1,"sglext":{"input_ids":[1]}}'),
        (b'{"choices":[{"meta_info":{%b}}]}' % HITS, b'{"choices":[{"meta_info":{%b}}]}' % HITS),
    ],
)
def test_only_what_the_router_asked_for_is_taken_out(answer, as_asked):
    assert counts.answer_as_asked(answer) == as_asked


@pytest.mark.parametrize(
    ("answer", "tells_misses", "expected"),
    [
        (b'{"usage":{"prompt_tokens":9,"completion_tokens":3},"sglext":{%b}}' % HITS, True, (9, 7, 3)),
        (b'{"usage":{"prompt_tokens":9,"completion_tokens":3}}', True, (9, 0, 3)),
        (b'{"usage":{"prompt_tokens":9,"completion_tokens":3}}', False, (9, -1, 3)),
        (
            b'{"usage":{"input_tokens":9,"input_tokens_details":{"cached_tokens":4},"output_tokens":3}}',
            False,
            (9, 4, 3),
        ),
        (b'{"usage":{"input_tokens":5,"cache_read_input_tokens":4,"output_tokens":3}}', False, (9, 4, 3)),
        (b'{"text":"\\"prompt_tokens\\":9"}', True, (0, -1, 0)),
    ],
)
def test_counts_of_each_shape(answer, tells_misses, expected):
    found = counts.counts_in(answer, tells_misses)
    assert (found.prompt, found.cached, found.output) == expected


@pytest.mark.parametrize("counts", [(1, 1), (0, 0, 1)], ids=["pair", "plain"])
@pytest.mark.parametrize(
    ("fields", "answers"),
    [({"return_logprob": True}, 1), ({"return_logprob": True, "stream": True}, 1), ({"text": ["a", "b"]}, 2), ({}, 3)],
)
async def test_every_output_token_is_counted(deploy, counts, fields, answers):
    fleet, samples = await deploy(*counts, prometheus_port=0), 1 if fields else answers
    await fleet.generate(sampling_params={"max_new_tokens": 300, "n": samples}, **fields)
    assert await fleet.metric("fastlb_output_tokens_total") == 300 * answers
