"""/generate goes on from its token ids."""

from msgspec import Raw

from ..protocol import events
from ..protocol.splice import NULL, Members, decode, encode, is_set, members
from ..protocol.steps import Piece
from ..protocol.style import Style
from .rules import UnresumableError, check
from .seam import Document, Seam, Tokenizer, data_in, documents_in, event_of

_DEFAULT_LIMIT = 128  # This is the engine's own.
_ROWS = ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs")
_OF_THE_PROMPT = ("id", "prompt_tokens", "cached_tokens", "input_")  # These keep the first attempt's values.
_NONE = Raw(b"[]")


class GenerateSeam(Seam):
    """Long values are joined as bytes, since each event of a cumulative stream repeats them."""

    def __init__(self, request: Members, style: Style) -> None:
        given = members(request["sampling_params"]) if is_set(request.get("sampling_params")) else {}
        super().__init__(request, members(style.sampling_defaults) | given, style)
        check(request, "image_data", "video_data", "audio_data")
        check(self._options)
        self._given = {name: value.copy() for name, value in given.items()}  # A view would keep the whole body.
        self._last: Members = {}  # This is the client's last event, and then its meta_info.
        self._meta: Members = {}

    async def prepare(self, sent: bytes, tokenizer: Tokenizer) -> None:
        self._last = members(data_in(sent)[-1])
        self._meta = meta = members(self._last["meta_info"])
        self._ids, self._text = self._output_in(documents_in(sent))
        self.carried, self._has_finished = len(self._ids), is_set(meta["finish_reason"])
        given = self._request["text" if is_set(self._request.get("text")) else "input_ids"]
        prompt = await self._prompt_ids(given, tokenizer)
        if (len(prompt), self.carried) != (_count(meta, "prompt_tokens"), _count(meta, "completion_tokens")):
            raise UnresumableError("its token ids are not those that the worker counted")
        if "text" in self._last:  # An engine may have no tokenizer.
            await self._look_for_tear(tokenizer)
        options = self._given | self._limits("max_new_tokens", _DEFAULT_LIMIT, "min_new_tokens")
        ids = prompt + self._ids
        self._edit(text=None, input_ids=ids, sampling_params=options, logprob_start_len=-1)

    def _output_in(self, documents: list[Document]) -> tuple[list[int], str]:
        outputs = [each for each in documents if "meta_info" in each][0 if self._style.is_incremental else -1 :]
        text = "".join([each.get("text", "") for each in outputs])
        return [token for each in outputs for token in each["output_ids"]], text

    def mend(self, stream: bytes) -> bytes:
        found = data_in(stream)
        if not self._style.is_incremental:  # Each would repeat the whole answer. The last may be an error.
            found = found[-1:] if not found or "meta_info" in members(found[-1]) else found[-2:]
        return b"".join(map(self._mended, found)) + events.DONE_EVENT * stream.endswith(events.DONE_EVENT)

    def _mended(self, data: Piece) -> bytes:
        event = members(data)
        if "meta_info" not in event:
            return events.event(b"", bytes(data))
        return self._joined(event, members(event["meta_info"]))

    def _joined(self, event: Members, meta: Members) -> bytes:
        if self._gap:
            event["text"] = _concatenated(Raw(encode(self._gap)), event["text"], b"")
            self._gap = "" if self._style.is_incremental else self._gap
        if not self._style.is_incremental:
            event["output_ids"] = _concatenated(self._last["output_ids"], event["output_ids"], b",")
            meta |= {name: _concatenated(self._meta[name], meta[name], b",") for name in _ROWS if name in meta}
            if "text" in event:
                event["text"] = _concatenated(self._last["text"], event["text"], b"")
        first = {name: value for name, value in self._meta.items() if name.startswith(_OF_THE_PROMPT)}
        return event_of({**event, "meta_info": {**meta, **first, **self._counts(meta)}})

    def _counts(self, meta: Members) -> Document:
        summed = [name for name in ("completion_tokens", "output_token_logprobs_length") if name in meta]
        counts: Document = {name: _count(meta, name) + self.carried for name in summed}
        if "reasoning_tokens" in meta:
            earlier = _count(self._meta, "reasoning_tokens")
            counts["reasoning_tokens"] = earlier + _count(meta, "reasoning_tokens") * (earlier == self.carried)
        if (reason := decode(meta["finish_reason"])) and reason.get("length") is not None:
            counts["finish_reason"] = reason | {"length": reason["length"] + self.carried}
        if spans := decode(meta.get("weight_versions", NULL)):  # The first attempt had the first span's weights.
            shifted = [each | {end: each[end] + self.carried for end in ("start", "end")} for each in spans]
            counts["weight_versions"] = [shifted[0] | {"start": 0}, *shifted[1:]]
        if spans := decode(meta.get("prefill_weight_versions", NULL)):
            end = _count(self._meta, "prompt_tokens")
            within = [each | {"end": min(each["end"], end)} for each in spans if each["start"] < end]
            counts["prefill_weight_versions"] = within
        return counts

    def ending(self, reason: str = "length") -> bytes:
        if self._has_finished:
            return events.DONE_EVENT
        finish = {"type": reason} | ({"length": 0} if reason == "length" else {"message": "Aborted"})
        zeros = ("completion_tokens", "output_token_logprobs_length", "reasoning_tokens")
        meta = self._meta | {name: _NONE for name in _ROWS if name in self._meta}
        meta |= {name: Raw(b"0") for name in zeros if name in meta} | {"finish_reason": Raw(encode(finish))}
        event = self._last | {"output_ids": _NONE} | ({"text": Raw(b'""')} if "text" in self._last else {})
        return self._joined(event, meta) + events.DONE_EVENT


def _count(meta: Members, name: str) -> int:
    return int(bytes(meta[name]))


def _concatenated(first: Raw, second: Raw, separator: bytes) -> Raw:
    """Two JSON arrays, or two strings, as one."""
    if len(first) <= 2 or len(second) <= 2:
        return first if len(second) <= 2 else second
    return Raw(separator.join((memoryview(first)[:-1], memoryview(second)[1:])))
