import os
import signal

import httpx
import pytest

from engine_launch import LaunchArgs, LaunchError, start_engines
from engine_launch.process import log
from tests.support import until

from .support import is_running


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level("INFO", log.name)
    return caplog


async def test_workers_get_a_generated_admin_key_that_other_users_cannot_read(machine):
    async with start_engines(LaunchArgs()) as engines, httpx.AsyncClient() as http:
        for worker in engines.workers:
            assert (await http.post(f"{worker.url}/flush_cache")).status_code == 401
            keyed = {"Authorization": f"Bearer {engines.admin_key}"}
            assert (await http.post(f"{worker.url}/flush_cache", headers=keyed)).status_code == 200
            assert worker.log_path.stat().st_mode & 0o077 == 0
        assert not any(engines.admin_key in str(start["argv"]) for start in machine.starts)
    assert len(machine.starts) == 2
    assert not machine.running
    assert not list(machine.home.rglob("keys.yaml"))


async def test_a_worker_that_dies_while_loading_fails_the_launch_with_its_log(machine):
    args = LaunchArgs(engine_flags=["--fail-if-exists", "/"])
    with pytest.raises(LaunchError, match=r"(?s)status 1 before it was ready.*\.log.*CUDA out of memory") as failure:
        async with start_engines(args, admin_key="hunter2"):
            pass
    assert "settings:" in str(failure.value)
    assert "hunter2" not in str(failure.value)
    assert not machine.running


async def test_a_worker_that_never_warms_up_fails_the_launch(machine):
    with pytest.raises(LaunchError, match="not ready after 1 s"):
        async with start_engines(LaunchArgs(plain=1, load_timeout_secs=1, engine_flags=["--hang"])):
            pass
    assert not machine.running


async def test_a_dead_worker_is_restarted_with_growing_waits(machine, messages, monkeypatch):
    monkeypatch.setattr("engine_launch.worker.FIRST_BACKOFF_SECS", 0.05)
    broken = machine.home / "broken"
    async with start_engines(LaunchArgs(plain=1, engine_flags=["--fail-if-exists", str(broken)])) as engines:
        engine, scheduler = machine.starts[0]["pids"]
        broken.touch()
        os.kill(engine, signal.SIGKILL)
        await until(lambda: "restarting plain-0 in 0.2 s" in messages.text)
        assert "plain-0 exited with status 137" in messages.text
        assert "CUDA out of memory" in messages.text
        assert not is_running(scheduler)
        broken.unlink()
        await until(lambda: engines.workers[0].ready)
        async with httpx.AsyncClient() as http:
            assert (await http.get(f"{engines.workers[0].url}/model_info")).status_code == 200
    assert not machine.running


async def test_gpus_without_sglang(machine):
    (machine.home / "sglang").rename(machine.home / "gone")
    with pytest.raises(LaunchError, match=r"has no SGLang: run `\S+ -m pip install sglang`"):
        async with start_engines(LaunchArgs()):
            pass


async def test_workers_that_would_show_the_given_admin_key_to_the_network_are_not_left_running(machine, monkeypatch):
    """The stand-in shows its keys as SGLang 0.5.23 does, and its loopback address stands for a shared one."""
    monkeypatch.setattr("engine_launch.engines.is_loopback", lambda host: False)
    with pytest.raises(LaunchError, match="--api-key"):
        async with start_engines(LaunchArgs(plain=1), admin_key="s3cret"):
            pass
    assert not machine.running
    async with start_engines(LaunchArgs(plain=1), api_key="other", admin_key="s3cret") as engines:
        assert engines.workers[0].ready
