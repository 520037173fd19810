"""Fixtures for tests that drive a router over sockets. Only tests that ask for one are affected."""

import asyncio
import logging
from contextlib import AsyncExitStack
from functools import partial

import pytest
import uvloop

pytest.register_assert_rewrite("tests.support")

from tests.standin import Cluster  # noqa: E402
from tests.support import Client, Deployment  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--stream-processes", default="auto", help="the router's option, for every test that deploys one")
    parser.addoption("--streams", type=int, default=200, help="how many tests/streams/test_crowd.py opens")


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def cluster():
    """Starts stand-in engines. The test fails if they got anything that would crash or hang a real one."""
    async with Cluster() as cluster:
        yield cluster
    assert not cluster.violations


@pytest.fixture
def stream_processes(request):
    return request.config.getoption("--stream-processes")


@pytest.fixture
async def deploy(cluster, caplog, monkeypatch, stream_processes):
    """Starts engines with a router in front: see `Deployment.start`. The test fails if a router leaks or crashes."""
    monkeypatch.setattr("fastlb.fleet.restarts.FORGETTING_SECS", 0.05)  # No stand-in remembers a prefill engine.
    monkeypatch.setattr("fastlb.relay.attempt.HEARSAY_SECS", 0.3)
    uncaught = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: uncaught.append(context))
    start = partial(Deployment.start, cluster, stream_processes=stream_processes)
    async with AsyncExitStack() as stack:
        yield lambda *counts, **options: stack.enter_async_context(start(*counts, **options))
    assert not uncaught
    assert not [record for record in caplog.get_records("call") if record.exc_info and record.levelno >= logging.ERROR]


@pytest.fixture
def brisk(monkeypatch):
    """Shorten the router's fixed times: polls come every 50 ms, and a worker is silent after half a second."""
    monkeypatch.setattr("fastlb.fleet.monitor.POLL_SECS", 0.05)
    monkeypatch.setattr("fastlb.fleet.monitor._EAGER_POLL_SECS", 0.05)
    monkeypatch.setattr("fastlb.fleet.health.outliers.SILENT_SECS", 0.5)
    monkeypatch.setattr("fastlb.fleet.health.outliers.HUNG_SECS", 3.0)
    monkeypatch.setattr("fastlb.router._SWEEP_SECS", 0.05)


@pytest.fixture
async def pair(deploy):
    """A router with default options before one prefill and one decode engine."""
    return await deploy()


@pytest.fixture
async def reference(cluster):
    """A plain engine with no router before it: what it answers is right."""
    async with Client((await cluster.start()).url) as client:
        yield client
