"""All that differs between the routes' JSON: one class for each shape of request, answer and error."""

import re
from typing import Final, Protocol

import msgspec
import orjson
from msgspec import Raw

from . import counts, events, samples
from .arrays import GAP, cut_array
from .bodies import BadRequestError
from .faults import WINDOW, detail, type_of
from .fields import ABSENT, Fields, read_fields
from .join import GenerateJoin, Join, OpenAIJoin
from .merge import GenerateMerge, Merge, OpenAIMerge
from .namespace import Namespace
from .needs import (
    attachments_of,
    rank_edits_of,
    rids_of,
    scope_of,
    settings_of,
    wants_routed_experts,
    with_adapters,
    with_affinity,
    with_extras,
    with_top_logprobs,
)
from .request import NO_NEEDS, SMALL, Body, ModelChoice, Needs, OpaqueBody, RequestInfo, VertexBody
from .routes import DialectName
from .splice import Data, encode, extended, first_byte, is_set, items, members
from .steps import LARGE, Piece
from .structs import Sampling, read_sampling
from .values import batch_items, integer, is_true

# In the background an engine does not notice a closed connection, so the router could not end the other leg.
_FOREGROUND: Final = b',"background":false'
_NO_START: Final = Raw(b"-1")
_ZERO: Final = Raw(b"0")
_NO_SAMPLING: Final = Sampling()
_LIST_OF_LISTS: Final = re.compile(rb"\[\s*\[")
_LIST_OF_MATRICES: Final = re.compile(rb"\[\s*\[\s*\[")
_LIST_OF_PROMPTS: Final = re.compile(rb'\[\s*["\[]')
_HALF_A_PAIR: Final = re.compile(
    rb"\\u[dD](?<!\\\\u.)(?:[89abAB]\w\w(?=[^\\]|\\[^u]|\\u[^dD])|(?<!\\u[dD][89abAB]..\\u.)[c-fC-F]\w\w)"
)
_TOKEN_IDS: Final = re.compile(rb"[\[\s]+\d")
_SPACE: Final = 32
_QUOTE: Final = 34
_BACKSLASH: Final = 92
_MAX_ID: Final = 256
_MODEL_IN_A_FORM: Final = re.compile(rb'(?i); *name="?model"?\r\n(?:[^\r\n]+\r\n){0,8}\r\n([^\r\n]*)\r\n--')
_LONG_ARRAYS: Final = ("input_ids", "input", "input_embeds", "messages", "text")
_SALTED: Final = (0, 5, 23)  # This is the oldest SGLang that is known to read `cache_salt` on its main routes.
_PLAIN_ONLY: Final = Needs(plain_only="This request")
_RESPONSES: Final = Needs(pairs_since=(0, 5, 20), feature="/v1/responses")
_MESSAGES: Final = Needs(pairs_since=(0, 5, 22), feature="/v1/messages")


class Dialect:
    """One shape of requests, answers and errors. A dialect has no state, so one object serves all requests.

    This base class is that of OpenAI's routes without generation, such as embeddings. Each subclass says how it
    differs, so no other module needs to ask which dialect it has.
    """

    max_samples = samples.MAX_OPENAI_SAMPLES
    last_event = events.DONE_EVENT  # A whole stream ends with this.
    carries_label = False  # The answers of both legs name their `weight_version`.
    long_array = "input"  # In a large request, this field is most likely to be why.
    salted_since: tuple[int, ...] = ()  # SGLang reads `cache_salt` here from this version on, if at all.
    shows_rid = True  # The `id` of an answer is the name by which its engine aborts it.
    is_cumulative = False  # Each event repeats the whole answer, unless the engine is set not to.
    stores = False  # A plain worker may keep the answer, under its `request_id`.

    def peek(self, data: Data) -> Fields:
        if fields := _peek_past(data, self.long_array):
            return fields
        if len(data) > LARGE:  # A parser would hold the loop for long, so other guesses pay.
            for name in _LONG_ARRAYS:
                if name != self.long_array and (fields := _peek_past(data, name)):
                    return fields
        return read_fields(data)

    def meant(self, fields: Fields) -> "Dialect":
        """The dialect of this very request, where a route takes several."""
        return self

    def model_in(self, data: Data, fields: Fields) -> bytes:
        """The request's `model` as JSON, or nothing."""
        return bytes(fields.model)

    def amend(self, fields: Fields, edits: bytes) -> None:
        """Make the fields read as a worker will read them after these edits."""
        for name, value in members(b"{%b}" % edits[1:]).items():
            setattr(fields, name, value)

    def options_in(self, fields: Fields) -> Fields:
        """The fields to which the router's edits apply."""
        return fields

    def read(self, data: Data, fields: Fields) -> tuple[RequestInfo, Body]:
        text = fields.input or fields.text or fields.input_ids or fields.messages or fields.prompt or fields.query
        media, attachments = attachments_of(fields)
        info = _info(fields, fields.rid, _PLAIN_ONLY, token_ids=bool(_TOKEN_IDS.match(text)), attachments=attachments)
        prompt = _prompt_of(*media, fields.system, text, fields.documents, fields.items)
        return info, Body(data, fields, prompt, b"")

    def sample_edits(self, fields: Fields, index: int) -> bytes:
        """The edits that turn a request with n > 1 into one of its samples."""
        return samples.one_sample("seed", fields.seed, index)

    def merge(self, info: RequestInfo, decode_repeats_prompt_rows: bool) -> Merge:
        return OpenAIMerge(info, decode_repeats_prompt_rows)

    def join(self, info: RequestInfo) -> Join:
        return OpenAIJoin(info)

    def stored_id(self, answer: bytes) -> str | None:
        """The name under which a plain worker keeps this answer, if it does."""
        return None

    def aborted(self, info: RequestInfo, rids: tuple[str, ...]) -> bytes | None:
        """What a plain server answers after an abort that came before the first token; None if that is an error."""
        return None

    def error_body(self, status: int, message: str) -> bytes:
        return orjson.dumps({"object": "error", **detail(status, message)})

    def error_event(self, status: int, message: str) -> bytes:
        return events.event(b"", _nested_error(status, message))


class SGLang(Dialect):
    """SGLang's own routes without generation, the admin routes among them."""

    def error_body(self, status: int, message: str) -> bytes:
        return orjson.dumps({"success": False, "message": message, "error": detail(status, message)})

    def error_event(self, status: int, message: str) -> bytes:
        return _nested_error(status, message) + b"\n"  # The only streams here are Ollama's, with one object a line.


class Opaque(Dialect):
    """Uploads, and requests for a named worker. The router reads nothing in them."""

    def peek(self, data: Data) -> Fields:
        return Fields()

    def model_in(self, data: Data, fields: Fields) -> bytes:
        """A form has its short fields before its file, or after it."""
        found = _MODEL_IN_A_FORM.search(data, 0, SMALL) or _MODEL_IN_A_FORM.search(data, max(len(data) - SMALL, 0))
        return encode(found[1].decode()) if found else b""

    def read(self, data: Data, fields: Fields) -> tuple[RequestInfo, Body]:
        return RequestInfo(), OpaqueBody(data)

    def error_body(self, status: int, message: str) -> bytes:
        return _nested_error(status, message)


class Generate(Dialect):
    max_samples = samples.MAX_SAMPLES
    is_cumulative = True
    carries_label = True
    long_array = "input_ids"
    salted_since: tuple[int, ...] = _SALTED
    wrapper = ""  # If set, the list of a batch's answers stands under this key.

    def read(self, data: Data, fields: Fields) -> tuple[RequestInfo, Body]:
        token_ids = False
        if is_set(fields.text):
            prompt, batch = fields.text, first_byte(fields.text) == b"["
        elif is_set(fields.input_ids):
            prompt, batch, token_ids = fields.input_ids, bool(_LIST_OF_LISTS.match(fields.input_ids)), True
        else:
            prompt, batch = fields.input_embeds, bool(_LIST_OF_MATRICES.match(fields.input_embeds))
        size = len(batch_items(prompt)) if batch else 0
        media, attachments = attachments_of(fields)
        info = self._describe(fields, token_ids, size, size > 0, attachments)
        # The text does not show where its media stand, so none of it counts as cached unless they are the same.
        return info, Body(data, fields, _prompt_of(*media, prompt), _FOREGROUND if fields.background else b"")

    def _describe(
        self, fields: Fields, token_ids: bool, batch_size: int, room_list: bool, attachments: int
    ) -> RequestInfo:
        each = _sampling_of(fields.sampling_params)
        needs, merges, n = NO_NEEDS, wants_routed_experts(fields), each[0].n
        recomputes = False
        if fields.return_logprob and is_true(fields.return_logprob):
            from_start = is_set(fields.logprob_start_len) and fields.logprob_start_len != _NO_START
            recomputes = fields.logprob_start_len == _ZERO
            no_output = any(one.max_new_tokens == _ZERO for one in each)
            merges = merges or from_start or no_output or is_set(fields.token_ids_logprob)
            needs = with_top_logprobs(needs, fields.top_logprobs_num)
        for one in each:
            needs = with_extras(needs, fields, one.max_new_tokens)
            if one.beam_width and (integer(one.beam_width) or 1) > 1:
                needs = needs._replace(plain_only="Beam search")
            if one.n != n:
                n = ABSENT
        if fields.token_ids_logprob_rows and is_set(fields.token_ids_logprob_rows):
            needs = needs._replace(plain_only="token_ids_logprob_rows")
        count = integer(n) or 1 if n and bytes(n).isdigit() else 1
        return _info(
            fields,
            fields.rid,
            needs,
            token_ids,
            batch_size,
            room_list,
            count,
            merges,
            attachments=attachments,
            recomputes=recomputes,
            counts_always=True,
        )

    def sample_edits(self, fields: Fields, index: int) -> bytes:
        given = fields.sampling_params
        listed = first_byte(given) == b"["
        copies = [
            Raw(extended(one, samples.one_sample("sampling_seed", read_sampling(one).sampling_seed, index)))
            for one in (items(given) if listed else [given])
        ]
        return b',"sampling_params":' + encode(copies if listed else copies[0])

    def merge(self, info: RequestInfo, decode_repeats_prompt_rows: bool) -> Merge:
        return GenerateMerge(info, decode_repeats_prompt_rows, self.wrapper)

    def join(self, info: RequestInfo) -> Join:
        return GenerateJoin(info, self.wrapper)

    def aborted(self, info: RequestInfo, rids: tuple[str, ...]) -> bytes | None:
        reason = {"type": "abort", "message": "Aborted before the first token"}
        counts = {"prompt_tokens": 0, "completion_tokens": 0, "output_token_logprobs": []}
        answers = [
            {"text": "", "output_ids": [], "meta_info": {"id": rid, "finish_reason": reason, **counts}}
            for rid in (rids + ("",) * info.size)[: info.size]
        ]
        if info.stream:
            indexed = [answer | {"index": index} for index, answer in enumerate(answers)] if info.batch else answers
            return b"".join([events.event(b"", orjson.dumps(answer)) for answer in indexed]) + events.DONE_EVENT
        return orjson.dumps({self.wrapper: answers} if self.wrapper else answers if info.batch else answers[0])

    def error_body(self, status: int, message: str) -> bytes:
        return _nested_error(status, message)


class Vertex(Generate):
    """/generate in Vertex's wrapping: the prompts are `instances`, and all other fields are `parameters`."""

    wrapper = "predictions"

    def peek(self, data: Data) -> Fields:
        return read_fields(data)

    def options_in(self, fields: Fields) -> Fields:
        return read_fields(_parameters_in(fields))

    def amend(self, fields: Fields, edits: bytes) -> None:
        super().amend(fields, b',"parameters":' + extended(_parameters_in(fields), edits))

    def read(self, data: Data, fields: Fields) -> tuple[RequestInfo, Body]:
        parameters, inner = fields.parameters if is_set(fields.parameters) else ABSENT, self.options_in(fields)
        size = max(len(batch_items(fields.instances)), 1) if first_byte(fields.instances) == b"[" else 0
        media, attachments = attachments_of(inner)
        info = self._describe(inner, False, size, False, attachments)
        prompt = _prompt_of(*media, fields.instances)
        pair_edits = _FOREGROUND if inner.background else b""
        return info, VertexBody(data, inner, prompt, pair_edits, parameters)


class Chat(Dialect):
    salted_since: tuple[int, ...] = _SALTED
    carries_label = True
    long_array = "messages"

    def read(self, data: Data, fields: Fields) -> tuple[RequestInfo, Body]:
        token_ids = bool(fields.input_ids) and is_set(fields.input_ids)
        prompt = _prompt_of(fields.input_ids) if token_ids else _prompt_of(fields.tools, fields.messages)
        limit = fields.max_completion_tokens if is_set(fields.max_completion_tokens) else fields.max_tokens
        needs, no_output = with_extras(NO_NEEDS, fields, limit), False
        if fields.logprobs and is_true(fields.logprobs):
            needs, no_output = with_top_logprobs(needs, fields.top_logprobs), integer(limit) == 0
        merges = no_output or wants_routed_experts(fields)
        info = _info(
            fields,
            fields.rid,
            needs,
            token_ids,
            samples=_n(fields),
            merges=merges,
            no_output=no_output,
            asks_counts=True,
        )
        return info, Body(data, fields, prompt, b"")


class Completions(Dialect):
    salted_since: tuple[int, ...] = _SALTED
    carries_label = True
    long_array = "prompt"

    def read(self, data: Data, fields: Fields) -> tuple[RequestInfo, Body]:
        needs = with_top_logprobs(with_extras(NO_NEEDS, fields, fields.max_tokens), fields.logprobs)
        size, room_list, experts = 0, False, wants_routed_experts(fields)
        if _LIST_OF_PROMPTS.match(fields.prompt):
            prompts = batch_items(fields.prompt)
            size = len(prompts)
            room_list = len({first_byte(prompt) for prompt in prompts}) == 1 and not is_set(fields.suffix)
            if size > 1 and experts and is_true(fields.stream):
                # Each worker would report the rows of whichever prompt it began first.
                needs = needs._replace(plain_only="return_routed_experts on a streamed batch of completions")
        echoes = bool(fields.echo and is_true(fields.echo) and integer(fields.logprobs))
        token_ids = bool(_TOKEN_IDS.match(fields.prompt))
        info = _info(
            fields,
            fields.rid,
            needs,
            token_ids,
            size,
            room_list,
            _n(fields),
            echoes or experts,
            echoes,
            recomputes=echoes,
            asks_counts=True,
        )
        prompt = _prompt_of(fields.prompt, fields.suffix if is_set(fields.suffix) else ABSENT)
        return info, Body(data, fields, prompt, b"")


class Responses(Dialect):
    salted_since: tuple[int, ...] = _SALTED
    stores = True
    last_event = b""

    def read(self, data: Data, fields: Fields) -> tuple[RequestInfo, Body]:
        background = is_true(fields.background)
        stores = not fields.store or is_true(fields.store)
        needs = _RESPONSES._replace(stores=stores, prefers_plain=background, is_background=background)
        needs = with_top_logprobs(needs, fields.top_logprobs)
        needs = with_affinity(needs, fields.previous_response_id, "previous_response_id")
        prompt = _prompt_of(fields.tools, fields.instructions, fields.input)
        return _info(fields, fields.request_id, needs), Body(data, fields, prompt, _FOREGROUND if background else b"")

    def stored_id(self, answer: bytes) -> str | None:
        return id_in(answer)

    def error_body(self, status: int, message: str) -> bytes:
        return _nested_error(status, message)

    def error_event(self, status: int, message: str) -> bytes:
        error = detail(status, message)
        flat = {"type": "error", "code": error["type"], "message": message, "param": None, "error": error}
        return events.event(b"event: error\n", orjson.dumps(flat))


class Messages(Dialect):
    """Anthropic's route."""

    last_event = b""
    long_array = "messages"
    salted_since: tuple[int, ...] = (1, 0, 1)
    shows_rid = False

    def read(self, data: Data, fields: Fields) -> tuple[RequestInfo, Body]:
        prompt = _prompt_of(fields.tools, fields.system, fields.messages)
        return _info(fields, fields.rid, _MESSAGES), Body(data, fields, prompt, b"")

    def error_body(self, status: int, message: str) -> bytes:
        return orjson.dumps({"type": "error", "error": {"type": type_of(status), "message": message}})

    def error_event(self, status: int, message: str) -> bytes:
        return events.event(b"event: error\n", self.error_body(status, message))


class Invocations(Dialect):
    """SageMaker's route, on which the body's fields tell a chat from a completion or an embedding."""

    long_array = "messages"

    def meant(self, fields: Fields) -> Dialect:
        if not fields.messages and (fields.prompt or fields.input):
            return DIALECTS["completions" if fields.prompt else "openai"]
        return DIALECTS["chat"]


DIALECTS: Final[dict[DialectName, Dialect]] = {
    "generate": Generate(),
    "vertex": Vertex(),
    "chat": Chat(),
    "completions": Completions(),
    "responses": Responses(),
    "messages": Messages(),
    "invocations": Invocations(),
    "openai": Dialect(),
    "sglang": SGLang(),
    "opaque": Opaque(),
}


def id_in(answer: bytes) -> str | None:
    """The first id in an answer. In /generate it comes after the text and its tokens."""
    at = 6 if answer.startswith(b'{"id":') else answer.find(b'"id":', 0, WINDOW) + 5
    if at < 5 or at + 2 >= len(answer):
        return None
    start = end = at + (2 if answer[at] == _SPACE else 1)
    most = min(start + _MAX_ID, len(answer) - 1)
    while end < most and answer[end] != _QUOTE and answer[end] != _BACKSLASH:
        end += 1
    return answer[start:end].decode("utf-8", "replace") if answer[start - 1] == answer[end] == _QUOTE else None


class Models(Protocol):
    """Tells several models apart."""

    def choose(self, model: bytes, otherwise: bytes) -> ModelChoice:
        """Both names are JSON, or empty."""


def read_request(
    dialect: Dialect,
    data: Data,
    namespace: Namespace | None = None,
    models: Models | None = None,
    default_model: bytes = b"",
) -> tuple[Dialect, RequestInfo, Body]:
    """Read a body without parsing its prompt. Raises BadRequestError."""
    try:
        fields = dialect.peek(data)
        dialect = dialect.meant(fields)
        choice = None if models is None else models.choose(dialect.model_in(data, fields), default_model)
        if namespace is None and (choice is None or not choice.has_colon):
            info, body = dialect.read(data, fields)
        else:
            info, body = _read_with_edits(dialect, data, fields, namespace, choice)
        if choice is not None:
            info.name_model(choice)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if half := _HALF_A_PAIR.search(data):  # The parser would call this body truncated.
            raise BadRequestError(f"The request body has {half[0].decode()}, which is half a surrogate pair.") from None
        raise BadRequestError(f"The request body is not a valid JSON object: {error}") from None
    except RecursionError:
        raise BadRequestError("The request body is nested too deeply.") from None
    return dialect, info, body


def _read_with_edits(
    dialect: Dialect, data: Data, fields: Fields, namespace: Namespace | None, choice: ModelChoice | None
) -> tuple[RequestInfo, Body]:
    edits, is_renamed, is_private = b"", False, namespace is not None and namespace.is_private
    if is_private and not dialect.salted_since:
        raise BadRequestError("This tenant's cache is private, and SGLang takes no cache_salt on this route.")
    if namespace is not None:
        edits, is_renamed = namespace.edits(dialect.options_in(fields), dialect.stores)
    if choice is not None and choice.has_colon:
        edits += choice.edits
        dialect.amend(fields, b',"model":null')  # The router has read that name, and must find no other adapter in it.
    if edits:
        dialect.amend(fields, edits)
    info, body = dialect.read(data, fields)
    if edits:
        body.add_edits(edits)
        info.enter_namespace(dialect.salted_since if is_private else (), is_renamed)
    return info, body


def _parameters_in(fields: Fields) -> bytes:
    if is_set(fields.parameters) and first_byte(fields.parameters) != b"{":
        raise BadRequestError("parameters must be a JSON object.")
    return bytes(fields.parameters) if is_set(fields.parameters) else b"{}"


def _info(
    fields: Fields,
    rid: Raw,
    needs: Needs,
    token_ids: bool = False,
    batch_size: int = 0,
    room_list: bool = False,
    samples: int = 1,
    merges: bool = False,
    echoes: bool = False,
    no_output: bool = False,
    attachments: int = 0,
    recomputes: bool = False,
    asks_counts: bool = False,
    counts_always: bool = False,
) -> RequestInfo:
    """Add what every dialect reads alike. A `batch_size` of 0 stands for a single prompt."""
    scope, stream = scope_of(fields), is_true(fields.stream)
    asks = 0
    tells_misses = bool(fields.return_cached_tokens_details) and is_true(fields.return_cached_tokens_details)
    if asks_counts:
        # The experts would share an object with the hits, and a batch would have those of only one prompt.
        if not (tells_misses or wants_routed_experts(fields) or batch_size > 1):
            asks, tells_misses = counts.ASK_CACHED, True
        if stream and counts.wants_no_usage(fields.stream_options):
            asks |= counts.ASK_USAGE
    return RequestInfo(
        stream=stream,
        token_ids=token_ids,
        scope=scope + settings_of(fields),
        size=batch_size or 1,
        batch=batch_size > 0,
        room_list=room_list,
        samples=samples,
        merges=merges,
        echoes=echoes,
        no_output=no_output,
        rids=rids_of(rid, batch_size or 1, batch_size > 0),
        needs=with_adapters(needs, fields) if scope else needs,
        attachments=attachments,
        recomputes=recomputes,
        priority=integer(fields.priority) if fields.priority else None,
        asks=asks,
        tells_misses=tells_misses or counts_always,
        rank_edits=rank_edits_of(fields),
    )


def output_limit(fields: Fields) -> int:
    """The most tokens that an answer may have, or 0 if the request does not say."""
    given = fields.max_completion_tokens or fields.max_tokens or fields.max_output_tokens
    return min(max(integer(given or _sampling_of(fields.sampling_params)[0].max_new_tokens) or 0, 0), 2**31)


def _n(fields: Fields) -> int:
    return max(integer(fields.n) or 1, 1) if fields.n else 1


def _sampling_of(given: Raw) -> list[Sampling]:
    """The sampling parameters of each prompt, or one set for all of them."""
    if not given:
        return [_NO_SAMPLING]
    try:
        if first_byte(given) != b"[":
            return [read_sampling(given)]
        return list(map(read_sampling, batch_items(given))) or [_NO_SAMPLING]
    except msgspec.ValidationError:  # The engine will refuse these in its own words.
        return [_NO_SAMPLING]


def _prompt_of(*parts: Raw) -> Piece:
    """What a policy sees of a prompt in these fields. A huge field stands for all, since a copy would take long."""
    size = sum(len(part) for part in parts)
    if size < SMALL:
        return b"".join(parts)
    for part in parts:
        if len(part) == size or len(part) > 8 * LARGE:
            return memoryview(part)
    return memoryview(b"".join(parts))


def _peek_past(data: Data, name: str) -> Fields | None:
    """Read the fields, and cross the array in the one of this name. The workers validate that."""
    if cut := cut_array(data, name):
        try:
            fields = read_fields(cut[0])
        except msgspec.DecodeError:
            pass  # A plain reading says what is wrong with the body as it was sent.
        else:
            if getattr(fields, name) == GAP:
                setattr(fields, name, cut[1])
                return fields
    return None


def _nested_error(status: int, message: str) -> bytes:
    return orjson.dumps({"error": detail(status, message)})
