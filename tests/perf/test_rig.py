"""The rig must count right and must notice bad answers. Nothing here asserts a speed."""

import json
from dataclasses import replace

import pytest

from perf.process import RouterError, router_process, wait_for
from perf.rig.fleet import Router, start_router, start_workers
from perf.rig.measure import BadAnswers, Load, hold_streams, outcome
from perf.rig.scenarios import SCENARIOS, of_size
from perf.streaming import RequestFailed, call


@pytest.fixture
def relay():
    with start_workers() as workers, start_router("relay", workers) as router:
        yield router


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_client_sends_as_many_requests_as_asked(relay, name):
    with Load(relay, SCENARIOS[name]).client(60, requests=70) as client:
        run = outcome(client)
    assert (run["requests"], run["events"]) == (70, 70 * SCENARIOS[name].events)


def test_a_router_that_merges_no_logprobs_is_caught(relay):
    with pytest.raises(BadAnswers, match="prefill's part is missing"):
        Load(Router("lazy", relay.process, relay.port, relay.workers), SCENARIOS["logprob"])


@pytest.mark.parametrize(("name", "less"), [("tokens", {"tokens": 101}), ("rl", {"samples": 9})])
def test_a_short_first_answer_is_caught(relay, name, less):
    with pytest.raises(BadAnswers, match="incomplete"):
        Load(relay, replace(SCENARIOS[name], **less))


@pytest.mark.parametrize(("old", "new"), [(b'tokens": 256', b'tokens": 255'), (b"max_new_tokens", b"refused")])
def test_later_answers_that_differ_are_caught(relay, old, new):
    load = Load(relay, SCENARIOS["rl"])
    load.scenario = replace(load.scenario, body=load.scenario.body.replace(old, new))
    with pytest.raises(BadAnswers, match="20 of 20 answers failed"):
        load.measure(60, requests=20, warm_up_seconds=0)


def test_streams_that_are_cut_are_caught(relay):
    load = Load(relay, replace(SCENARIOS["tokens"], connections=5))
    relay.workers.set_step(0)
    with load.client(0) as client:
        assert wait_for(lambda: relay.workers.streams() == 5)
        relay.process.kill()
        with pytest.raises(BadAnswers, match="5 of 5"):
            outcome(client)


def test_held_streams_show_in_memory(relay):
    held = hold_streams(relay, 200)
    assert held.open_mib > held.idle_mib > 0
    assert relay.workers.streams() == 0


@pytest.mark.parametrize("shape", ["chat", "ids"])
def test_bodies_of_a_given_size(relay, shape):
    scenario = of_size(shape, 300_001)
    assert len(scenario.body) == 300_001
    assert json.loads(scenario.body)["model"] == "rig"
    assert scenario.is_whole(call(relay.port, scenario.path, scenario.body))


def test_polls_are_answered_and_start_no_stream():
    with start_workers(1) as workers:
        workers.set_step(0)
        for port in workers.prefill_ports + workers.decode_ports:
            assert call(port, "/ready") == b""
            assert json.loads(call(port, "/model_info"))["model_path"] == "rig"
            with pytest.raises(RequestFailed, match="status 404"):
                call(port, "/v1/loads?include=core")
        assert workers.streams() == 0


def test_a_router_that_exits_is_reported_with_its_log():
    with router_process("it", ["echo", "last words"]) as router, pytest.raises(RouterError, match="last words"):
        router.wait_until(lambda: False)
