"""Finding what a worker says inside a 200: a failure, or the label of its weights."""

import re
from typing import Any, Final, NamedTuple

import orjson

from . import events
from .steps import LARGE

ABORTED: Final = 0  # This stands for the status of a request that /abort_request or a pause ended.
_LABEL_KEY: Final = b'"weight_version":"'
# Compiled, `in` goes from one first letter of its operand to the next, so these words start at a rare one.
_ABORT: Final = b'bort"'
_ERROR: Final = b'rror"'
_LABEL: Final = b'weight_version":"'
_QUOTE: Final = 34
_END: Final = 1024  # An unstreamed answer has an error this near its start, and OpenAI's label this near its end.
WINDOW: Final = 2**16  # An error event, a reason to finish and a label are each shorter than this.
_LONG: Final = 2 * WINDOW  # A longer answer is searched by its underscores.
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
    if len(body) > (LARGE if streamed else _LONG):  # In a stream, an error event comes first or last.
        if streamed:
            return fault_in(body[:WINDOW], True) or abort_in(body) or fault_in(body[-WINDOW:], True)
        return abort_in(body)
    if not (_ABORT in body or _ERROR in (body if streamed or len(body) <= _END else body[:_END])):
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
    at = find_key(part, _REASON_KEY, 0)
    while at >= 0:
        reason = _ABORT_REASON.match(part, at, at + WINDOW)
        if reason and b'"abort"' in reason[1] and (fault := fault_in(b"{%b}" % reason[0], False)):
            return fault
        at = find_key(part, _REASON_KEY, at + 1)
    return None


def has_reason(part: bytes) -> bool:
    """Whether this part of an answer has a whole reason to finish."""
    at = find_key(part, _REASON_KEY, 0)
    return 0 <= at < len(part) - WINDOW


def label_in(answer: bytes) -> bytes | None:
    """The first `weight_version` in an answer, as JSON spells it. Generated text has its quotes escaped."""
    at = answer.rfind(_LABEL_KEY, -_END) if answer.startswith(b'{"id"') else -1  # Such an answer has only one.
    if at < 0 and (len(answer) > _LONG or _LABEL in answer):
        at = find_key(answer, _LABEL_KEY, 0)
    if at < 0:
        return None
    end = at = at + len(_LABEL_KEY)
    while end < len(answer) and answer[end] != _QUOTE:
        end += 1
    return answer[at:end] if end < len(answer) else None


def find_key(answer: bytes, key: bytes, at: int) -> int:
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


def with_code(error_body: bytes, code: str) -> bytes:
    """An error of any route's shape, with a word for its `code`."""
    document = orjson.loads(error_body)
    document.get("error", document)["code"] = code
    return orjson.dumps(document)
