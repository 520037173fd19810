"""Joining the answers of a request's samples (n > 1) into the one answer of a plain server.

Each sample is the whole request with n = 1, so prompt p of sample s has index p * n + s.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from msgspec import Raw

from . import events
from .request import RequestInfo
from .splice import Members, decode, is_set, items, members, objects
from .steps import LARGE, PAUSE, Piece, Steps, Work, each, encoded, encoded_event

_EMPTY = (Raw(b"null"), Raw(b"[]"), Raw(b"{}"))


class Join(ABC):
    """Makes one answer of the samples' whole answers, or one stream of their events as they come."""

    def __init__(self, info: RequestInfo) -> None:
        self.failed = False  # A stream held an error event, after which the client gets no more output.
        self._info = info

    def whole(self, answers: list[bytes]) -> Steps:
        yield from encoded((yield from self._whole(answers)), sum(map(len, answers)))

    @abstractmethod
    def _whole(self, answers: list[bytes]) -> Work[object]: ...

    @abstractmethod
    def _event(self, sample: int, before: bytes, document: Members) -> object:
        """The document that the client gets for this one, if any."""

    def patches(self, sample: int) -> list[tuple[bytes, bytes]] | None:
        """The replacements that do the whole join in an event that does not end the answer, if any can."""
        return None if self._info.batch else [self._index_patch(sample)]

    @abstractmethod
    def _index_patch(self, sample: int) -> tuple[bytes, bytes]: ...

    def events(self, sample: int, stream: bytes, ends: bool) -> Steps:
        """With `ends`, or after an error event, the output holds the end of the client's stream."""
        for before, data in events.split(stream):
            if data == events.DONE:
                continue
            document = members(data)
            yield PAUSE
            if is_set(document.get("error")):
                self.failed = True
                yield events.event(before, bytes(data))
            elif joined := self._event(sample, before, document):
                yield from encoded_event(before, joined, len(data))
        if ends and not self.failed:
            yield from self._closing_events()
        if ends or self.failed:
            yield events.DONE_EVENT

    def _closing_events(self) -> Iterable[Piece]:
        return ()

    def _indexed(self, item: Members, sample: int) -> dict[str, object]:
        prompt = int(bytes(item["index"])) if "index" in item else 0
        return {**item, "index": prompt * self._info.samples + sample}


class GenerateJoin(Join):
    def __init__(self, info: RequestInfo, wrapper: str) -> None:
        super().__init__(info)
        self._wrapper = wrapper

    def whole(self, answers: list[bytes]) -> Steps:
        if self._info.batch or sum([len(answer) for answer in answers]) >= LARGE:
            return super().whole(answers)
        return iter((b"[%b]" % b",".join(answers),))

    def _whole(self, answers: list[bytes]) -> Work[object]:
        if key := self._wrapper:
            if answers[0] == b"[]":
                return []
            lists = [document[key] for document in (yield from each(members, answers))]
            return {key: _by_prompt((yield from each(items, lists)))}
        if self._info.batch:
            return _by_prompt((yield from each(items, answers)))
        return list(map(Raw, answers))

    def _event(self, sample: int, before: bytes, document: Members) -> object:
        return self._indexed(document, sample)

    def _index_patch(self, sample: int) -> tuple[bytes, bytes]:
        return b"}\n\n", b',"index":%d}\n\n' % sample


class OpenAIJoin(Join):
    def __init__(self, info: RequestInfo) -> None:
        super().__init__(info)
        # A stream's closing chunks wait here, by their lines before the data and their kind, and then by sample.
        self._closing: dict[tuple[bytes, str], dict[int, Members]] = {}

    def _whole(self, answers: list[bytes]) -> Work[object]:
        documents = yield from each(members, answers)
        by_sample = yield from each(objects, [document["choices"] for document in documents])
        choices = [choice | {"index": index} for index, choice in enumerate(_by_prompt(by_sample))]
        joined = yield from _summed(documents)
        if isinstance(joined.get("sglext"), dict):  # With n > 1 the engine lists these details even if there are none.
            joined["sglext"] = {"spec_tokens_details": [], **joined["sglext"]}
        return {**joined, "choices": choices}

    def _event(self, sample: int, before: bytes, document: Members) -> object:
        if choices := objects(document["choices"]):
            return {**document, "choices": [self._indexed(choice, sample) for choice in choices]}
        kind = "sglext" if is_set(document.get("sglext")) else "usage"
        self._closing.setdefault((before, kind), {})[sample] = document
        return None

    def _index_patch(self, sample: int) -> tuple[bytes, bytes]:
        return b'"choices":[{"index":0,', b'"choices":[{"index":%d,' % sample

    def _closing_events(self) -> Steps:
        for (before, _), by_sample in sorted(self._closing.items(), key=lambda entry: entry[0][::-1]):
            documents = [document for _, document in sorted(by_sample.items())]
            yield from encoded_event(before, (yield from _summed(documents)), sum(map(len, documents[0].values())))


def _by_prompt(by_sample: list[list[Any]]) -> list[Any]:
    return [item for samples in zip(*by_sample, strict=True) for item in samples]


def _summed(documents: list[Members]) -> Work[dict[str, Any]]:
    """The first document, with the usage and the extension fields of all."""
    first: dict[str, Any] = dict(documents[0])
    if is_set(first.get("usage")):
        first["usage"] = _usage([decode(document["usage"]) for document in documents])
    if is_set(first.get("sglext")):
        given = [document["sglext"] for document in documents if is_set(document.get("sglext"))]
        first["sglext"] = yield from _extension((yield from each(members, given)))
    return first


def _usage(usages: list[dict[str, Any]]) -> dict[str, Any]:
    """Output is counted for every sample, the prompt once."""
    total = dict(usages[0])
    for key in ("completion_tokens", "reasoning_tokens"):
        if key in total:
            total[key] = sum(usage.get(key) or 0 for usage in usages)
    if total.get("completion_tokens_details"):
        total["completion_tokens_details"] = _usage([usage["completion_tokens_details"] for usage in usages])
    if "total_tokens" in total:
        total["total_tokens"] = total["prompt_tokens"] + total["completion_tokens"]
    return total


def _extension(extensions: list[Members]) -> Work[dict[str, object]]:
    """Two fields have an entry per choice; the others describe the first."""
    first = extensions[0]
    joined: dict[str, object] = dict(first)
    if "output_ids" in first and first["output_ids"] not in _EMPTY:
        by_sample = yield from each(items, [extension["output_ids"] for extension in extensions])
        joined["output_ids"] = [ids for listed in by_sample for ids in listed]
    if "spec_tokens_details" in first and first["spec_tokens_details"] not in _EMPTY:
        joined["spec_tokens_details"] = [extension.get("spec_tokens_details") for extension in extensions]
    return joined
