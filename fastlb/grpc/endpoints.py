"""The routes of an SGLang HTTP worker that a gRPC scheduler can stand behind."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from urllib.parse import parse_qsl

import msgspec

from ..http.errors import HttpError
from ..http.fetch import TEXT, Reply
from ..protocol.bodies import AbortBody, read_body
from .chat import Chat
from .completions import Completions
from .conversation import Conversation
from .embeddings import embed
from .fields import Count, Document, document_in, invalid, typed
from .generate import Generate
from .handler import BridgeRequest, Endpoint
from .runner import Generation, Runner
from .sampling import check_tokens
from .scheduler import Scheduler, SchedulerInfo, common_messages, messages, plain
from .tokenizer import Tokenizer

_MAX_TOKENIZED = 2**20  # /tokenize returns up to this many tokens, or the context length if that is more.
_MODEL_INFO = ("model_path", "served_model_name", "tokenizer_path", "is_generation", "model_type", "architectures")


class _Query(msgspec.Struct):
    timeout: float = 0
    include: str = "all"
    dp_rank: Count | None = None
    format: str = "json"


class _Tokenize(msgspec.Struct):
    prompt: str | list[str]
    add_special_tokens: bool = True


class _Detokenize(msgspec.Struct):
    tokens: list[int | list[int]]
    skip_special_tokens: bool = True


class Endpoints:
    """Answers the routes of one scheduler as an SGLang HTTP worker would.

    The scheduler must be open before the first request. Every other route is refused with a message that asks for HTTP
    workers.
    """

    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer) -> None:
        self._scheduler, self._tokenizer = scheduler, tokenizer
        self._runner = Runner(scheduler, tokenizer)
        table: dict[str, Endpoint] = {
            "/generate": partial(self._generate, Generate),
            "/v1/completions": partial(self._generate, Completions),
            "/v1/chat/completions": partial(self._generate, Chat),
            "/v1/embeddings": self._embed,
            "/abort_request": self._abort,
            "/flush_cache": self._flush_cache,
            "/begin_weight_update /end_weight_update": self._refuse_update_session,
            "/health /health_generate": self._health,
            "/ping /ready /liveness /readiness": self._ping,
            "/server_info /get_server_info": self._server_info,
            "/model_info /get_model_info": self._model_info,
            "/v1/models /v1/models/{path}": self._models,
            "/v1/loads": self._loads,
            "/tokenize /v1/tokenize": self._tokenize,
            "/detokenize /v1/detokenize": self._detokenize,
        }
        self._by_route = {route: endpoint for routes, endpoint in table.items() for route in routes.split()}

    async def __call__(self, incoming: BridgeRequest) -> Reply | None:
        if incoming.route not in self._by_route:
            raise _not_served(incoming.route, 404)
        return await self._by_route[incoming.route](incoming)

    async def _generate(
        self, dialect: Callable[[Document, Tokenizer, SchedulerInfo], Generation], incoming: BridgeRequest
    ) -> Reply | None:
        generation = dialect(document_in(incoming.take_body()), self._tokenizer, self._scheduler.info)
        return await self._runner.answer(generation, incoming)

    async def _embed(self, incoming: BridgeRequest) -> Reply:
        return Reply.of(await embed(document_in(incoming.take_body()), self._tokenizer, self._scheduler))

    async def _abort(self, incoming: BridgeRequest) -> Reply:
        asked = read_body(incoming.take_body(), AbortBody)
        self._runner.abort(asked.rid, asked.abort_all)
        return Reply()

    async def _flush_cache(self, incoming: BridgeRequest) -> Reply:
        request = common_messages.FlushCacheRequest(timeout_s=_query(incoming).timeout)
        result = await self._scheduler.call("FlushCache", request)
        return Reply(200, b"Cache flushed.\n", TEXT) if result.success else Reply(400, result.message.encode(), TEXT)

    async def _refuse_update_session(self, incoming: BridgeRequest) -> Reply:
        # The router would take a 404 for an older engine, which updates its weights without a session.
        raise _not_served(incoming.route, 400)

    async def _health(self, incoming: BridgeRequest) -> Reply:
        result = await self._scheduler.call("HealthCheck", messages.HealthCheckRequest())
        return Reply(200 if result.healthy else 503)

    async def _ping(self, incoming: BridgeRequest) -> Reply:
        """A request gets here only while the link is up, and a gRPC scheduler cannot be paused, so it is ready."""
        return Reply()

    async def _server_info(self, incoming: BridgeRequest) -> Reply:
        loads = []
        with suppress(HttpError):  # A worker without load figures can still serve.
            loads = (await self._scheduler.call("GetLoads", messages.GetLoadsRequest(include=["all"]))).loads
        states = [
            {
                "last_gen_throughput": load.gen_throughput,
                "avg_spec_accept_length": load.speculative.accept_length or None,
                "effective_max_running_requests_per_dp": load.max_running_requests,
                "memory_usage": {"token_capacity": load.max_total_num_tokens},
            }
            for load in loads
        ]
        return Reply.of(self._scheduler.info.settings | {"internal_states": states})

    async def _model_info(self, incoming: BridgeRequest) -> Reply:
        info = self._scheduler.info
        return Reply.of(
            {name: info.model[name] for name in _MODEL_INFO}
            | {
                "preferred_sampling_params": info.sampling("preferred_sampling_params") or None,
                "weight_version": info.weight_version,
                "disaggregation_mode": info.settings.get("disaggregation_mode"),
                "has_image_understanding": False,
                "has_audio_understanding": False,
            }
        )

    async def _models(self, incoming: BridgeRequest) -> Reply:
        info = self._scheduler.info
        name = info.model["served_model_name"]
        card = {"id": name, "object": "model", "created": info.started, "owned_by": "sglang", "root": name}
        card |= {"parent": None, "max_model_len": info.context_length}
        if incoming.path_params.get("path", name) != name:
            raise HttpError(404, f"The model {incoming.path_params['path']!r} does not exist.")
        return Reply.of(card if incoming.path_params else {"object": "list", "data": [card]})

    async def _loads(self, incoming: BridgeRequest) -> Reply:
        query = _query(incoming)
        if query.format != "json":
            raise invalid("format", "must be json for gRPC workers")
        request = messages.GetLoadsRequest(dp_rank=query.dp_rank, include=query.include.replace(",", " ").split())
        loads = plain(await self._scheduler.call("GetLoads", request))
        return Reply.of(loads | {"process_start_time": self._scheduler.info.started})

    async def _tokenize(self, incoming: BridgeRequest) -> Reply:
        document, info = document_in(incoming.take_body()), self._scheduler.info
        limit = max(info.context_length, _MAX_TOKENIZED)
        if "messages" in document:
            conversation = typed(document, Conversation)
            conversation.check()
            prompts, batch = [await conversation.prompt(self._tokenizer, info, limit)], False
        else:
            asked = typed(document, _Tokenize)
            texts, batch = ([asked.prompt], False) if isinstance(asked.prompt, str) else (asked.prompt, True)
            prompts = await self._tokenizer.encode_all(texts, limit, asked.add_special_tokens)
        tokens, count = (prompts, list(map(len, prompts))) if batch else (prompts[0], len(prompts[0]))
        return Reply.of({"tokens": tokens, "count": count, "max_model_len": info.context_length})

    async def _detokenize(self, incoming: BridgeRequest) -> Reply:
        asked = typed(document_in(incoming.take_body()), _Detokenize)
        lists = [each for each in asked.tokens if isinstance(each, list)]
        flat = [each for each in asked.tokens if isinstance(each, int)]
        if lists and flat:
            raise invalid("tokens", "must be a list of token ids, or a list of such lists")

        def decode(ids: list[int]) -> str:
            check_tokens("tokens", ids, self._scheduler.info)
            return self._tokenizer.decode(ids, asked.skip_special_tokens)

        return Reply.of({"text": await asyncio.to_thread(lambda: list(map(decode, lists)) or decode(flat))})


def _not_served(route: str, status: int) -> HttpError:
    return HttpError(status, f"gRPC workers do not serve {route}: it needs HTTP workers.")


def _query(incoming: BridgeRequest) -> _Query:
    return typed(dict(parse_qsl(incoming.query.decode("latin-1"))), _Query)
