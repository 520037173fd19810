"""A chat's messages as a prompt, prepared for the template as SGLang prepares them."""

import json
from typing import Any

import msgspec

from ..http.errors import HttpError
from .fields import Document, invalid, unsupported
from .scheduler import SchedulerInfo
from .tokenizer import Prompts, Tokenizer

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_NOT_VARIABLES = ("chat_template", "messages", "tools", "documents")


class Message(msgspec.Struct):
    role: str
    content: str | list[Document] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    phase: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Document] | None = None
    tools: list[Any] | None = None


class Conversation(msgspec.Struct):
    """The fields of a chat request that shape its prompt. Call `check` before `prompt`."""

    messages: list[Message]
    tools: list[Any] = []
    tool_choice: Any = "auto"
    continue_final_message: bool = False
    chat_template_kwargs: Document = {}
    reasoning_effort: str | float | None = None
    reasoning: Document = {}

    def check(self) -> None:
        if not self.messages:
            raise invalid("messages", "cannot be empty")
        if self.tools and self.tool_choice != "none":  # With "none" the model never sees the tools.
            raise unsupported("tools", "tool-call parsing")
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", "tool-call parsing")
        for name in self.chat_template_kwargs.keys() & _NOT_VARIABLES:
            raise invalid(f"chat_template_kwargs.{name}", "is not allowed")

    def variables(self, info: SchedulerInfo) -> Document:
        """Return the variables that the template gets besides the messages."""
        implied: Document = {}
        if self.reasoning.get("enabled") or self.reasoning.get("enable"):
            implied = {"thinking": True, "enable_thinking": True}
        effort = self.reasoning.get("effort", self.reasoning.get("reasoning_effort", self.reasoning_effort))
        if effort is not None:
            implied = {"reasoning_effort": effort, "thinking": effort != "none", "enable_thinking": effort != "none"}
        return (info.settings.get("default_chat_template_kwargs") or {}) | implied | self.chat_template_kwargs

    async def prompt(self, tokenizer: Tokenizer, info: SchedulerInfo, limit: int) -> list[int]:
        variables = self.variables(info)
        key = (msgspec.json.encode((self, variables)), limit)
        return (await tokenizer.in_thread(key, len(key[0]), lambda: self._encode(tokenizer, variables, limit)))[0]

    def _encode(self, tokenizer: Tokenizer, variables: Document, limit: int) -> Prompts:
        if tokenizer.template is None:
            raise HttpError(400, "The model has no chat template: give the router one with --chat-template.")
        parts = tokenizer.template.reads_parts
        messages = [_prepared(f"messages[{at}]", message, parts) for at, message in enumerate(self.messages)]
        begun = ""
        if messages[-1]["role"] == "assistant" and isinstance(messages[-1]["content"], str):
            if self.continue_final_message:
                begun = messages.pop()["content"]
            else:
                messages[-1] = {"role": "user", "content": messages[-1]["content"]}
        fixed = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
        text = tokenizer.template.render(tokenizer.named_tokens | variables | fixed)
        ids = tokenizer.encode(text, limit, add_special=False)
        return [ids + tokenizer.encode(begun, limit, add_special=False) if begun else ids]


def _prepared(where: str, message: Message, keep_parts: bool) -> Document:
    role = message.role.lower()
    if role not in _ROLES:
        raise invalid(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
    if message.tools:
        raise unsupported(f"{where}.tools", "tool-call parsing")
    prepared = {name: value for name, value in msgspec.structs.asdict(message).items() if value is not None}
    prepared |= {"role": role, "content": "" if message.content is None else message.content}
    if isinstance(message.content, list):
        texts = [_text_of(f"{where}.content[{at}]", part) for at, part in enumerate(message.content)]
        as_parts = keep_parts and role != "tool"
        prepared["content"] = [{"type": "text", "text": text} for text in texts] if as_parts else " ".join(texts)
    if message.tool_calls:
        prepared["tool_calls"] = [_with_arguments(f"{where}.tool_calls", call) for call in message.tool_calls]
    return prepared


def _text_of(where: str, part: Document) -> str:
    if part.get("type") not in ("text", "input_text"):
        raise unsupported(where, f"parts of type {part.get('type')!r}, only text")
    if not isinstance(text := part.get("text"), str):
        raise invalid(f"{where}.text", "must be a string")
    return text


def _with_arguments(where: str, call: Document) -> Document:
    """Templates want an earlier call's arguments as an object."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            try:
                return call | {"function": {**function, "arguments": dict(json.loads(text or "{}"))}}
            except (ValueError, TypeError, RecursionError):
                raise invalid(where, "must have a JSON object as the text of its arguments") from None
    return call
