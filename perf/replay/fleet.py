"""The simulated workers behind real sockets, where they answer as SGLang does."""

import asyncio
import re
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import orjson

from .model import DecodeWorker, Engine, Job, PrefillWorker
from .timeline import LiveTimeline
from .trace import Request

MODEL = "replay"
VERSION = "1.0.1"
BOOTSTRAP_PORT = 8998
RID = re.compile(rb'"rid": ?"replay-(\d+)')
CONTENT_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n"

Worker = PrefillWorker | DecodeWorker


class Fleet:
    """The workers of one replay, and the record of every job that they ran.

    Workers know a request by the number in its `rid`, and start it once both of its legs have come. They answer
    /generate with a stream: one event from prefill, and from decode one for the first token and one for all the rest.
    Every other route is answered at once and leaves no record.
    """

    def __init__(
        self, requests: Sequence[Request], workers: int, engine: Engine, timeline: LiveTimeline, reports_loads: bool
    ) -> None:
        self.jobs: dict[int, Job] = {}
        self.ended_at: dict[int, float] = {}  # Both workers had answered the request in full at this time.
        self._requests = requests
        self._engine = engine
        self._timeline = timeline
        self._reports_loads = reports_loads
        self._prefills = [PrefillWorker(engine, timeline) for _ in range(workers)]
        self._decodes = [DecodeWorker(engine, timeline) for _ in range(max(workers // 2, 1))]
        self._prefill_legs: dict[int, tuple[PrefillWorker, asyncio.StreamWriter]] = {}
        self._decode_legs: dict[int, tuple[DecodeWorker, asyncio.StreamWriter]] = {}

    async def listen(self, stack: AsyncExitStack) -> list[str]:
        """Start the workers, and return the router flags that name them."""
        flags = ["--pd-disaggregation"]
        workers: list[Worker] = [*self._prefills, *self._decodes]
        for worker in workers:
            server = await asyncio.start_server(partial(self._serve, worker), "127.0.0.1", 0, backlog=4096, limit=2**20)
            stack.callback(server.close)
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            flags += ["--prefill", url, str(BOOTSTRAP_PORT)] if isinstance(worker, PrefillWorker) else ["--decode", url]
        return flags

    async def _serve(self, worker: Worker, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                if head.startswith(b"PRI "):  # The peer routers try gRPC first.
                    break
                length = CONTENT_LENGTH.search(head)
                body = await reader.readexactly(int(length[1])) if length else b""
                path = head.split()[1].decode().partition("?")[0]
                if path == "/generate" and (rid := RID.search(body)):  # A start-up probe has no numbered rid.
                    _write(writer, STREAM_HEAD)
                    self._timeline.happen(partial(self._take_leg, int(rid[1]), worker, writer))
                else:
                    _write_json(writer, self._describe(worker, path))
        writer.close()

    def _take_leg(self, number: int, worker: Worker, writer: asyncio.StreamWriter) -> None:
        if isinstance(worker, PrefillWorker):
            self._prefill_legs[number] = worker, writer
        else:
            self._decode_legs[number] = worker, writer
        if number in self._prefill_legs and number in self._decode_legs:
            prefill, from_prefill = self._prefill_legs.pop(number)
            decode, from_decode = self._decode_legs.pop(number)
            request = self._requests[number]
            self.jobs[number] = Job(
                request,
                prefill,
                decode,
                on_prefilled=partial(self._emit, number, from_prefill, 1, last=True),
                on_first_token=partial(self._emit, number, from_decode, 1, last=False),
                on_last_token=partial(self._emit, number, from_decode, request.output_tokens, last=True),
            )
            self.jobs[number].start()

    def _emit(self, number: int, writer: asyncio.StreamWriter, output_tokens: int, last: bool) -> None:
        job = self.jobs[number]
        answer = _answer(f"replay-{number}", job.request.tokens, job.cached, output_tokens, last)
        events = b"data: %b\n\n%b" % (orjson.dumps(answer), b"data: [DONE]\n\n" if last else b"")
        _write(writer, b"%x\r\n%b\r\n%b" % (len(events), events, b"0\r\n\r\n" if last else b""))
        self.ended_at[number] = self._timeline.now

    def _describe(self, worker: Worker, path: str) -> dict[str, Any] | None:
        prefills = isinstance(worker, PrefillWorker)
        match path:
            case "/health" | "/health_generate" | "/ready":
                return {}
            case "/generate":
                return _answer("probe", 1, 0, 1, last=True)
            case "/server_info" | "/get_server_info" | "/model_info" | "/get_model_info":
                return {
                    "model_path": MODEL,
                    "served_model_name": MODEL,
                    "is_generation": True,
                    "disaggregation_mode": "prefill" if prefills else "decode",
                    "disaggregation_bootstrap_port": BOOTSTRAP_PORT,
                    "max_total_num_tokens": self._memory(worker),
                    "chunked_prefill_size": self._engine.chunk_tokens,
                    "schedule_policy": "fcfs",
                    "disable_radix_cache": not prefills,
                    "dp_size": 1,
                    "tp_size": 1,
                    "version": VERSION,
                    "internal_states": [{}],
                }
            case "/v1/models":
                return {"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "sglang"}]}
            case "/v1/loads" if self._reports_loads:
                return {"timestamp": str(time.time()), "version": VERSION, "loads": [self._load(worker)]}
        return None

    def _memory(self, worker: Worker) -> int:
        return self._engine.cache_tokens if isinstance(worker, PrefillWorker) else self._engine.decode_tokens

    def _load(self, worker: Worker) -> dict[str, float]:
        """Return the worker's load as SGLang reports it, since smg routes by that report."""
        running = worker.running
        waiting = [job for job in worker.waiting if job not in running]
        used, queued = (sum(job.request.tokens for job in jobs) for jobs in (running, waiting))
        cached = sum(worker.cache.match(job.request) for job in waiting) if isinstance(worker, PrefillWorker) else 0
        return {
            "dp_rank": 0,
            "num_running_reqs": len(running),
            "num_waiting_reqs": len(waiting),
            "num_waiting_uncached_tokens": queued - cached,
            "num_used_tokens": used,
            "num_total_tokens": used + queued,
            "max_total_num_tokens": self._memory(worker),
            "max_running_requests": 4096,
            "token_usage": used / self._memory(worker),
            "gen_throughput": 0.0,
            "cache_hit_rate": 0.0,
            "utilization": 0.0,
        }


def _answer(rid: str, prompt_tokens: int, cached_tokens: int, output_tokens: int, last: bool) -> dict[str, Any]:
    return {
        "text": "a",
        "output_ids": [64],
        "meta_info": {
            "id": rid,
            "finish_reason": {"type": "length", "length": output_tokens} if last else None,
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "cached_tokens": cached_tokens,
        },
    }


def _write_json(writer: asyncio.StreamWriter, answer: dict[str, Any] | None) -> None:
    status, payload = b"404 Not Found" if answer is None else b"200 OK", orjson.dumps(answer)
    head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % (status, len(payload))
    _write(writer, head + payload)


def _write(writer: asyncio.StreamWriter, data: bytes) -> None:
    if not writer.is_closing():  # A router may close the prefill leg once decode has answered.
        writer.write(data)
