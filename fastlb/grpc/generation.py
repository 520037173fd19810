"""Running all the samples of a request, whatever its route."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, Protocol, TypeVar

from ..http.errors import HttpError
from ..http.fetch import Reply
from .fields import Document, Routed, invalid, per_item
from .handler import Turn
from .prompts import MAX_CALLS, check_room_for
from .sample import Order, Sample, Step
from .sampling import check_tokens
from .scheduler import Scheduler
from .tokenizer import Tokenizer

T = TypeVar("T")

_MAX_SENT_TOKENS = 2**26  # each sample's call carries its own copy of the prompt
_MAX_TOP_IN_A_PAIR = 128  # more would end the prefill worker


class Generation(Protocol):
    """A request in one route's dialect, and the words of its answer."""

    @property
    def request(self) -> Routed: ...
    @property
    def batch(self) -> bool: ...
    async def orders(self) -> list[Order]: ...
    def whole(self, samples: list[Sample]) -> object: ...
    def events(self, sample: Sample, step: Step) -> list[object]: ...
    def closing_events(self, samples: list[Sample]) -> list[object]: ...


class Generator:
    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer) -> None:
        self._scheduler, self._tokenizer = scheduler, tokenizer
        self._running: dict[Sample, tuple[object, ...]] = {}  # with the names that abort it

    async def answer(self, generation: Generation, turn: Turn) -> Reply | None:
        if not self._scheduler.facts.model["is_generation"]:
            raise HttpError(400, "This model only makes embeddings: use /v1/embeddings.")
        request, orders = generation.request, await generation.orders()
        n = self._check(orders)
        rids = _rids(request.rid, len(orders), generation.batch)
        routings = [_routing(request, item) for item in range(len(orders))]
        samples = [
            Sample(order, item * n + copy, rids[item] if n == 1 else None, self._tokenizer, self._scheduler)
            for item, order in enumerate(orders)
            for copy in range(n)
        ]

        async def on_step(sample: Sample, step: Step) -> None:
            await turn.send(generation.events(sample, step))

        self._running.update({sample: (request.rid, rids[sample.index // n], sample.id) for sample in samples})
        try:
            await all_of(each.run(routings[each.index // n], on_step if request.stream else None) for each in samples)
        finally:
            for sample in samples:
                del self._running[sample]
        if not request.stream:
            return Reply.of(generation.whole(samples))
        await turn.send(generation.closing_events(samples))
        return None

    def abort(self, rid: str | None, everything: bool) -> None:
        for sample, names in self._running.items():
            if everything or (rid and rid in names):
                sample.abort()

    def _check(self, orders: list[Order]) -> int:
        """Returns the number of samples per prompt."""
        facts, n = self._scheduler.facts, orders[0].sampling.n
        paired = facts.settings.get("disaggregation_mode") in ("prefill", "decode")
        most_top = min(_MAX_TOP_IN_A_PAIR, facts.vocab_size) if paired else facts.vocab_size
        if any(order.sampling.n != n for order in orders):
            raise invalid("n", "must be the same for all prompts")
        if paired and n > 1:  # the router splits every n that it can read, and the copies would share a room
            raise invalid("n", "must be a JSON integer, written the same for all prompts")
        if n * len(orders) > MAX_CALLS or n * sum(len(order.prompt) for order in orders) > _MAX_SENT_TOKENS:
            raise invalid("n", f"times the prompts is over the limit of {MAX_CALLS} or of {_MAX_SENT_TOKENS} tokens")
        for order in orders:
            check_room_for(order.sampling.max_new_tokens or 0, order.prompt, facts)
            if scoring := order.scoring:
                check_tokens("token_ids_logprob", scoring.tokens, facts)
                if scoring.top > most_top:
                    raise HttpError(400, f"At most {most_top} top logprobs can be returned, not {scoring.top}.")
        return n


async def all_of(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run them side by side. The first failure ends the others, and is raised."""
    tasks = []
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                tasks.append(group.create_task(job))
                await asyncio.sleep(0)  # other streams go on while a large batch starts
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def _rids(given: str | list[str] | None, size: int, batch: bool) -> list[str] | list[None]:
    if given is None:
        return [None] * size
    return (
        [f"{given}_{item}" for item in range(size)]
        if batch and isinstance(given, str)
        else per_item("rid", given, size)
    )


def _routing(request: Routed, item: int) -> Document:
    fields: Document = {"data_parallel_rank": request.routed_dp_rank}
    if (rooms := request.bootstrap_room) is not None:
        fields["disaggregated_params"] = {
            "bootstrap_host": request.bootstrap_host,
            "bootstrap_port": request.bootstrap_port,
            "bootstrap_room": rooms[item] if isinstance(rooms, list) else rooms + item,
        }
    return fields
