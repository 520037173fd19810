"""A chat template, rendered in a sandbox with what Hugging Face's templates expect."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..http.errors import HttpError

_MEDIA_WORDS = ("image", "audio", "video", "vision")


class _GenerationTag(Extension):
    """Marks the assistant's text for trainers, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)  # Jinja's own filter would escape for HTML.


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))


class ChatTemplate:
    """A compiled chat template. It runs in a sandbox, and any failure to render becomes a 400."""

    def __init__(self, source: str) -> None:
        """Raises ValueError."""
        try:
            self._template = _SANDBOX.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of the chat template: {error}") from None
        # A template that reads parts gets a message's content as a list. SGLang decides by the same signs.
        self.reads_parts = any(word in source for word in _MEDIA_WORDS) or any(
            _is_content(loop.iter) for loop in _SANDBOX.parse(source).find_all(nodes.For)
        )

    @classmethod
    def in_file(cls, path: Path) -> "ChatTemplate":
        text = path.read_text("utf-8-sig")
        if path.suffix != ".json":
            return cls(text)
        if template := cls.in_config(json.loads(text)):
            return template
        raise ValueError("it has no chat_template member")

    @classmethod
    def in_config(cls, config: dict[str, Any]) -> "ChatTemplate | None":
        source = config.get("chat_template")
        if isinstance(source, list):
            source = next((each["template"] for each in source if each["name"] == "default"), None)
        return cls(source) if source else None

    def render(self, variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:  # A template is a program, and may fail in any way on its input.
            raise HttpError(400, f"The chat template cannot render these messages: {error}") from None


def _is_content(node: nodes.Node | None) -> bool:
    """Whether the node is a message's content, perhaps filtered or sliced."""
    if isinstance(node, nodes.Filter) or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)):
        return _is_content(node.node)
    if not isinstance(node, nodes.Getattr | nodes.Getitem):
        return False
    member = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
    return member == "content" and getattr(node.node, "name", None) in ("message", "msg", "m")
