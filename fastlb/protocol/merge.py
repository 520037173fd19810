"""Putting what only prefill knows into decode's answer. Floats are moved as bytes, never parsed or printed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Final, TypeVar

import msgspec
from msgspec import Raw

from . import events
from .arrays import GAP, cut_array, cut_string
from .experts import joined_rows
from .request import RequestInfo
from .splice import NULL, Members, encode, is_set, items, members, objects
from .steps import LARGE, PAUSE, Piece, Spelled, Steps, Work, as_bytes, each, encoded, encoded_event
from .structs import read_item

T = TypeVar("T")

_ZERO: Final = Raw(b"0")
_NONE: Final = Raw(b"[]")
_ABORT: Final = Raw(b'"abort"')
_EMPTY_ROWS: Final = (NULL, _NONE)
MISSHAPEN = (msgspec.DecodeError, LookupError, TypeError, ValueError)


class Merge(ABC):
    """Holds prefill's part of one answer, and adds it to decode's whole answer or to each of its events.

    All work is done in steps (see steps.py), and those of `read_prefill` must have ended before any others start. An
    answer of another shape than SGLang's makes a step raise one of MISSHAPEN.
    """

    def __init__(self, decode_repeats_prompt_rows: bool) -> None:
        self._repeats = decode_repeats_prompt_rows
        self._added = 0  # The merge adds at most this many bytes to an answer or an event.

    @abstractmethod
    def read_prefill(self, answer: bytes, streamed: bool) -> Steps: ...

    @abstractmethod
    def whole(self, answer: bytes) -> Steps: ...

    @abstractmethod
    def _event(self, before: bytes, data: Piece) -> Steps: ...

    def patches(self) -> list[tuple[bytes, bytes]] | None:
        """The replacements that do the whole merge in an event that does not end the answer, if any can."""
        return None

    def events(self, stream: bytes) -> Steps:
        for before, data in events.split(stream):
            yield from self._event(before, data)

    def _with_experts(self, prefill: Members, into: Members) -> Mapping[str, object]:
        if not is_set(prompt_rows := prefill.get("routed_experts", NULL)):
            return into
        rows = joined_rows(prompt_rows, into.get("routed_experts", NULL), self._repeats)
        return {**into, "routed_experts": Spelled(rows)}


class GenerateMerge(Merge):
    def __init__(self, info: RequestInfo, repeats: bool, wrapper: str) -> None:
        super().__init__(repeats)
        self._wrapper, self._batch = wrapper, info.batch
        self._prefill: dict[int, Members] = {}

    def read_prefill(self, answer: bytes, streamed: bool) -> Steps:
        texts: Sequence[Piece | Raw] = [answer]
        if streamed:
            texts = [data for _, data in events.split(answer) if data != events.DONE]
        elif self._batch:
            texts = yield from self._items(answer)
        for at, text in enumerate(texts):
            index, meta = yield from _past_rows(_opened_prefill, text, "input_token_logprobs")
            self._prefill[index if streamed else at] = meta
            self._added = max(self._added, len(text))
            yield PAUSE

    def patches(self) -> list[tuple[bytes, bytes]] | None:
        if self._batch or 0 not in self._prefill or "output_token_ids_logprobs" in self._prefill[0]:
            return None
        keys = {
            b'"%b":' % name.encode(): value for name, value in self._prefill[0].items() if name.startswith("input_")
        }
        return sorted([(key + b"[]", key + bytes(value)) for key, value in keys.items()], key=lambda each: len(each[1]))

    def _items(self, answer: bytes) -> Work[list[Raw]]:
        if answer == b"[]":
            return []
        # Raw passes for bytes in its stubs but not in compiled code, so the two must not share a variable.
        listed = memoryview(members(answer)[self._wrapper]) if self._wrapper else memoryview(answer)
        yield PAUSE
        found = items(listed)
        yield PAUSE
        return found

    def whole(self, answer: bytes) -> Steps:
        return self._whole_batch(answer) if self._batch else self._whole_item(answer, 0)

    def _whole_batch(self, answer: bytes) -> Steps:
        found = yield from self._items(answer)
        merged = [Spelled(self._whole_item(item, at)) for at, item in enumerate(found)]
        yield from encoded({self._wrapper: merged} if self._wrapper and merged else merged, LARGE)

    def _whole_item(self, text: bytes | Raw, index: int) -> Steps:
        merged = yield from self._merged(text, index)
        yield from encoded(merged, len(text) + self._added)

    def _event(self, before: bytes, data: Piece) -> Steps:
        if data == events.DONE:
            yield events.event(before, events.DONE)
        else:
            merged = yield from self._merged(data, None)
            yield from encoded_event(before, merged, len(data) + self._added)

    def _merged(self, text: Piece | Raw, index: int | None) -> Work[object]:
        item, meta = yield from _past_rows(_opened, text, "output_token_logprobs")
        if "meta_info" not in item:  # The item is an error.
            return Raw(text)
        prefill = self._prefill[int(bytes(item.get("index", _ZERO))) if index is None else index]
        for key, value in prefill.items():
            if key.startswith("input_"):
                meta[key] = value
        if "output_token_ids_logprobs" in meta:
            rows, first = items(meta["output_token_ids_logprobs"]), items(prefill["output_token_ids_logprobs"])
            if rows and rows[0] in _EMPTY_ROWS:
                yield PAUSE
                meta["output_token_ids_logprobs"] = Raw(encode(first[:1] + rows[1:]))
        if meta.get("completion_tokens") == _ZERO and "output_token_logprobs" in meta:
            meta["output_token_logprobs"] = _NONE
            if "output_token_logprobs_length" in meta:
                meta["output_token_logprobs_length"] = _ZERO
        if _is_aborted_without_output(meta):
            meta.pop("routed_experts", None)  # A trainer could match the prompt's rows to no token.
        elif "routed_experts" in prefill and ("routed_experts" in meta or is_set(meta.get("finish_reason"))):
            return {**item, "meta_info": self._with_experts(prefill, meta)}
        return {**item, "meta_info": meta}


def _is_aborted_without_output(meta: Members) -> bool:
    return meta.get("completion_tokens", _ZERO) == _ZERO and b'"abort"' in bytes(meta.get("finish_reason", NULL))


def _past_rows(
    opened: Callable[[Piece | Raw], Work[tuple[T, Members]]], text: Piece | Raw, name: str
) -> Work[tuple[T, Members]]:
    """Open an item, and cross its routed experts, or else the logprobs of this name, without looking at each."""
    searchable = yield from as_bytes(text)
    if cut := cut_string(searchable, "routed_experts"):
        name = "routed_experts"
    if cut := cut or cut_array(searchable, name):
        try:
            item, meta = yield from opened(cut[0])
        except msgspec.DecodeError:
            pass  # The cut was false, or else a plain reading fails too.
        else:
            if meta.get(name) == GAP:
                meta[name] = cut[1]
                return item, meta
    return (yield from opened(text))


def _opened(text: Piece | Raw) -> Work[tuple[Members, Members]]:
    """The members of an item, and those of its meta_info."""
    is_large = len(text) > LARGE
    if is_large:
        yield PAUSE
    item = members(text)
    if is_large:
        yield PAUSE
    meta = members(item["meta_info"]) if "meta_info" in item else {}
    if is_large:
        yield PAUSE
    return item, meta


def _opened_prefill(text: Piece | Raw) -> Work[tuple[int, Members]]:
    """The index of an item, and the members of its meta_info, which is all that is needed of prefill's."""
    if len(text) > LARGE:
        yield PAUSE
    item = read_item(text)
    return item.index, item.meta_info


class OpenAIMerge(Merge):
    def __init__(self, info: RequestInfo, repeats: bool) -> None:
        super().__init__(repeats)
        self._echoes, self._no_output = info.echoes, info.no_output
        self._choices: dict[bytes, Members] = {}  # Prefill's first choice of each index waits here for decode's.
        self._extension: Members = {}
        self._last: Members = {}

    def read_prefill(self, answer: bytes, streamed: bool) -> Steps:
        self._added = len(answer)
        for text in [data for _, data in events.split(answer) if data != events.DONE] if streamed else [answer]:
            document = members(text)
            yield PAUSE
            for choice in objects(document["choices"]):
                self._choices.setdefault(bytes(choice["index"]), choice)
            yield PAUSE
            if is_set(document.get("sglext")) and "routed_experts" in (extension := members(document["sglext"])):
                self._extension = extension

    def whole(self, answer: bytes) -> Steps:
        document = members(answer)
        yield PAUSE
        given = objects(document["choices"])
        yield PAUSE
        if given and given[0].get("finish_reason") == _ABORT and not _tokens_in(document):
            yield answer  # A trainer could match prefill's part to no token.
            return
        choices = yield from self._merged(given)
        yield from encoded({**self._extended(document), "choices": choices}, len(answer) + self._added)

    def _event(self, before: bytes, data: Piece) -> Steps:
        document, size = {} if data == events.DONE else members(data), len(data) + self._added
        if len(data) > LARGE:
            yield PAUSE
        if choices := objects(document.get("choices", _NONE)):
            if not self._last and choices[0].get("finish_reason") == _ABORT:
                self._extension = {}  # The abort came before any output.
            self._last = document
            if self._no_output and is_set(choices[0].get("logprobs")):
                yield PAUSE
                return
            if self._echoes and any(bytes(choice["index"]) in self._choices for choice in choices):
                merged = yield from self._merged(choices)
                yield from encoded_event(before, {**document, "choices": merged}, size)
                return
        elif self._extension and is_set(document.get("sglext")):
            yield from encoded_event(before, self._extended(document), size)
            return
        elif self._extension and "error" not in document:  # After one token decode has no rows, and no chunk for them.
            yield from encoded_event(b"", self._extended({**self._last, "choices": _NONE, "usage": NULL}), size)
        yield from encoded_event(before, Raw(data), len(data))

    def _extended(self, document: Members) -> Mapping[str, object]:
        if not self._extension:
            return document
        prefill, self._extension = self._extension, {}
        extension = members(document["sglext"]) if is_set(document.get("sglext")) else {}
        return {**document, "sglext": self._with_experts(prefill, extension)}

    def _merged(self, choices: list[Members]) -> Work[list[dict[str, object]]]:
        merged: list[dict[str, object]] = []
        for choice in choices:
            prefill = self._choices.pop(bytes(choice["index"]), {})
            edits: dict[str, object] = {}
            if self._echoes and is_set(prefill.get("logprobs")):
                edits["logprobs"] = yield from _echoed(prefill["logprobs"], choice["logprobs"])
            if self._no_output and is_set(choice.get("logprobs")):
                edits["logprobs"] = {"content": []}
            if is_set(choice.get("meta_info")) and is_set(prefill.get("meta_info")):
                prompt, output = yield from each(members, (prefill["meta_info"], choice["meta_info"]))
                edits["meta_info"] = self._with_experts(prompt, output)
            merged.append({**choice, **edits})
            yield PAUSE
        return merged


def _echoed(prefill: Raw, decode: Raw) -> Work[Members]:
    """The logprobs of the prompt, and then those of the output. Both workers have the first token's."""
    prompt, output = yield from each(members, (prefill, decode))
    joined = {}
    for key, values in output.items():
        earlier, later = yield from each(items, (prompt[key], values))
        joined[key] = Raw(encode(earlier[:-1] + later))
        yield PAUSE
    return joined


def _tokens_in(answer: Members) -> bool:
    return is_set(answer.get("usage")) and members(answer["usage"]).get("completion_tokens", _ZERO) != _ZERO
