"""Completions go on from their ids if the client has those, and otherwise from their text, as chats do."""

from abc import abstractmethod

from ..protocol import events
from ..protocol.splice import NULL, Members, decode, first_byte, is_set, items, members
from ..protocol.style import Style
from ..protocol.values import is_true
from .rules import UnresumableError, check
from .seam import Document, Seam, Tokenizer, documents_in, event_of

_OPEN, _CLOSE = "<think>", "</think>"
# These parsers split at those markers, change no text, and read their state from a continued message.
_PARSERS = (
    *("deepseek-r1", "deepseek-v3", "dots", "gigachat35", "glm45", "interns1", "kimi_k2", "mimo", "minimax"),
    *("nanbeige", "nemotron_3", "poolside_v1", "qwen3", "qwen3-thinking", "step3", "step3p5"),
)
_OF_THE_TEMPLATE: tuple[str, ...] = ("messages", "tools", "continue_final_message", "tool_choice", "task")
_OF_THE_TEMPLATE += ("chat_template_kwargs", "reasoning_effort", "reasoning", "thinking")


class _OpenAISeam(Seam):
    def __init__(self, request: Members, style: Style) -> None:
        super().__init__(request, request, style)
        self._envelope: Document = {}  # Each of the client's chunks has these fields.
        self._usage: Document | None = None  # The client wants its usage, and no attempt will follow to count it.
        self._reasoning_tokens = 0  # So many of the carried tokens were reasoning.

    @abstractmethod
    async def _continue(self, choices: list[Document], tokenizer: Tokenizer) -> Document:
        """Count what is carried, and return the fields that change."""

    @abstractmethod
    async def _prompt_tokens(self, tokenizer: Tokenizer) -> int: ...

    @abstractmethod
    def _mend_choice(self, choice: Document) -> bool:
        """Returns whether the client should get it."""

    @abstractmethod
    def _last_choice(self) -> Document: ...

    async def prepare(self, sent: bytes, tokenizer: Tokenizer) -> None:
        chunks = documents_in(sent)
        choices = _choices_in(chunks)
        self._envelope = {name: chunks[0][name] for name in ("id", "object", "created", "model") if name in chunks[0]}
        self._has_finished = bool(choices[-1].get("finish_reason"))
        self._edit(**await self._continue(choices, tokenizer))
        wants_usage = (decode(self._request.get("stream_options", NULL)) or {}).get("include_usage")
        if self.is_over and wants_usage and not any(each.get("usage") and not each["choices"] for each in chunks):
            total = await self._prompt_tokens(tokenizer) + self.carried
            counts = {"prompt_tokens": total, "total_tokens": total, "completion_tokens": 0, "reasoning_tokens": 0}
            self._usage = {**counts, "prompt_tokens_details": None}

    def _output_in(self, documents: list[Document]) -> tuple[list[int], str]:
        choices = _choices_in(documents)
        text = "".join([each["text"] for each in choices])
        return [token for each in choices for token in each.get("token_ids") or ()], text

    def mend(self, stream: bytes) -> bytes:
        mended = [event_of(chunk) for chunk in documents_in(stream) if "error" in chunk or self._mend_chunk(chunk)]
        return b"".join(mended) + events.DONE_EVENT * stream.endswith(events.DONE_EVENT)

    def _mend_chunk(self, chunk: Document) -> bool:
        chunk.update({name: self._envelope[name] for name in ("id", "created") if name in self._envelope})
        for usage in filter(None, [chunk.get("usage"), *(each.get("usage") for each in chunk["choices"])]):
            self._mend_usage(usage)
        return all(map(self._mend_choice, chunk["choices"]))

    def _mend_usage(self, usage: Document) -> None:
        usage["prompt_tokens"] -= self.carried
        usage["completion_tokens"] += self.carried
        if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])
        later = (usage.get("reasoning_tokens") or 0) * (self._reasoning_tokens == self.carried)
        for counts in (usage, usage.get("completion_tokens_details") or {}):
            if "reasoning_tokens" in counts:
                counts["reasoning_tokens"] = self._reasoning_tokens + later

    def ending(self, reason: str = "length") -> bytes:
        choice = {"index": 0, **self._last_choice(), "logprobs": None, "finish_reason": reason, "matched_stop": None}
        chunks: list[Document] = [] if self._has_finished else [self._envelope | {"choices": [choice]}]
        if self._usage is not None:
            self._mend_usage(self._usage)
            chunks.append(self._envelope | {"choices": [], "usage": self._usage})
        return b"".join(map(event_of, chunks)) + events.DONE_EVENT


class CompletionSeam(_OpenAISeam):
    def __init__(self, request: Members, style: Style) -> None:
        super().__init__(request, style)
        check(request)
        self._prompt: list[int] = []

    def forget_request(self) -> None:
        super().forget_request()
        self._prompt = []

    async def _continue(self, choices: list[Document], tokenizer: Tokenizer) -> Document:
        given = self._request["prompt"]
        self._prompt = choices[0].get("prompt_token_ids") or await self._prompt_ids(given, tokenizer)
        self._ids, self._text = self._output_in([{"choices": choices}])
        if is_true(self._request.get("echo", NULL)):
            echoed = decode(given) if first_byte(given) == b'"' else await tokenizer.detokenize(self._prompt, True)
            if not self._text.startswith(echoed):
                raise UnresumableError("its text does not start with its prompt")
            self._text = self._text[len(echoed) :]
        if self._ids:
            await self._look_for_tear(tokenizer)
        elif self._text:
            self._ids = await tokenizer.tokenize(prompt=self._text, add_special_tokens=False)
        self.carried = len(self._ids)
        rows = sum(len(each["logprobs"]["tokens"]) for each in choices if each.get("logprobs"))
        if rows and rows - self.carried not in (0, len(self._prompt)):
            raise UnresumableError("its logprobs are for other tokens than its text has")
        return {"prompt": self._prompt + self._ids, "echo": False, **self._limits("max_tokens", 16, "min_tokens")}

    async def _prompt_tokens(self, tokenizer: Tokenizer) -> int:
        return len(self._prompt)

    def _mend_choice(self, choice: Document) -> bool:
        choice.pop("prompt_token_ids", None)
        choice["text"], self._gap = self._gap + choice["text"], ""
        return True

    def _last_choice(self) -> Document:
        return {"text": self._gap}


class ChatSeam(_OpenAISeam):
    def __init__(self, request: Members, style: Style) -> None:
        super().__init__(request, style)
        check(request, "logprobs", "input_ids")
        self._messages = items(request["messages"])
        self._reasons = bool(style.reasoning_parser) and decode(request.get("separate_reasoning", b"true"))
        self._has_answered = False  # The client has content, so no reasoning may follow.
        self._own_start = ""  # The client itself has begun the answer with this.
        if style.returns_ids:
            raise UnresumableError("its worker ends each chat with its token ids")
        if not style.continues_chats:
            raise UnresumableError("its worker is not known to continue chats")
        if self._reasons and style.reasoning_parser not in _PARSERS:
            raise UnresumableError(f"the markers of the reasoning parser {style.reasoning_parser} are not known")
        last = members(self._messages[-1])
        if str(decode(last["role"])).lower() == "assistant":
            is_continued = is_true(request.get("continue_final_message", NULL))
            if self._reasons or not is_continued or first_byte(last.get("content", NULL)) != b'"':
                raise UnresumableError("its last message is the assistant's")
            self._own_start = decode(last["content"])
            self._messages.pop()

    def forget_request(self) -> None:
        super().forget_request()
        self._messages = []

    async def _continue(self, choices: list[Document], tokenizer: Tokenizer) -> Document:
        reasoning, text = await self._as_written([each["delta"] for each in choices], tokenizer)
        self.carried = await _count(self._own_start + text, tokenizer) - await _count(self._own_start, tokenizer)
        self._reasoning_tokens = self.carried if reasoning == text else await _count(reasoning, tokenizer)
        name = "max_completion_tokens" if is_set(self._request.get("max_completion_tokens")) else "max_tokens"
        limits = self._limits(name, None, "min_tokens")
        messages = [*self._messages, {"role": "assistant", "content": self._own_start + text}]
        return limits | ({"messages": messages, "continue_final_message": True} if text else {})

    async def _as_written(self, deltas: list[Document], tokenizer: Tokenizer) -> tuple[str, str]:
        """The model's own text, with the markers that the parser took out: up to its reasoning's end, and all of it."""
        is_open = self._reasons and await self._template_opens_reasoning(tokenizer)
        reasoning = text = ""
        for delta in deltas:
            if part := delta.get("reasoning_content"):
                reasoning = text = text + _OPEN * (not is_open) + part
                is_open = True
            if part := delta.get("content"):
                if is_open:
                    reasoning = text = text + _CLOSE
                text, is_open = text + part, False
        self._has_answered = bool(text[len(reasoning) :].strip())
        return reasoning, text

    async def _template_opens_reasoning(self, tokenizer: Tokenizer) -> bool:
        """A short chat with the same settings ends as the real one does."""
        short = self._template_fields() | {"messages": [{"role": "user", "content": "."}]}
        prompt = await tokenizer.detokenize((await tokenizer.tokenize(**short))[-8:], False)
        return prompt.rstrip().endswith(_OPEN)

    def _template_fields(self) -> Document:
        return {name: self._request[name] for name in _OF_THE_TEMPLATE if name in self._request}

    async def _prompt_tokens(self, tokenizer: Tokenizer) -> int:
        return len(await tokenizer.tokenize(**self._template_fields()))

    def _mend_choice(self, choice: Document) -> bool:
        delta = choice["delta"]
        if self._has_answered and delta.get("reasoning_content"):
            raise UnresumableError("the next worker takes the answer for reasoning")
        if delta.pop("role", None):
            return any(delta.values()) or bool(choice.get("finish_reason"))
        return True

    def _last_choice(self) -> Document:
        return {"delta": {"reasoning_content": None}}


def _choices_in(chunks: list[Document]) -> list[Document]:
    return [choice for chunk in chunks for choice in chunk.get("choices", ())]


async def _count(text: str, tokenizer: Tokenizer) -> int:
    return len(await tokenizer.tokenize(prompt=text, add_special_tokens=False)) if text else 0
