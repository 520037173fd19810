"""What the router and its workers say about themselves."""

from collections.abc import Awaitable, Callable
from io import BytesIO
from typing import Any

import orjson

from ..args import RouterArgs
from ..fleet.fleets import Fleets
from ..fleet.gate import UNREAD
from ..fleet.reasons import Reason
from ..fleet.worker import Worker
from ..front.access import is_operator
from ..http.errors import HttpError
from ..http.fetch import Reply
from ..protocol.redact import without_keys
from ..relay.relay import STOPPING, Relay
from ..telemetry.exposition import Exposition
from .fanout import QUICK_SECS, Outcome, as_one, failure_of, members, naming
from .metrics import EXPOSITION
from .pacing import paced, survey
from .request import AdminRequest

_NO_STATES = [{"last_gen_throughput": 0.0, "avg_spec_accept_length": None}]  # Benchmark clients look for these.


async def read_info(request: AdminRequest, worker: Worker, name: bytes) -> Reply:
    """Ask for /server_info or /model_info, by its old name on an old worker."""
    reply = await request.ask(worker, b"/" + name)
    return await request.ask(worker, b"/get_" + name) if reply.status == 404 else reply


def redacted(args: RouterArgs, worker: Worker, reply: Reply) -> Any:
    return without_keys(reply.fields(), [key for key in (*args.own_keys, worker.api_key) if key])


class Info:
    """Where the router has several models, it is ready while any of those that are asked for is."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    async def liveness(self, request: AdminRequest) -> Reply:
        return Reply()

    async def readiness(self, request: AdminRequest) -> Reply:
        fleets = request.fleets
        standings = fleets.standings.values()
        counts = {"healthy_workers": sum(not each.reasons for each in standings), "total_workers": len(standings)}
        if fleets.is_ready and not self._relay.stopping:
            return Reply.of({"status": "ready", **counts})
        reason = STOPPING if self._relay.stopping else "Too few workers can serve: see /workers."
        reason = f"Requests are held: {UNREAD}." if fleets.each[0].gate.is_unready else reason
        return Reply.of({"status": "not ready", "reason": reason, **counts}, 503)

    async def ready(self, request: AdminRequest) -> Reply:
        """As on one server, and unlike /readiness, a pause counts."""
        if _not_held(request.fleets).is_ready or not request.fleets.is_ready:
            return await self.readiness(request)
        raise HttpError(503, "Requests are held for every model that has workers to serve it.")

    async def health_generate(self, request: AdminRequest) -> Reply:
        fleets = _not_held(request.fleets)
        members(fleets)
        workers = [each for each in fleets.workers.values() if Reason.CORDONED not in each.reasons]
        if not workers:
            raise HttpError(503, "Every worker is cordoned.")
        outcomes = await survey(workers, lambda each: request.forward(each, timeout=QUICK_SECS))
        failure = failure_of(outcomes, 503)
        if failure and (request.handler.tenant.name or not is_operator(request.handler.head, fleets.args)):
            return Reply(503)  # The route is open, but the workers' addresses are not.
        return failure or Reply()

    async def server_info(self, request: AdminRequest) -> Reply:
        outcomes, failed = await _ask_all(request.fleets, lambda worker: read_info(request, worker, b"server_info"))
        if not outcomes:
            return as_one(failed)
        args, fleets = request.registry.args, [each for each in request.fleets.each if each.known]
        by_role: dict[str, list[orjson.Fragment]] = {"prefill": [], "decode": []}
        states: dict[str, list[orjson.Fragment]] = {}
        async for outcome in paced(outcomes):
            info, role = redacted(args, outcome.worker, outcome.reply), outcome.worker.role
            by_role.setdefault(role, []).append(_encoded(info))
            states.setdefault(role, []).extend(map(_encoded, info.get("internal_states") or ()))
        generating = states.get("decode", states.get("regular"))
        first = outcomes[0]
        as_one_server = (
            {} if len(fleets) != 1 or fleets[0].is_disaggregated else redacted(args, first.worker, first.reply)
        )
        return Reply.of({**as_one_server, "internal_states": generating or _NO_STATES, **by_role, **naming(failed)})

    async def loads(self, request: AdminRequest) -> Reply:
        workers = request.fleets.workers.items()
        return Reply.of({"workers": [{"worker": url, "load": each.load} for url, each in workers]})

    async def total_load(self, request: AdminRequest) -> Reply:
        return Reply.of({"load": len(self._relay.of_model(request.model))})

    async def engine_loads(self, request: AdminRequest) -> Reply:
        outcomes, failed = await _ask_all(request.fleets, request.ask)
        if not outcomes:
            return as_one(failed)
        if request.query.get("format") == "prometheus":
            return await _joined_metrics(outcomes)
        loads = [
            _encoded({**load, "worker": outcome.worker.url, "worker_type": outcome.worker.role})
            async for outcome in paced(outcomes)
            for load in outcome.reply.fields().get("loads", ())
        ]
        return Reply.of({**outcomes[0].reply.fields(), "loads": loads, **naming(failed)})

    async def engine_metrics(self, request: AdminRequest) -> Reply:
        outcomes, failed = await _ask_all(request.fleets, lambda worker: _read_metrics(request, worker))
        return await _joined_metrics(outcomes) if outcomes else as_one(failed)


def _not_held(fleets: Fleets) -> Fleets:
    """Those that take requests now. Raises HttpError if none does."""
    asked = [fleet for fleet in fleets.each if fleet.name] or fleets.each
    if running := [fleet for fleet in asked if not (fleet.gate.reasons or fleet.lineup.expects(None))]:
        return Fleets(running)
    why = f": {asked[0].gate.why}" if asked[0].gate.reasons else " until a worker is back: see /workers"
    raise HttpError(503, f"Requests are held{why}.")


async def _ask_all(fleets: Fleets, call: Callable[[Worker], Awaitable[Reply]]) -> tuple[list[Outcome], list[Outcome]]:
    """The answers, and the failures. One dead worker must neither blank a report nor delay it."""

    async def unless_dead(worker: Worker) -> Reply:
        if why := worker.reasons.get(Reason.DOWN) or worker.reasons.get(Reason.UNRESPONSIVE):
            raise ConnectionError(why)
        return await call(worker)

    members(fleets)
    workers = [each for each in fleets.workers.values() if each.process or Reason.DOWN in each.reasons]
    outcomes = await survey(workers, unless_dead)
    answers = [each for each in outcomes if each.reply.status < 300]
    return answers, [each for each in outcomes if each.reply.status >= 300]


def _encoded(document: object) -> orjson.Fragment:
    return orjson.Fragment(orjson.dumps(document))


async def _read_metrics(request: AdminRequest, worker: Worker) -> Reply:
    reply = await request.ask(worker, b"/metrics")
    return await request.ask(worker, b"/metrics/") if reply.status == 307 else reply


async def _joined_metrics(outcomes: list[Outcome]) -> Reply:
    joined, text = Exposition(), BytesIO()
    async for _ in paced(step for each in outcomes for step in joined.add(each.worker.url, each.reply.body)):
        pass
    async for piece in paced(joined.pieces()):
        text.write(piece)
    return Reply(200, text.getvalue(), EXPOSITION)
