"""`fastlb status`, `drain`, `uncordon`, `add` and `remove`."""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from math import inf

from ..options import word
from ..roles import ROLES_BY_WORD
from .remote import AbsentError, CommandError, Document, Remote
from .screen import duration, printable, screen

POLL_SECS = 0.5
_WATCH_SECS = 2.0
_ABSENT_SECS = 30.0  # A drain outlasts a restart of the router.
_CLEAR = "\x1b[H\x1b[J"

Options = argparse.Namespace


def _say(options: Options, answer: Document, text: str) -> None:
    print(json.dumps(answer) if options.json else printable(text))


def status(router: Remote, options: Options) -> None:
    """Show each model's workers, what waits, and the replicas."""
    while True:
        try:
            answer = router.call("GET", "/status")
            text = json.dumps(answer) if options.json else screen(answer)
        except AbsentError as error:
            if not options.watch:
                raise
            text = json.dumps({"error": str(error)}) if options.json else printable(error)
        is_redrawn = options.watch and not options.json and sys.stdout.isatty()
        print(_CLEAR * is_redrawn + text, flush=True)
        if not options.watch:
            return
        time.sleep(_WATCH_SECS)


def drain(router: Remote, options: Options) -> None:
    """Cordon a worker, and wait until no replica has a request there."""
    worker = router.find(options.worker)
    began = heard = time.monotonic()
    told, is_cordoned = "", False
    while True:
        try:
            if not is_cordoned:
                secs = options.deadline and max(began + options.deadline - time.monotonic(), 0)
                is_cordoned = bool(router.call("POST", f"/workers/{worker['id']}/cordon", {"deadline_secs": secs}))
            left, heard = _left_on(worker, router.call("GET", "/status")), time.monotonic()
        except AbsentError as error:
            if time.monotonic() - heard > _ABSENT_SECS:
                raise
            left, is_cordoned = str(error), False  # A router with no --state forgets its cordons.
        seconds = time.monotonic() - began
        if not left:
            break
        if seconds > options.timeout:
            raise CommandError(f"{worker['url']} stays cordoned, but is not drained: {left}.")
        if left != told:
            print(printable(f"{duration(seconds):>4}  {left}"), file=sys.stderr, flush=True)
        told = left
        time.sleep(POLL_SECS)
    answer = {"id": worker["id"], "url": worker["url"], "drained": True, "seconds": round(seconds, 1)}
    _say(options, answer, f"{worker['url']} is drained, and stays cordoned until `fastlb uncordon`.")


def _left_on(worker: Document, status: Document) -> str:
    """What keeps the worker from being drained. For replicas that cannot be asked, the engine's own word counts."""
    found = [each for model in status["models"] for each in model["workers"] if each["id"] == worker["id"]]
    if not found:
        raise CommandError(f"{worker['url']} has been removed.")
    [now] = found
    if now["state"] != "cordoned":
        raise CommandError(f"{worker['url']} is no longer cordoned.")
    if now["load"]:
        return f"{now['load']} request{'s' * (now['load'] > 1)} left"
    if not now["cordoned"]:
        return "it is not cordoned at every replica"
    is_in_doubt = status["store_up"] is False or not all(each["answered"] for each in status["replicas"])
    if is_in_doubt and now["engine_requests"] != 0 and now["is_up"]:
        return "a replica cannot be asked, and the worker does not say that it is idle"
    return ""


def uncordon(router: Remote, options: Options) -> None:
    """Put a cordoned worker back in service."""
    worker = router.call("POST", f"/workers/{router.find(options.worker)['id']}/uncordon")
    state = f"is uncordoned, but still out: {worker['reason']}" if worker["reason"] else "serves again"
    _say(options, worker, f"{worker['url']} {state}.")


def add(router: Remote, options: Options) -> None:
    """Add a worker."""
    body = {"url": options.worker, "worker_type": options.role, "bootstrap_port": options.bootstrap_port}
    answer = router.call("POST", "/workers", body | {"model_id": options.model})
    _say(options, answer, f"{answer['url']}: {answer['message']}.")


def remove(router: Remote, options: Options) -> None:
    """Remove a worker. It finishes the requests that it runs."""
    worker = router.find(options.worker)
    answer = router.call("DELETE", f"/workers/{worker['id']}")
    _say(options, answer, f"{worker['url']}: {answer['message']}.")


COMMANDS: dict[str, Callable[[Remote, Options], None]] = {
    each.__name__: each for each in (status, drain, uncordon, add, remove)
}


def _seconds(text: str) -> float:
    if not 0 <= float(text) < inf:
        raise ValueError(text)
    return float(text)


def _parser_for(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"fastlb {name}", description=COMMANDS[name].__doc__, allow_abbrev=False)
    option, url = parser.add_argument, os.environ.get("FASTLB_URL") or "127.0.0.1:30000"
    option("url", nargs="?", default=url, help="the router (default: $FASTLB_URL, or 127.0.0.1:30000)")
    if name != "status":
        option("worker", help="its URL or HOST:PORT" + ", or its id" * (name != "add"))
    key = os.environ.get("FASTLB_ADMIN_API_KEY") or os.environ.get("FASTLB_API_KEY")
    about = "the router's admin key (default: $FASTLB_ADMIN_API_KEY, or $FASTLB_API_KEY)"
    option("--key", "--admin-api-key", "--api-key", default=key, help=about)
    option("--ca-cert-paths", action="append", default=[], metavar="FILE", help="trust this authority too")
    option("--json", action="store_true", help="print JSON")
    if name == "status":
        option("--watch", action="store_true", help="show it anew every 2 s")
    elif name == "drain":
        option("--deadline", type=_seconds, metavar="SECS", help="after this time, move the requests that can move")
        option("--timeout", type=_seconds, default=inf, metavar="SECS", help="fail if it is not drained by then")
    elif name == "add":
        option("--role", type=word, choices=ROLES_BY_WORD, default="regular", help="(default: plain)")
        option("--bootstrap-port", type=int, help="of a prefill worker (default: the one that it reports)")
        option("--model", help="with --enable-igw, the model's name (default: the one that it serves)")
    return parser


def run(name: str, words: list[str]) -> None:
    options = _parser_for(name).parse_intermixed_args(words)
    try:
        COMMANDS[name](Remote(options.url, options.key, options.ca_cert_paths), options)
    except CommandError as error:
        if options.json:
            print(json.dumps({"error": str(error)}))
        sys.exit(printable(f"fastlb {name}: {error}"))
    except KeyboardInterrupt:
        sys.exit(0 if name == "status" else 130)
