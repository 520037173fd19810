import asyncio
import json
import signal
import sys
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import pytest

from perf.load.bodies import PATHS
from perf.load.cli import main
from perf.streaming import Stream
from tests.standin import Cluster, Cut, FailInside, Fault, Hold, Raw, Refuse

from .test_replay import TEXT

# No machine is too slow for these limits, and each step has as many requests as a fifth of its rate.
SEARCH = "--ttft-ms 30000 --seconds 0.2 --requests 1 --output-tokens 3"


@pytest.fixture
async def engine():
    async with Cluster() as cluster:
        yield await cluster.start()


@pytest.fixture
def command(capsys):
    async def command(server, flags, status=0):
        """Return what the command printed."""
        try:
            await asyncio.to_thread(main, [server.url, *flags.split()])
        except SystemExit as stop:
            assert stop.code == status
        else:
            assert status == 0
        return capsys.readouterr()

    return command


@pytest.fixture
def run(command):
    async def run(server, flags, status=0):
        return json.loads((await command(server, f"{flags} --json", status)).out)

    return run


@asynccontextmanager
async def process(engine, flags):
    words = [sys.executable, "-m", "perf.load", engine.url, *flags.split()]
    child = await asyncio.create_subprocess_exec(*words, stdout=asyncio.subprocess.PIPE, cwd=Path(__file__).parents[2])
    try:
        yield child
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()


def prompts(engine):
    return [call.json["text"].split() for call in engine.generations]


@pytest.mark.parametrize("api", PATHS)
async def test_counts_requests_and_tokens(engine, run, api):
    result = await run(engine, f"--api {api} --requests 9 --concurrency 3 --output-tokens 7")
    assert (result["succeeded"], result["failed"], result["output_tokens"]) == (9, {}, 63)
    assert [call.path for call in engine.generations] == [PATHS[api]] * 9
    assert list(result["milliseconds"]) == ["to first token", "between tokens", "whole request"]
    assert result["input_tokens"] >= 9 * 256
    assert result.keys() >= {"seconds", "requests_per_second", "tokens_per_second", "client_busy"}
    assert result["milliseconds"]["whole request"].keys() >= {"mean", "p50", "p90", "p99", "max"}


async def test_the_table_of_a_run(engine, command):
    text = (await command(engine, "--requests 9 --shared-words 100 --output-tokens 7")).out
    assert "9 requests succeeded and 0 failed" in text and "and 7 out" in text and "| between tokens |" in text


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
async def test_a_failure_is_named_and_the_rest_go_on(engine, run, api, fault, causes):
    engine.inject(fault())
    result = await run(engine, f"--api {api} --requests 3 --concurrency 1", status=1)
    [(cause, count)] = result["failed"].items()
    assert cause.startswith(causes)
    assert (count, result["succeeded"]) == (1, 2)


async def test_a_request_that_hangs_times_out(engine, run):
    engine.inject(Hold())
    result = await run(engine, "--api generate --requests 1 --timeout 0.1", status=1)
    assert result["failed"] == {"no whole answer in 0.1 s": 1}


async def test_prompts_share_only_what_was_asked(engine, run):
    await run(engine, "--api generate --requests 2 --shared-words 20 --input-words 30")
    first, second = prompts(engine)
    assert len(first) == len(second) == 50
    assert first[:20] == second[:20] and first[20:] != second[20:]


async def test_a_rate_spreads_the_requests(engine, run):
    result = await run(engine, "--requests 20 --rate 50 --seed 1 --output-tokens 1")
    assert result["succeeded"] == 20 and result["seconds"] > 0.2


async def test_the_command_with_a_key_and_without(engine, capsys, monkeypatch):
    monkeypatch.delenv("FASTLB_API_KEY", raising=False)
    await engine.restart(api_key="key")
    flags = [f"{engine.url}/v1/", "--requests", "2", "--json"]
    await asyncio.to_thread(main, [*flags, "--api-key", "key"])
    assert json.loads(capsys.readouterr().out)["succeeded"] == 2
    with pytest.raises(SystemExit, match="status 401"):
        await asyncio.to_thread(main, flags)


def test_only_events_with_output_are_timed_however_they_are_cut():
    deltas = [{"role": "assistant", "content": ""}, {"content": "a"}, {"reasoning_content": "b"}, {}]
    events = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas] + ["[DONE]"]
    stream = Stream(0)
    for byte in (": comment\r\n\r\n" + "".join(f"data:{event}\r\n\r\n" for event in events)).encode():
        stream.feed(bytes([byte]))
    assert stream.tokens == 2 and stream.ended


async def test_a_seed_repeats_the_prompts_and_none_makes_new_ones(engine, run):
    for seed in "--seed 1", "--seed 1", "", "":
        await run(engine, f"--api generate --requests 1 --output-tokens 1 {seed}")
    first, second, third, fourth = prompts(engine)
    assert first == second != third != fourth


async def test_lengths_vary_around_their_means(engine, run):
    await run(engine, "--api generate --requests 150 --input-words 40 --output-tokens 5 --spread 0.5 --seed 1")
    inputs = [len(words) for words in prompts(engine)]
    outputs = [call.json["sampling_params"]["max_new_tokens"] for call in engine.generations]
    assert (fmean(inputs), fmean(outputs)) == pytest.approx((40, 5), rel=0.15)
    assert min(inputs) < 20 < 80 < max(inputs) and len(set(outputs)) > 5


async def test_each_turn_of_a_chat_repeats_the_last_and_the_warm_up_is_not_measured(engine, run):
    flags = "--workload chat --turns 1e9 --input-words 4 --output-tokens 3 --requests 12 --concurrency 1 --seed 1"
    result = await run(engine, flags)
    assert (result["succeeded"], len(engine.generations)) == (12, 14)
    chats = {}
    for call in engine.generations:
        chats.setdefault(json.dumps(call.json["messages"][:1]), []).append(call.json)
    assert len(chats) == 2
    for turns in chats.values():
        assert turns[0]["max_tokens"] == 1
        for before, after in pairwise(turns[1:]):
            *history, answer, question = after["messages"]
            assert history == before["messages"] and (answer["role"], question["role"]) == ("assistant", "user")
            assert len(answer["content"].split()) == before["max_tokens"]


async def test_a_higher_rate_has_more_users(engine, run):
    await run(engine, "--workload chat --scale 0.01 --requests 20 --rate 500 --seed 1")
    assert len(engine.generations) == 40


async def test_agents_share_a_system_prompt_and_find_their_contexts_cached(engine, run):
    result = await run(engine, "--workload agents --api generate --scale 0.01 --requests 10 --concurrency 1 --seed 1")
    assert len({tuple(words[:120]) for words in prompts(engine)}) == 1
    assert len({len(words) for words in prompts(engine)}) > 5
    assert result["succeeded"] == 10 and result["cached_tokens"] > 0.7 * result["input_tokens"]


async def test_a_trace_keeps_its_lengths_and_prefixes_and_is_overlaid_if_short(engine, run, tmp_path):
    (trace := tmp_path / "windows.jsonl").write_bytes(TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    result = await run(engine, f"--workload {trace} --api generate --requests 4 --rate 20")
    assert result["output_tokens"] == 20 and result["seconds"] > 0.19
    assert sorted(map(len, prompts(engine))) == [600, 600, 1100, 1100]
    assert [len({tuple(words[:depth]) for words in prompts(engine)}) for depth in (512, 600)] == [1, 4]


async def test_a_session_waits_for_its_last_turn_and_a_trace_can_warm_up(engine, run, tmp_path):
    lines = [{"timestamp": n, "input_length": 9 + n, "hash_ids": [0], "session_id": "a"} for n in range(4)]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    engine.inject(Fault())
    hold = engine.inject(Hold())
    running = asyncio.create_task(run(engine, f"--workload {trace} --warm-up 1 --api generate --requests 3"))
    await hold.hit.wait()
    await asyncio.sleep(0.1)
    assert len(engine.generations) == 2
    hold.release()
    assert (await running)["succeeded"] == 3
    assert list(map(len, prompts(engine))) == [9, 10, 11, 12]


def test_a_bad_trace_is_named_before_anything_is_sent(tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(TEXT + "{")
    with pytest.raises(SystemExit, match=r"trace\.jsonl, line 3"):
        main(["127.0.0.1:1", "--workload", str(trace)])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workload chats", "neither a file nor one of single, chat, agents"),
        ("--workload agents --output-tokens 5", "--output-tokens does not apply to --workload agents"),
        ("--turns 3", "--turns does not apply to --workload single"),
        ("--itl-ms 50", "needs --ttft-ms"),
        ("--ttft-ms 50 --plot missing/curve.png", "a folder that exists"),
        ("--shared-words -1", "at least 0"),
        ("--rate inf", "finite"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(capsys, flags, message):
    with pytest.raises(SystemExit):
        main(["127.0.0.1:1", *flags.split()])
    assert message in capsys.readouterr().err


async def test_a_search_prints_and_draws_the_highest_rate_that_held(engine, command, tmp_path):
    engine.inject(Fault(), times=10 + 20)
    engine.inject(Refuse(429), times=None)
    out, err = await command(engine, f"{SEARCH} --itl-ms 30000 --rate 50 --plot {tmp_path / 'curve.svg'}")
    assert [line.split()[0] for line in err.splitlines()] == ["50", "100", "200", "141", "119", "109"]
    assert "The highest rate that held is 100 requests/s" in out and "failed: status 429" in out
    assert "Confirm with --seconds 300" in out
    picture = (tmp_path / "curve.svg").read_text()
    assert all(words in picture for words in ("is 100 requests/s", "Time to first token", "Time between tokens"))


async def test_a_search_through_a_router_ends_at_the_most_that_is_allowed(pair, run):
    result = await run(pair, f"{SEARCH} --workload chat --input-words 5 --rate 10 --max-rate 30")
    assert [(step["rate"], step["result"]["succeeded"]) for step in result["steps"]] == [(10, 2), (20, 4), (30, 6)]
    assert (result["highest_rate"], result["finished"], result["client_limit"]) == (30, True, None)


@pytest.mark.parametrize(("limit", "name"), [("--ttft-ms", "to first token"), ("--itl-ms", "between tokens")])
async def test_no_rate_holds_if_an_idle_fleet_is_too_slow_and_a_lost_step_stops(engine, run, limit, name):
    await engine.restart(token_delay=0.02)
    result = await run(engine, f"{SEARCH} {limit} 0.001 --rate 2 --requests 20 --seed 1", status=1)
    assert result["highest_rate"] is None and len(result["steps"]) >= 2
    assert all(step["missed"] == [name] and step["result"]["succeeded"] < 20 for step in result["steps"])


async def test_a_search_whose_every_request_fails_says_why(engine, command, tmp_path):
    await engine.restart(context_length=10)
    out, _ = await command(engine, f"{SEARCH} --rate 50 --plot {tmp_path / 'curve.png'}", status=1)
    assert "No rate held" in out and "context length" in out
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


async def test_too_few_connections_are_not_blamed_on_the_fleet(engine, command):
    await engine.restart(token_delay=0.02)
    out, _ = await command(engine, "--rate 1000 --requests 5 --concurrency 1 --output-tokens 2")
    assert "load generator may have been the limit" in out and "Raise --concurrency" in out


async def test_a_load_generator_that_was_stalled_says_so(engine):
    hold = engine.inject(Hold())
    async with process(engine, "--requests 1 --output-tokens 1") as child:
        await hold.hit.wait()
        child.send_signal(signal.SIGSTOP)
        await asyncio.sleep(1)
        hold.release()
        child.send_signal(signal.SIGCONT)
        out, _ = await child.communicate()
    assert b"load generator may have been the limit: it ran up to" in out


async def test_an_interrupted_search_reports_its_steps(engine):
    engine.inject(Fault(), times=10)
    hold = engine.inject(Hold())
    async with process(engine, f"{SEARCH} --rate 50") as child:
        await hold.hit.wait()
        child.send_signal(signal.SIGINT)
        out, _ = await child.communicate()
    assert b"is 50 requests/s, but the search was interrupted" in out and child.returncode == 1
