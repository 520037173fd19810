"""Engines that are frozen, or that cannot meet."""

import time

import pytest

from fastlb.fleet.report import PROGRESS
from tests.support.waiting import wait_until

from ..harness import pair_router, pd_router
from .support import SCHEDULER, closed_port, generate, in_background, on_each, reason, request, roll_out, status


@pytest.mark.parametrize("part", [SCHEDULER, ""], ids=["scheduler", "whole engine"])
def test_a_frozen_worker_is_out_until_it_thaws(fleet, trio, expected, part):
    sick, *others = trio
    with pd_router(fleet, policy="round_robin", cb_timeout_duration_secs=5) as http:
        assert roll_out(http) == expected[0]
        with sick.frozen(part):
            with in_background(roll_out, http, stream=True) as streams:  # Two of the four go to the frozen worker.
                wait_until(lambda: reason(http, sick), patience=15)
                assert streams.result(timeout=15) == expected[0]
            assert roll_out(http) == expected[0]
            assert status(http, sick)["load"] == 0
            assert [reason(http, engine) for engine in others] == ["", ""]
        wait_until(lambda: not reason(http, sick), patience=15)
        before = sick.requests
        assert roll_out(http) == expected[0]
        assert sick.requests > before and not reason(http, sick)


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


def test_a_prefill_worker_whose_bootstrap_port_is_closed_is_taken_out(fleet, trio, expected, retries):
    sick, well, decode = trio
    prefill_urls = [(sick.url, closed_port()), (well.url, None)]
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
        pair_router(fleet, prefill_urls=[(prefill.url, closed_port())]) as http,
        in_background(http.post, "/generate", json=request(stream=stream)) as waiting,
    ):
        wait_until(lambda: prefill.loads["num_waiting_reqs"] and decode.loads["num_waiting_reqs"], patience=10)
        for engine in (prefill, decode) if order == "prefill first" else (decode, prefill):
            engine.post("/abort_request", abort_all=True)
        reply = waiting.result(timeout=5)
        assert reply.status_code == 200 and '"type":"abort"' in reply.text
        assert [reason(http, engine) for engine in (prefill, decode)] == ["", ""]
    assert not retries()
