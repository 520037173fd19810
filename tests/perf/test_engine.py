"""The model of an engine."""

from collections import defaultdict
from functools import partial

import pytest

from perf.engine.engine import Engine, Network
from perf.engine.pool import Pool
from perf.engine.rank import Job
from perf.engine.spec import ATTENTION_TOKENS, Request, Spec
from perf.engine.timeline import Timeline


def prompt(name, tokens, at=0, **fields):
    return Request(at, tokens, tuple(range(name * 1000, name * 1000 - (-tokens // 512))), **fields)


def test_the_cache_evicts_leaves_first_and_counts_a_short_block_as_short():
    cache, first = Pool(1024 + 600), prompt(1, 1024)
    cache.insert(first)
    cache.insert(prompt(2, 600))
    assert cache.match(first) == 1023
    cache.insert(prompt(3, 10))
    assert cache.match(first) == 512


def run(roles, requests, **settings):
    """Return the last engine's jobs, the times of their first tokens, and those of the first engine's last words."""
    spec = Spec(**{"tokens_per_second": 1024, "chunk_tokens": 1024, "step_seconds": 0, **settings})
    timeline, times, jobs = Timeline(), defaultdict(list), []
    network = Network(timeline)

    def note(job):
        times[job].append(timeline.now)

    for engine in (Engine(role, spec, network) for role in roles):
        rooms = [None if engine.role == "plain" else number for number in range(len(requests))]
        jobs.append([Job(each, note, rooms[n]) for n, each in enumerate(requests)])
        for job in jobs[-1]:
            timeline.at(job.request.at, partial(engine.submit, job))
    timeline.run()
    return jobs[-1], [times[job][0] for job in jobs[-1]], [times[job][-1] for job in jobs[0]]


def run_pair(requests, **settings):
    jobs, first_tokens, answers = run(("prefill", "decode"), requests, **settings)
    return [job.cached for job in jobs], first_tokens, answers


def about(*seconds):
    return pytest.approx(seconds, abs=0.2)  # The handshake, the transfer and the depth of a short prompt add less.


def test_short_prompts_share_a_step_and_wait_for_all_chunks_of_a_long_one():
    _, first_tokens, _ = run_pair([prompt(1, 3072), prompt(2, 512), prompt(3, 512), prompt(4, 512)])
    assert first_tokens == about(3.1, 4.1, 4.1, 4.6)


def test_a_busy_worker_answers_only_between_steps():
    _, first_tokens, answers = run_pair([prompt(1, 1024), prompt(2, 1024)])
    assert (first_tokens, answers) == (about(1, 2), about(2, 2))


def test_equal_prompts_are_computed_again_in_the_same_step_and_the_next():
    cached, _, _ = run_pair([prompt(1, 1024), *[prompt(2, 512)] * 5])
    assert cached == [0, 0, 0, 0, 0, 511]


def test_a_prompt_behind_its_twin_finds_all_chunks_but_the_last():
    assert run_pair([prompt(1, 2560)] * 2)[0] == [0, 2048]


def test_a_token_costs_more_with_depth():
    assert Spec(tokens_per_second=1).compute_seconds(ATTENTION_TOKENS - 5, ATTENTION_TOKENS + 5) == 20


def test_prefill_waits_until_decode_has_room_in_order_of_arrival():
    requests = [prompt(1, 1024, output_tokens=500), prompt(2, 1024), prompt(3, 1)]
    assert run_pair(requests, decode_tokens=2500)[1] == about(1, 12.1, 12.1)


def test_prefill_gives_up_on_a_decode_engine_that_stays_full():
    requests = [prompt(1, 1024, output_tokens=20_000), prompt(2, 1024)]
    jobs, _, answers = run(("prefill", "decode"), requests, slots=1)
    assert answers == about(1, 300) and "decode-side" not in jobs[1].ending.message


def test_ranks_under_dp_attention_wait_for_the_fullest():
    requests = [prompt(1, 1024), prompt(2, 128)]
    assert run_pair(requests, ranks=2)[1] == about(1, 0.2)
    assert run_pair([prompt(9, 1), prompt(8, 1), *requests], ranks=2, dp_attention=True)[1][2:] == about(1, 1)


def test_a_pipeline_is_as_fast_as_its_stages_only_while_it_is_full():
    assert run_pair([prompt(name, 1024) for name in range(4)], stages=3)[1] == about(3.1, 4.1, 5.1, 6.1)


def test_media_load_before_the_scheduler_sees_their_request():
    assert run_pair([prompt(1, 1024, media_seconds=14), prompt(2, 1024, at=1)])[1] == about(15, 2)


def test_outputs_that_outgrow_the_memory_retract_the_youngest_request():
    requests = [prompt(name, 512, output_tokens=1500) for name in (1, 2)]
    _, _, roomy = run(("plain",), requests)
    _, _, tight = run(("plain",), requests, cache_tokens=3000)
    assert roomy == about(31, 31) and tight[0] == pytest.approx(31, abs=0.2) and tight[1] > 41


def test_running_requests_push_prefixes_out_of_the_cache():
    def cached(output_tokens):
        requests = [prompt(1, 1024), prompt(2, 512, at=2, output_tokens=output_tokens), prompt(1, 1024, at=100)]
        return run(("plain",), requests, cache_tokens=3000)[0][-1].cached

    assert (cached(100), cached(2400)) == (1023, 0)
