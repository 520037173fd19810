"""Every reason for which a worker gets no new requests. A worker with no reason is in service."""

from enum import Enum, auto


class Reason(Enum):
    """/workers shows the first reason that a worker has, in this order."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and requests look reasons up.

    CORDONED = auto()  # An admin has taken it out of service.
    DOWN = auto()  # It does not answer.
    UNFIT = auto()  # It answers, but it does not belong in this fleet.
    FENCED = auto()  # The ledger knows from an update through the router that its weights are wrong.
    MISMATCHED = auto()  # It was launched so that no worker of the other role can be its partner.
    ROLE_UNKNOWN = auto()  # Its role switch failed half way.
    SWITCHING = auto()  # It is switching roles.
    REFUSED_CALL = auto()  # It refused a pause, a continue, a release or a resume, or hung on one.
    NOT_READY = auto()  # It says that it is starting or draining.
    POD_UNREADY = auto()  # Kubernetes says that its pod is not ready.

    BEHIND = auto()  # The ledger knows from its label that it has missed updates.
    MISLABELLED = auto()  # Its weights are right, but its answers would carry another label.
    RELEASING = auto()  # A call that releases its memory waits for its requests to end.
    SUSPENDED = auto()  # It alone was paused, or its memory was released, through the router.
    PAUSED = auto()  # It says that it is paused, which someone did directly.
    POD_PAUSED = auto()  # Its pod turned unready while it was paused.
    RESTARTED = auto()  # It is a prefill worker that came back before decode workers could forget it.
    RECHECKING = auto()  # It may have restarted, and is being read again.
    UNPAIRED = auto()  # No worker of the other role has its weights, or all that do have closer partners.

    UNRESPONSIVE = auto()  # Its HTTP side has stopped answering.
    HUNG = auto()  # It fails its health checks, and said that it was ready when that began.
    UNHEALTHY = auto()  # It fails its health checks, and cannot say whether it is paused.
    SILENT = auto()  # It owes several requests and produces nothing, while its peers do.
    FAILING = auto()  # Its circuit breaker is open, because it fails where its peers do not.


Reasons = dict[Reason, str]  # Each reason has a sentence for the operator.


def _between(first: Reason, last: Reason) -> frozenset[Reason]:
    return frozenset(reason for reason in Reason if first.value <= reason.value <= last.value)


# The worker gets nothing. A request that finds no other worker fails.
FAIL = _between(Reason.CORDONED, Reason.POD_UNREADY)
# The worker gets nothing, but is expected back. A request that finds no other worker waits.
WAIT = _between(Reason.BEHIND, Reason.UNPAIRED)
# The worker is ejected on suspicion. A request that finds no other worker still tries it.
SUSPECTED = _between(Reason.UNRESPONSIVE, Reason.FAILING)
FAILS_PROBES = _between(Reason.UNRESPONSIVE, Reason.UNHEALTHY)
# Only an admin's call through a router puts the worker back, so a router must not wait for it before it listens.
NEEDS_ADMIN = frozenset((Reason.CORDONED, Reason.FENCED, Reason.ROLE_UNKNOWN, Reason.REFUSED_CALL))


def first_why(reasons: Reasons) -> str | None:
    """A fence outlasts whatever comes before it, so it is always named."""
    if not reasons:
        return None
    first = reasons[min(reasons, key=lambda reason: reason.value)]
    fence = reasons.get(Reason.FENCED) or reasons.get(Reason.BEHIND)
    return first if fence in (None, first) else f"{first}, and {fence}"
