"""Finding what a worker says inside a 200: a failure, or the label of its weights."""

from typing import Any, Final, NamedTuple

import orjson

from . import events

ABORTED: Final = 0  # This stands for the status of a request that /abort_request or a pause ended.
_LABEL_KEY: Final = b'"weight_version":"'
_LARGE: Final = 4096
_MAX_HOPS: Final = 16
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
    aborted = b'"abort"' in body if len(body) < _LARGE else _holds_abort(body)
    if not (aborted or b'"error"' in (body if streamed else body[:1024])):
        return None
    for text in (data for _, data in events.split(body)) if streamed else (body,):
        try:
            fault = _fault_of(orjson.loads(text))
        except orjson.JSONDecodeError:
            continue
        if fault is not None:
            return fault
    return None


def label_in(answer: bytes) -> bytes | None:
    """The first `weight_version` in an answer, as JSON spells it. Generated text has its quotes escaped."""
    at = answer.find(_LABEL_KEY)
    if at < 0:
        return None
    at += len(_LABEL_KEY)
    return answer[at : answer.find(b'"', at)]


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
