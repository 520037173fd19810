"""Errors in each route's shape: writing the router's own, and finding a worker's inside a 200."""

from typing import Any, Final, NamedTuple

import orjson

from . import events
from .job import Job
from .routes import Dialect

ABORTED: Final = 0  # as a status: ended by /abort_request or a pause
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


def error_body(dialect: Dialect, status: int, message: str) -> bytes:
    if dialect in ("chat", "completions", "invocations", "openai"):
        return orjson.dumps({"object": "error", **_detail(status, message)})
    if dialect == "messages":
        return orjson.dumps({"type": "error", "error": {"type": _type(status), "message": message}})
    if dialect == "native":  # the admin routes' shape, which trainers read, and the others'
        return orjson.dumps({"success": False, "message": message, "error": _detail(status, message)})
    return orjson.dumps({"error": _detail(status, message)})


def error_event(dialect: Dialect, status: int, message: str) -> bytes:
    if dialect == "messages":
        return events.event(b"event: error\n", error_body(dialect, status, message))
    detail = _detail(status, message)
    if dialect == "responses":
        flat = {"type": "error", "code": detail["type"], "message": message, "param": None, "error": detail}
        return events.event(b"event: error\n", orjson.dumps(flat))
    line = orjson.dumps({"error": detail})
    return line + b"\n" if dialect == "native" else events.event(b"", line)


def aborted_answer(job: Job, rids: tuple[str, ...], streamed: bool) -> bytes:
    """What /generate gives for a request that was aborted before its first token."""
    reason = {"type": "abort", "message": "Aborted before the first token"}
    counts = {"prompt_tokens": 0, "completion_tokens": 0, "output_token_logprobs": []}
    answers = [
        {"text": "", "output_ids": [], "meta_info": {"id": rid, "finish_reason": reason, **counts}}
        for rid in (rids + ("",) * job.size)[: job.size]
    ]
    if streamed:
        indexed = [answer | {"index": index} for index, answer in enumerate(answers)] if job.batch else answers
        return b"".join(events.event(b"", orjson.dumps(answer)) for answer in indexed) + events.DONE_EVENT
    return orjson.dumps({"predictions": answers} if job.dialect == "vertex" else answers if job.batch else answers[0])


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
        detail = error if isinstance(error, dict) else {"message": error}
        code = detail.get("code")
        status = code if isinstance(code, int) else _STATUSES.get(str(code)) or _STATUSES.get(str(detail.get("type")))
        return Fault(_error_status(status), str(detail.get("message")))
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


def _type(status: int) -> str:
    return _ANTHROPIC_TYPES.get(status) or _ANTHROPIC_TYPES[500 if status >= 500 else 400]


def _detail(status: int, message: str) -> dict[str, object]:
    return {"message": message, "type": _type(status), "param": None, "code": status}
