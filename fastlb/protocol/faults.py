"""Finding what a worker says inside a 200: a failure, or the label of its weights."""

import re
from typing import Any, Final, NamedTuple

import orjson

from . import events
from .steps import LARGE

ABORTED: Final = 0  # This stands for the status of a request that /abort_request or a pause ended.
_LABEL_KEY: Final = b'"weight_version":"'
_LARGE: Final = 4096
_MAX_HOPS: Final = 16
WINDOW: Final = 2**16  # An error event, a reason to finish and a label are each shorter than this.
_REASON_KEY: Final = b'"finish_reason"'
_ABORT_REASON: Final = re.compile(rb'"finish_reason":\s*("abort"|\{(?:[^{}"]|"(?:[^"\\]|\\.)*+")*+\})')
_ANTHROPIC_TYPES: Final = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    500: "api_error",
}
_STATUSES: Final = {name: status for status, name in _ANTHROPIC_TYPES.items()} | {"invalid_prompt": 400}


class Fault(NamedTuple):
    status: int
    message: str


def fault_in(body: bytes, streamed: bool) -> Fault | None:
    """The failure that a worker's 200 holds, if any."""
    if len(body) < _LARGE:
        aborted = body.find(b'"abort"') >= 0  # With bytes, `in` first tries its operand as a number, which is slow.
    elif len(body) <= LARGE:
        aborted = _holds_abort(body)
    elif streamed:  # An error event comes first or last.
        return fault_in(body[:WINDOW], True) or abort_in(body) or fault_in(body[-WINDOW:], True)
    else:
        return abort_in(body)
    if not aborted and (body if streamed else body[:1024]).find(b'"error"') < 0:
        return None
    for text in (data for _, data in events.split(body)) if streamed else (body,):
        try:
            fault = _fault_of(orjson.loads(text))
        except orjson.JSONDecodeError:
            continue
        if fault is not None:
            return fault
    return None


def abort_in(part: bytes) -> Fault | None:
    """The failure in any part of an answer that is too large to parse, and so too large to be only an error."""
    at = _find_key(part, _REASON_KEY, 0)
    while at >= 0:
        reason = _ABORT_REASON.match(part, at, at + WINDOW)
        if reason and b'"abort"' in reason[1] and (fault := fault_in(b"{%b}" % reason[0], False)):
            return fault
        at = _find_key(part, _REASON_KEY, at + 1)
    return None


def label_in(answer: bytes) -> bytes | None:
    """The first `weight_version` in an answer, as JSON spells it. Generated text has its quotes escaped."""
    at = answer.find(_LABEL_KEY) if len(answer) <= LARGE else _label_at(answer)
    if at < 0:
        return None
    at += len(_LABEL_KEY)
    end = answer.find(b'"', at)
    return answer[at:end] if end >= 0 else None


def _label_at(large: bytes) -> int:
    """/generate has its label near the start, and OpenAI's routes have it near the end."""
    for start in (0, len(large) - WINDOW):
        if (at := large.find(_LABEL_KEY, start, start + WINDOW)) >= 0:
            return at
    return _find_key(large, _LABEL_KEY, 0)


def _find_key(answer: bytes, key: bytes, at: int) -> int:
    """Find a key that has an underscore. Numbers and base64 have none, and a search for one byte crosses them fast."""
    while (underscore := answer.find(b"_", at)) >= 0:
        found = answer.find(key, max(underscore - len(key), at), underscore + WINDOW + len(key))
        if found >= 0:
            return found
        at = underscore + WINDOW
    return -1


def spelled_label(version: str) -> bytes:
    """What `label_in` finds in the answer of a worker with this `weight_version`."""
    return orjson.dumps(version).split(b'"')[1]


def _holds_abort(body: bytes) -> bool:
    """A large answer is mostly numbers, which a search for one letter crosses 20 times faster than one for a word."""
    at = 0
    for _ in range(_MAX_HOPS):
        if (at := body.find(b"b", at + 1)) < 0:
            return False
        if body.startswith(b'"abort"', at - 2):
            return True
    return b'"abort"' in body


def _fault_of(document: Any) -> Fault | None:
    if isinstance(document, list):
        return next(filter(None, map(_fault_of, document)), None)
    if not isinstance(document, dict):
        return None
    if error := document.get("error") or ("error" in (document.get("object"), document.get("type")) and document):
        said = error if isinstance(error, dict) else {"message": error}
        code = said.get("code")
        status = code if isinstance(code, int) else _STATUSES.get(str(code)) or _STATUSES.get(str(said.get("type")))
        return Fault(_error_status(status), str(said.get("message")))
    reason = document.get("finish_reason")
    if reason == "abort":
        return Fault(ABORTED, "")
    if isinstance(reason, dict) and reason.get("type") == "abort":
        return Fault(
            _error_status(code) if (code := reason.get("status_code")) else ABORTED, str(reason.get("message"))
        )
    return _fault_of([document.get(key) for key in ("meta_info", "choices", "predictions", "response")])


def _error_status(code: object) -> int:
    return code if isinstance(code, int) and 400 <= code < 600 else 500


def type_of(status: int) -> str:
    return _ANTHROPIC_TYPES.get(status) or _ANTHROPIC_TYPES[500 if status >= 500 else 400]


def detail(status: int, message: str) -> dict[str, object]:
    return {"message": message, "type": type_of(status), "param": None, "code": status}
