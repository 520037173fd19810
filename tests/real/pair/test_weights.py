"""Weight updates and pauses reach the whole fleet, and no answer mixes two versions."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import pytest

from engine_launch import SMALL_MODEL
from engine_launch.cpu.install import engine_python
from tests.support.waiting import wait_until

from ..answers import same_answer
from ..harness import client, pd_router
from .test_answers import TEXT, generate, params

TRAINER = Path(__file__).parents[3] / "docs" / "examples" / "trainer.py"
PROBE = generate(text="Once upon a time", return_logprob=True)


@pytest.fixture
def routed(fleet):
    with pd_router(fleet, policy="round_robin") as http:
        yield http


def probe(http):
    """Logprobs tell weights apart even where the text is the same."""
    reply = http.post(PROBE[0], json=PROBE[1])
    assert reply.status_code == 200, reply.text
    return [number for entry in reply.json()["meta_info"]["output_token_logprobs"] for number in entry[:2]]


def load(http, model, version):
    reply = http.post("/update_weights_from_disk", json={"model_path": str(model), "weight_version": version})
    assert reply.status_code == 200 and reply.json()["success"], reply.text


@contextmanager
def traffic(http):
    """The answers of a client that keeps asking, from before the block until after it."""
    answers, stop = [], Event()

    def ask():
        while not stop.is_set():
            answers.append(probe(http))
        answers.append(probe(http))

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask)
        try:
            wait_until(lambda: answers or asking.done())
            yield answers
        finally:
            stop.set()
            asking.result()


def assert_old_or_new(answers, old, new):
    assert old != pytest.approx(new, abs=0.05)
    versions = {"old": pytest.approx(old, abs=1e-3), "new": pytest.approx(new, abs=1e-3)}
    seen = {next((name for name, version in versions.items() if each == version), str(each)) for each in answers}
    assert seen == {"old", "new"}


def test_an_rl_step_and_a_disk_update(fleet, plain, routed, tmp_path):
    checkpoint = tmp_path / "checkpoint"
    url = str(routed.base_url).rstrip("/")
    command = [engine_python(), "-u", TRAINER, "--url", url, "--ranks=3", "--save", checkpoint]
    original, before = probe(plain), probe(routed)
    with client(plain.base_url, fleet.admin_key) as plain_admin:
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
            report = trainer.stdout.readline()  # Traffic would only slow the trainer's start.
            with traffic(routed) as answers:
                report += trainer.stdout.read()
        assert trainer.returncode == 0
        gaps = [float(gap) for gap in re.findall(r"logprob gap (\S+)", report)]
        assert len(gaps) == 4 and max(gaps) < 0.01, report
        load(plain_admin, checkpoint, "step-1")
        trained = probe(plain)
        assert_old_or_new([before, *answers], original, trained)
        for _ in range(2):  # Round robin reaches each prefill worker.
            assert same_answer(plain, routed, *PROBE)["meta_info"]["weight_version"] == "step-1"

        with traffic(routed) as answers:
            load(routed, SMALL_MODEL, "default")
        assert_old_or_new(answers, trained, original)
        load(plain_admin, SMALL_MODEL, "default")
    shutil.rmtree(checkpoint)


def test_an_update_that_every_worker_refuses_fences_none(plain, routed, tmp_path):
    reply = routed.post("/update_weights_from_disk", json={"model_path": str(tmp_path)})
    assert (reply.status_code, reply.json()["success"]) == (400, False)
    assert probe(routed) == pytest.approx(probe(plain), abs=1e-3)
    assert routed.get("/readiness").json()["healthy_workers"] == 3


def test_a_group_of_the_wrong_size_is_refused_before_anyone_waits(routed):
    group = {"master_address": "127.0.0.1", "master_port": 29555, "rank_offset": 1, "world_size": 2, "backend": "gloo"}
    reply = routed.post("/init_weights_update_group", json=group, timeout=30)
    assert reply.status_code == 400 and "world_size" in reply.json()["message"]


def test_a_paused_fleet_holds_requests_and_takes_an_update(fleet, plain, routed):
    assert routed.post("/pause_generation").json()["status"] == "ok"  # Older clients send no body.
    with ThreadPoolExecutor() as pool:
        try:
            held = pool.submit(probe, routed)
            for url in fleet.urls("prefill") + fleet.urls("decode"):
                with client(url) as worker:
                    assert worker.get("/ready").status_code == 503
            load(routed, SMALL_MODEL, "default")
            assert not wait([held], timeout=1).done
        finally:
            assert routed.post("/continue_generation").json()["status"] == "ok"
        assert held.result() == pytest.approx(probe(plain), abs=1e-3)


@pytest.mark.parametrize("mode", ["abort", "in_place", "retract"])
def test_a_pause_in_the_middle_of_a_stream(plain, routed, mode):
    path, body = generate(text=TEXT, **params(max_new_tokens=1500 if mode == "abort" else 24, ignore_eos=True))
    with routed.stream("POST", path, json={**body, "stream": True}) as stream:
        lines = stream.iter_lines()
        next(lines)
        assert routed.post("/pause_generation", json={"mode": mode}).status_code == 200
        assert routed.post("/continue_generation", json={}).status_code == 200
        *_, last, _done = [line.removeprefix("data: ") for line in lines if line]
    if mode == "abort":
        assert json.loads(last)["meta_info"]["finish_reason"]["type"] == "abort"
    else:
        assert json.loads(last)["text"] == plain.post(path, json=body).json()["text"]
