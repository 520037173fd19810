"""Running one sample for each prompt of a request, whatever its route."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, Protocol, TypeVar

from ..http.errors import HttpError
from ..http.fetch import Reply
from ..protocol.bodies import item_rids
from .fields import Document, Routed, per_item
from .handler import BridgeRequest
from .prompts import check_room_for
from .sample import GenerateParams, Sample, Step
from .sampling import check_tokens
from .scheduler import Scheduler
from .tokenizer import Tokenizer

T = TypeVar("T")

_MAX_SENT_TOKENS = 2**26  # This bounds the memory that the calls of one request take.
_MAX_TOP_IN_A_PAIR = 128  # A request for more top logprobs would end the prefill worker.


class Generation(Protocol):
    """A request in one route's dialect, and the words of its answer."""

    @property
    def request(self) -> Routed: ...
    @property
    def batch(self) -> bool: ...
    async def params(self) -> list[GenerateParams]: ...
    def whole(self, samples: list[Sample]) -> object: ...
    def events(self, sample: Sample, step: Step) -> list[object]: ...
    def closing_events(self, samples: list[Sample]) -> list[object]: ...


class Runner:
    """Runs the generations of one scheduler, and finds their samples for an abort.

    A request has one sample for each prompt, because the router splits n > 1 before the bridge sees it. Every prompt is
    checked before the first call is made, so a refused request never reaches the scheduler.
    """

    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer) -> None:
        self._scheduler, self._tokenizer = scheduler, tokenizer
        self._running: dict[Sample, tuple[object, ...]] = {}  # Each sample maps to the rids that abort it.

    async def answer(self, generation: Generation, incoming: BridgeRequest) -> Reply | None:
        if not self._scheduler.info.model["is_generation"]:
            raise HttpError(400, "This model only makes embeddings: use /v1/embeddings.")
        request, prompts = generation.request, await generation.params()
        self._check(prompts)
        rids = _rids(request.rid, len(prompts), generation.batch)
        routings = [_routing(request, item) for item in range(len(prompts))]
        samples = [
            Sample(params, item, rids[item], self._tokenizer, self._scheduler) for item, params in enumerate(prompts)
        ]

        async def on_step(sample: Sample, step: Step) -> None:
            await incoming.send(generation.events(sample, step))

        self._running.update({sample: (request.rid, sample.id) for sample in samples})
        try:
            runs = (each.run(routings[each.index], on_step if request.stream else None) for each in samples)
            await (all_of(runs) if len(samples) > 1 else next(runs))
        finally:
            for sample in samples:
                del self._running[sample]
        if not request.stream:
            return Reply.of(generation.whole(samples))
        await incoming.send(generation.closing_events(samples))
        return None

    def abort(self, rid: str | None, everything: bool) -> None:
        for sample, names in self._running.items():
            if everything or (rid and rid in names):
                sample.abort()

    def _check(self, prompts: list[GenerateParams]) -> None:
        info = self._scheduler.info
        paired = info.settings.get("disaggregation_mode") in ("prefill", "decode")
        most_top = min(_MAX_TOP_IN_A_PAIR, info.vocab_size) if paired else info.vocab_size
        if sum(len(params.prompt) for params in prompts) > _MAX_SENT_TOKENS:
            raise HttpError(400, f"The prompts together are over the limit of {_MAX_SENT_TOKENS} tokens.")
        for params in prompts:
            check_room_for(params.sampling.max_new_tokens or 0, params.prompt, info)
            if scoring := params.scoring:
                check_tokens("token_ids_logprob", scoring.tokens, info)
                if scoring.top > most_top:
                    raise HttpError(400, f"At most {most_top} top logprobs can be returned, not {scoring.top}.")


async def all_of(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the jobs side by side. The first failure ends the others, and is raised."""
    tasks = []
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                tasks.append(group.create_task(job))
                await asyncio.sleep(0)  # Other streams go on while a large batch starts.
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def _rids(given: str | list[str] | None, size: int, batch: bool) -> list[str] | list[None]:
    if given is None:
        return [None] * size
    return item_rids(given, size) if batch and isinstance(given, str) else per_item("rid", given, size)


def _routing(request: Routed, item: int) -> Document:
    fields: Document = {"data_parallel_rank": request.routed_dp_rank}
    if (rooms := request.bootstrap_room) is not None:
        fields["disaggregated_params"] = {
            "bootstrap_host": request.bootstrap_host,
            "bootstrap_port": request.bootstrap_port,
            "bootstrap_room": rooms[item] if isinstance(rooms, list) else rooms + item,
        }
    return fields
