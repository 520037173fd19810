"""What a request asks for, read without parsing its prompt, and the bytes that workers get for it."""

import re
from collections.abc import Callable
from typing import Final, Literal

import msgspec
from msgspec import Raw

from .fields import (
    ABSENT,
    BadRequestError,
    Fields,
    batch_items,
    integer,
    is_true,
    read_fields,
    read_sampling,
    read_session,
)
from .routes import Dialect
from .splice import EMPTY_OBJECT, GAP, cut_numbers, decode, extended, first_byte, is_set

_MAX_RIDS: Final = 2**21
_FOREGROUND: Final = b',"background":false'  # in the background an engine does not notice a closed connection
_NO_START: Final = Raw(b"-1")
_ZERO: Final = Raw(b"0")
_LIST_OF_LISTS: Final = re.compile(rb"\[\s*\[")
_LIST_OF_MATRICES: Final = re.compile(rb"\[\s*\[\s*\[")
_LIST_OF_PROMPTS: Final = re.compile(rb'\[\s*["\[]')
_TOKEN_IDS: Final = re.compile(rb"[\[\s]+\d")


class Job:
    """The class's values are those of a single prompt that needs nothing special."""

    content: bytes | memoryview = b""  # the prompt, for the routing policy
    token_ids = False
    scope = b""  # what separates caches
    size = 1  # prompts
    batch = False
    room_list = False  # whether the engine is sure to see a batch: a list of rooms for one prompt ends it
    samples = 1  # of each prompt
    merges = False  # whether prefill's answer holds part of the client's
    echoes = False  # completions: the prompt's logprobs go first
    silent = False  # chat: no output token is wanted
    plain: Literal["needed", "better", "to store", ""] = ""  # why a plain worker should serve it
    plain_reason = ""
    home = ""  # the session or stored response that it continues
    rids: tuple[str, ...] = ()  # the client's names for it and, for a batch, the engine's for each item
    pair_edits = b""  # what only a pair needs
    _edits = b""
    _empty = False

    def __init__(self, dialect: Dialect, body: bytes | bytearray) -> None:
        self.body = body
        self.parameters = ABSENT  # Vertex's
        if dialect == "opaque":
            self.dialect: Dialect = dialect
            self.end, self.fields = len(body), Fields()
            return
        try:
            self.fields = fields = _peek(body, dialect)
            if dialect == "invocations":
                dialect = _invoked(fields)
            self.dialect = dialect
            self.end = body.rindex(b"}")  # workers get the client's bytes up to here
            _READERS[dialect](self, fields)
            fields = self.fields
            if fields.lora_path or fields.extra_key or fields.cache_salt or b":" in bytes(fields.model):
                self.scope = _scope(fields)
            if fields.rid or fields.request_id:
                self._read_rids(fields.request_id if dialect == "responses" else fields.rid)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BadRequestError(f"The request body is not a valid JSON object: {error}") from None
        except RecursionError:
            raise BadRequestError("The request body is nested too deeply.") from None
        if edits := fields.neutralised():
            self._edits = edits
        elif not self.content and EMPTY_OBJECT.match(body):
            self._empty = True

    def tail(self, edits: bytes) -> bytes:
        """What follows `body[:end]`: the router's fields, and the closing brace."""
        edits = self._edits + edits
        if self.dialect == "vertex":
            return self._vertex_tail(edits)
        if self.dialect == "opaque":
            return b""
        return (edits[1:] if self._empty else edits) + b"}"

    def forget_body(self) -> None:
        self.body = self.content = b""
        self.fields, self.parameters = Fields(), ABSENT

    @property
    def engine_rids(self) -> tuple[str, ...]:
        return self.rids[-self.size :]

    def _read_generate(self, fields: Fields) -> None:
        if is_set(fields.text):
            prompt, batch = fields.text, first_byte(fields.text) == b"["
        elif is_set(fields.input_ids):
            prompt, batch, self.token_ids = fields.input_ids, bool(_LIST_OF_LISTS.match(fields.input_ids)), True
        else:
            prompt, batch = fields.input_embeds, bool(_LIST_OF_MATRICES.match(fields.input_embeds))
        self.content = memoryview(prompt)
        if batch and (size := len(batch_items(prompt))):
            self.size, self.batch, self.room_list = size, True, True
        silent = self._read_sampling(fields.sampling_params) if fields.sampling_params else False
        if fields.return_logprob and is_true(fields.return_logprob):
            from_start = is_set(fields.logprob_start_len) and fields.logprob_start_len != _NO_START
            self.merges = from_start or silent or is_set(fields.token_ids_logprob)
        if fields.token_ids_logprob_rows and is_set(fields.token_ids_logprob_rows):
            self.plain, self.plain_reason = "needed", "token_ids_logprob_rows"
        if fields.background:
            self.pair_edits = _FOREGROUND
        self._read_extras(fields)

    def _read_sampling(self, given: Raw) -> bool:
        """Returns whether any prompt asks for no output."""
        try:
            each = list(map(read_sampling, batch_items(given))) if first_byte(given) == b"[" else [read_sampling(given)]
        except msgspec.ValidationError:  # the engine has the words for it
            return False
        silent = False
        for one in each:
            silent = silent or one.max_new_tokens == _ZERO
            if one.beam_width and (integer(one.beam_width) or 1) > 1:
                self.plain, self.plain_reason = "needed", "Beam search"
        if each and (n := each[0].n) and bytes(n).isdigit() and all(one.n == n for one in each):
            self.samples = integer(n) or 1
        return silent

    def _read_vertex(self, outer: Fields) -> None:
        given = outer.parameters
        if is_set(given) and first_byte(given) != b"{":
            raise BadRequestError("parameters must be a JSON object.")
        self.parameters = given if is_set(given) else ABSENT
        self.fields = read_fields(self.parameters or b"{}")
        self._read_generate(self.fields)
        self.content, self.room_list = memoryview(outer.instances), False
        if first_byte(outer.instances) == b"[":
            self.size, self.batch = max(len(batch_items(outer.instances)), self.size), True

    def _vertex_tail(self, edits: bytes) -> bytes:
        tail = b',"parameters":%b}' % extended(self.parameters or b"{}", edits) if edits else b"}"
        return tail.removeprefix(b",") if self._empty else tail

    def _read_chat(self, fields: Fields) -> None:
        if fields.input_ids and is_set(fields.input_ids):
            self.content, self.token_ids = memoryview(fields.input_ids), True
        else:
            self.content = b"".join((fields.tools, fields.messages)) if fields.tools else memoryview(fields.messages)
        if fields.logprobs and is_true(fields.logprobs):
            limit = integer(fields.max_completion_tokens)
            self.merges = self.silent = (integer(fields.max_tokens) if limit is None else limit) == 0
        if fields.n:
            self.samples = max(integer(fields.n) or 1, 1)
        self._read_extras(fields)

    def _read_completions(self, fields: Fields) -> None:
        self.content, self.token_ids = memoryview(fields.prompt), bool(_TOKEN_IDS.match(fields.prompt))
        if _LIST_OF_PROMPTS.match(fields.prompt):
            prompts = batch_items(fields.prompt)
            self.size, self.batch = len(prompts), True
            self.room_list = len({first_byte(prompt) for prompt in prompts}) == 1 and not is_set(fields.suffix)
            if self.size > 1 and is_true(fields.stream) and is_true(fields.return_routed_experts):
                # Each worker would report the rows of whichever prompt it began first.
                self.plain, self.plain_reason = "needed", "return_routed_experts on a streamed batch of completions"
        if fields.echo and is_true(fields.echo) and integer(fields.logprobs):
            self.merges = self.echoes = True
        if fields.n:
            self.samples = max(integer(fields.n) or 1, 1)
        self._read_extras(fields)

    def _read_extras(self, fields: Fields) -> None:
        if fields.return_routed_experts and is_true(fields.return_routed_experts):
            self.merges = True
        if fields.return_hidden_states and is_true(fields.return_hidden_states):
            self.plain = self.plain or "better"  # a pair has no states for the prompt
        if fields.session_params and first_byte(fields.session_params) == b"{":
            self._continue(read_session(fields.session_params).id, "A session")

    def _read_responses(self, fields: Fields) -> None:
        self.content = b"".join((fields.tools, fields.instructions, fields.input))
        if not fields.store or is_true(fields.store):
            self.plain = "to store"
        if is_true(fields.background):
            self.plain = "better"
            self.pair_edits = _FOREGROUND
        self._continue(fields.previous_response_id, "previous_response_id")

    def _read_messages(self, fields: Fields) -> None:
        self.content = b"".join((fields.tools, fields.system, fields.messages))

    def _read_other(self, fields: Fields) -> None:
        self.content = memoryview(fields.input or fields.text or fields.input_ids or fields.messages or fields.prompt)
        self.token_ids = bool(_TOKEN_IDS.match(self.content))
        self.plain, self.plain_reason = "needed", "This request"

    def _continue(self, name: Raw, reason: str) -> None:
        if first_byte(name) == b'"':
            self.home, self.plain, self.plain_reason = decode(name), "needed", reason

    def _read_rids(self, given: Raw) -> None:
        if len(given) * (self.size if first_byte(given) == b'"' else 1) > _MAX_RIDS:
            raise BadRequestError(f"The rids of all prompts together may take at most {_MAX_RIDS} bytes.")
        rid = decode(given) if given else None
        if isinstance(rid, str):
            self.rids = (rid, *(f"{rid}_{item}" for item in range(self.size))) if self.batch else (rid,)
        elif isinstance(rid, list):
            self.rids = tuple(each for each in rid if isinstance(each, str))


_READERS: dict[Dialect, Callable[[Job, Fields], None]] = {
    "generate": Job._read_generate,
    "vertex": Job._read_vertex,
    "chat": Job._read_chat,
    "completions": Job._read_completions,
    "responses": Job._read_responses,
    "messages": Job._read_messages,
    "openai": Job._read_other,
    "native": Job._read_other,
}
_ID_FIELDS: Final = {"generate": ("input_ids", b'"input_ids"'), "completions": ("prompt", b'"prompt"')}


def _peek(body: bytes | bytearray, dialect: Dialect) -> Fields:
    if dialect in _ID_FIELDS:
        name, key = _ID_FIELDS[dialect]
        if cut := cut_numbers(body, key):
            try:
                fields = read_fields(cut[0])
            except msgspec.DecodeError:
                pass  # say below what is wrong with the body as it was sent
            else:
                if getattr(fields, name) == GAP:
                    setattr(fields, name, cut[1])
                    return fields
    return read_fields(body)


def _invoked(fields: Fields) -> Dialect:
    if not fields.messages and (fields.prompt or fields.input):
        return "completions" if fields.prompt else "openai"
    return "chat"


def _scope(fields: Fields) -> bytes:
    adapter = bytes(fields.model).partition(b":")[2]  # "base:adapter"
    parts = (fields.lora_path, fields.extra_key, fields.cache_salt)
    scope = [b'"' + adapter if adapter else b"", *(bytes(part) if is_set(part) else b"" for part in parts)]
    return b"\0".join((scope[0] or scope[1], *scope[2:])) if any(scope) else b""
