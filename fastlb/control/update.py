"""The HTTP steps of one weight update. The ledger decides what follows from them."""

import asyncio
from collections.abc import Callable

import msgspec
import orjson

from ..fleet.fleet import Fleet
from ..fleet.ledger import Label, Process, Result
from ..fleet.worker import Worker
from ..http.fetch import Reply
from ..protocol.splice import extended
from .fanout import QUICK_SECS, Outcome, failure_of, fan_out, fan_out_collective, fan_out_together, outcome_of
from .request import AdminRequest

BEGIN, END = "/begin_weight_update", "/end_weight_update"
DISK, DISTRIBUTED, PLUGIN = "/update_weights_from_disk", "/update_weights_from_distributed", "/plugin_weight_update"
# An engine says with these words that an update which it refused did change its weights.
_CHANGED_ANYWAY = ("partially updated", "were updated", "not flushed")


class Update:
    """One sync of the fleet, or of the worker that is `named`, from its first call until `finish` or `abandon`.

    It keeps the gate closed for all of that time, unless it is for a fenced worker, which serves nothing anyway.
    """

    def __init__(self, fleet: Fleet, named: Worker | None, explicit: bool) -> None:
        self.named = named
        self.explicit = explicit  # The client sent the begin call, and will send the end.
        self.holds = named is None or not fleet.standing(named).is_fenced
        self._fleet = fleet
        self._sync = fleet.ledger.begin(named.process if named else None)
        self._brackets: dict[Worker, bool] = {}  # These were sent a begin call, and each has that route or not.
        self._watchdog: asyncio.TimerHandle | None = None
        if self.holds:
            fleet.gate.close(self, "a weight update has not finished")

    @property
    def has_changed_weights(self) -> bool:
        return bool(self._sync.touched)

    def name(self, version: str) -> None:
        self._fleet.ledger.name(self._sync, version)

    def expect_next_call(self, otherwise: Callable[[], None]) -> None:
        self._watchdog = asyncio.get_running_loop().call_later(self._fleet.args.hold_timeout_secs, otherwise)

    def stop_expecting(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()

    async def open_brackets(self, request: AdminRequest, workers: list[Worker], document: object) -> Reply | None:
        """Returns the refusal, if there is one. Engines before 0.5.21 have no such call, and need none."""
        new, limit = [each for each in workers if each not in self._brackets], self._step_secs
        outcomes = await fan_out(new, lambda each: request.forward(each, BEGIN.encode(), document, timeout=limit))
        for outcome in outcomes:
            if outcome.ok or outcome.reply.status == 404 or "already open" in outcome.why:
                self._brackets[outcome.worker] = outcome.reply.status != 404
        return failure_of([outcome for outcome in outcomes if outcome.worker not in self._brackets])

    async def send(
        self, request: AdminRequest, workers: list[Worker], path: str, tensors: list[str], label: Label, is_last: bool
    ) -> list[Outcome]:
        """Send one batch. Each worker is noted as its present process, since it may restart before all answer."""
        ledger, sync, document = self._fleet.ledger, self._sync, request.document()
        processes = {worker: worker.process for worker in workers if worker.process is not None}
        versions = {
            worker: None if path == PLUGIN else ledger.version_for(sync, process, tensors, label, is_last)
            for worker, process in processes.items()
        }

        async def call(worker: Worker) -> Reply:
            if (version := versions[worker]) in (None, label.version):
                return await request.forward(worker, path.encode())
            relabelled = extended(document, b',"weight_version":' + orjson.dumps(version))
            return await request.forward(worker, path.encode(), msgspec.Raw(relabelled))

        if path == DISTRIBUTED:
            outcomes = await fan_out_collective(list(processes), call)
        else:
            limit = self._step_secs
            outcomes = await fan_out_together(list(processes), call, lambda each, _: limit if each.ok else None)
        results = {processes[each.worker]: (_result_of(each), versions[each.worker]) for each in outcomes}
        ledger.take_batch(sync, results, tensors, label)
        return outcomes

    async def finish(self, authorization: bytes, complete: bool) -> list[Outcome]:
        """Returns the outcomes of the end calls."""
        try:
            outcomes = await self._close_brackets(authorization, self._step_secs)
            spoiled = [each.worker.process for each in outcomes if not each.ok and each.worker.process]
            self._fleet.ledger.finish(self._sync, complete, spoiled)
            if self.named is not None or self._sync.label.path is not None:
                unproven = list(self._fleet.ledger.unproven())
                await asyncio.gather(*(self._prove(*each, authorization) for each in unproven))
            return outcomes
        finally:
            await self._end(authorization)

    async def abandon(self, authorization: bytes) -> None:
        try:
            await self._close_brackets(authorization, QUICK_SECS)
        finally:
            await self._end(authorization)

    @property
    def _step_secs(self) -> float:
        return max(self._fleet.args.hold_timeout_secs, 1)

    async def _close_brackets(self, key: bytes, timeout: float) -> list[Outcome]:
        self.stop_expecting()
        return await fan_out(
            [worker for worker, is_open in self._brackets.items() if is_open],
            lambda each: each.call("POST", END.encode(), b"{}", access="admin", authorization=key, timeout=timeout),
        )

    async def _prove(self, process: Process, peers: list[Process], key: bytes) -> None:
        """Compare checksums, which only workers with the same number of GPUs can have in common."""
        workers = dict(self._fleet.workers)
        if (worker := workers.get(process.url)) is None:  # It was removed a moment ago.
            return
        peers = [each for each in peers if each.url in workers]
        alike = [each for each in peers if workers[each.url].is_up and workers[each.url].info.gpus == worker.info.gpus]
        peer = min(alike, key=lambda each: workers[each.url].role != worker.role, default=None)
        if peer is not None:
            ours, theirs = await asyncio.gather(*(self._checksum(workers[each.url], key) for each in (process, peer)))
            if ours is not None and ours == theirs:
                self._fleet.ledger.readmit(process, like=peer)

    async def _checksum(self, worker: Worker, key: bytes) -> object:
        body, limit = b'{"action":"checksum"}', self._step_secs
        call = worker.call("POST", b"/weights_checker", body, access="admin", authorization=key, timeout=limit)
        return (await outcome_of(worker, call)).reply.fields().get("per_engine_checksum")

    async def _end(self, authorization: bytes) -> None:
        """However the update has ended, the gate opens again. A sync that was not finished counts as broken off."""
        fleet = self._fleet
        fleet.ledger.abandon(self._sync)
        for worker in fleet.known:
            if worker.process in self._sync.touched:
                worker.lose_cache()
        serving = [worker for worker in fleet.known if not fleet.standing(worker).is_fenced]
        try:
            await fleet.relabel(serving, authorization)
        finally:
            fleet.gate.open(self)
        await fleet.relabel([worker for worker in fleet.known if worker not in serving], authorization)


def _result_of(outcome: Outcome) -> Result:
    if outcome.ok:
        return "took"
    may_have = outcome.reply.status >= 500 or any(words in outcome.why for words in _CHANGED_ANYWAY)
    return "unsure" if may_have and not outcome.unsent else "refused"
