"""Putting what only prefill knows into decode's answer. Floats are moved as bytes, never parsed or printed."""

import base64
from abc import ABC, abstractmethod
from contextlib import suppress

import msgspec
from msgspec import Raw

from . import events
from .request import RequestInfo
from .splice import GAP, NULL, Members, cut_numbers, decode, encode, is_set, items, members, objects

_ZERO, _NONE = Raw(b"0"), Raw(b"[]")
_ABORT = Raw(b'"abort"')
_EMPTY_ROWS = (NULL, _NONE)
MISSHAPEN = (msgspec.DecodeError, LookupError, TypeError, ValueError)


class _Item(msgspec.Struct, gc=False):
    meta_info: Members = {}
    index: int = 0


_read_item = msgspec.json.Decoder(_Item).decode


class Merge(ABC):
    """Holds prefill's part of one answer, and adds it to decode's whole answer or to each of its events.

    An answer of another shape than SGLang's raises one of MISSHAPEN.
    """

    def __init__(self, decode_repeats_prompt_rows: bool) -> None:
        self._repeats = decode_repeats_prompt_rows

    @abstractmethod
    def whole(self, answer: bytes) -> bytes: ...

    @abstractmethod
    def _event(self, before: bytes, data: bytes) -> bytes: ...

    def events(self, stream: bytes) -> bytes:
        return b"".join([self._event(before, data) for before, data in events.split(stream)])

    def _join_experts(self, prefill: Members, into: Members) -> None:
        if not is_set(ours := prefill.get("routed_experts")):
            return
        assert ours is not None
        prompt_rows = base64.b64decode(decode(ours))
        later_rows = base64.b64decode(decode(into.get("routed_experts", NULL)) or "")
        rows = prompt_rows + (later_rows[len(prompt_rows) :] if self._repeats else later_rows)
        into["routed_experts"] = Raw(b'"%b"' % base64.b64encode(rows))


class GenerateMerge(Merge):
    def __init__(self, info: RequestInfo, prefill: bytes, streamed: bool, repeats: bool, wrapper: str) -> None:
        super().__init__(repeats)
        self._wrapper, self._batch = wrapper, info.batch
        if streamed:
            found = [_cut_item(data) for _, data in events.split(prefill) if data != events.DONE]
            self._prefill = {item.index: item.meta_info for item in found}
        elif self._batch:
            self._prefill = {at: _cut_item(bytes(item)).meta_info for at, item in enumerate(self._items(prefill))}
        else:
            self._prefill = {0: _cut_item(prefill).meta_info}

    def _items(self, answer: bytes) -> list[Raw]:
        if answer == b"[]":
            return []
        return items(members(answer)[self._wrapper] if self._wrapper else answer)

    def whole(self, answer: bytes) -> bytes:
        if not self._batch:
            return self._merged(answer, 0)
        merged = [Raw(self._merged(item, at)) for at, item in enumerate(self._items(answer))]
        return encode({self._wrapper: merged} if self._wrapper and merged else merged)

    def _event(self, before: bytes, data: bytes) -> bytes:
        return events.event(before, data if data == events.DONE else self._merged(data, None))

    def _merged(self, text: bytes | Raw, index: int | None) -> bytes:
        item = members(text)
        if "meta_info" not in item:  # The item is an error.
            return bytes(text)
        meta = members(item["meta_info"])
        prefill = self._prefill[int(bytes(item.get("index", _ZERO))) if index is None else index]
        for key, value in prefill.items():
            if key.startswith("input_"):
                meta[key] = value
        if "output_token_ids_logprobs" in meta:
            rows, first = items(meta["output_token_ids_logprobs"]), items(prefill["output_token_ids_logprobs"])
            if rows and rows[0] in _EMPTY_ROWS:
                meta["output_token_ids_logprobs"] = Raw(encode(first[:1] + rows[1:]))
        if meta.get("completion_tokens") == _ZERO and "output_token_logprobs" in meta:
            meta["output_token_logprobs"] = _NONE
            if "output_token_logprobs_length" in meta:
                meta["output_token_logprobs_length"] = _ZERO
        if _is_aborted_without_output(meta):
            meta.pop("routed_experts", None)  # A trainer could match the prompt's rows to no token.
        elif "routed_experts" in prefill and ("routed_experts" in meta or is_set(meta.get("finish_reason"))):
            self._join_experts(prefill, meta)
        return encode({**item, "meta_info": meta})


def _is_aborted_without_output(meta: Members) -> bool:
    return meta.get("completion_tokens", _ZERO) == _ZERO and b'"abort"' in bytes(meta.get("finish_reason", NULL))


def _cut_item(text: bytes) -> _Item:
    if cut := cut_numbers(text, b'"input_token_logprobs"'):
        with suppress(msgspec.DecodeError):
            item = _read_item(cut[0])
            if item.meta_info.get("input_token_logprobs") == GAP:
                item.meta_info["input_token_logprobs"] = cut[1]
                return item
    return _read_item(text)


class OpenAIMerge(Merge):
    def __init__(self, info: RequestInfo, prefill: bytes, streamed: bool, repeats: bool) -> None:
        super().__init__(repeats)
        self._echoes, self._no_output = info.echoes, info.no_output
        self._choices: dict[bytes, Members] = {}  # Prefill's first choice of each index waits here for decode's.
        self._extension: Members = {}
        self._last: Members = {}
        for text in [data for _, data in events.split(prefill) if data != events.DONE] if streamed else [prefill]:
            answer = members(text)
            for choice in objects(answer["choices"]):
                self._choices.setdefault(bytes(choice["index"]), choice)
            if is_set(answer.get("sglext")) and "routed_experts" in (extension := members(answer["sglext"])):
                self._extension = extension

    def whole(self, answer: bytes) -> bytes:
        document = members(answer)
        given = objects(document["choices"])
        if given and given[0].get("finish_reason") == _ABORT and not _tokens_in(document):
            return answer  # A trainer could match prefill's part to no token.
        choices = [self._choice(choice) for choice in given]
        self._extend(document)
        return encode({**document, "choices": choices})

    def _event(self, before: bytes, data: bytes) -> bytes:
        document = {} if data == events.DONE else members(data)
        if choices := objects(document.get("choices", _NONE)):
            if not self._last and choices[0].get("finish_reason") == _ABORT:
                self._extension = {}  # The abort came before any output.
            self._last = document
            if self._no_output and is_set(choices[0].get("logprobs")):
                return b""
            if self._echoes and any(bytes(choice["index"]) in self._choices for choice in choices):
                data = encode({**document, "choices": [self._choice(choice) for choice in choices]})
        elif self._extension and is_set(document.get("sglext")):
            self._extend(document)
            data = encode(document)
        elif self._extension and "error" not in document:  # After one token decode has no rows, and no chunk for them.
            chunk = {**self._last, "choices": _NONE, "usage": NULL}
            self._extend(chunk)
            return events.event(b"", encode(chunk)) + events.event(before, data)
        return events.event(before, data)

    def _extend(self, document: Members) -> None:
        if self._extension:
            extension = members(document["sglext"]) if is_set(document.get("sglext")) else {}
            self._join_experts(self._extension, extension)
            document["sglext"], self._extension = Raw(encode(extension)), {}

    def _choice(self, choice: Members) -> Members:
        prefill = self._choices.pop(bytes(choice["index"]), {})
        if self._echoes and is_set(prefill.get("logprobs")):
            prompt, output = members(prefill["logprobs"]), members(choice["logprobs"])
            joined = {key: items(prompt[key])[:-1] + items(values) for key, values in output.items()}
            choice["logprobs"] = Raw(encode(joined))
        if self._no_output and is_set(choice.get("logprobs")):
            choice["logprobs"] = Raw(b'{"content":[]}')
        if is_set(choice.get("meta_info")) and is_set(prefill.get("meta_info")):
            meta = members(choice["meta_info"])
            self._join_experts(members(prefill["meta_info"]), meta)
            choice["meta_info"] = Raw(encode(meta))
        return choice


def _tokens_in(answer: Members) -> bool:
    return is_set(answer.get("usage")) and members(answer["usage"]).get("completion_tokens", _ZERO) != _ZERO
