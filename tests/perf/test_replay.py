import json
import lzma
from contextlib import AsyncExitStack

import pytest

from perf import choose
from perf.replay.cli import main
from perf.replay.fleet import Clock, Fleet
from perf.replay.model import ATTENTION_TOKENS, Prefill, PrefillModel, speed_for
from perf.replay.run import Result
from perf.replay.trace import Request, TraceError, agent_sessions, overlay, prompt_text, read_trace
from perf.streaming import Connection

LINES = [
    {"timestamp": 500, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]},
    {"timestamp": 2000, "input_length": 1100, "output_length": 5, "hash_ids": [0, 2, 3]},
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
    assert read_trace(tmp_path / name) == [Request(0, 600, (0, 1)), Request(1.5, 1100, (0, 2, 3))]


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


def test_agent_sessions_share_a_system_prompt_and_grow():
    requests = agent_sessions(seconds=300)
    assert requests == sorted(requests) == agent_sessions(seconds=300)
    assert len({request.blocks[:23] for request in requests}) == 1
    assert all(len(request.blocks) == -(-request.tokens // 512) for request in requests)
    assert max(request.tokens for request in requests) > 30_000


def test_overlaid_copies_share_only_the_common_prefix():
    copies = overlay([Request(0, 1024, (0, 1)), Request(9, 1024, (0, 2))], 3)
    assert [len({request.blocks[depth] for request in copies}) for depth in (0, 1)] == [1, 6]


def test_the_worker_queues_caches_and_evicts_leaves_first():
    model = PrefillModel(tokens_per_second=1024, cache_tokens=3 * 512)
    first = model.admit(Request(0, 1024, (1, 2)), now=0)
    assert first.done == pytest.approx(1 + 512 / ATTENTION_TOKENS)
    assert model.admit(Request(0, 1024, (3, 4)), now=0).done == pytest.approx(2 * first.done)
    later = model.admit(Request(0, 1024, (1, 2)), now=10)
    assert (later.cached, later.done) == (512, pytest.approx(10.5, abs=0.01))


def test_speed_gives_the_load_asked_for():
    requests = agent_sessions(seconds=100)
    model = PrefillModel(speed_for(0.5, requests, 1, 10**6), 10**6)
    for request in requests:
        model.admit(request, request.at)
    assert model.busy_seconds / requests[-1].at == pytest.approx(0.5)


def test_results_sum_up_and_notice_lag():
    prefills = [Prefill(arrived=1, done=1 + seconds, tokens=100, cached=25) for seconds in range(200)]
    result = Result.of(prefills, lag=1)
    assert (result.hit_rate, result.mean, result.p99, result.fell_behind) == (0.25, 99.5, 198, False)
    assert Result.of(prefills, lag=20).fell_behind


async def test_polls_are_answered_and_are_no_work():
    model = PrefillModel(1024, 1024)
    fleet = Fleet([], [model], Clock(1))
    async with AsyncExitStack() as stack:
        for url in [flag for flag in await fleet.listen(stack) if flag.startswith("http")]:
            with Connection(url, None, 10) as connection:
                await connection.fetch("/ready")
                assert json.loads(await connection.fetch("/model_info"))["model_path"] == "replay"
                [load] = json.loads(await connection.fetch("/v1/loads?include=core"))["loads"]
                assert load["num_running_reqs"] == load["num_waiting_reqs"] == 0
    assert (fleet.prefills, model.busy_seconds) == ({}, 0)


def test_a_replay_through_fastlb_compares_policies_and_plots(tmp_path, capsys):
    routers = ["--router", "fastlb", "--router", "blind=fastlb --policy round_robin"]
    options = ["--seconds", "100", "--speedup", "50", "--load", "0.2", "--settle", "0.1"]
    main(["agents", *routers, *options, "--plot", str(tmp_path / "plot.png")])
    rows = {row.split()[0]: row.split() for row in capsys.readouterr().out.splitlines()[2:]}
    assert [rows[name][5] for name in ("fastlb", "blind")] == ["0", "0"]
    assert float(rows["fastlb"][1].rstrip("%")) > float(rows["blind"][1].rstrip("%"))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_router_that_does_not_start_is_reported_with_its_output(capsys):
    assert main(["agents", "--seconds", "10", "--router", "broken=fastlb --policy nonsense"]) == 2
    assert "nonsense" in capsys.readouterr().err


def test_the_benchmark_of_a_choice_covers_every_case(capsys):
    choose.main(["--requests", "10", "--rounds", "1"])
    rows = capsys.readouterr().out.splitlines()[1:]
    assert [row.count("(") for row in rows] == [len(choose.FLEETS)] * len(choose.SIZES) * len(choose.CASES)
