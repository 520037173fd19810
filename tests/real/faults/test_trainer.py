"""A trainer in slime's manner, which uses the router only for generation and calls each engine directly."""

import asyncio
from concurrent.futures import wait

import pytest

from fastlb.fleet import monitor
from fastlb.fleet.health import outliers
from tests.support.waiting import wait_until

from ..harness import pair_router, pd_router, router
from .support import SCHEDULER, generate, in_background, on_each, post, reason, request, roll_out, status

AS_SLIME_RUNS_IT = {"disable_health_check": True, "disable_circuit_breaker": True, "policy": "round_robin"}


def empty_router(fleet):
    return router(fleet, prefill_urls=[], decode_urls=[], worker_urls=[], **AS_SLIME_RUNS_IT)


def register(http, engine):
    worker = engine.worker
    port = {"bootstrap_port": worker.bootstrap_port} if worker.role == "prefill" else {}
    post(http, "/workers", url=engine.url, worker_type=worker.role, **port)


def update(engines, step, mode="abort"):
    on_each(engines, lambda engine: engine.post("/pause_generation", mode=mode))
    on_each(engines, lambda engine: engine.flush())
    on_each(engines, lambda engine: engine.load(step, str(step)))
    on_each(engines, lambda engine: engine.post("/continue_generation"))


def drain(engine, watcher, answers):
    """Send SIGTERM while a request keeps the engine from exiting. A router with health checks must send no more."""
    empty_room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": engine.worker.bootstrap_port, "bootstrap_room": 7}
    with engine.http.stream("POST", "/generate", json=request(stream=True, **empty_room)):
        engine.worker.process.terminate()
        while "draining" not in reason(watcher, engine):
            assert roll_out(watcher) == answers
            assert engine.worker.process.status is None
        before = engine.requests
        assert roll_out(watcher) == answers
        assert engine.requests == before
        asyncio.run(engine.worker.process.kill())


def relaunch(engine, watcher):
    """Start the engine again. A router with health checks must keep it out while it warms up."""
    engine.worker.start()
    with in_background(asyncio.run, engine.worker.wait_ready()) as ready:
        wait_until(lambda: ready.done() or "starting" in reason(watcher, engine), pause=0.02)
        assert "starting" in reason(watcher, engine)
        ready.result()


def test_a_loop_that_loses_an_engine_and_the_router(fleet, trio, expected):
    lost, _, decode = trio
    with empty_router(fleet) as http:
        on_each(trio, lambda engine: register(http, engine))
        assert roll_out(http) == expected[0]
        update(trio, 1)
        assert roll_out(http) == expected[1]

        with pd_router(fleet, policy="round_robin", worker_startup_check_interval=0.1) as watcher:
            drain(lost, watcher, expected[1])
            # Decode misses no heartbeat while it is stopped, just as if prefill had come back at once.
            with decode.frozen(SCHEDULER):
                assert http.delete(f"/workers/{status(http, lost)['id']}").is_success
                relaunch(lost, watcher)
        register(http, lost)
        before = lost.requests
        assert roll_out(http) == expected[1]

    with empty_router(fleet) as http:
        for engine in trio:  # The replacement comes first, so nothing shows at first that it is behind.
            register(http, engine)
        assert roll_out(http) == expected[1]
        assert "launch weights" in reason(http, lost)
        assert lost.requests == before

        update(trio, 2)
        assert roll_out(http) == expected[2]
        wait_until(lambda: not reason(http, lost), patience=10)
        http.timeout = 20  # Decode would wait for 300 s if it used the ports of the lost process.
        assert roll_out(http) == roll_out(http, stream=True) == expected[2]
        assert lost.requests > before


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("first", ["prefill", "decode"])
def test_requests_wait_while_only_one_side_is_updated(fleet, trio, expected, first, stream):
    early, late = (trio[:2], trio[2:]) if first == "prefill" else (trio[2:], trio[:2])
    with pd_router(fleet, **AS_SLIME_RUNS_IT) as http:
        assert roll_out(http) == expected[0]
        on_each(early, lambda engine: engine.load(1, "1"))
        with in_background(roll_out, http, stream=stream) as answers:
            assert not wait([answers], timeout=1).done, answers.result()
            on_each(late, lambda engine: engine.load(1, "1"))
            assert answers.result() == expected[1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_stands_across_a_retracting_pause_and_an_update(fleet, trio, plain, retries, stream):
    decode, tokens = trio[2], 250
    with (
        pair_router(fleet, **AS_SLIME_RUNS_IT) as http,
        in_background(generate, http, tokens=tokens, stream=stream) as running,
    ):
        wait_until(lambda: decode.loads["num_running_reqs"], pause=0.005)
        update(trio, 1, mode="retract")
        answer = running.result()
    assert (answer["meta_info"]["num_retractions"], answer["meta_info"]["weight_version"]) == (1, "1")
    assert not retries()

    # A plain server gives the same tokens: first on the old weights, and from there on the new ones.
    seen, old = answer["output_ids"], generate(plain.http, tokens=tokens)["output_ids"]
    cut = next(index for index in range(tokens) if seen[index] != old[index])
    prompt = plain.post("/tokenize", prompt=request()["text"]).json()["tokens"]
    plain.load(1, "1")
    try:
        new = generate(plain.http, None, input_ids=prompt + seen[:cut], tokens=tokens - cut)["output_ids"]
    finally:
        plain.reset()
    assert cut > 0 and seen[cut:] == new


def test_a_direct_pause_cuts_and_restarts_nothing_under_health_checks(
    fleet, trio, plain, expected, retries, monkeypatch
):
    monkeypatch.setattr(outliers, "SILENT_SECS", 1)
    monkeypatch.setattr(monitor, "DEAD_SECS", 1)
    strict = {"health_check_interval_secs": 0.3, "health_check_timeout_secs": 1.5, "health_failure_threshold": 1}
    decode, tokens = trio[2], 250
    with (
        pd_router(fleet, hold_timeout_secs=2, **strict) as http,
        in_background(generate, http, tokens=tokens) as whole,
        in_background(generate, http, tokens=tokens, stream=True) as streamed,
    ):
        wait_until(lambda: decode.loads["num_running_reqs"] == 2, pause=0.005)
        on_each(trio, lambda engine: engine.post("/pause_generation", mode="in_place"))
        with in_background(roll_out, http, stream=True) as early:  # These reach the engines before the router knows.
            wait_until(lambda: all("paused" in reason(http, engine) for engine in trio))
            with in_background(roll_out, http) as late:
                assert not wait([whole, streamed, early, late], timeout=4).done
                on_each(trio, lambda engine: engine.post("/continue_generation"))
                assert early.result() == late.result() == expected[0]
        answers = [whole.result()["output_ids"], streamed.result()["output_ids"]]
    assert answers == [generate(plain.http, tokens=tokens)["output_ids"]] * 2
    assert not retries()
