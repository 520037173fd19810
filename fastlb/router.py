"""Wiring, start and graceful stop."""

import asyncio
import copy
import logging
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, suppress
from time import monotonic, time
from types import TracebackType
from typing import Self

from .args import RouterArgs
from .compiled import is_active as is_compiled
from .compiled import is_wanted as wants_compiled
from .config import read_config
from .control.endpoints import Control
from .control.metrics import Metrics
from .control.metrics_port import MetricsPort
from .control.reload import Reloader
from .dispatch.dispatchers import Dispatchers
from .fleet.reasons import NEEDS_ADMIN
from .fleet.registry import Registry
from .front.entry import BeginTrace, HandlerFactory
from .front.tenants import Tenants
from .http import tls
from .http.deadline import ABSENT_SECS
from .http.server import Server
from .relay.relay import Relay
from .state import State
from .streams.lender import Lender
from .telemetry.access import access_log_in
from .telemetry.counters import Counters
from .telemetry.log import logging_to

log = logging.getLogger("fastlb")

_SWEEP_SECS = 0.25  # One coarse sweep serves all deadlines, so that no running request needs a timer.
_IDLE_SECS = 1.0  # A stopping router gives its idle connections this long for a last request.
_FIRST_LOOK_SECS = 2  # Entering waits this long for the listed workers, which may be slow to refuse.


class StartupError(RuntimeError):
    """The router cannot listen, or its listed workers cannot serve."""


@contextmanager
def _needing(extra: str, flag: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"run `pip install '.[{extra}]'` in fastlb's source folder"
        raise ValueError(f"{flag} needs {error.name}: {advice}") from None


@contextmanager
def _taking_ports() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot listen (see --port and --prometheus-port): {error}") from None


class Router:
    """A router in the caller's event loop.

    async with Router(RouterArgs(port=0, worker_urls=[...])) as router:
        print(router.url)
    """

    url: str
    metrics_url: str | None = None

    def __init__(self, args: RouterArgs) -> None:
        self._config_text = read_config(args.config) if args.config else ""
        self.args = args.resolved(self._config_text)
        self._given = copy.copy(args)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self._start(stack)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Running requests get the grace period, unless the block ends with an exception."""
        async with self._stack:
            if kind is None:
                await self._drain()

    async def serve_forever(self) -> None:
        """Raises StartupError if the listed workers leave the router unready for the start-up timeout."""
        if self._has_listed_workers:
            await self._become_ready()
        await asyncio.gather(*map(asyncio.shield, self._tasks))

    @property
    def _has_listed_workers(self) -> bool:
        return bool(self.args.worker_urls or self.args.prefill_urls or self.args.decode_urls)

    def _has_started(self) -> bool:
        """Whether the router is ready, or has read workers that only a call to it can put in service."""
        fleets = self._registry.all
        needs_admin = fleets.is_read and any(NEEDS_ADMIN & each.reasons.keys() for each in fleets.standings.values())
        return fleets.is_ready or (needs_admin and not self._fleet.gate.is_unready)

    async def _until_started(self) -> None:
        while not self._has_started():
            await self._registry.next_change()

    async def _become_ready(self) -> None:
        left = self._started + self.args.worker_startup_timeout_secs - monotonic()
        await asyncio.wait([self._starting], timeout=max(left, 0.001))
        if not self._starting.done():
            reasons = [f"{worker.url}: {each.why}" for worker, each in self._registry.all.standings.items() if each.why]
            summary = "; ".join(reasons) or self._registry.all.each[-1].lineup.shortage(None)
            raise StartupError(f"not ready after --worker-startup-timeout-secs: {summary}")

    async def _start(self, stack: AsyncExitStack) -> None:
        args = self.args
        stack.enter_context(logging_to(args.log_level, args.log_dir, args.log_format))
        self._started = monotonic()
        for notice in args.notices():
            log.warning("%s", notice)
        if is_compiled():
            log.info("The hot path is compiled")
        elif not wants_compiled():
            log.info("The hot path is not compiled, because of FASTLB_COMPILED=0")
        else:
            log.warning("The hot path is not compiled, which costs CPU: install fastlb again with a C compiler")
        self._access_log, counters = access_log_in(args.log_format), Counters(args.prometheus_duration_buckets)
        stack.callback(self._access_log.flush)
        begin_trace = await stack.enter_async_context(self._traces()) if args.enable_trace else None
        self._registry = registry = Registry(args)
        self._fleet = fleet = registry.fleet
        stack.push_async_callback(registry.close)
        self._dispatchers = dispatchers = Dispatchers(registry, counters)
        stack.push_async_callback(dispatchers.close)
        self._relay = relay = Relay(args, dispatchers)
        self._state = state = State(registry, dispatchers)
        stack.push_async_callback(state.close)
        await state.open()
        self._tenants = tenants = Tenants(args, counters, dispatchers.base.gossip, self._access_log.spell)
        control = Control(registry, dispatchers, relay, state, tenants)
        serving = relay.serve, control.serve, fleet.probe_with_client_key
        self._routes = routes = HandlerFactory(args, counters, self._access_log, tenants, *serving, begin_trace)
        self._lender = lender = Lender(args.stream_processes, relay.live)
        if args.stream_processes not in (0, "auto"):
            relay.offer_streams_to(lender.offer)
        self._server = Server(
            routes.handler_for, args.client_timeout_secs, args.max_payload_size, args.max_buffered_bytes
        )
        self._servers = [self._server]
        stack.push_async_callback(self._close_servers)
        stack.push_async_callback(control.close)
        stack.callback(relay.close)
        stack.push_async_callback(lender.close)
        await lender.start()
        self._tasks = [asyncio.create_task(self._sweep())]
        stack.push_async_callback(self._cancel_tasks)

        if args.service_discovery:
            self._discover(registry)
        context = tls.towards_clients(args.server_cert_path, args.server_key_path)
        registry.start()
        state.start()
        self._reloader = Reloader(self._given, args, registry.check_listed, self._reconfigure) if args.config else None
        if self._reloader is not None:
            self._tasks.append(asyncio.create_task(self._reloader.run(self._config_text)))
        # Whether a worker has missed updates shows only beside its peers.
        registry.hold(self, "the workers are being read")
        with _taking_ports():
            self.url = await self._server.bind(args.host, args.port, context, args.reuse_port)
            if args.prometheus_port is not None:
                await self._serve_metrics(args.prometheus_port, stack)
        if not args.reuse_port:
            await self._listen()
        with suppress(TimeoutError), fleet.gate.step(draining=True):
            async with asyncio.timeout(_FIRST_LOOK_SECS):
                await registry.first_reading()
        registry.hold(self, None)
        self._starting = asyncio.create_task(self._until_started())
        self._tasks.append(self._starting)
        if args.reuse_port:  # From the moment it listens, this router gets its share of the other's traffic.
            if (registry.workers or args.service_discovery) and not self._has_started():
                log.info("Waiting for workers before listening, because of --reuse-port")
                # Workers that come only from the stored state may all be gone, and then someone must add others.
                is_given = self._has_listed_workers or args.service_discovery
                await (self._become_ready() if is_given else registry.first_reading())
            if args.enable_igw:  # The other router may serve a model whose workers are slow to answer.
                await registry.first_reading()
            await self._listen()

    def _reconfigure(self) -> None:
        """The options that a running router can change have new values."""
        self._tenants.configure()
        self._routes.configure()
        self._relay.admission.configure()
        self._server.set_sizes(self.args.max_payload_size, self.args.max_buffered_bytes)
        self._server.forget_handlers()
        self._registry.relist()

    async def _listen(self) -> None:
        with _taking_ports():
            for server in self._servers:
                await server.listen()
        log.info("Listening on %s", self.url)
        if self.metrics_url:
            log.info("The status page is at %s/", self.metrics_url)

    def _traces(self) -> AbstractAsyncContextManager[BeginTrace]:
        with _needing("trace", "--enable-trace"):
            from .telemetry.tracing import traces_to
        endpoint = self.args.otlp_traces_endpoint
        is_given = endpoint != RouterArgs.otlp_traces_endpoint or "otlp-traces-endpoint" in self.args.given_flags
        return traces_to(endpoint, is_given)

    def _discover(self, registry: Registry) -> None:
        with _needing("kubernetes", "--service-discovery"):
            from .fleet.kubernetes import PodDiscovery
        self._tasks.append(asyncio.create_task(PodDiscovery(self.args, registry.reconcile).run()))

    async def _serve_metrics(self, port: int, stack: AsyncExitStack) -> None:
        relay, registry, server, admission = self._relay, self._registry, self._server, self._relay.admission
        gauges = {
            "smg_http_connections_active": ("Open connections from clients", lambda: len(server.connections)),
            "fastlb_time_seconds": ("Unix time of this scrape, by the router's clock", time),
            "fastlb_ready": ("1 if /readiness answers 200", lambda: registry.all.is_ready and not relay.stopping),
            "fastlb_requests_active": ("Requests in the router, waiting ones included", lambda: len(relay.live)),
            "fastlb_requests_queued": ("Requests that wait for admission", lambda: len(admission.queue.places)),
            "fastlb_buffered_bytes": ("Request bodies in memory", lambda: server.buffered),
            "fastlb_stream_processes": ("Stream processes that are ready", lambda: len(self._lender.ready)),
            "fastlb_streams_lent": ("Streams that those processes forward", lambda: self._lender.lent),
        }
        more = self._state.gauges | (self._reloader.gauges if self._reloader else {})
        metrics = MetricsPort(Metrics(registry, self._dispatchers, admission, {**gauges, **more}))
        stack.push_async_callback(metrics.close)
        self._servers.append(Server(lambda head, client: metrics, self.args.client_timeout_secs, max_body=0))
        host = self.args.prometheus_host or "127.0.0.1"
        self.metrics_url = await self._servers[-1].bind(host, port, shared=self.args.reuse_port)

    async def _sweep(self) -> None:
        args = self.args
        limits = (
            args.request_timeout_secs,
            args.client_timeout_secs,
            args.sse_keepalive_secs,
            args.stream_idle_timeout_secs,
        )
        period = min(_SWEEP_SECS, *(limit / 4 for limit in limits if limit))
        absent_secs, was_absent = 0.0, False
        while True:
            due = monotonic() + period
            await asyncio.sleep(period)
            now = monotonic()
            # After the process was stopped, what has arrived in the meantime is read before any deadline is judged.
            if now - due > ABSENT_SECS and not was_absent:
                absent_secs, was_absent = absent_secs + now - due, True
                continue
            try:
                # A client that stops reading may be a trainer in a long step. Only a drain cannot wait for it.
                patience = args.client_timeout_secs if self._relay.stopping else args.request_timeout_secs
                draining = [fleet.name for fleet in self._registry.all.each if fleet.gate.draining]
                hurried = {each.client for model in draining for each in self._relay.of_model(model)}
                for server in self._servers:
                    server.sweep(now - absent_secs, patience, hurried)
                for fleet in self._registry.all.each:
                    fleet.sweep(now, was_absent)
                    self._dispatchers.of[fleet.name].sweep(now)
                self._relay.sweep(now)
                self._lender.sweep(now)
                if self._tenants.sweep(now):
                    self._server.forget_handlers()
            except Exception:  # Whatever went wrong, the deadlines must go on.
                log.exception("A sweep failed")
            was_absent = False
            self._access_log.flush()

    async def _drain(self) -> None:
        """The metrics port closes too, since scrapes that reach two routers in turn would see counters jump."""
        self._relay.stop()
        await asyncio.gather(*(server.stop() for server in self._servers))
        if self._relay.live:
            log.info("Stopping once %d requests have finished", len(self._relay.live))
        with suppress(TimeoutError):
            async with asyncio.timeout(self.args.shutdown_grace_period_secs):
                await self._server.drained(_IDLE_SECS)

    async def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _close_servers(self) -> None:
        for server in self._servers:
            await server.close()
