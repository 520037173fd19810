"""Real engines and routers for plain, synchronous tests. They run on one event loop in a background thread."""

import asyncio
import threading
from contextlib import contextmanager

import httpx
import uvloop

import fastlb
from engine_launch import LaunchArgs, start_engines
from tests.support.waiting import wait_until

loop = uvloop.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()


@contextmanager
def running(manager):
    """Use an asynchronous context manager in a `with` statement."""
    value = asyncio.run_coroutine_threadsafe(manager.__aenter__(), loop).result()
    try:
        yield value
    finally:
        asyncio.run_coroutine_threadsafe(manager.__aexit__(None, None, None), loop).result()


def engines(**options):
    """Start engines on the CPU, with these options of `LaunchArgs`."""
    return running(start_engines(LaunchArgs(gpus=0, load_timeout_secs=500, **options)))


def client(url, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    # Engines close idle connections, which would race with the next request.
    return httpx.Client(base_url=url, headers=headers, timeout=120, limits=httpx.Limits(max_keepalive_connections=0))


@contextmanager
def router(fleet, **options):
    """A client of a ready router in front of the fleet. `RouterArgs`' options override the fleet's."""
    args = fastlb.RouterArgs(**{**fleet.router_options(), "port": 0, **options})
    listed = len(args.prefill_urls) + len(args.decode_urls) + len(args.worker_urls)
    with running(fastlb.Router(args)) as started, client(started.url) as http:
        wait_until(lambda: http.get("/readiness").json().get("healthy_workers", 0) >= listed)
        yield http


def pd_router(fleet, **options):
    """A router that leaves out the plain workers."""
    return router(fleet, worker_urls=[], **options)


def pair_router(fleet, **options):
    """A router for the first prefill and the first decode worker alone."""
    everything = fleet.router_options()
    pair = {role: everything[role][:1] for role in ("prefill_urls", "decode_urls")}
    return router(fleet, **{**pair, "worker_urls": [], **options})
