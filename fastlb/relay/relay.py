"""All running exchanges."""

import asyncio

from ..args import RouterArgs
from ..fleet.registry import Fleet, Group
from ..fleet.worker import Worker
from ..http.client import Body, ClientConnection
from ..http.errors import RETRY_AFTER, HttpError
from ..protocol import samples
from ..protocol.fields import BadRequestError
from ..protocol.job import Job
from ..telemetry.access import AccessLog
from ..telemetry.counters import Counters
from .admission import Admission
from .entry import Entry
from .exchange import Exchange
from .rooms import Rooms

STOPPING = "The router is shutting down."


class Relay:
    def __init__(self, args: RouterArgs, fleet: Fleet, counters: Counters, access_log: AccessLog) -> None:
        self.args, self.fleet, self.counters, self.access_log = args, fleet, counters, access_log
        self.loop = asyncio.get_running_loop()
        self.live: dict[Exchange, None] = {}  # oldest first
        self.admission = Admission.if_limited(args, counters.queue_wait)
        self.rooms = Rooms()
        self.checks_ranks = args.test_external_dp_routing
        self.stopping = False

    def serve(self, entry: Entry, client: ClientConnection, body: Body, id: bytes) -> None:
        try:
            if self.stopping:
                raise HttpError(503, STOPPING, RETRY_AFTER)
            job = Job(entry.route.dialect, body)
            group = None
            if job.plain or job.samples > 1 or entry.route.way != "pair":
                group = self._group_for(entry, job)
            exchange = Exchange(self, entry, client, id, job, group)
        except BadRequestError as error:
            entry.reject(client, id, HttpError(400, str(error)))
            return
        except HttpError as error:
            entry.reject(client, id, error)
            return
        client.listener = exchange
        self.live[exchange] = None
        if self.admission is None:
            exchange.start()
        else:
            self.admission.enter(exchange)

    def serve_named(self, entry: Entry, client: ClientConnection, body: Body, id: bytes, worker: Worker) -> None:
        """An admin's request for one worker, untouched, and past all limits and fences."""
        client.listener = exchange = Exchange(
            self, entry, client, id, Job("opaque", body), self.fleet.groups[worker.role]
        )
        self.live[exchange] = None
        exchange.named = worker.seats[0]
        exchange.start()

    def _group_for(self, entry: Entry, job: Job) -> Group | None:
        """The group of which one worker serves the job alone, or None for a pair."""
        fleet, plain = self.fleet, self.fleet.regular
        if not self.args.pd_disaggregation:
            return plain
        if job.plain == "needed" or entry.route.way != "pair":
            if plain.workers:
                return plain
            if entry.route.way == "scorer" and any(worker.card.answers_alone for worker in fleet.prefill.workers):
                return fleet.prefill
            raise needs_plain_worker(job.plain_reason or "This request")
        if plain.seats and (
            not fleet.paired
            or job.plain == "better"
            or (job.plain == "to store" and plain.seats[0].worker.card.stores_responses)
        ):
            return plain
        if job.samples > 1:
            samples.check(job)
        return None

    def abort(self, rid: str) -> list[tuple[Worker, str]] | None:
        """Abort the requests named `rid`. Returns the aborts that workers must get, or None if none has that name."""
        found = [exchange for exchange in self.live if rid in exchange.job.rids]
        aborts = []
        for exchange in found:
            items = exchange.job.engine_rids
            chosen = slice(items.index(rid), items.index(rid) + 1) if rid in items else slice(None)
            # Only to legs that still run: an engine keeps an unknown rid, and aborts the next request that has it.
            aborts += [
                (leg.seat.worker, name) for call in exchange.calls for leg in call.legs for name in call.rids[chosen]
            ]
            exchange.abort(whole=len(items[chosen]) == len(items))
        return aborts if found else None

    def abort_all(self, waiting_too: bool) -> None:
        """The caller tells the workers."""
        for exchange in list(self.live):
            if exchange.calls and (waiting_too or any(call.legs for call in exchange.calls)):
                exchange.abort()

    def sweep(self, now: float) -> None:
        while self.live and now - (oldest := next(iter(self.live))).started > self.args.request_timeout_secs:
            oldest.end_with_error(504, "The request took longer than --request-timeout-secs.", "timeout")

    def close(self) -> None:
        for exchange in list(self.live):
            exchange.end_with_error(503, STOPPING, "shutdown")


def needs_plain_worker(what: str) -> HttpError:
    return HttpError(
        400,
        f"{what} needs a plain worker, which a prefill/decode pair cannot stand in for: add one with --worker-urls.",
    )
