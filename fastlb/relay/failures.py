"""The ways in which a try can fail, and what follows from each."""

import errno
from typing import Literal, NamedTuple

from ..http.errors import ConnectError, StaleError
from ..http.fetch import Reply
from ..protocol.errors import ABORTED
from ..telemetry.counters import Cause


class Kind(NamedTuple):
    name: str
    retried: bool
    # "unless repeated": an error that follows the request to another worker is the request's own.
    blame: Literal["never", "always", "unless repeated"]
    cause: Cause


# fmt: off
REFUSED    = Kind("refused",    False, "never",           "refused")        # a 4xx
CANCELLED  = Kind("aborted",    False, "never",           "aborted")        # by /abort_request or a pause
BUSY       = Kind("busy",       True,  "never",           "refused")        # a 429 or 503
DUPLICATE  = Kind("duplicate",  True,  "never",           "refused")        # the last try still holds the rid
STALE      = Kind("stale",      True,  "never",           "worker_failed")  # a pooled connection was closed
UNREACHED  = Kind("unreached",  True,  "always",          "worker_failed")  # no connection, so nothing was sent
ERROR      = Kind("error",      True,  "unless repeated", "worker_failed")  # any other 5xx
LOST       = Kind("lost",       True,  "always",          "worker_failed")  # no whole answer
EXHAUSTED  = Kind("exhausted",  True,  "never",           "rejected")       # the router has no socket left
NO_WORKER  = Kind("no_worker",  True,  "never",           "rejected")
DOUBTED    = Kind("doubted",    True,  "never",           "rejected")       # a worker is being read again
ROUTER     = Kind("router",     False, "never",           "rejected")       # a policy or a check of ours failed
# fmt: on

_OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


class Failure(NamedTuple):
    kind: Kind
    status: int
    message: str
    reply: Reply | None = None  # the worker's own, if the client may get it as it is


def of_answer(status: int, message: str, reply: Reply | None, retrying: bool) -> Failure:
    if status == ABORTED or (status >= 500 and "Aborted by AbortReq" in message):
        kind = CANCELLED
    elif status in (429, 503):
        kind = BUSY
    elif status >= 500 or status == 408:
        kind = ERROR
    else:
        kind = DUPLICATE if retrying and "Duplicate request ID" in message else REFUSED
    return Failure(kind, status, message, reply)


def of_error(error: Exception, role: str) -> Failure:
    # The worker's address is for the log: clients need not learn the fleet's layout.
    if getattr(error.__cause__, "errno", None) in _OUR_LIMITS:
        return Failure(EXHAUSTED, 503, f"The router cannot open another connection: {error.__cause__}.")
    status = 504 if isinstance(error, TimeoutError) else 502
    kind = STALE if isinstance(error, StaleError) else UNREACHED if isinstance(error, ConnectError) else LOST
    return Failure(kind, status, f"The {'plain' if role == 'regular' else role} worker failed: {error}.")
