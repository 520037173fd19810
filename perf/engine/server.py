"""An engine behind HTTP, where it answers as SGLang 1.0.1 does."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import orjson

from .engine import Engine
from .loads import loads_of
from .rank import Job
from .spec import Request

MODEL = "replay"
VERSION = "1.0.1"
BOOTSTRAP_PORT = 8998
PROBE_SECONDS = 20  # A health probe that has had no answer for this long marks the engine as not ready.
NOTICE_SECONDS = 4  # An engine looks this often whether the client of an unstreamed request has gone.

_CONTENT_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n"
)

Json = dict[str, Any]


class Connection(asyncio.Protocol):
    """Carries one call at a time."""

    transport: asyncio.Transport

    def __init__(self, server: "Server") -> None:
        self.on_close: Callable[[], object] = lambda: None
        self._server = server
        self._buffer = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._server.engine.timeline.happen(self.on_close)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        if self._buffer.startswith(b"PRI "):  # The peer routers try gRPC first.
            self.transport.close()
        elif (end := self._buffer.find(b"\r\n\r\n")) >= 0:
            length = _CONTENT_LENGTH.search(self._buffer, 0, end)
            if len(self._buffer) >= end + 4 + (int(length[1]) if length else 0):
                path = self._buffer[:end].split(maxsplit=2)[1].decode().partition("?")[0]
                body, self._buffer = orjson.loads(self._buffer[end + 4 :] or b"{}"), bytearray()
                self._server.engine.timeline.happen(partial(self._server.serve, self, path, body))

    def reply(self, answer: object, status: int = 200) -> None:
        body = orjson.dumps(answer)
        head = b"HTTP/1.1 %d -\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % (status, len(body))
        self.write(head + body)

    def send_events(self, events: list[Json], is_last: bool) -> None:
        data = b"".join(b"data: %b\n\n" % orjson.dumps(event) for event in events) + b"data: [DONE]\n\n" * is_last
        self.write(b"%x\r\n%b\r\n%b" % (len(data), data, b"0\r\n\r\n" * is_last))

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():  # A router may close the prefill leg once decode has answered.
            self.transport.write(data)


class Server:
    """Serves /generate, and the routes that describe the engine.

    It tokenizes nothing: `request_in` says which request a body stands for. One that stands for none, such as a
    router's start-up probe, is answered at once.
    """

    def __init__(self, engine: Engine, request_in: Callable[[Json], Request | None], reports_loads: bool) -> None:
        self.engine = engine
        self.label = {"model_path": MODEL, "weight_version": "default"}
        self.is_paused = False
        self._request_in, self._reports_loads = request_in, reports_loads
        self._started = engine.timeline.now
        self._has_failed_probe = False

    def serve(self, connection: Connection, path: str, body: Json) -> None:
        connection.on_close = lambda: None
        match path:
            case "/generate":
                self.generate(connection, body)
            case "/health" | "/health_generate":
                self._probe(connection, self.engine.timeline.now)
            case "/ready":
                connection.reply({}, 503 if self.is_paused or self._has_failed_probe else 200)
            case "/server_info" | "/get_server_info":
                connection.reply(self.settings() | {"internal_states": [{}] * self.engine.spec.ranks})
            case "/model_info" | "/get_model_info":
                connection.reply(self.label | {"served_model_name": MODEL, "is_generation": True})
            case "/v1/models":
                connection.reply({"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "sglang"}]})
            case "/v1/loads" if self._reports_loads:
                head = {"timestamp": str(self.engine.timeline.now), "version": VERSION}
                connection.reply(head | {"process_start_time": 1e9 + self._started, "loads": loads_of(self.engine)})
            case _:
                connection.reply(None, 404)

    def settings(self) -> Json:
        engine, spec = self.engine, self.engine.spec
        return {
            "model_path": MODEL,
            "served_model_name": MODEL,
            "weight_version": "default",
            "is_generation": True,
            "disaggregation_mode": "null" if engine.role == "plain" else engine.role,
            "disaggregation_bootstrap_port": BOOTSTRAP_PORT,
            "max_total_num_tokens": engine.ranks[0].pool.capacity,
            "chunked_prefill_size": spec.chunk_tokens,
            "schedule_policy": "lpm" if spec.longest_prefix_first else "fcfs",
            "disable_radix_cache": engine.role == "decode",
            "dp_size": 1 if spec.dp_attention else spec.ranks,
            "attn_dp_size": spec.ranks if spec.dp_attention else 1,
            "pp_size": spec.stages,
            "tp_size": 1,
            "version": VERSION,
        }

    def _probe(self, connection: Connection, since: float) -> None:
        """The probe is a request of one token, and passes on any word from a scheduler. It looks once a second."""
        timeline = self.engine.timeline

        def look() -> None:
            has_passed = self.engine.has_spoken(since)
            if has_passed or timeline.now >= since + PROBE_SECONDS:
                self._has_failed_probe = not has_passed
                connection.reply({}, 200 if has_passed else 503)
            else:
                self._probe(connection, since)

        timeline.at(timeline.now + 1, look)

    def generate(self, connection: Connection, body: Json) -> None:
        streams, request = bool(body.get("stream")), self._request_in(body)
        if request is None:
            connection.reply({"text": "a", "meta_info": {"id": "probe", "finish_reason": {"type": "length"}}})
            return
        room = None if self.engine.role == "plain" else body["bootstrap_room"]
        job = Job(request, partial(self.tell, connection, body), room, body.get("routed_dp_rank"))
        timeline, abort = self.engine.timeline, partial(self.engine.abort, job)
        connection.on_close = lambda: timeline.at(timeline.now + (0 if streams else NOTICE_SECONDS / 2), abort)
        if streams:
            connection.write(_STREAM_HEAD)
        self.engine.submit(job)

    def tell(self, connection: Connection, body: Json, job: Job) -> None:
        ending = job.ending
        if body.get("stream"):
            connection.send_events([self.answer(body, job)], is_last=ending is not None)
        elif ending is not None and ending.status:
            connection.reply({"object": "error", "message": ending.message, "code": ending.status}, ending.status)
        elif ending is not None:
            connection.reply(self.answer(body, job))

    def answer(self, body: Json, job: Job) -> Json:
        """The text names the weights that made it."""
        ending, tokens = job.ending, max(round(job.generated), 1) if job.weights else 0
        reason = ending and {"type": ending.reason, "message": ending.message, "status_code": ending.status}
        meta = {"id": body.get("rid") or "", "finish_reason": reason, "weight_version": self.label["weight_version"]}
        counts = {"prompt_tokens": job.request.tokens, "completion_tokens": tokens, "cached_tokens": job.cached}
        return {"text": "a" + " ".join(job.weights), "output_ids": [64], "meta_info": meta | counts}
