"""Engines that are frozen, or that cannot meet."""

import statistics
import time

import pytest

from fastlb.fleet.report import PROGRESS
from perf.process import free_port
from tests.support.waiting import wait_until

from ..harness import pair_router, pd_router
from .support import SCHEDULER, generate, in_background, on_each, reason, request, roll_out, status

FULL_SECS = 40


def roll_out_until(http, is_done, expected):
    """Other clients' streams, some of which meet the sick worker."""
    while not is_done():
        assert roll_out(http, stream=True) == expected


@pytest.mark.parametrize(("part", "why"), [(SCHEDULER, "hung"), ("", "answer")], ids=["scheduler", "whole engine"])
def test_a_frozen_worker_loses_its_requests_and_is_out_until_it_thaws(fleet, trio, expected, part, why):
    sick, *others = trio
    with pd_router(fleet, policy="round_robin") as http:
        assert roll_out(http) == expected[0]
        with sick.frozen(part), in_background(roll_out, http) as unstreamed:  # Two of the four go to the frozen worker.
            wait_until(lambda: status(http, sick)["load"] == 2)
            with in_background(roll_out_until, http, unstreamed.done, expected[0]) as streams:
                assert unstreamed.result(timeout=90) == expected[0]
                streams.result(timeout=15)
            assert why in reason(http, sick) and status(http, sick)["load"] == 0
            assert [reason(http, engine) for engine in others] == ["", ""]
        wait_until(lambda: not reason(http, sick), patience=30)
        before = sick.requests
        assert roll_out(http) == expected[0]
        assert sick.requests > before and not reason(http, sick)


def test_a_decode_worker_whose_memory_is_full_costs_nobody_anything(fleet, trio, retries, caplog):
    """Each request takes a fifth of decode's memory, for longer than a silent worker is given."""
    decode, ends_at, queues = trio[2], time.monotonic() + FULL_SECS, []

    def client(number):
        while time.monotonic() < ends_at:
            answer = generate(http, "All work and no play. " * 180 + str(number), tokens=500, stream=bool(number % 4))
            assert answer["meta_info"]["completion_tokens"] == 500

    with pd_router(fleet) as http, in_background(on_each, range(10), client) as clients:
        wait_until(lambda: decode.loads["num_running_reqs"])
        while time.monotonic() < ends_at:
            queues.append(decode.loads["disaggregation"]["decode_prealloc_queue_reqs"])
            time.sleep(1)
        clients.result(timeout=120)
    assert statistics.median(queues) > 0  # Requests end in batches, which empties the queue for a moment.
    assert "is out" not in caplog.text and not retries()


def test_the_counters_of_progress_move_only_while_an_engine_works(fleet, trio):
    def progress():
        loads = decode.loads
        return [loads[name] for name in PROGRESS]

    decode = trio[2]
    with pair_router(fleet) as http, in_background(generate, http, tokens=8000) as answer:
        wait_until(lambda: decode.loads["num_running_reqs"])
        for _ in range(3):
            earlier = progress()
            wait_until(lambda earlier=earlier: progress() != earlier, patience=2)
        with decode.frozen(SCHEDULER):
            time.sleep(0.1)
            earlier = progress()
            time.sleep(1)
            assert progress() == earlier
        wait_until(lambda: progress() != earlier, patience=2)
        assert not answer.done()
        decode.post("/abort_request", abort_all=True)
        assert answer.result()["meta_info"]["finish_reason"]["type"] == "abort"


def test_an_idle_scheduler_renews_its_loads_unless_it_is_stopped(fleet, trio):
    for engine in (trio[0], trio[2]):
        earlier = engine.loads["timestamp"]
        wait_until(lambda engine=engine, earlier=earlier: engine.loads["timestamp"] > earlier, patience=2)
        with engine.frozen(SCHEDULER):
            time.sleep(0.1)
            earlier = engine.loads["timestamp"]
            time.sleep(1)
            assert engine.loads["timestamp"] == earlier


def test_a_prefill_worker_whose_bootstrap_port_is_closed_is_taken_out(fleet, trio, expected, retries):
    sick, well, decode = trio
    prefill_urls = [(sick.url, free_port()), (well.url, None)]
    with pd_router(fleet, prefill_urls=prefill_urls, policy="round_robin") as http:
        assert on_each([False, True], lambda stream: roll_out(http, stream=stream)) == [expected[0]] * 2
        assert len(retries()) == 4 and all("handshake failed" in line for line in retries())
        assert "circuit breaker" in reason(http, sick)
        assert [reason(http, engine) for engine in (well, decode)] == ["", ""]
        assert roll_out(http) == expected[0]
        assert len(retries()) == 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("order", ["prefill first", "decode first"])
def test_a_direct_abort_before_the_transfer_is_no_failed_handshake(fleet, trio, retries, order, stream):
    prefill, _, decode = trio
    with (
        pair_router(fleet, prefill_urls=[(prefill.url, free_port())]) as http,
        in_background(http.post, "/generate", json=request(stream=stream)) as waiting,
    ):
        wait_until(lambda: prefill.loads["num_waiting_reqs"] and decode.loads["num_waiting_reqs"], patience=10)
        for engine in (prefill, decode) if order == "prefill first" else (decode, prefill):
            engine.post("/abort_request", abort_all=True)
        reply = waiting.result(timeout=5)
        assert reply.status_code == 200 and '"type":"abort"' in reply.text
        assert [reason(http, engine) for engine in (prefill, decode)] == ["", ""]
    assert not retries()
