"""/generate."""

from time import monotonic
from typing import Annotated

from msgspec import Meta

from .fields import Count, Document, Routed, invalid, per_item, typed, unsupported
from .prompts import Given, is_batch, read_prompts
from .sample import GenerateParams, Sample, Scoring, Step
from .sampling import Sampling
from .scheduler import SchedulerInfo
from .tokenizer import Tokenizer

_DEFAULTS = {"max_new_tokens": 128}

Start = Annotated[int, Meta(ge=-1, le=2**31 - 1)]


class Request(Routed):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: Document | list[Document] = {}  # noqa: RUF012
    return_logprob: bool | list[bool] = False
    logprob_start_len: Start | list[Start] = -1
    top_logprobs_num: Count | list[Count] = 0
    token_ids_logprob: list[int | list[int] | None] = []  # noqa: RUF012
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    require_reasoning: bool = False


class Generate:
    """Reads a /generate request, and words its answer: one object for a prompt, or a list for a batch."""

    def __init__(self, document: Document, tokenizer: Tokenizer, info: SchedulerInfo) -> None:
        self.request = request = typed(document, Request)
        if (request.text is None) == (request.input_ids is None):
            raise invalid("text", "or `input_ids` must be given, but not both")
        self._field = "input_ids" if request.text is None else "text"
        self._given: Given = getattr(request, self._field)
        self._tokenizer, self._info = tokenizer, info
        self.batch = is_batch(self._given)

    async def params(self) -> list[GenerateParams]:
        request, info = self.request, self._info
        defaults = _DEFAULTS | info.sampling("preferred_sampling_params")

        def read(given: Document) -> Sampling:
            return Sampling.of(defaults | given, info, "sampling_seed")

        given = request.sampling_params
        sampling = list(map(read, given)) if isinstance(given, list) else read(given)
        prompts = await read_prompts(self._field, self._given, self._tokenizer, info)
        each = zip(
            prompts, per_item("sampling_params", sampling, len(prompts)), self._scorings(len(prompts)), strict=True
        )
        return [GenerateParams(*parts, reasons_first=request.require_reasoning) for parts in each]

    def _scorings(self, size: int) -> list[Scoring | None]:
        request, asked = self.request, self.request.token_ids_logprob
        flat = [token for token in asked if isinstance(token, int)]
        lists = [each or [] for each in asked if not isinstance(each, int)]
        if flat and lists:
            raise invalid("token_ids_logprob", "must be a list of token ids, or a list of such lists")
        token_lists: list[list[int]] = per_item("token_ids_logprob", lists or [flat] * size, size)
        scorings: list[Scoring | None] = []
        for wanted, top, start, tokens in zip(
            per_item("return_logprob", request.return_logprob, size),
            per_item("top_logprobs_num", request.top_logprobs_num, size),
            per_item("logprob_start_len", request.logprob_start_len, size),
            token_lists,
            strict=True,
        ):
            if wanted and tokens and start >= 0:
                raise unsupported("token_ids_logprob", "it for the prompt", "leave out `logprob_start_len`")
            scorings.append(Scoring(top, start, tokens, request.return_text_in_logprobs) if wanted else None)
        return scorings

    def whole(self, samples: list[Sample]) -> object:
        answers = [self._answer(sample, sample.text, 0) for sample in samples]
        return answers if self.batch else answers[0]

    def events(self, sample: Sample, step: Step) -> list[object]:
        if self._info.settings.get("incremental_streaming_output"):
            event = self._answer(sample, step.text, step.start)
        else:
            event = self._answer(sample, sample.text, 0)
        return [event | {"index": sample.index} if self.batch else event]

    def closing_events(self, samples: list[Sample]) -> list[object]:
        return []

    def _answer(self, sample: Sample, text: str, start: int) -> Document:
        answer = {"text": text, "output_ids": sample.ids[start:], "meta_info": meta_info(sample, self._info, start)}
        return answer | {"prompt_token_ids": sample.params.prompt} if self.request.return_prompt_token_ids else answer


def meta_info(sample: Sample, info: SchedulerInfo, start: int = 0) -> Document:
    meta: Document = {
        "id": sample.id,
        "finish_reason": sample.finish,
        "prompt_tokens": len(sample.params.prompt),
        "weight_version": info.weight_version,
    }
    if scoring := sample.params.scoring:
        inputs, outputs = sample.input_scores, sample.scores.between(start)
        meta["input_token_logprobs"], meta["output_token_logprobs"] = inputs.chosen, outputs.chosen
        meta["output_token_logprobs_length"] = len(sample.scores.chosen)
        if scoring.top:
            meta["input_top_logprobs"], meta["output_top_logprobs"] = inputs.top, outputs.top
        if scoring.tokens:
            meta["input_token_ids_logprobs"], meta["output_token_ids_logprobs"] = inputs.asked, outputs.asked
    meta["reasoning_tokens"] = sample.reasoning_tokens
    meta["completion_tokens"] = len(sample.ids)
    meta["cached_tokens"] = sample.cached_tokens
    if sample.finish:
        meta["e2e_latency"] = monotonic() - sample.started
    return meta
