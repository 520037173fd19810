"""/v1/chat/completions."""

from itertools import zip_longest

from .conversation import Conversation
from .fields import Count, Document, typed, unsupported
from .generate import meta_info
from .openai import OpenAIAnswer, OpenAIRequest, ending
from .prompts import checked
from .sample import GenerateParams, Logprob, Sample, Scoring, Step
from .scheduler import SchedulerInfo
from .tokenizer import Tokenizer


class Request(OpenAIRequest):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    input_ids: list[int] | None = None  # These ids take the place of the rendered messages.
    separate_reasoning: bool = True
    return_prompt_token_ids: bool = False
    return_meta_info: bool = False


class Chat(OpenAIAnswer):
    """Reads a chat request, which has one prompt, and words its answer."""

    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"
    batch = False

    def __init__(self, document: Document, tokenizer: Tokenizer, info: SchedulerInfo) -> None:
        self.request = request = typed(document, Request)
        super().__init__(request, tokenizer, info)
        self._conversation = typed(document, Conversation)
        self._conversation.check()
        limit = request.max_completion_tokens or request.max_tokens
        self._sampling = self._read_sampling(document, info.sampling("default_sampling_params_json"), limit)
        self._logprobs_sent: dict[int, int] = {}

    async def params(self) -> list[GenerateParams]:
        request, info, reasons_first = self.request, self._info, self._reasons_first()
        if request.input_ids is None:
            ids = await self._conversation.prompt(self._tokenizer, info, info.context_length)
            [prompt] = checked("messages", [ids], info)
        else:
            [prompt] = checked("input_ids", [request.input_ids], info)
        scoring = Scoring(request.top_logprobs) if request.logprobs else None
        return [GenerateParams(prompt, self._sampling, scoring, reasons_first)]

    def _reasons_first(self) -> bool:
        if not self._info.settings.get("reasoning_parser"):
            return False
        if self.request.separate_reasoning:  # The field is true by default, and an HTTP worker would obey it.
            raise unsupported("separate_reasoning", "reasoning parsing", "set it to false for the unparsed text")
        variables = self._conversation.variables(self._info)
        thinking = variables.get("enable_thinking", variables.get("thinking"))
        if thinking is None and self._sampling.grammar:
            advice = "set its enable_thinking or thinking, so that the grammar starts in the right place"
            raise unsupported("chat_template_kwargs", "a model's default for reasoning", advice)
        return bool(thinking)

    def events(self, sample: Sample, step: Step) -> list[object]:
        events = [self._delta(sample, {"role": "assistant", "content": ""})] if step.first else []
        # The logprobs of tokens that gave no text yet go with the next text.
        start = self._logprobs_sent.get(sample.index, 0)
        if step.text or (sample.finish and start < len(sample.scores.chosen)):
            self._logprobs_sent[sample.index] = len(sample.scores.chosen)
            events.append(self._delta(sample, {"content": step.text}, self._logprobs(sample, start)))
        if sample.finish:
            events.append(self._delta(sample, {}, finish=sample.finish))
        return events

    def _delta(
        self, sample: Sample, delta: Document, logprobs: Document | None = None, finish: Document | None = None
    ) -> object:
        delta = {"reasoning_content": None, **delta}
        return self._chunk(sample, {"index": sample.index, "delta": delta, "logprobs": logprobs, **ending(finish)})

    def _choice(self, sample: Sample) -> Document:
        request = self.request
        message = {"role": "assistant", "content": sample.text, "reasoning_content": None}
        choice = {"index": sample.index, "message": message, "logprobs": self._logprobs(sample, 0)}
        choice |= ending(sample.finish)
        if request.return_prompt_token_ids or request.return_token_ids:
            choice["prompt_token_ids"] = sample.params.prompt
        if request.return_token_ids:
            choice["response_token_ids"] = sample.ids
        if request.return_meta_info:
            choice["meta_info"] = meta_info(sample, self._info)
        return choice

    def _logprobs(self, sample: Sample, start: int) -> Document | None:
        if not self.request.logprobs:
            return None
        scores = sample.scores.between(start)
        return {
            "content": [
                self._entry(chosen) | {"top_logprobs": [self._entry(each) for each in row or ()]}
                for chosen, row in zip_longest(scores.chosen, scores.top[: len(scores.chosen)])
            ]
        }

    def _entry(self, logprob: Logprob) -> Document:
        value, token, text = logprob
        return {"token": text, "bytes": list(self._tokenizer.token_bytes(token)), "logprob": value}
