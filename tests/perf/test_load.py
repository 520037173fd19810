import asyncio
import json

import pytest

from perf import load
from perf.streaming import Stream
from tests.standin import Cluster, Cut, FailInside, Hold, Raw, Refuse


@pytest.fixture
async def engine():
    async with Cluster() as cluster:
        yield await cluster.start()


def run(engine, flags):
    return load.run(load.parse([engine.url, *flags.split()]))


@pytest.mark.parametrize("api", load.PATHS)
async def test_counts_requests_and_tokens(engine, api):
    result = await run(engine, f"--api {api} --requests 9 --concurrency 3 --output-tokens 7")
    assert (result["succeeded"], result["failed"], result["output_tokens"]) == (9, {}, 63)
    assert [call.path for call in engine.generations] == [load.PATHS[api]] * 9
    assert list(result["milliseconds"]) == ["to first token", "between tokens", "whole request"]
    assert "9 requests succeeded and 0 failed" in load.as_text(result)


@pytest.mark.parametrize("api", ["chat", "generate"])
@pytest.mark.parametrize(
    ("fault", "causes"),
    [
        (lambda: Refuse(503), ("status 503",)),
        (lambda: FailInside(after=3), ("error in the stream", "aborted")),
        (lambda: Cut(after=2), ("the connection closed",)),
        (lambda: Raw(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\n{}"), ("the stream ended",)),
        (lambda: Raw(b"not HTTP\r\n\r\n"), ("HttpParser",)),
    ],
)
async def test_a_failure_is_named_and_the_rest_go_on(engine, api, fault, causes):
    engine.inject(fault())
    result = await run(engine, f"--api {api} --requests 3 --concurrency 1")
    [(cause, count)] = result["failed"].items()
    assert cause.startswith(causes)
    assert (count, result["succeeded"]) == (1, 2)


async def test_a_request_that_hangs_times_out(engine):
    engine.inject(Hold())
    assert (await run(engine, "--api generate --requests 1 --timeout 0.1"))["failed"] == {"no whole answer in 0.1 s": 1}


async def test_prompts_share_only_what_was_asked(engine):
    await run(engine, "--api generate --requests 2 --shared-words 20 --input-words 30")
    first, second = (call.json["text"].split() for call in engine.generations)
    assert len(first) == len(second) == 50
    assert first[:20] == second[:20] and first[20:] != second[20:]


async def test_a_rate_spreads_the_requests(engine):
    result = await run(engine, "--requests 20 --rate 50 --seed 1 --output-tokens 1")
    assert result["succeeded"] == 20 and result["seconds"] > 0.2


async def test_the_command_with_a_key_and_without(engine, capsys, monkeypatch):
    monkeypatch.delenv("FASTLB_API_KEY", raising=False)
    await engine.restart(api_key="key")
    flags = [f"{engine.url}/v1/", "--requests", "2", "--json"]
    await asyncio.to_thread(load.main, [*flags, "--api-key", "key"])
    assert json.loads(capsys.readouterr().out)["succeeded"] == 2
    with pytest.raises(SystemExit, match="status 401"):
        await asyncio.to_thread(load.main, flags)


def test_only_events_with_output_are_timed_however_they_are_cut():
    deltas = [{"role": "assistant", "content": ""}, {"content": "a"}, {"reasoning_content": "b"}, {}]
    events = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas] + ["[DONE]"]
    stream = Stream(0)
    for byte in (": comment\r\n\r\n" + "".join(f"data:{event}\r\n\r\n" for event in events)).encode():
        stream.feed(bytes([byte]))
    assert stream.tokens == 2 and stream.ended
