"""The calls of SGLang's gRPC scheduler service, failing as HTTP would."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc
import orjson
from grpc import ChannelConnectivity, StatusCode
from smg_grpc_proto import sglang_scheduler_pb2, sglang_scheduler_pb2_grpc  # type: ignore[import-untyped]
from smg_grpc_proto.generated import common_pb2  # type: ignore[import-untyped]

from ..http.address import Address
from ..http.errors import HttpError
from ..protocol.redact import without_keys

messages: Any = sglang_scheduler_pb2
common_messages: Any = common_pb2

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # as for HTTP workers
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit the last one's back-off
    ("grpc.enable_retries", 0),  # the router retries, with a new room
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.client_idle_timeout_ms", 2**31 - 1),
    ("grpc.max_receive_message_length", -1),
    # A machine that loses power closes nothing. The service hangs up on pings that are under 10 s apart.
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,  # a grammar that the engine cannot follow
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.CANCELLED: 502,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
_INPUT_MARGIN = 6  # by which a scheduler's longest input is shorter than its context
_WATCH_SECS = 0.05
_LOSS_SECS = 3 * _WATCH_SECS  # by which a call may fail sooner than its channel is seen to
_ABORT_SECS = 2


class LostError(ConnectionError):
    """The scheduler went away during a call."""


@dataclass(frozen=True)
class Facts:
    """What stays the same for as long as a scheduler runs."""

    model: dict[str, Any]  # GetModelInfo
    settings: dict[str, Any]  # its launch options and limits, without keys
    started: int
    vocab_size: int  # from the model's files: GetModelInfo gives 128256 for every model

    @property
    def context_length(self) -> int:
        """Not max_context_length, which is the size of the KV cache."""
        return int(self.settings.get("context_length") or self.model["max_req_input_len"] + _INPUT_MARGIN)

    @property
    def weight_version(self) -> str:
        return self.model["weight_version"] or "default"

    def sampling(self, name: str) -> dict[str, Any]:
        """One of the model's sets of sampling defaults."""
        return dict(orjson.loads(self.model[name] or "{}"))


class Scheduler:
    facts: Facts  # once it is open

    def __init__(self, address: Address) -> None:
        self._channel = grpc.aio.insecure_channel(f"dns:///{address.authority}", _OPTIONS)
        self._stub = sglang_scheduler_pb2_grpc.SglangSchedulerStub(self._channel)
        self._lost = asyncio.Event()
        self._aborts: set[asyncio.Task[None]] = set()

    async def open(self, vocab_size: int) -> None:
        """Raises OSError."""
        try:
            model = plain(await self._stub.GetModelInfo(messages.GetModelInfoRequest()))
            server = await self._stub.GetServerInfo(messages.GetServerInfoRequest())
        except grpc.aio.AioRpcError as error:
            if error.code() == StatusCode.UNIMPLEMENTED:
                raise ConnectionError("it is not SGLang 0.5's gRPC scheduler service (--smg-grpc-mode)") from None
            raise ConnectionError(error.details()) from None
        for name in ("served_model_name", "tokenizer_path"):  # it reports options as typed, without their defaults
            model[name] = model[name] or model["model_path"]
        settings = plain(server.server_args) | plain(server.scheduler_info)
        settings |= {"served_model_name": model["served_model_name"], "version": server.sglang_version}
        self.facts = Facts(model, without_keys(settings, ()), server.start_time.seconds, vocab_size)

    async def watch(self) -> None:
        """Returns when the connection is lost."""
        # Not wait_for_state_change, which cannot be called off: it would outlive the channel, and even the loop.
        while self._channel.get_state() == ChannelConnectivity.READY:
            await asyncio.sleep(_WATCH_SECS)
        self._lost.set()

    async def call(self, method: str, request: Any) -> Any:
        try:
            return await getattr(self._stub, method)(request)
        except grpc.aio.AioRpcError as error:
            raise await self._translated(error) from None

    def generate(self, request: Any) -> Any:
        """A call for `read`, which must be read to its end or given to `abort`."""
        return self._stub.Generate(request)

    async def read(self, call: Any) -> Any:
        """The next message, or None."""
        try:
            message = await call.read()
        except grpc.aio.AioRpcError as error:
            raise await self._translated(error) from None
        return None if message is grpc.aio.EOF else message

    def abort(self, call: Any, request_id: str) -> None:
        call.cancel()
        task = asyncio.create_task(self._abort(request_id))
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)

    async def _abort(self, request_id: str) -> None:
        # The service notices a cancelled call only while it waits for the engine, not while it writes.
        with suppress(grpc.aio.AioRpcError):
            await self._stub.Abort(messages.AbortRequest(request_id=request_id), timeout=_ABORT_SECS)

    async def close(self) -> None:
        await asyncio.gather(*self._aborts)
        await self._channel.close()

    async def _translated(self, error: grpc.aio.AioRpcError) -> Exception:
        if error.code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED):  # the former is also a full queue
            with suppress(TimeoutError):
                await asyncio.wait_for(self._lost.wait(), _LOSS_SECS)
                return LostError(error.details())
        return HttpError(_STATUSES.get(error.code(), 500), error.details() or error.code().name)


def plain(value: Any) -> Any:
    """A protobuf value as JSON's types, with its zeros."""
    if isinstance(value, float):  # a Struct has no integers
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    if value is None or isinstance(value, str | int):
        return value
    if hasattr(value, "keys"):
        return {name: plain(item) for name, item in value.items()}
    if hasattr(value, "__len__"):
        return [plain(item) for item in value]
    fields = [field.name for field in value.DESCRIPTOR.fields if not field.has_presence or value.HasField(field.name)]
    return {name: plain(getattr(value, name)) for name in fields}
