"""A worker that accepts connections and answers nothing must not take the fleet with it."""

import asyncio

import pytest

from tests.standin import Stall
from tests.support import is_whole, until

from .trainer import failed


@pytest.fixture
async def frozen(train, monkeypatch):
    """A fleet whose first decode has just frozen."""
    monkeypatch.setattr("fastlb.control.fanout._PING_SECS", 0.5)
    monkeypatch.setattr("fastlb.fleet.worker.ASK_SECS", 0.5)
    monkeypatch.setattr("fastlb.fleet.monitor.DEAD_SECS", 1)
    checks = {"health_check_interval_secs": 0.05, "health_check_timeout_secs": 0.2, "health_failure_threshold": 2}
    fleet, trainer = await train(1, 2, **checks)
    fleet.decode.inject(Stall(), "*", times=None)
    return fleet, trainer


async def test_disk_update_goes_on_without_it(frozen):
    fleet, trainer = frozen
    assert failed(await trainer.from_disk(), fleet.decode.url)
    assert fleet.decode not in await trainer.serving("/new")


async def test_request_that_is_stuck_on_it_does_not_stall_the_drain(frozen):
    fleet, trainer = frozen
    stuck = [fleet.generate() for _ in range(2)]
    await until(lambda: fleet.decode.generations)
    assert failed(await trainer.from_disk(), fleet.decode.url)
    served, moved = sorted(await asyncio.gather(*stuck), key=is_whole, reverse=True)
    assert is_whole(served) and is_whole(moved, weights="/new")


async def test_reads_that_went_to_it_move_on(frozen, monkeypatch):
    monkeypatch.setattr("fastlb.control.request.QUICK_SECS", 0.4)
    fleet, _ = frozen
    replies = await asyncio.gather(*(fleet.get("/v1/models") for _ in fleet.engines))
    assert {reply.status for reply in replies} == {200}


async def test_hung_scheduler_behind_a_live_http_side_does_not_stall_a_disk_update(train, monkeypatch):
    monkeypatch.setattr("fastlb.control.fanout._PING_SECS", 0.5)
    fleet, trainer = await train(1, 2)
    for path in ("/server_info", "/update_weights_from_disk"):
        fleet.decode.inject(Stall(), path, times=None)
    assert failed(await trainer.from_disk(), fleet.decode.url)
    assert fleet.decode not in await trainer.serving("/new")
