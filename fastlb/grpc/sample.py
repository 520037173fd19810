"""One completion of one prompt: its call to the scheduler, and its output so far."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

from ..http.errors import HttpError
from .detokenizer import Detokenizer, StopFilter
from .fields import Document
from .sampling import Sampling
from .scheduler import Scheduler, messages
from .tokenizer import Tokenizer

# An answer that is not streamed still comes in messages of this many tokens, so that an abort keeps its output.
_UNSTREAMED_INTERVAL = 16
_ABORTED = {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}

Logprob = tuple[float | None, int, str | None]  # The value is followed by the token's id and text.
Row = list[Logprob] | None


@dataclass(frozen=True)
class Scoring:
    """The logprobs that a request asks for."""

    top: int = 0
    start: int = -1  # The prompt's logprobs begin at this position, and -1 asks for none.
    tokens: Sequence[int] = ()
    with_text: bool = True


@dataclass(frozen=True)
class GenerateParams:
    """One tokenized prompt, with all that the scheduler must know to complete it."""

    prompt: list[int]
    sampling: Sampling
    scoring: Scoring | None
    reasons_first: bool = False  # If this is set, a grammar applies only after the model's reasoning.


@dataclass
class Scores:
    """The logprobs of a run of tokens. Each list is empty, or has one entry for each token."""

    chosen: list[Logprob] = field(default_factory=list)
    top: list[Row] = field(default_factory=list)
    asked: list[Row] = field(default_factory=list)  # These rows hold the logprobs of Scoring.tokens.

    def between(self, start: int, end: int | None = None) -> "Scores":
        return Scores(self.chosen[start:end], self.top[start:end], self.asked[start:end])


class Step(NamedTuple):
    """What a sample has gained since its last step."""

    text: str
    start: int  # This is the position of the first new token in the output.
    first: bool


class Sample:
    """One completion of one prompt.

    The sample makes at most one call, and that call is always read to its end or aborted at the scheduler, however
    `run` ends. `text` only grows, and holds no part of a character or of a stop string that must be trimmed. Nothing
    changes once `finish` is set.
    """

    def __init__(
        self, params: GenerateParams, index: int, rid: str | None, tokenizer: Tokenizer, scheduler: Scheduler
    ) -> None:
        self.params, self.index = params, index
        # The scheduler never sees a client's rid, because an abort ends every request whose id has that prefix.
        self._wire_id = uuid.uuid4().hex
        self.id = rid or self._wire_id
        self.ids: list[int] = []
        self.text = ""
        self.input_scores, self.scores = Scores(), Scores()
        self.finish: Document | None = None
        self.cached_tokens = self.reasoning_tokens = 0
        self.started = monotonic()
        self._tokenizer, self._scheduler = tokenizer, scheduler
        sampling = params.sampling
        self._detokenizer = Detokenizer(tokenizer, params.prompt, sampling.skip_special_tokens)
        self._stops = StopFilter(sampling.stops, sampling.no_stop_trim)
        self._decoded = 0  # This many tokens have been turned into text.
        self._call: Any = None
        self._aborted = False

    def abort(self) -> None:
        """End the sample with its output so far. The service itself never ends the call of an aborted request."""
        self._aborted = True
        self._hang_up()

    async def run(self, routing: Document, on_step: Callable[["Sample", Step], Awaitable[None]] | None) -> None:
        if not self._aborted:
            self._call = self._scheduler.generate(self._request(routing, streamed=on_step is not None))
        given_text = given_ids = steps = 0
        try:
            while self.finish is None:
                await self._advance()
                if on_step is not None and (self.finish or not self._may_have_ended()):
                    step = Step(self.text[given_text:], given_ids, not steps)
                    given_text, given_ids, steps = len(self.text), len(self.ids), steps + 1
                    await on_step(self, step)
        finally:
            self._hang_up()

    def _request(self, routing: Document, streamed: bool) -> Any:
        params, sampling = self.params, self.params.sampling.wire_fields()
        if not streamed:
            sampling["stream_interval"] = _UNSTREAMED_INTERVAL
        if self._scheduler.info.settings.get("skip_tokenizer_init"):
            sampling["stop"] = []  # Such a scheduler refuses stop strings, and the bridge matches them anyway.
        scoring = params.scoring or Scoring()
        return messages.GenerateRequest(
            request_id=self._wire_id,
            tokenized={"input_ids": params.prompt},
            sampling_params=sampling,
            return_logprob=params.scoring is not None,
            logprob_start_len=scoring.start,
            top_logprobs_num=scoring.top,
            token_ids_logprob=scoring.tokens,
            require_reasoning=params.reasons_first,
            stream=True,
            log_metrics=True,
            **routing,
        )

    def _hang_up(self) -> None:
        call, self._call = self._call, None
        if call is not None:
            self._scheduler.abort(call, self._wire_id)

    async def _advance(self) -> None:
        message = await self._read()
        if message is None:
            self._end(_ABORTED)
        elif message.HasField("chunk"):
            await self._take(message.chunk)
        else:
            await self._complete(message.complete)

    async def _read(self) -> Any:
        """Return the next message, or None after an abort."""
        try:
            message = None if self._aborted else await self._scheduler.read(self._call)
        except asyncio.CancelledError:  # A read raises this also when only its call was cancelled.
            if not self._aborted or (task := asyncio.current_task()) is None or task.cancelling():
                raise
            return None
        if message is None and not self._aborted:
            raise HttpError(502, "The gRPC worker ended its answer early.")
        return message

    async def _take(self, chunk: Any) -> None:
        self.cached_tokens, self.reasoning_tokens = chunk.cached_tokens, chunk.reasoning_tokens
        self.ids += chunk.token_ids
        if self.params.scoring is not None:
            scores = chunk.output_logprobs
            self.scores.chosen += self._logprobs(scores.token_logprobs, scores.token_ids)
            self.scores.top += self._rows(scores.top_logprobs)
            self.scores.asked += self._rows(scores.token_ids_logprobs)
            if chunk.HasField("input_logprobs"):
                self.input_scores = await asyncio.to_thread(self._prompt_scores, chunk.input_logprobs)
        # A token that ends the output has no part in its text, and only the next message says if this one does.
        self._decode(len(self.ids) - self._last_token_may_end())

    async def _complete(self, complete: Any) -> None:
        """Take the finish reason from the last message, whose ids and logprobs only repeat the last chunk's."""
        call, self._call = self._call, None
        await self._scheduler.read(call)  # The service would see a call that is not read to its end as cancelled.
        matched = complete.WhichOneof("matched_stop")
        if complete.finish_reason == "abort":
            self._end(_ABORTED)
        elif complete.finish_reason == "length":
            self._end({"type": "length", "length": len(self.ids)})
        else:
            trimmed = matched == "matched_token_id" and not self.params.sampling.no_stop_trim
            self._end({"type": "stop", "matched": getattr(complete, matched) if matched else None}, trimmed)

    def _end(self, finish: Document, without_last_token: bool = False) -> None:
        self._decode(len(self.ids) - without_last_token)
        if self.finish is None:
            self.text += self._stops.held + self._detokenizer.rest()
            self.finish = finish

    def _decode(self, end: int) -> None:
        while self._decoded < end and self.finish is None:
            self.text += self._stops.add(self._detokenizer.add(self.ids[self._decoded]))
            self._decoded += 1
            if self._stops.matched is not None:
                self.ids, self.scores = self.ids[: self._decoded], self.scores.between(0, self._decoded)
                self.finish = {"type": "stop", "matched": self._stops.matched}

    def _last_token_may_end(self) -> bool:
        sampling = self.params.sampling
        if not self.ids or sampling.ignore_eos:
            return False
        return self.ids[-1] in self._tokenizer.ending_ids or self.ids[-1] in sampling.stop_token_ids

    def _may_have_ended(self) -> bool:
        """While this is true a step is held back, so that the last token and the finish reason share an event."""
        limit = self.params.sampling.max_new_tokens
        return self._last_token_may_end() or (limit is not None and len(self.ids) >= limit)

    def _prompt_scores(self, scores: Any) -> Scores:
        values = [each.value if each.HasField("value") else None for each in scores.token_logprobs]
        return Scores(self._logprobs(values, scores.token_ids), self._rows(scores.top_logprobs))

    def _rows(self, rows: Any) -> list[Row]:
        return [self._logprobs(row.values, row.token_ids) or None for row in rows]

    def _logprobs(self, values: Sequence[float | None], tokens: Sequence[int]) -> list[Logprob]:
        named = self.params.scoring is not None and self.params.scoring.with_text
        text = self._tokenizer.token_text
        return [(value, token, text(token) if named else None) for value, token in zip(values, tokens, strict=False)]
