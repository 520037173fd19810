"""What the router and its workers say about themselves."""

from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from ..fleet.registry import Fleet
from ..fleet.worker import Worker
from ..http.errors import HttpError
from ..http.fetch import Reply
from ..protocol.redact import without_keys
from ..relay.access import presents
from ..relay.relay import STOPPING, Relay
from .fanout import QUICK_SECS, Outcome, failure_of, fan_out, members
from .metrics import EXPOSITION
from .request import AdminRequest

_NO_STATES = [{"last_gen_throughput": 0.0, "avg_spec_accept_length": None}]  # Benchmark clients look for these.


async def read_info(request: AdminRequest, worker: Worker, name: bytes) -> Reply:
    """Ask for /server_info or /model_info, by its old name on an old worker."""
    reply = await request.forward(worker, b"/" + name, timeout=QUICK_SECS)
    return await request.forward(worker, b"/get_" + name, timeout=QUICK_SECS) if reply.status == 404 else reply


def redacted(fleet: Fleet, reply: Reply) -> Any:
    keys = (fleet.args.api_key, fleet.args.admin_api_key, fleet.args.worker_admin_api_key)
    return without_keys(reply.fields(), [key for key in keys if key])


class Info:
    def __init__(self, fleet: Fleet, relay: Relay) -> None:
        self._fleet, self._relay = fleet, relay

    async def liveness(self, request: AdminRequest) -> Reply:
        return Reply()

    async def readiness(self, request: AdminRequest) -> Reply:
        lineup = self._fleet.lineup
        healthy = sum(not standing.reasons for standing in lineup.standings.values())
        counts = {"healthy_workers": healthy, "total_workers": len(lineup.standings)}
        if lineup.ready and not self._relay.stopping:
            return Reply.of({"status": "ready", **counts})
        reason = STOPPING if self._relay.stopping else "Too few workers can serve: see /workers."
        return Reply.of({"status": "not ready", "reason": reason, **counts}, 503)

    async def ready(self, request: AdminRequest) -> Reply:
        """As on one server, and unlike /readiness, a pause counts."""
        self._check_running()
        return await self.readiness(request)

    async def health_generate(self, request: AdminRequest) -> Reply:
        self._check_running()
        members(self._fleet)
        outcomes = await fan_out(self._fleet.workers.values(), lambda each: request.forward(each, timeout=QUICK_SECS))
        failure, args, head = failure_of(outcomes, 503), self._fleet.args, request.handler.head
        if failure and args.api_key and not (presents(head, args.api_key) or presents(head, args.admin_api_key)):
            return Reply(503)  # The route is open, but the workers' addresses are not.
        return failure or Reply()

    def _check_running(self) -> None:
        if self._fleet.gate.reasons:
            raise HttpError(503, f"Requests are held: {self._fleet.gate.why}.")
        if self._fleet.lineup.expects(None):
            raise HttpError(503, "Requests are held until a worker is back: see /workers.")

    async def server_info(self, request: AdminRequest) -> Reply:
        outcomes = await fan_out(members(self._fleet), lambda worker: read_info(request, worker, b"server_info"))
        if failure := failure_of(outcomes):
            return failure
        by_role: dict[str, list[Any]] = {"prefill": [], "decode": []}
        for outcome in outcomes:
            by_role.setdefault(outcome.worker.role, []).append(redacted(self._fleet, outcome.reply))
        generating = by_role["decode"] or by_role.get("regular", [])
        states = [state for info in generating for state in info.get("internal_states") or ()]
        as_one_server = {} if self._fleet.args.pd_disaggregation else generating[0]
        return Reply.of({**as_one_server, "internal_states": states or _NO_STATES, **by_role})

    async def loads(self, request: AdminRequest) -> Reply:
        return Reply.of({"workers": [{"worker": url, "load": each.load} for url, each in self._fleet.workers.items()]})

    async def total_load(self, request: AdminRequest) -> Reply:
        return Reply.of({"load": len(self._relay.live)})

    async def engine_loads(self, request: AdminRequest) -> Reply:
        outcomes = await fan_out(members(self._fleet), lambda worker: request.forward(worker, timeout=QUICK_SECS))
        if failure := failure_of(outcomes):
            return failure
        if request.query.get("format") == "prometheus":
            return _joined_metrics(outcomes)
        loads = [
            {**load, "worker": outcome.worker.url, "worker_type": outcome.worker.role}
            for outcome in outcomes
            for load in outcome.reply.fields().get("loads", ())
        ]
        return Reply.of({**outcomes[0].reply.fields(), "loads": loads})

    async def engine_metrics(self, request: AdminRequest) -> Reply:
        outcomes = await fan_out(members(self._fleet), lambda worker: _read_metrics(request, worker))
        good = [outcome for outcome in outcomes if outcome.ok]  # One dead worker must not blank a dashboard.
        return _joined_metrics(good) if good else failure_of(outcomes) or Reply()


async def _read_metrics(request: AdminRequest, worker: Worker) -> Reply:
    reply = await request.forward(worker, b"/metrics", timeout=QUICK_SECS)
    return await request.forward(worker, b"/metrics/", timeout=QUICK_SECS) if reply.status == 307 else reply


class _Families(Collector):
    def __init__(self) -> None:
        self.by_name: dict[str, Metric] = {}

    def collect(self) -> list[Metric]:
        return list(self.by_name.values())


def _joined_metrics(outcomes: list[Outcome]) -> Reply:
    families = _Families()
    for outcome in outcomes:
        label = {"worker_addr": outcome.worker.url}
        for family in text_string_to_metric_families(outcome.reply.body.decode(errors="replace")):
            samples, family.samples = family.samples, []
            joined = families.by_name.setdefault(family.name, family)
            joined.samples += [sample._replace(labels=sample.labels | label) for sample in samples]
    return Reply(200, generate_latest(families), EXPOSITION)
