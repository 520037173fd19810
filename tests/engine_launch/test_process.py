import os
import signal
import sys
from pathlib import Path

import pytest

from engine_launch import LaunchError
from engine_launch.process import Process, run
from tests.support import until

from .support import is_running


@pytest.fixture
async def start(tmp_path):
    """Run a shell script that prints its keeper's id and then some others. Returns the process and the ids."""
    processes = []

    async def start(script, ids):
        (tmp_path / "scratch").mkdir()
        process = Process(["sh", "-c", f"echo $PPID; {script}"], {}, tmp_path / "log", tmp_path / "scratch")
        processes.append(process)
        await until(lambda: len(process.tail().split()) > ids)
        return process, *map(int, process.tail().split())

    yield start
    for process in processes:
        await process.kill()


async def test_kill_ends_a_descendant_that_left_the_session_and_ignores_sigterm(start, tmp_path):
    process, _, *pids = await start("""setsid sh -c 'trap "" TERM; echo $$; exec sleep 100' & echo $$; wait""", 2)
    await process.kill()
    assert not any(map(is_running, pids))
    assert not (tmp_path / "scratch").exists()


async def test_a_command_that_exits_takes_its_descendants_along(start):
    process, _, child = await start("setsid sleep 100 & echo $!; exit 3", 1)
    assert await process.wait() == 3
    assert not is_running(child)


async def test_an_orphan_that_signals_its_parent_reaches_the_keeper(start):
    process, keeper, orphan = await start("(sleep 100 & echo $!); sleep 100", 1)
    await until(lambda: f"PPid:\t{keeper}\n" in Path(f"/proc/{orphan}/status").read_text())
    os.kill(keeper, signal.SIGQUIT)
    await process.wait()
    assert not is_running(orphan)


async def test_a_killed_keeper_takes_the_command_and_its_children_along(start):
    _, keeper, *pids = await start("sleep 0.5; sleep 100 & echo $! $$; wait", 2)
    os.kill(keeper, signal.SIGKILL)
    await until(lambda: not any(map(is_running, pids)))


async def test_sigterm_lets_the_command_end_in_its_own_way(start):
    process, *_ = await start("trap 'exit 7' TERM; echo $$; sleep 100 & wait", 1)
    process.terminate()
    assert await process.wait() == 7


async def test_a_failed_step_shows_the_end_of_its_output():
    with pytest.raises(LaunchError, match=r"(?s)counting failed:\n76\n.*\n99\nno space left$"):
        await run("counting", [sys.executable, "-c", "print(*range(100), sep='\\n'); exit('no space left')"])


async def test_a_missing_program_is_named():
    with pytest.raises(LaunchError, match=r"No such file.*/nowhere/python"):
        await run("asking", ["/nowhere/python"])
