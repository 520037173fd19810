"""One stand-in server: its settings, its state, and the handles that tests pull."""

import asyncio
import itertools
import math
import socket
import time
from dataclasses import dataclass, field
from ssl import SSLContext
from typing import Any

from . import routes
from .faults import Fault, Hold
from .native import flat_error
from .wire import Connection

_seeds = itertools.count(1000)


@dataclass(eq=False)
class Engine:
    cluster: Any
    role: str
    bootstrap_port: int
    host: str = "127.0.0.1"
    port: int = 0
    model: str = "standin/model"  # The engine is launched from this checkpoint.
    served_name: str | None = None
    label: str = "default"  # --weight-version
    lora_paths: tuple = ()
    status: str = "up"  # An engine that is "starting" or "draining" fails its probes, but still generates.
    bootstrap_blocked: bool = False  # No decode engine can reach this prefill engine, or this decode engine any.
    notice_secs: float = 0  # A real engine takes up to 4 s to notice that an unstreamed request's client has gone.
    counts_steps: bool = False  # /v1/loads shows its progress.
    extra_info: dict = field(default_factory=dict)  # /server_info also says this.
    extra_load: dict = field(default_factory=dict)  # Each rank of /v1/loads also says this.
    version: str = "1.0.1"
    api_key: str | None = None
    admin_key: str | None = None
    strict_admin: bool = False  # With no admin key, routes that demand one answer 403, as on 1.0.1.
    tp_size: int = 1
    dp_size: int = 1
    incremental: bool = False  # --incremental-streaming-output
    spells: bool = False  # It runs the model of speller.py, and has a tokenizer.
    opens_reasoning: bool = False  # Its chat template ends with <think>.
    context_length: int = 1 << 20
    token_delay: float = 0
    probe_secs: float = 0.6  # A real engine gives a probe up after 20 s.
    keep_alive: float = 5
    ssl: SSLContext | None = None

    def __post_init__(self):
        self.launch_role = self.role
        self.calls = []  # This list has every request so far, across restarts.
        self.connections, self.lingering = set(), set()
        self.no_fault = Fault()
        self._faults = []
        self._server = self._placeholder = None

    def __repr__(self):
        return f"<{self.role} engine at {self.url}>"

    @property
    def url(self):
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.ssl else 'http'}://{host}:{self.port}"

    @property
    def alive(self):
        return self._server is not None

    @property
    def reasons(self):
        return bool(self.extra_info.get("reasoning_parser"))

    @property
    def has_brackets(self):
        return self.is_at_least(0, 5, 21)

    def is_at_least(self, *version):
        return tuple(map(int, self.version.split("."))) >= version

    @property
    def generations(self):
        return [call for call in self.calls if call.path in routes.GENERATION]

    def calls_to(self, path):
        return [call for call in self.calls if call.path == path]

    async def start(self, **settings):
        """Start as a new process would, on the same port, with these settings changed."""
        vars(self).update({"role": self.launch_role, **settings})
        self.launch_role = self.role
        self.model_path, self.weights = self.model, self.cluster.read_checkpoint(self.model)
        self.weight_version, self.steps = self.label, 0
        self.start_time, self.random_seed = time.time(), next(_seeds)
        self.jobs, self.pending_aborts, self.sessions = set(), set(), set()
        self.cache, self.groups, self.responses = {}, {}, {}
        self.adapters = {name: f"/adapters/{name}" for name in self.lora_paths}
        self.is_hung, self.renewed_at = False, time.time()
        self.has_failed_probe = False  # A real engine then says that it is not ready, until a probe passes.
        self.in_bracket, self.memory_released = False, set()
        self.pause_mode, self.unpaused, self.update_lock = None, asyncio.Event(), asyncio.Lock()
        self.unpaused.set()
        self.turns = itertools.count()
        listener, self._placeholder = self._placeholder or self._bind(), None
        self.port = listener.getsockname()[1]
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: Connection(self), sock=listener, ssl=self.ssl, backlog=1024)

    def _bind(self):
        bound = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((self.host, self.port))
        return bound

    async def kill(self):
        """Die at once. The port refuses connections, and stays ours so that nobody else answers there."""
        if not self.alive:
            return
        server, self._server = self._server, None
        server.close()
        self._placeholder = self._bind()
        for connection in list(self.connections):
            connection.reset()
        for task in self.lingering:
            task.cancel()
        while self.connections:
            await asyncio.sleep(0)

    async def restart(self, **settings):
        await self.kill()
        await self.start(**settings)

    async def close(self):
        await self.kill()
        self._placeholder.close()

    def go_stale(self):
        """Let every idle connection be reset by its next request, as when a keep-alive close is still under way."""
        for connection in self.connections:
            connection.stale = connection.task is None

    def inject(self, fault, path=None, times=1):
        """Apply `fault` to the next calls of `path`: by default any generation route, with "*" every route.

        `times=None` means until `heal`.
        """
        self._faults.append([fault, path, math.inf if times is None else times])
        return fault

    def hang(self):
        """Stop the scheduler, while the HTTP side goes on. Requests that already run are not affected."""
        self.is_hung = True
        return self.inject(Hold(), times=None)

    def heal(self):
        self.is_hung = False
        self._faults.clear()

    def _next_fault(self, call):
        for entry in self._faults:
            fault, path, left = entry
            if left and (path in ("*", call.path) if path else call.path in routes.GENERATION):
                entry[2] -= 1
                return fault
        return self.no_fault

    async def serve(self, call):
        call.fault = self._next_fault(call)
        if await call.fault.on_request(call):
            return
        if status := routes.refusal(self, call):
            return await call.reply({"error": "Unauthorized" if status == 401 else "Forbidden"}, status)
        if not (handler := routes.find(self, call.path)):
            return await call.reply({"detail": "Not Found"}, 404)
        if call.path in routes.GENERATION and not _is_object(call):
            return await call.reply(flat_error("JSON decode error"), 400)
        await handler(self, call)

    async def admit(self):
        """A paused or updating engine holds new requests."""
        await self.unpaused.wait()
        async with self.update_lock:
            pass

    def abort_all(self):
        for job in self.jobs:
            job.abort()


def _is_object(call):
    try:
        return isinstance(call.json, dict)
    except (ValueError, RecursionError):
        return False
