"""What the router and its workers say about themselves."""

from collections.abc import Awaitable, Callable
from io import BytesIO
from typing import Any

import orjson

from ..fleet.fleet import Fleet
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


def redacted(fleet: Fleet, worker: Worker, reply: Reply) -> Any:
    return without_keys(reply.fields(), [key for key in (*fleet.args.own_keys, worker.api_key) if key])


class Info:
    def __init__(self, fleet: Fleet, relay: Relay) -> None:
        self._fleet, self._relay = fleet, relay

    async def liveness(self, request: AdminRequest) -> Reply:
        return Reply()

    async def readiness(self, request: AdminRequest) -> Reply:
        lineup = self._fleet.lineup
        healthy = sum(not standing.reasons for standing in lineup.standings.values())
        counts = {"healthy_workers": healthy, "total_workers": len(lineup.standings)}
        if self._fleet.is_ready and not self._relay.stopping:
            return Reply.of({"status": "ready", **counts})
        reason = STOPPING if self._relay.stopping else "Too few workers can serve: see /workers."
        reason = f"Requests are held: {UNREAD}." if self._fleet.gate.is_unready else reason
        return Reply.of({"status": "not ready", "reason": reason, **counts}, 503)

    async def ready(self, request: AdminRequest) -> Reply:
        """As on one server, and unlike /readiness, a pause counts."""
        self._check_running()
        return await self.readiness(request)

    async def health_generate(self, request: AdminRequest) -> Reply:
        self._check_running()
        members(self._fleet)
        workers = [each for each in self._fleet.workers.values() if Reason.CORDONED not in each.reasons]
        if not workers:
            raise HttpError(503, "Every worker is cordoned.")
        outcomes = await survey(workers, lambda each: request.forward(each, timeout=QUICK_SECS))
        failure, args, head = failure_of(outcomes, 503), self._fleet.args, request.handler.head
        if failure and (request.handler.tenant.name or not is_operator(head, args)):
            return Reply(503)  # The route is open, but the workers' addresses are not.
        return failure or Reply()

    def _check_running(self) -> None:
        if self._fleet.gate.reasons:
            raise HttpError(503, f"Requests are held: {self._fleet.gate.why}.")
        if self._fleet.lineup.expects(None):
            raise HttpError(503, "Requests are held until a worker is back: see /workers.")

    async def server_info(self, request: AdminRequest) -> Reply:
        outcomes, failed = await self._ask_all(lambda worker: read_info(request, worker, b"server_info"))
        if not outcomes:
            return as_one(failed)
        by_role: dict[str, list[orjson.Fragment]] = {"prefill": [], "decode": []}
        states: dict[str, list[orjson.Fragment]] = {}
        async for outcome in paced(outcomes):
            info, role = redacted(self._fleet, outcome.worker, outcome.reply), outcome.worker.role
            by_role.setdefault(role, []).append(_encoded(info))
            states.setdefault(role, []).extend(map(_encoded, info.get("internal_states") or ()))
        generating = states.get("decode", states.get("regular"))
        first = outcomes[0]
        as_one_server = {} if self._fleet.args.pd_disaggregation else redacted(self._fleet, first.worker, first.reply)
        return Reply.of({**as_one_server, "internal_states": generating or _NO_STATES, **by_role, **naming(failed)})

    async def loads(self, request: AdminRequest) -> Reply:
        return Reply.of({"workers": [{"worker": url, "load": each.load} for url, each in self._fleet.workers.items()]})

    async def total_load(self, request: AdminRequest) -> Reply:
        return Reply.of({"load": len(self._relay.live)})

    async def engine_loads(self, request: AdminRequest) -> Reply:
        outcomes, failed = await self._ask_all(request.ask)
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
        outcomes, failed = await self._ask_all(lambda worker: _read_metrics(request, worker))
        return await _joined_metrics(outcomes) if outcomes else as_one(failed)

    async def _ask_all(self, call: Callable[[Worker], Awaitable[Reply]]) -> tuple[list[Outcome], list[Outcome]]:
        """The answers, and the failures. One dead worker must neither blank a report nor delay it."""

        async def unless_dead(worker: Worker) -> Reply:
            if why := worker.reasons.get(Reason.DOWN) or worker.reasons.get(Reason.UNRESPONSIVE):
                raise ConnectionError(why)
            return await call(worker)

        members(self._fleet)
        workers = [each for each in self._fleet.workers.values() if each.process or Reason.DOWN in each.reasons]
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
