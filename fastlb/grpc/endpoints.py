"""The routes of an SGLang HTTP worker that a gRPC scheduler can stand behind."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from urllib.parse import parse_qsl

import msgspec

from ..http.errors import HttpError
from ..http.fetch import TEXT, Reply
from .chat import Chat
from .completions import Completions
from .conversation import Conversation
from .embeddings import embed
from .fields import Count, Document, document_in, invalid, typed
from .generation import Generation, Generator
from .handler import Turn
from .native import Native
from .sampling import check_tokens
from .scheduler import Facts, Scheduler, common_messages, messages, plain
from .tokenizer import Tokenizer

_MAX_TOKENIZED = 2**20  # or the context length, if that is more
_MODEL_INFO = ("model_path", "served_model_name", "tokenizer_path", "is_generation", "model_type", "architectures")


class _Abort(msgspec.Struct):
    rid: str | None = None
    abort_all: bool = False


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
    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer) -> None:
        self._scheduler, self._tokenizer = scheduler, tokenizer
        self._generator = Generator(scheduler, tokenizer)
        table: dict[str, Callable[[Turn], Awaitable[Reply | None]]] = {
            "/generate": partial(self._generate, Native),
            "/v1/completions": partial(self._generate, Completions),
            "/v1/chat/completions": partial(self._generate, Chat),
            "/v1/embeddings": self._embed,
            "/abort_request": self._abort,
            "/flush_cache": self._flush_cache,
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

    async def __call__(self, turn: Turn) -> Reply | None:
        if turn.route not in self._by_route:
            raise HttpError(404, f"gRPC workers do not serve {turn.route}: it needs HTTP workers.")
        return await self._by_route[turn.route](turn)

    async def _generate(self, dialect: Callable[[Document, Tokenizer, Facts], Generation], turn: Turn) -> Reply | None:
        generation = dialect(document_in(turn.body), self._tokenizer, self._scheduler.facts)
        turn.body = b""
        return await self._generator.answer(generation, turn)

    async def _embed(self, turn: Turn) -> Reply:
        return Reply.of(await embed(document_in(turn.body), self._tokenizer, self._scheduler))

    async def _abort(self, turn: Turn) -> Reply:
        asked = typed(document_in(turn.body), _Abort)
        self._generator.abort(asked.rid, asked.abort_all)
        return Reply()

    async def _flush_cache(self, turn: Turn) -> Reply:
        request = common_messages.FlushCacheRequest(timeout_s=_query(turn).timeout)
        result = await self._scheduler.call("FlushCache", request)
        return Reply(200, b"Cache flushed.\n", TEXT) if result.success else Reply(400, result.message.encode(), TEXT)

    async def _health(self, turn: Turn) -> Reply:
        result = await self._scheduler.call("HealthCheck", messages.HealthCheckRequest())
        return Reply(200 if result.healthy else 503)

    async def _ping(self, turn: Turn) -> Reply:
        return Reply()

    async def _server_info(self, turn: Turn) -> Reply:
        loads = []
        with suppress(HttpError):  # a worker without load figures can still serve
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
        return Reply.of(self._scheduler.facts.settings | {"internal_states": states})

    async def _model_info(self, turn: Turn) -> Reply:
        facts = self._scheduler.facts
        return Reply.of(
            {name: facts.model[name] for name in _MODEL_INFO}
            | {
                "preferred_sampling_params": facts.sampling("preferred_sampling_params") or None,
                "weight_version": facts.weight_version,
                "has_image_understanding": False,
                "has_audio_understanding": False,
            }
        )

    async def _models(self, turn: Turn) -> Reply:
        facts = self._scheduler.facts
        name = facts.model["served_model_name"]
        card = {"id": name, "object": "model", "created": facts.started, "owned_by": "sglang", "root": name}
        card |= {"parent": None, "max_model_len": facts.context_length}
        if turn.params.get("path", name) != name:
            raise HttpError(404, f"The model {turn.params['path']!r} does not exist.")
        return Reply.of(card if turn.params else {"object": "list", "data": [card]})

    async def _loads(self, turn: Turn) -> Reply:
        query = _query(turn)
        if query.format != "json":
            raise invalid("format", "must be json for gRPC workers")
        request = messages.GetLoadsRequest(dp_rank=query.dp_rank, include=query.include.replace(",", " ").split())
        loads = plain(await self._scheduler.call("GetLoads", request))
        return Reply.of(loads | {"process_start_time": self._scheduler.facts.started})

    async def _tokenize(self, turn: Turn) -> Reply:
        document, facts = document_in(turn.body), self._scheduler.facts
        limit = max(facts.context_length, _MAX_TOKENIZED)
        if "messages" in document:
            conversation = typed(document, Conversation)
            conversation.check()
            prompts, batch = [await conversation.prompt(self._tokenizer, facts, limit)], False
        else:
            asked = typed(document, _Tokenize)
            texts, batch = ([asked.prompt], False) if isinstance(asked.prompt, str) else (asked.prompt, True)
            prompts = await self._tokenizer.encode_all(texts, limit, asked.add_special_tokens)
        tokens, count = (prompts, list(map(len, prompts))) if batch else (prompts[0], len(prompts[0]))
        return Reply.of({"tokens": tokens, "count": count, "max_model_len": facts.context_length})

    async def _detokenize(self, turn: Turn) -> Reply:
        asked = typed(document_in(turn.body), _Detokenize)
        lists = [each for each in asked.tokens if isinstance(each, list)]
        flat = [each for each in asked.tokens if isinstance(each, int)]
        if lists and flat:
            raise invalid("tokens", "must be a list of token ids, or a list of such lists")

        def decode(ids: list[int]) -> str:
            check_tokens("tokens", ids, self._scheduler.facts)
            return self._tokenizer.decode(ids, asked.skip_special_tokens)

        return Reply.of({"text": await asyncio.to_thread(lambda: list(map(decode, lists)) or decode(flat))})


def _query(turn: Turn) -> _Query:
    return typed(dict(parse_qsl(turn.query.decode("latin-1"))), _Query)
