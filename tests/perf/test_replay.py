import asyncio
import json
import lzma
from contextlib import AsyncExitStack

import pytest

from fastlb.fleet.info import ServerInfo
from perf import choose
from perf.engine.rank import Job
from perf.engine.spec import Request, Spec
from perf.engine.timeline import LiveTimeline, Timeline
from perf.replay.cli import main
from perf.replay.clients import REST_SECONDS, Clients
from perf.replay.fleet import Fleet
from perf.replay.result import Result
from perf.replay.trace import TraceError, prompt_text, read_trace
from perf.replay.workloads import Workload, agent_sessions, at_load, overlay, part_of, rl_burst, rollout
from perf.streaming import Connection, RequestFailed

from .test_engine import prompt

LINES = [
    {"timestamp": 500, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]},
    {"timestamp": 2000, "input_length": 1100, "output_length": 5, "hash_ids": [0, 2, 3], "session_id": "a"},
]
TEXT = "".join(json.dumps(line) + "\n" for line in LINES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jsonl", TEXT.encode()),
        ("packed.jsonl.xz", lzma.compress(TEXT.encode())),
        ("windows.jsonl", TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("unsorted.jsonl", "\n".join(reversed(TEXT.splitlines())).encode()),
    ],
    ids=["plain", "xz", "windows", "unsorted"],
)
def test_reading_a_trace(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_trace(tmp_path / name) == [Request(0, 600, (0, 1), 5), Request(1.5, 1100, (0, 2, 3), 5, "a")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "two or more"),
        (TEXT + "{", "line 3"),
        (TEXT.replace("hash_ids", "ids"), "line 1.*hash_ids"),
        (TEXT.replace("1100", "9000"), "line 2: 9000 tokens need 18 hash_ids"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "trace").write_text(content)
    with pytest.raises(TraceError, match=message):
        read_trace(tmp_path / "trace")


def test_texts_agree_as_far_as_their_blocks():
    first, second = prompt_text(Request(0, 1100, (7, 8, 9))), prompt_text(Request(0, 1500, (7, 8, 10)))
    assert (len(first), len(second)) == (4400, 6000)
    assert first[:4096] == second[:4096]
    assert first[4096:4100] != second[4096:4100]


def test_a_part_of_a_trace_starts_at_zero_after_its_warm_up():
    trace = [prompt(number, 10, at=number) for number in range(10)]
    assert part_of(trace, slice(2, 6), 2) == (trace[2:4], [prompt(4, 10, at=0), prompt(5, 10, at=1)])
    with pytest.raises(TraceError, match="10 requests"):
        part_of(trace, slice(20, None), 0)


def test_agent_sessions_share_a_system_prompt_and_grow():
    warm_up, requests = agent_sessions(users=10, turns=20)
    assert (warm_up, requests) == agent_sessions(users=10, turns=20)
    assert len(warm_up) == len({request.session for request in requests}) == 10
    assert len({request.blocks[:24] for request in requests}) == 1
    assert all(len(request.blocks) == -(-request.tokens // 512) for request in requests)
    assert 100_000 < max(request.tokens for request in requests) <= 200_000


def test_a_burst_sends_the_samples_of_a_prompt_together():
    texts = [prompt_text(request) for request in rl_burst(prompts=5, samples=3, mean_tokens=100).requests]
    assert texts == [text for text in dict.fromkeys(texts) for _ in range(3)]
    assert len(texts) == 15


def test_overlaid_copies_share_only_the_common_prefix():
    copies = overlay(Workload([], [Request(0, 1024, (0, 1), 1, "a"), Request(9, 1024, (0, 2))]), 3).requests
    assert [len({request.blocks[depth] for request in copies}) for depth in (0, 1)] == [1, 6]
    assert len({request.session for request in copies} - {None}) == 3


def test_times_are_scaled_to_the_load_and_hits_are_no_load():
    engine = Spec(tokens_per_second=1000, step_seconds=0)
    workload = Workload([prompt(1, 5000)], [prompt(1, 5000, at=0), prompt(2, 1000, at=1), prompt(3, 1000, at=2)])
    assert [request.at for request in at_load(workload, 0.25, 2, engine).requests] == pytest.approx([0, 2, 4], 0.02)


def test_clients_warm_up_first_and_a_turn_waits_for_the_one_before():
    turns = [prompt(1, 1, at=0, session="a"), prompt(1, 1, at=1, session="a"), prompt(1, 1, at=30, session="a")]
    timeline = Timeline()
    clients = Clients(
        Workload([prompt(2, 1)] * 17, [*turns[:2], prompt(3, 1, at=2), turns[2]]),
        timeline,
        lambda number: timeline.at(timeline.now + 5, lambda: clients.answered(number)),
    )
    clients.start()
    timeline.run()
    assert [clients.sent_at[number] for number in (15, 16)] == [0, 5]
    assert [clients.sent_at[number] - 10 - REST_SECONDS for number in clients.measured] == [0, 5, 2, 30]

    served = {number: Job(prompt(1, 100), None, cached=25) for number in range(20)}
    result = Result.of(clients, served, lag=0.1)
    assert (result.hit_rate, result.ttfts, result.finish, result.failed) == (0.25, [5, 5, 5], 35, 1)
    assert result.kept_up
    assert not Result.of(clients, served, lag=1).kept_up


async def test_workers_answer_as_sglang_and_polls_are_no_work():
    fleet = Fleet([prompt(1, 600, output_tokens=3)] * 2, 1, Spec(), LiveTimeline(100), reports_loads=True)
    async with AsyncExitStack() as stack:
        urls = [flag for flag in await fleet.listen(stack) if flag.startswith("http")]
        pair = [stack.enter_context(Connection(url, None, 10)) for url in urls]
        info = ServerInfo.of(json.loads(await pair[0].fetch("/server_info")), None)
        assert (info.role, info.cache_tokens) == ("prefill", 1_000_000)
        for worker in pair:
            [load] = json.loads(await worker.fetch("/v1/loads?include=core"))["loads"]
            assert load["num_running_reqs"] == load["num_waiting_reqs"] == 0
        assert not fleet.jobs
        for body, cached in (b'{"rid":"replay-0"}', 0), (b'{"rid":"replay-1"}', 599):
            body = body.replace(b"}", b',"stream":true,"bootstrap_room":1}')
            answers = await asyncio.gather(*(worker.fetch("/generate", body) for worker in pair))
            for answer, tokens in zip(answers, (1, 3), strict=True):
                *_, last, done = answer.removeprefix(b"data: ").split(b"\n\ndata: ")
                meta = json.loads(last)["meta_info"]
                assert (meta["prompt_tokens"], meta["cached_tokens"], meta["completion_tokens"]) == (
                    600,
                    cached,
                    tokens,
                )
                assert done == b"[DONE]\n\n"


async def test_workers_can_keep_their_loads_to_themselves():
    async with AsyncExitStack() as stack:
        flags = await Fleet([], 1, Spec(), LiveTimeline(1), reports_loads=False).listen(stack)
        with Connection(flags[-1], None, 10) as connection, pytest.raises(RequestFailed, match="404"):
            await connection.fetch("/v1/loads")


def test_a_replay_through_fastlb_compares_routers_and_plots(tmp_path, capsys):
    routers = ["--router", "fastlb", "--router", "blind=fastlb --policy round_robin"]
    options = ["--workers", "4", "--users", "2", "--turns", "5", "--speedup", "100", "--settle", "0.1"]
    main(["agents", *routers, *options, "--plot", str(tmp_path / "plot.png")])
    rows = {row.split()[0]: row.split() for row in capsys.readouterr().out.splitlines()[2:]}
    assert [rows[name][11] for name in ("fastlb", "blind")] == ["0", "0"]
    assert float(rows["fastlb"][1].rstrip("%")) > float(rows["blind"][1].rstrip("%"))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_replicas_each_get_a_share_of_the_requests(tmp_path, capsys):
    """One router in round robin never sends two requests in a row to one worker, so it would have no hits."""
    path = tmp_path / "trace.jsonl"
    lines = [{"timestamp": n, "input_length": 512, "hash_ids": [n // 2], "session_id": 0} for n in range(60)]
    path.write_text("\n".join(map(json.dumps, lines)))
    options = ["--replicas", "2", "--workers", "2", "--speedup", "100", "--settle", "0.1"]
    main([str(path), "--router", "blind=fastlb --policy round_robin", *options])
    row = capsys.readouterr().out.splitlines()[2].split()
    assert row[11] == "0"
    assert float(row[1].rstrip("%")) > 5


def test_a_router_that_does_not_start_is_reported_with_its_output(capsys):
    assert main(["burst", "--prompts", "1", "--router", "broken=fastlb --policy nonsense"]) == 2
    assert "nonsense" in capsys.readouterr().err


def test_the_benchmark_of_a_choice_covers_every_case(capsys):
    choose.main(["--requests", "10", "--rounds", "1"])
    rows = capsys.readouterr().out.splitlines()[1:]
    assert [row.count("(") for row in rows] == [len(choose.FLEETS)] * len(choose.SIZES) * len(choose.CASES)


def test_a_rollout_is_played_on_plain_workers_and_drawn(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("perf.replay.cli.rollout", lambda agents: rollout(agents, turns=(3, 3), tool_secs=0.5))
    flags = "rollout --plain --workers 2 --agents 2 --speedup 20 --settle 0.1 --router fastlb --plot"
    main([*flags.split(), str(tmp_path / "rollout.png")])
    assert "rollout: 12 requests" in capsys.readouterr().out and (tmp_path / "rollout.png").stat().st_size
