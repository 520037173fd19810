"""One engine's life: start, warm-up, restarts, stop."""

import asyncio
import json
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from engine_launch.args import LaunchError
from engine_launch.plan import SCRATCH, WorkerSpec
from engine_launch.process import Process, log
from fastlb.commands.client import Client

PROBE_SECS = 0.25
FIRST_BACKOFF_SECS = 1.0
MAX_BACKOFF_SECS = 60.0
# Decode workers forget a prefill worker's ports only after two missed heartbeats, 5 s apart. If the prefill
# worker is back before that, they keep writing to the old ports and every request hangs.
PREFILL_BACKOFF_SECS = 12.0


class Worker:
    process: Process

    def __init__(
        self,
        spec: WorkerSpec,
        keys: Mapping[str, str],
        log_dir: Path,
        load_timeout_secs: float,
        tenancies: Sequence[int],
    ) -> None:
        self.spec = spec
        self.name, self.role, self.url, self.bootstrap_port = spec.name, spec.role, spec.url, spec.bootstrap_port
        self.log_path = log_dir / f"{spec.name}.log"
        self.ready = False
        self._keys, self._tenancies = keys, tenancies
        self._load_timeout_secs = load_timeout_secs

    def start(self) -> None:
        scratch = Path(tempfile.mkdtemp(prefix="fastlb-up-"))
        keys = scratch / "keys.yaml"  # On the command line, every user of the machine could read the keys.
        keys.write_text(json.dumps(self._keys))
        command = [*self.spec.command, "--config", str(keys)] if self._keys else self.spec.command
        env = {name: value.replace(SCRATCH, str(scratch)) for name, value in self.spec.env.items()}
        self.process = Process(command, env, self.log_path, scratch, self._tenancies)

    async def wait_ready(self) -> None:
        started = time.monotonic()
        while not await self._is_warm():
            if self.process.status is not None:
                raise LaunchError(self._obituary(f"exited with status {self.process.status} before it was ready"))
            if time.monotonic() - started > self._load_timeout_secs:
                raise LaunchError(self._obituary(f"was not ready after {self._load_timeout_secs:g} s"))
            await asyncio.sleep(PROBE_SECS)
        self.ready = True
        log.info("%s is ready at %s after %.0f s", self.name, self.url, time.monotonic() - started)

    async def keep_running(self) -> None:
        backoff = first_backoff = PREFILL_BACKOFF_SECS if self.role == "prefill" else FIRST_BACKOFF_SECS
        while True:
            since = time.monotonic()
            if self.ready:
                log.error("%s", self._obituary(f"exited with status {await self.process.wait()}"))
                self.ready = False
                if time.monotonic() - since > MAX_BACKOFF_SECS:
                    backoff = first_backoff
            await self.process.kill()
            log.warning("restarting %s in %g s", self.name, backoff)
            if self.role != "plain" and "--enable-pd-role-switch" in self.spec.command:
                log.warning(
                    "%s comes back as a %s worker: if you had switched its role, do so again", self.name, self.role
                )
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, MAX_BACKOFF_SECS)
            try:
                self.start()
                await self.wait_ready()
            except (LaunchError, OSError) as error:
                log.error("%s", error)

    def tail(self, lines: int = 25) -> str:
        text = self.process.tail(lines)
        for key in self._keys.values():
            text = text.replace(key, "***")
        return text

    def _obituary(self, what: str) -> str:
        return f"{self.name} {what}. The end of {self.log_path}, without polls:\n{self.tail()}"

    async def _is_warm(self) -> bool:
        if self.url.startswith("grpc://"):
            return await is_grpc_serving(self.url.removeprefix("grpc://"))
        status, _ = await Client(self.url).call("GET", "/health")  # An engine answers 503 until it is warm.
        return status == 200


async def is_grpc_serving(address: str) -> bool:
    import grpc

    # A shared subchannel would remember these refused connections and make the router back off.
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    async with grpc.aio.insecure_channel(address, options) as channel:
        check: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/grpc.health.v1.Health/Check")
        try:
            reply = await check(b"", timeout=5)
        except grpc.RpcError:
            return False
    return reply == b"\x08\x01"  # These bytes are HealthCheckResponse(status=SERVING).
