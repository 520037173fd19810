"""Joining the answers of a request's samples (n > 1) into the one answer of a plain server.

Each sample is the whole request with n = 1, so prompt p of sample s has index p * n + s.
"""

from abc import ABC, abstractmethod
from typing import Any

from msgspec import Raw

from . import events
from .request import RequestInfo
from .splice import Members, decode, encode, is_set, items, members, objects


class Join(ABC):
    """Makes one answer of the samples' whole answers, or one stream of their events as they come."""

    def __init__(self, info: RequestInfo) -> None:
        self.failed = False  # A stream held an error event, after which the client gets no more output.
        self._info = info

    @abstractmethod
    def whole(self, answers: list[bytes]) -> bytes: ...

    @abstractmethod
    def _event(self, sample: int, before: bytes, document: Members) -> bytes: ...

    def events(self, sample: int, stream: bytes) -> bytes:
        out = []
        for before, data in events.split(stream):
            if data == events.DONE:
                continue
            document = members(data)
            if is_set(document.get("error")):
                self.failed = True
                out.append(events.event(before, data))
            else:
                out.append(self._event(sample, before, document))
        return b"".join(out)

    def ending(self) -> bytes:
        return events.DONE_EVENT

    def _indexed(self, item: Members, sample: int) -> dict[str, object]:
        prompt = int(bytes(item["index"])) if "index" in item else 0
        return {**item, "index": prompt * self._info.samples + sample}


class GenerateJoin(Join):
    def __init__(self, info: RequestInfo, wrapper: str) -> None:
        super().__init__(info)
        self._wrapper = wrapper

    def whole(self, answers: list[bytes]) -> bytes:
        if key := self._wrapper:
            if answers[0] == b"[]":
                return b"[]"
            return encode({key: _by_prompt([items(members(answer)[key]) for answer in answers])})
        if self._info.batch:
            return encode(_by_prompt([items(answer) for answer in answers]))
        return b"[%b]" % b",".join(answers)

    def _event(self, sample: int, before: bytes, document: Members) -> bytes:
        return events.event(before, encode(self._indexed(document, sample)))


class OpenAIJoin(Join):
    def __init__(self, info: RequestInfo) -> None:
        super().__init__(info)
        # A stream's closing chunks wait here, by their lines before the data and their kind, and then by sample.
        self._closing: dict[tuple[bytes, str], dict[int, Members]] = {}

    def whole(self, answers: list[bytes]) -> bytes:
        documents = [members(answer) for answer in answers]
        by_sample = [objects(document["choices"]) for document in documents]
        choices = [choice | {"index": index} for index, choice in enumerate(_by_prompt(by_sample))]
        joined = _summed(documents)
        if is_set(joined.get("sglext")):  # With n > 1 the engine lists these details even if there are none.
            joined["sglext"] = Raw(encode({"spec_tokens_details": [], **members(joined["sglext"])}))
        return encode({**joined, "choices": choices})

    def _event(self, sample: int, before: bytes, document: Members) -> bytes:
        if choices := objects(document["choices"]):
            indexed = [self._indexed(choice, sample) for choice in choices]
            return events.event(before, encode({**document, "choices": indexed}))
        kind = "sglext" if is_set(document.get("sglext")) else "usage"
        self._closing.setdefault((before, kind), {})[sample] = document
        return b""

    def ending(self) -> bytes:
        closing = [] if self.failed else sorted(self._closing.items(), key=lambda entry: entry[0][::-1])
        chunks = [
            events.event(before, encode(_summed([document for _, document in sorted(by_sample.items())])))
            for (before, _), by_sample in closing
        ]
        return b"".join(chunks) + events.DONE_EVENT


def _by_prompt(by_sample: list[list[Any]]) -> list[Any]:
    return [item for samples in zip(*by_sample, strict=True) for item in samples]


def _summed(documents: list[Members]) -> Members:
    """The first document, with the usage and the extension fields of all."""
    first = dict(documents[0])
    if is_set(first.get("usage")):
        first["usage"] = Raw(encode(_usage([decode(document["usage"]) for document in documents])))
    if is_set(first.get("sglext")):
        extensions = [decode(document["sglext"]) for document in documents if is_set(document.get("sglext"))]
        first["sglext"] = Raw(encode(_extension(extensions)))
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


def _extension(extensions: list[dict[str, Any]]) -> dict[str, Any]:
    """Two fields have an entry per choice; the others describe the first."""
    joined = dict(extensions[0])
    if joined.get("output_ids"):
        joined["output_ids"] = [ids for extension in extensions for ids in extension["output_ids"]]
    if joined.get("spec_tokens_details"):
        joined["spec_tokens_details"] = [extension.get("spec_tokens_details") for extension in extensions]
    return joined
