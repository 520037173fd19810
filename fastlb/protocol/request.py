"""A request in two parts: the few facts that routing needs, and the bytes that workers get."""

from typing import Final, NamedTuple

from msgspec import Raw

from .fields import ABSENT, ROUTER_OWNED, Fields
from .splice import EMPTY_OBJECT, Data, encode, extended
from .steps import Piece

_NO_FIELDS: Final = Fields()
SMALL: Final = 16 * 1024  # Fewer bytes than this are cheaper to copy than to view.


class Needs(NamedTuple):
    """What a request asks of its workers beyond ordinary generation."""

    plain_only: str = ""  # If set, this feature makes a pair's answer wrong or partial.
    prefers_plain: bool = False  # A pair may serve the request, but a plain worker is sure to.
    is_background: bool = False  # A plain worker answers at once, and generates afterwards.
    stores: bool = False  # The client wants its response kept, which only a plain worker does.
    affinity: str = ""  # The request continues the session or the stored response of this name.
    top_logprobs: int = 0  # A pair can pass only so many from prefill to decode.
    pairs_since: tuple[int, ...] = ()  # Pairs of an older SGLang lack `feature`.
    feature: str = ""
    salted_since: tuple[int, ...] = ()  # The tenant's cache is private, and an older SGLang would ignore its salt.
    adapters: frozenset[str] = frozenset()  # These may be the names of LoRA adapters.


NO_NEEDS: Final = Needs()


class ModelChoice:
    """What the name in a request's `model` stands for, among several models."""

    def __init__(self, given: str, model: str, adapter: str) -> None:
        self.given: Final = given
        self.model: Final = model
        self.adapter: Final = adapter
        self.has_colon: Final = bool(adapter) or ":" in given  # An engine takes what follows a colon for an adapter.
        # /generate has no `model`, and reads the adapter here.
        self.edits: Final = b',"lora_path":' + encode(adapter) if adapter else b""

    def edit_for(self, served: str) -> bytes:
        """The edit that names the same to a worker that serves this name."""
        name = f"{served}:{self.adapter}" if self.adapter else served
        return b"" if name == self.given else b',"model":' + encode(name)


class RequestInfo:
    """What the router knows of a request. It never changes once it is read, and holds none of the prompt's bytes."""

    def __init__(
        self,
        *,
        stream: bool = False,
        token_ids: bool = False,
        scope: bytes = b"",
        size: int = 1,
        batch: bool = False,
        room_list: bool = False,
        samples: int = 1,
        merges: bool = False,
        echoes: bool = False,
        no_output: bool = False,
        rids: tuple[str, ...] = (),
        needs: Needs = NO_NEEDS,
        attachments: int = 0,
        recomputes: bool = False,
        priority: int | None = None,
        asks: int = 0,
        tells_misses: bool = False,
        rank_edits: bytes = b"",
    ) -> None:
        self.stream: Final = stream
        self.token_ids: Final = token_ids  # The prompt is a list of token ids, not text.
        self.scope: Final = scope  # Requests of different scopes share no cache.
        self.size: Final = size  # This is the number of prompts.
        self.batch: Final = batch  # The prompts come in a list, which may hold just one.
        self.room_list: Final = room_list  # The engine is sure to see a batch. A list of rooms for one prompt ends it.
        self.samples: Final = samples  # This is n, the number of answers to each prompt.
        self.merges: Final = merges  # Prefill's answer holds part of the client's.
        self.echoes: Final = echoes  # A completion's logprobs start with those of its prompt.
        self.no_output: Final = no_output  # A chat asks for logprobs, but for no token.
        self.rids: Final = rids  # The client's names for the request come first, then the engine's for each item.
        self.needs = needs
        self.choice: ModelChoice | None = None  # This is set only where the router has several models.
        self.is_renamed = False  # Workers know the names in it by others, which the client must not see.
        self.attachments: Final = attachments  # This many images, videos and sounds come beside the text.
        self.recomputes: Final = recomputes  # The logprobs of the whole prompt are wanted, so no cache is used.
        self.priority: Final = priority
        self.asks: Final = asks  # With these, an answer counts its tokens though the client has not asked.
        self.tells_misses: Final = tells_misses  # With them, an answer that names no cached tokens had none.
        self.rank_edits: Final = rank_edits  # These name the data-parallel rank that the client asked for.

    def name_model(self, choice: ModelChoice) -> None:
        self.choice = choice

    def enter_namespace(self, salted_since: tuple[int, ...], is_renamed: bool) -> None:
        self.is_renamed = is_renamed
        if salted_since:
            self.needs = self.needs._replace(salted_since=salted_since)

    @property
    def engine_rids(self) -> tuple[str, ...]:
        return self.rids[-self.size :]


class Body:
    """The client's bytes. A worker gets `prefix` and then `tail(edits)`, so all legs share one copy of the prompt."""

    def __init__(self, data: Data, fields: Fields, prompt: Piece, pair_edits: bytes) -> None:
        end = self._end(data)
        self.prefix: Piece = data[:end] if isinstance(data, bytes) and end < SMALL else memoryview(data)[:end]
        self.fields = fields
        self.prompt = prompt
        # A prompt that lies in several fields, such as tools and messages, is a copy of this many bytes.
        is_copy = isinstance(prompt, memoryview) and isinstance(prompt.obj, bytes)
        self.copied_prompt = len(prompt) if is_copy else 0
        self.pair_edits = pair_edits  # A pair needs these edits, and a plain worker must not get them.
        self._edits = _neutralised(fields)
        self._empty = not (prompt or self._edits) and EMPTY_OBJECT.match(data) is not None

    def add_edits(self, edits: bytes) -> None:
        """Every leg gets these."""
        self._edits += edits

    def _end(self, data: Data) -> int:
        return len(data) - 1 if isinstance(data, bytes) and data.endswith(b"}") else data.rfind(b"}")

    @property
    def copied(self) -> int:
        """How many bytes each sample of the request needs a copy of."""
        return len(self.fields.sampling_params)

    def tail(self, edits: bytes) -> bytes:
        """The router's fields, each with a comma before it, and the closing brace."""
        tail = self._closing(self._edits + edits)
        return tail.removeprefix(b",") if self._empty else tail

    def _closing(self, edits: bytes) -> bytes:
        return edits + b"}"

    def free(self) -> None:
        """Drop every reference to the client's bytes, once no attempt can need them."""
        self.prefix, self.prompt, self.fields = b"", b"", _NO_FIELDS


class VertexBody(Body):
    """Vertex takes the router's fields inside `parameters`, so the tail repeats that object."""

    def __init__(self, data: Data, fields: Fields, prompt: Piece, pair_edits: bytes, parameters: Raw) -> None:
        super().__init__(data, fields, prompt, pair_edits)
        self._parameters = parameters

    @property
    def copied(self) -> int:
        return len(self.fields.sampling_params) + len(self._parameters)

    def _closing(self, edits: bytes) -> bytes:
        return b',"parameters":%b}' % extended(self._parameters or b"{}", edits) if edits else b"}"

    def free(self) -> None:
        super().free()
        self._parameters = ABSENT


class OpaqueBody(Body):
    """These bytes need not be JSON, so a worker gets them unchanged."""

    def __init__(self, data: Data) -> None:
        super().__init__(data, _NO_FIELDS, b"", b"")

    def _end(self, data: Data) -> int:
        return len(data)

    def _closing(self, edits: bytes) -> bytes:
        return b""


def _neutralised(fields: Fields) -> bytes:
    """Edits that undo the client's values for the router's fields."""
    if not (
        fields.bootstrap_host
        or fields.bootstrap_port
        or fields.bootstrap_room
        or fields.bootstrap_pair_key
        or fields.decode_tp_size
        or fields.routed_dp_rank
        or fields.disagg_prefill_dp_rank
        or fields.data_parallel_rank
        or fields.http_worker_ipc
        or fields.kv_hints
        or fields.encoder_urls
        or fields.encoder_handoff
    ):  # This test is ten times faster than the loop below.
        return b""
    return "".join(f',"{name}":null' for name in ROUTER_OWNED if getattr(fields, name)).encode()
