"""One fleet serves all of these tests, since an engine is slow to start. Each test finds it on its launch weights."""

import subprocess
from pathlib import Path

import pytest

from engine_launch import SMALL_MODEL
from engine_launch.cpu.install import engine_python

from ..harness import engines, loop
from .support import PROMPTS, STEPS, Engine, generate, on_each

FLAGS = f"""--tokenizer-path {SMALL_MODEL} --context-length 8192
    --enable-lora --max-lora-rank 8 --lora-target-modules o_proj --lora-backend torch_native"""


@pytest.fixture(scope="package")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    subprocess.run([engine_python(), Path(__file__).with_name("make_checkpoints.py"), folder, str(STEPS)], check=True)
    return folder


@pytest.fixture(scope="package")
def fleet(checkpoints):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT", "4")  # The default is 30 s.
        with engines(model=str(checkpoints / "0"), prefill=2, decode=1, plain=1, engine_flags=FLAGS.split()) as fleet:
            loop.call_soon_threadsafe(fleet.stop_restarting)
            yield fleet


@pytest.fixture(scope="package")
def plain(fleet, checkpoints):
    return Engine(fleet.workers[-1], fleet.admin_key, checkpoints)


@pytest.fixture(scope="package")
def expected(plain):
    """For each checkpoint, the tokens that a plain server gives to each prompt."""
    answers = {}
    for step in reversed(range(STEPS)):
        plain.load(step, "default")
        answers[step] = [generate(plain.http, prompt)["output_ids"] for prompt in PROMPTS]
    assert len({tuple(tokens) for each in answers.values() for tokens in each}) == STEPS * len(PROMPTS)
    return answers


@pytest.fixture
def trio(fleet, checkpoints):
    """Two prefill engines, and then the decode engine."""
    trio = [Engine(worker, fleet.admin_key, checkpoints) for worker in fleet.workers[:3]]
    yield trio
    on_each(trio, Engine.reset)


@pytest.fixture
def retries(caplog):
    """A function that lists the routers' log lines about retries."""
    caplog.set_level("DEBUG", "fastlb.dispatch")
    return lambda: [line for line in caplog.messages if line.startswith("Retrying")]
