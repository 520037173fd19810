"""The answer of GET /status, as text for a terminal."""

from collections import Counter

from ..roles import ROLE_NAMES
from .remote import Document

_WAITS = {
    "queue": "admission",
    "hold": "a pause, an update or a worker's return",
    "turn": "prefill",
    "memory": "room in a cache",
    "capacity": "a worker that decodes",
    "backoff": "a retry",
}
_HEAD = ["WORKER", "ROLE", "STATE", "FOR", "LOAD", "BUSY", "KV", "HITS", "WEIGHTS", "ID"]
_NUMBERS = range(3, 8)


def printable(text: object) -> str:
    """A worker's words must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def duration(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def screen(status: Document) -> str:
    lines = [line for model in status["models"] for line in (*_model(model, status["time"]), "")]
    this, *others = map(_replica, status["replicas"])
    lines.append(f"Router: {this}" + (f"; its replicas: {', '.join(others)}" if others else ""))
    if status["store_up"] is False:
        lines.append("The store of --state is away, so other replicas are not counted.")
    return "\n".join(map(printable, lines))


def _replica(replica: Document) -> str:
    if not replica["answered"]:
        return f"{replica['id']} (no answer, so its load is not counted)"
    return f"{replica['address']} (load {replica['load']})"


def _model(model: Document, now: float) -> list[str]:
    order = list(ROLE_NAMES)
    workers = sorted(model["workers"], key=lambda each: (order.index(each["worker_type"]), each["is_healthy"]))
    sizes = Counter(each["worker_type"] for each in workers)
    serving = Counter(each["worker_type"] for each in workers if each["is_healthy"])
    counts = ", ".join(f"{serving[role]} of {size} {ROLE_NAMES[role]}" for role, size in sizes.items())
    state = (
        f"held, since {model['held_because']}" if model["held_because"] else "ready" if model["ready"] else "not ready"
    )
    lines = [f"{model['name'] or 'No model yet'}: {state}; {counts or 'no'} workers serve"]
    lines += _table([_HEAD, *(_row(each, now) for each in workers)]) if workers else []
    lines += [f"{each['url']} is out: {each['reason']}" for each in workers if each["reason"]]
    waiting = [f"{count} for {_WAITS.get(wait, wait)}" for wait, count in model["waiting"].items() if count]
    return [*lines, f"Waiting: {', '.join(waiting) or 'nothing'}"]


def _row(worker: Document, now: float) -> list[str]:
    shares = ["-" if worker[name] is None else f"{worker[name]:.0%}" for name in ("busy", "kv_use", "hit_rate")]
    names = [worker["url"], ROLE_NAMES[worker["worker_type"]], worker["state"], duration(now - worker["since"])]
    return [*names, str(worker["load"]), *shares, printable(worker["weight_version"] or "-"), worker["id"][:8]]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.rjust(widths[at]) if at in _NUMBERS else cell.ljust(widths[at]) for at, cell in enumerate(row))
        for row in rows
    ]
