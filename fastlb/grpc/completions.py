"""/v1/completions."""

from typing import Annotated

from msgspec import Meta

from .fields import Count, Document, typed
from .openai import OpenAIAnswer, OpenAIRequest, ending
from .prompts import Given, each_prompt, is_batch, read_prompts
from .sample import GenerateParams, Sample, Scores, Scoring, Step
from .scheduler import SchedulerInfo
from .tokenizer import Tokenizer


class Request(OpenAIRequest, kw_only=True):
    prompt: Given
    max_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] = 16
    echo: bool = False
    logprobs: Count | None = None


class Completions(OpenAIAnswer):
    """Reads a completions request, and words its answer with one choice for each prompt."""

    whole_kind = chunk_kind = "text_completion"

    def __init__(self, document: Document, tokenizer: Tokenizer, info: SchedulerInfo) -> None:
        self.request = request = typed(document, Request)
        super().__init__(request, tokenizer, info)
        self.batch = is_batch(request.prompt)
        self._prompts = each_prompt(request.prompt)
        self._sampling = self._read_sampling(document, {}, request.max_tokens)

    async def params(self) -> list[GenerateParams]:
        request, top = self.request, self.request.logprobs
        scoring = None if top is None else Scoring(top, start=0 if request.echo and top else -1)
        prompts = await read_prompts("prompt", request.prompt, self._tokenizer, self._info)
        return [GenerateParams(prompt, self._sampling, scoring) for prompt in prompts]

    def events(self, sample: Sample, step: Step) -> list[object]:
        return [{"usage": None} | self._chunk(sample, self._part(sample, step))]

    def _choice(self, sample: Sample) -> Document:
        return self._part(sample, Step(sample.text, 0, first=True))

    def _part(self, sample: Sample, step: Step) -> Document:
        request, text = self.request, step.text
        if request.echo and step.first:
            prompt = self._prompts[sample.index]
            text = (prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt, skip_special=True)) + text
        choice = {"index": sample.index, "text": text, "logprobs": None, **ending(sample.finish)}
        if request.logprobs is not None:
            choice["logprobs"] = self._logprobs(sample.input_scores if step.first else Scores(), sample, step.start)
        if request.return_token_ids:
            choice["token_ids"] = sample.ids[step.start :]
            if step.first:
                choice["prompt_token_ids"] = sample.params.prompt
        return choice

    def _logprobs(self, inputs: Scores, sample: Sample, start: int) -> Document:
        outputs = sample.scores.between(start)
        chosen, top = inputs.chosen + outputs.chosen, inputs.top + outputs.top
        return {
            "text_offset": [-1] * len(chosen),
            "token_logprobs": [value for value, _, _ in chosen],
            "tokens": [self._name(token) for _, token, _ in chosen],
            "top_logprobs": [row and {self._name(token): value for value, token, _ in row} for row in top],
        }

    def _name(self, token: int) -> str:
        """A part of a character is written in Latin-1, as SGLang does, so that two of them are different keys."""
        text = self._tokenizer.token_text(token)
        if "\ufffd" in text and (raw := self._tokenizer.token_bytes(token)) != text.encode():
            return raw.decode("latin-1")
        return text
