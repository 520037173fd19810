"""What a policy sees of a request."""

from typing import Final

from .target import Target

_SAMPLE: Final = 64


class Prompt:
    """What a policy may know of one attempt at one request.

    `content` is the raw JSON of the attachments, the tools, the system prompt and the conversation, in that order, and
    is valid only during `choose`. The hooks get the same object as `choose` did. Prompts compare and hash by identity,
    so a policy can use one as the key to what it has charged.
    """

    def __init__(
        self,
        content: bytes | memoryview,
        scope: bytes = b"",
        token_ids: bool = False,
        routing_key: bytes | None = None,
        items: int = 1,
        attachments: int = 0,
        recomputes: bool = False,
        priority: int | None = None,
    ) -> None:
        self.content = content
        self.scope = scope  # Prompts share a cache only within one scope: the same adapter, salt and template settings.
        self.token_ids = token_ids  # This is true if `content` lists token ids rather than text.
        self.routing_key = routing_key  # The client sends this in the X-SMG-Routing-Key header.
        self.items = items  # A batch holds this many prompts.
        self.attachments = attachments  # This many images, videos and sounds come beside the text.
        self.recomputes = recomputes  # The engine will not use its cache, as when the prompt's logprobs are wanted.
        self.priority = priority
        # A prefill worker's reply sets the last three, before `prefilled`.
        self.answered = False
        self.tokens = 0  # This stays 0 if the reply does not count the prompt's tokens.
        self.cached_tokens = 0
        self._likeness: bytes | None = None
        # The router sets these two for `cache_aware`.
        self.conversation = 0
        self.wanted: Target | None = None  # Memory is reserved for the prompt there.

    def join(self, conversation: int) -> None:
        self.conversation = conversation

    def send_to(self, target: Target) -> None:
        self.wanted = target

    def note_reply(self, tokens: int, cached_tokens: int) -> None:
        self.answered, self.tokens, self.cached_tokens = True, tokens, cached_tokens

    def likeness(self) -> bytes:
        """A sample from the first half of the content, so prompts that share most of it nearly always agree in this."""
        if self._likeness is None:
            content = self.content
            end = len(content) if len(content) < 2 * _SAMPLE else 1 << len(content).bit_length() - 2
            start = 0 if len(content) < 2 * _SAMPLE else end - _SAMPLE
            self._likeness = content[start:end] if isinstance(content, bytes) else bytes(content[start:end])
        return self._likeness

    def release_content(self) -> None:
        """The router calls this when a stream begins, so that a long stream does not keep its prompt in memory."""
        self.likeness()
        self.content = b""
