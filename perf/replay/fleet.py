"""Simulated prefill and decode workers behind real sockets."""

import asyncio
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import orjson

from .model import Prefill, PrefillModel
from .trace import Request

MODEL = "replay"
RID = re.compile(rb'"rid": ?"replay-(\d+)')
CONTENT_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")


class Clock:
    """Trace time, which runs `speedup` times as fast as the wall's."""

    def __init__(self, speedup: float) -> None:
        self.speedup = speedup
        self.restart()

    def restart(self) -> None:
        self._zero = time.monotonic()

    def now(self) -> float:
        return (time.monotonic() - self._zero) * self.speedup

    def call_at(self, moment: float, callback: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_later((moment - self.now()) / self.speedup, callback)

    async def until(self, moment: float) -> None:
        await asyncio.sleep((moment - self.now()) / self.speedup)


class Fleet:
    """The simulated workers of one replay, and the record of every prefill that they ran.

    Workers know a request by its `rid`, and decode answers with one token as soon as prefill is done. Only /generate
    counts as work: every other route is answered at once and leaves no record.
    """

    def __init__(self, requests: Sequence[Request], models: Sequence[PrefillModel], clock: Clock) -> None:
        self.prefills: dict[int, Prefill] = {}
        self._requests = requests
        self._clock = clock
        self._cache_tokens = models[0].cache_tokens
        self._queues: dict[PrefillModel, deque[Prefill]] = {model: deque() for model in models}
        self._prefilled: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def listen(self, stack: AsyncExitStack, decoders: int = 2) -> list[str]:
        """Start the workers, and return the router flags that name them."""
        flags = ["--pd-disaggregation"]
        for model in (*self._queues, *[None] * decoders):
            server = await asyncio.start_server(partial(self._serve, model), "127.0.0.1", 0, backlog=1024, limit=2**20)
            stack.callback(server.close)
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            flags += ["--prefill", url, "8998"] if model else ["--decode", url]
        return flags

    def hurry(self) -> None:
        """Answer all that is queued now. The time at which each prefill would have ended is already recorded."""
        for number in self.prefills:
            self._prefilled[number].set()

    async def _serve(
        self, model: PrefillModel | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                if head.startswith(b"PRI "):  # The peer routers try gRPC first.
                    break
                length = CONTENT_LENGTH.search(head)
                body = await reader.readexactly(int(length[1])) if length else b""
                path = head.split()[1].decode().partition("?")[0]
                answer = await self._generate(model, body) if path == "/generate" else self._describe(model, path)
                if writer.is_closing():
                    break
                status, payload = b"404 Not Found" if answer is None else b"200 OK", orjson.dumps(answer)
                writer.write(
                    b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
                    % (status, len(payload), payload)
                )
        writer.close()

    async def _generate(self, model: PrefillModel | None, body: bytes) -> dict[str, Any]:
        if rid := RID.search(body):  # A start-up probe has no numbered rid.
            number = int(rid[1])
            if model:
                prefill = self.prefills[number] = model.admit(self._requests[number], self._clock.now())
                self._queues[model].append(prefill)
                self._clock.call_at(prefill.done, self._prefilled[number].set)
            await self._prefilled[number].wait()
            if model:
                self._queues[model].remove(prefill)
        return {"text": "a", "meta_info": {"finish_reason": {"type": "length", "length": 1}, "completion_tokens": 1}}

    def _describe(self, model: PrefillModel | None, path: str) -> dict[str, Any] | None:
        match path:
            case "/health" | "/health_generate" | "/ready":
                return {}
            case "/server_info" | "/get_server_info" | "/model_info" | "/get_model_info":
                return {
                    "model_path": MODEL,
                    "served_model_name": MODEL,
                    "is_generation": True,
                    "disaggregation_mode": "prefill" if model else "decode",
                    "disaggregation_bootstrap_port": 8998,
                    "max_total_num_tokens": self._cache_tokens,
                    "dp_size": 1,
                    "tp_size": 1,
                    "version": "1.0.1",
                    "internal_states": [{}],
                }
            case "/v1/models":
                return {"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "sglang"}]}
            case "/v1/loads":
                return {"timestamp": str(time.time()), "version": "1.0.1", "loads": [self._load(model)]}
        return None

    def _load(self, model: PrefillModel | None) -> dict[str, float]:
        """Return the worker's load as SGLang reports it, since smg routes by that report."""
        queue = list(self._queues[model]) if model else []
        running, waiting = queue[:1], queue[1:]
        used = sum(prefill.tokens for prefill in running)
        return {
            "dp_rank": 0,
            "num_running_reqs": len(running),
            "num_waiting_reqs": len(waiting),
            "num_waiting_uncached_tokens": sum(prefill.tokens - prefill.cached for prefill in waiting),
            "num_used_tokens": used,
            "num_total_tokens": sum(prefill.tokens for prefill in queue),
            "max_total_num_tokens": self._cache_tokens,
            "max_running_requests": 4096,
            "token_usage": used / self._cache_tokens,
            "gen_throughput": 0.0,
            "cache_hit_rate": 0.0,
            "utilization": 0.0,
        }
