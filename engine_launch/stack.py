"""Engines behind a router: a new one in this process, or some that run elsewhere."""

import asyncio
import dataclasses
import json
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from engine_launch.args import LaunchArgs, LaunchError
from engine_launch.engines import Engines, reserved, running, start_engines
from engine_launch.extras import require_for_router
from engine_launch.join import Joiner
from engine_launch.ports import is_free
from engine_launch.process import POLL_SECS
from fastlb import Router, RouterArgs
from fastlb.commands.client import Client


@dataclass(frozen=True)
class Stack:
    url: str
    engines: Engines
    client: Client
    status_url: str | None = None  # Only a router of our own, with a metrics port, has this page.


@asynccontextmanager
async def up(args: LaunchArgs, router_args: RouterArgs | None = None) -> AsyncIterator[Stack]:
    """What `fastlb-up` does. The router can serve when the block begins, and no process is left when it ends."""
    given = router_args or RouterArgs()
    try:
        options = given.resolved()
    except ValueError as error:
        raise LaunchError(str(error)) from None
    args = dataclasses.replace(args, worker_log_dir=args.worker_log_dir or options.log_dir)
    async with joined(args, options) if args.join else routed(args, given, options) as stack:
        yield stack


@asynccontextmanager
async def routed(args: LaunchArgs, given: RouterArgs, options: RouterArgs) -> AsyncIterator[Stack]:
    """`options` are the resolved ones. The router gets those that were `given`, so that it follows its config file."""
    check_ports(options)
    require_for_router(args, options)
    async with start_engines(args, api_key=options.api_key, admin_key=worker_key(options)) as engines:
        ours = engines.router_options()
        for name in ("prefill_urls", "decode_urls", "worker_urls"):
            ours[name] += getattr(options, name)
        ours["pd_disaggregation"] |= options.pd_disaggregation
        async with Router(dataclasses.replace(given, **ours)) as router:
            # The listener is our own, and its certificate need not name this address.
            client = Client(router.url, options.api_key, ssl._create_unverified_context())
            await wait_ready(client, len(engines.workers), options.worker_startup_timeout_secs)
            yield Stack(router.url, engines, client, router.metrics_url and f"{router.metrics_url}/")


@asynccontextmanager
async def joined(args: LaunchArgs, options: RouterArgs) -> AsyncIterator[Stack]:
    joiner = Joiner(args, options)
    args = dataclasses.replace(args, worker_host=await joiner.check())
    # The membership begins before the engines do. It also ends before them, so that they can finish what they run.
    async with reserved(args) as site, AsyncExitStack() as later:
        async with joiner.membership(site) as members:
            engines = await later.enter_async_context(running(args, site, options.api_key, worker_key(options)))
            async with members.kept(site.specs) as router:
                try:
                    yield Stack(router.url, engines, Client(router.url, options.api_key, router.tls))
                finally:
                    site.ports.give_notice()
        await engines.drain(options.shutdown_grace_period_secs)


def worker_key(options: RouterArgs) -> str | None:
    """The admin key that a router with these options presents to workers."""
    return options.worker_admin_api_key or options.admin_api_key


def check_ports(options: RouterArgs) -> None:
    """The router starts last, so find out now what would fail after minutes of loading."""
    listeners = {
        "--port": (options.host, options.port),
        "--prometheus-port": (options.prometheus_host or "127.0.0.1", options.prometheus_port),
    }
    for flag, (host, port) in listeners.items():
        if port and not is_free(host.strip("[]"), port):
            raise LaunchError(f"port {port} is in use: choose another with {flag}")


async def wait_ready(client: Client, workers: int, timeout_secs: float) -> None:
    deadline = time.monotonic() + timeout_secs
    while True:
        status, text = await client.call("GET", "/readiness")
        if status == 200 and json.loads(text)["healthy_workers"] >= workers:
            return
        if time.monotonic() > deadline:
            raise LaunchError(f"the router did not take all {workers} workers in {timeout_secs:g} s: {text}")
        await asyncio.sleep(POLL_SECS)
