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
from ..http.tasks import TaskSet
from ..protocol.redact import without_keys

messages: Any = sglang_scheduler_pb2
common_messages: Any = common_pb2

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # Connections to HTTP workers ignore proxies too.
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit the last one's back-off.
    ("grpc.enable_retries", 0),  # The router retries by itself, with a new room.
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
    StatusCode.FAILED_PRECONDITION: 400,  # The engine cannot follow the request's grammar.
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
_INPUT_MARGIN = 6  # A scheduler's longest input is this many tokens shorter than its context.
_WATCH_SECS = 0.05
_LOSS_SECS = 3 * _WATCH_SECS  # A call may fail this long before the loss of its channel is noticed.
_ABORT_SECS = 2


class LostError(ConnectionError):
    """The scheduler went away during a call."""


@dataclass(frozen=True)
class SchedulerInfo:
    """What a scheduler says about itself. The service cannot update weights, so none of it changes while it runs."""

    model: dict[str, Any]  # This is the answer to GetModelInfo.
    settings: dict[str, Any]  # These are the launch options and limits, without keys.
    started: int
    vocab_size: int  # The size comes from the model's files, since GetModelInfo gives 128256 for every model.

    @property
    def context_length(self) -> int:
        """The service's max_context_length is of no use here: it is the size of the KV cache."""
        return int(self.settings.get("context_length") or self.model["max_req_input_len"] + _INPUT_MARGIN)

    @property
    def weight_version(self) -> str:
        return self.model["weight_version"] or "default"

    def sampling(self, name: str) -> dict[str, Any]:
        """Return one of the model's sets of sampling defaults."""
        return dict(orjson.loads(self.model[name] or "{}"))


class Scheduler:
    """The channel to one scheduler, and the calls on it.

    `info` exists once `open` has returned. After that, a call that fails raises LostError if the channel was lost, and
    otherwise an HttpError with the matching status. No call is retried here.
    """

    info: SchedulerInfo

    def __init__(self, address: Address) -> None:
        self._channel = grpc.aio.insecure_channel(f"dns:///{address.authority}", _OPTIONS)
        self._stub = sglang_scheduler_pb2_grpc.SglangSchedulerStub(self._channel)
        self._lost = asyncio.Event()
        self._aborts = TaskSet()

    async def open(self, vocab_size: int) -> None:
        """Raises OSError."""
        try:
            model = plain(await self._stub.GetModelInfo(messages.GetModelInfoRequest()))
            server = await self._stub.GetServerInfo(messages.GetServerInfoRequest())
        except grpc.aio.AioRpcError as error:
            if error.code() == StatusCode.UNIMPLEMENTED:
                raise ConnectionError("it is not SGLang 0.5's gRPC scheduler service (--smg-grpc-mode)") from None
            raise ConnectionError(error.details()) from None
        for name in ("served_model_name", "tokenizer_path"):  # The service does not fill in an option's default.
            model[name] = model[name] or model["model_path"]
        settings = plain(server.server_args) | plain(server.scheduler_info)
        settings |= {"served_model_name": model["served_model_name"], "version": server.sglang_version}
        self.info = SchedulerInfo(model, without_keys(settings, ()), server.start_time.seconds, vocab_size)

    async def watch(self) -> None:
        """Return when the connection is lost."""
        # This polls because wait_for_state_change cannot be called off, and would outlive the channel and the loop.
        while self._channel.get_state() == ChannelConnectivity.READY:
            await asyncio.sleep(_WATCH_SECS)
        self._lost.set()

    async def call(self, method: str, request: Any) -> Any:
        try:
            return await getattr(self._stub, method)(request)
        except grpc.aio.AioRpcError as error:
            raise await self._translated(error) from None

    def generate(self, request: Any) -> Any:
        """Start a call. The caller must `read` it to its end, or give it to `abort`."""
        return self._stub.Generate(request)

    async def read(self, call: Any) -> Any:
        """Return the call's next message, or None at its end."""
        try:
            message = await call.read()
        except grpc.aio.AioRpcError as error:
            raise await self._translated(error) from None
        return None if message is grpc.aio.EOF else message

    def abort(self, call: Any, request_id: str) -> None:
        call.cancel()
        self._aborts.spawn(self._abort(request_id))

    async def _abort(self, request_id: str) -> None:
        # The service notices a cancelled call only while it waits for the engine, not while it writes.
        with suppress(grpc.aio.AioRpcError):
            await self._stub.Abort(messages.AbortRequest(request_id=request_id), timeout=_ABORT_SECS)

    async def close(self) -> None:
        await self._aborts.join()
        await self._channel.close()

    async def _translated(self, error: grpc.aio.AioRpcError) -> Exception:
        if error.code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED):  # UNAVAILABLE can also mean a full queue.
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOSS_SECS):
                    await self._lost.wait()
                return LostError(error.details())
        return HttpError(_STATUSES.get(error.code(), 500), error.details() or error.code().name)


def plain(value: Any) -> Any:
    """Convert a protobuf value to JSON's types, and keep the fields that are zero."""
    if isinstance(value, float):  # A Struct holds its integers as floats.
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    if value is None or isinstance(value, str | int):
        return value
    if hasattr(value, "keys"):
        return {name: plain(item) for name, item in value.items()}
    if hasattr(value, "__len__"):
        return [plain(item) for item in value]
    fields = [field.name for field in value.DESCRIPTOR.fields if not field.has_presence or value.HasField(field.name)]
    return {name: plain(getattr(value, name)) for name in fields}
