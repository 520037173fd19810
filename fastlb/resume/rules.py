"""What keeps an answer from being continued. To an engine, the output so far would be part of the prompt."""

from ..protocol.splice import Members, decode

# The engine keeps a state for each of these, which starts anew in a new request, or else applies it to output alone.
_STATEFUL = frozenset(
    (
        *("json_schema", "regex", "ebnf", "structural_tag", "response_format", "tool_choice"),
        *("frequency_penalty", "presence_penalty", "repetition_penalty", "stop_regex", "beam_width", "best_of"),
        *("custom_logit_processor", "custom_params", "max_thinking_tokens", "thinking", "watermark"),
        *("session_params", "input_embeds", "positional_embed_overrides", "token_ids_logprob_rows", "suffix"),
    )
)
_JOINED = ("return_logprob", "return_text_in_logprobs", "return_token_ids", "return_cached_tokens_details")
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "thinking": ({"type": "enabled"}, {"type": "disabled"}),
    **dict.fromkeys(("repetition_penalty", "beam_width", "best_of"), (1,)),
}


class UnresumableError(Exception):
    """The message completes "The stream cannot go on, because"."""


def check(options: Members, *others: str) -> None:
    """Raises UnresumableError if a request, or its sampling parameters, use such a feature or one of `others`."""
    for name, raw in options.items():
        if name in _STATEFUL or name in others or (name.startswith("return_") and name not in _JOINED):
            value = decode(raw) if len(raw) < 1024 else raw
            if value and value not in _NEUTRAL.get(name, ()):
                raise UnresumableError(f"it uses {name}")
