"""The ways in which an attempt can fail, and what follows from each."""

import re
from typing import Literal, NamedTuple

from ..http.errors import ConnectError, StaleError
from ..http.fetch import Reply
from ..http.upstream import is_our_limit
from ..protocol.faults import ABORTED, Fault
from ..roles import ROLE_NAMES, Role
from ..telemetry.counters import Cause

Blame = Literal[
    "never",
    "setback",  # The worker is not at fault, but it emptied fast, so it must not attract more than its share.
    "always",
    "unless repeated",  # An error that follows the request to other workers is the request's own.
    "if accepted",  # The worker is at fault only if another one then serves the request.
    "both",  # It counts against both workers of the pair, and their other partners show which is at fault.
]


class Kind(NamedTuple):
    name: str
    retried: bool
    blame: Blame
    cause: Cause


# fmt: off
REFUSED    = Kind("refused",    False, "setback",         "refused")        # The worker gave a 4xx.
CONTESTED  = Kind("contested",  True,  "if accepted",     "refused")        # It gave one more 4xx after several.
BUSY       = Kind("busy",       True,  "setback",         "refused")        # It gave a 429 or a 503.
DUPLICATE  = Kind("duplicate",  True,  "never",           "refused")        # The last attempt still holds the rid.
CANCELLED  = Kind("aborted",    False, "never",           "aborted")        # /abort_request or a pause ended it.
LATE_ABORT = Kind("late_abort", True,  "never",           "aborted")        # An abort for an earlier request hit it.
STALE      = Kind("stale",      True,  "never",           "worker_failed")  # A pooled connection was closed.
UNREACHED  = Kind("unreached",  True,  "always",          "worker_failed")  # No connection was made, so nothing went.
HANDSHAKE  = Kind("handshake",  True,  "both",            "worker_failed")  # Decode could not reach prefill.
TRANSFER   = Kind("transfer",   True,  "both",            "worker_failed")  # The KV cache did not reach decode.
NO_RANK    = Kind("no_rank",    True,  "setback",         "worker_failed")  # The rank that should serve it is gone.
ERROR      = Kind("error",      True,  "unless repeated", "worker_failed")  # The worker gave any other 5xx.
LOST       = Kind("lost",       True,  "always",          "worker_failed")  # It gave no whole answer.
MIXED      = Kind("mixed",      True,  "never",           "worker_failed")  # The legs ran on different weights.
EVICTED    = Kind("evicted",    True,  "never",           "worker_failed")  # Its worker was fenced, or is silent.
MOVED      = Kind("moved",      True,  "never",           "worker_failed")  # Its worker's cordon has a deadline.
EXHAUSTED  = Kind("exhausted",  True,  "never",           "rejected")       # The router has no socket left.
NO_WORKER  = Kind("no_worker",  True,  "never",           "rejected")
REJECTED   = Kind("rejected",   False, "never",           "rejected")       # A limit or a policy of the router said no.
EXPIRED    = Kind("expired",    False, "never",           "timeout")        # It waited in the router for too long.
# fmt: on
RETRIED = [each.name for each in tuple(globals().values()) if isinstance(each, Kind) and each.retried]

_BY_REQUEST = "Aborted by AbortReq"
_BY_DECODE = "Aborted by decode-side abort notification"
_NO_HANDSHAKE = ("Decode handshake failed", "Could not fetch prefill parallel info", "Lost connection with prefill")
_NOT_RECEIVED = "Decode transfer failed"
_NO_TRANSFER = (_NOT_RECEIVED, _BY_DECODE, "Prefill transfer failed", "Prefill bootstrap failed")
_NO_RANK = re.compile(r"DP rank \d+ is not active|No active DP workers")
_TIMED_OUT = "timed out after"


class Failure(NamedTuple):
    kind: Kind
    status: int
    message: str
    reply: Reply | None = None  # The client may get this reply of the worker's as it is.
    role: Role | None = None  # The leg to a worker of this role failed.


ABORT = Failure(CANCELLED, 499, "The request was aborted.")


def is_abort(fault: Fault) -> bool:
    """Whether somebody wanted this end. An engine also calls it an abort if it has lost a rank or a transfer."""
    return fault.status == ABORTED and _kind_of_abort(fault.message) is CANCELLED


def _kind_of_abort(message: str) -> Kind:
    if _NO_RANK.search(message):
        return NO_RANK
    return TRANSFER if any(words in message for words in _NO_TRANSFER) and _BY_REQUEST not in message else CANCELLED


def of_answer(status: int, message: str, reply: Reply | None, role: Role, retrying: bool) -> Failure:
    if status == ABORTED:
        if (kind := _kind_of_abort(message)) is not CANCELLED:
            status, reply = 502, None  # The worker's reply is a 200 with no output.
    elif status >= 500 and any(words in message for words in _NO_HANDSHAKE):
        kind = HANDSHAKE
    elif status >= 500 and _BY_REQUEST in message:
        kind = CANCELLED
    elif status >= 500 and any(words in message for words in _NO_TRANSFER):
        kind = TRANSFER
    elif status in (429, 503):
        kind = BUSY
    elif status >= 500 or status == 408:
        kind = ERROR
    else:
        kind = DUPLICATE if retrying and "Duplicate request ID" in message else REFUSED
    return Failure(kind, status, message, reply, role)


def of_error(error: Exception, role: Role) -> Failure:
    """The message leaves out the worker's address, since clients need not learn the fleet's layout."""
    if is_our_limit(error):
        return Failure(EXHAUSTED, 503, f"The router cannot open another connection: {error.__cause__}.", None, role)
    status = 504 if isinstance(error, TimeoutError) else 502
    kind = STALE if isinstance(error, StaleError) else UNREACHED if isinstance(error, ConnectError) else LOST
    return Failure(kind, status, f"The {ROLE_NAMES[role]} worker failed: {error}.", None, role)


def is_hearsay(failure: Failure) -> bool:
    """Whether one leg may only be reporting what happened to the other."""
    reports = _BY_DECODE in failure.message or (_NOT_RECEIVED in failure.message and not is_timeout(failure))
    return failure.kind is HANDSHAKE or (failure.kind is TRANSFER and reports)


def is_timeout(failure: Failure) -> bool:
    """Whether one side of a pair gave up waiting for the other."""
    return failure.kind is TRANSFER and _TIMED_OUT in failure.message


def weigh(hearsay: Failure, other: Failure) -> Failure:
    """Decide between the words of two legs.

    Decode says "handshake failed ... Aborted by AbortReq" both when someone aborts it and when it cannot reach prefill.
    Only an abort reaches prefill too.
    """
    if not is_hearsay(other):
        return other
    decodes = other if other.role == "decode" else hearsay
    return ABORT if _BY_REQUEST in decodes.message else decodes
