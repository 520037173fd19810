"""Reading one worker: who it is, and which weights it has."""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import orjson

from ..args import RouterArgs
from ..roles import ROLE_NAMES
from .adapters import Adapters
from .info import ServerInfo
from .ledger import DEFAULT, Label, Ledger, Process, made_up_serial
from .reasons import Reason
from .report import LOADS, Report
from .restarts import Restarts
from .worker import Worker

log = logging.getLogger("fastlb.fleet")

_READ_SECS = 10  # /server_info waits for the scheduler, which may be busy.
_ADAPTER_RETRY_SECS = 30.0  # A load that a worker has refused is repeated this often.
_FIRST_SECS = 5  # Workers that a new router meets within this time count as equally old.


class UnfitError(ValueError):
    """A worker answers, but does not belong in this fleet."""


class MovedError(Exception):
    """The worker serves another model, and a new object for it has joined that model's fleet.

    Nothing that the old object knew, such as its place in a ledger, holds there.
    """


class Reader:
    """Turns one worker's answers into its description and into entries of the ledger.

    `read` asks for everything, and `poll` only for what changes while a process lives. Both raise OSError if the worker
    does not answer. Calls of the two must not overlap.
    """

    def __init__(
        self,
        worker: Worker,
        args: RouterArgs,
        ledger: Ledger,
        adapters: Adapters,
        restarts: Restarts,
        epoch: float,
        ask_peers: Callable[[], Awaitable[None]],
        check_model: Callable[[Worker, ServerInfo], None],
    ) -> None:
        self.answers = 0  # This grows whenever the worker's HTTP side answers, whatever its scheduler does.
        self._ask_peers, self._check_model = ask_peers, check_model
        self._worker, self._args, self._ledger = worker, args, ledger
        self._adapters, self._restarts, self._epoch = adapters, restarts, epoch
        self._old_names = False  # Before 0.5.6, the routes were /get_server_info and /get_model_info.
        self._outputs = 0
        self._caught_up_at = 0.0
        self._last_relabel: tuple[Process, str] | None = None

    async def is_same_process(self) -> bool:
        """A quick answer, which does not wait for the scheduler. False may only mean that the engine cannot tell."""
        started = await self._read_loads()
        return started is not None and started == self._worker.info.started

    async def read(self, was_down: bool) -> bool:
        """Returns whether the process is a new one. Raises UnfitError and MovedError too."""
        worker, asked_at = self._worker, self._ledger.clock
        started = await self._read_loads()
        info, needs_auth = await self._read_info(started)
        label = await self._read_label(info)
        self._check_fit(info)
        process = worker.process
        is_new = process is None or worker.needs_auth > needs_auth
        is_new = is_new or info.restarted_since(worker.info, was_down or self._is_relaunch(label))
        if is_new:
            self._check_model(worker, info)
        worker.describe(info, needs_auth)
        if is_new or not worker.is_up:
            await self._ask_peers()  # They may have been updated since their last poll.
        if is_new or process is None:
            self._begin(info, label or info.launch)
        elif label is not None:
            self._observe(label, asked_at)
            if not worker.is_up:
                self._ledger.join(process, self._ledger.reported(process))
        await self._list_adapters(is_new)
        await self._catch_up_on_adapters()
        return is_new

    async def poll(self) -> bool:
        """Returns False if another process may be answering, so that the worker must be read."""
        worker, asked_at = self._worker, self._ledger.clock
        started = await self._read_loads()
        if None not in (started, worker.info.started) and started != worker.info.started:
            return False
        info = (await self._read_info(started))[0] if worker.info.tokenizers > 1 else worker.info
        label = await self._read_label(info)
        if info.restarted_since(worker.info, self._is_relaunch(label)):
            return False
        if label is not None and self._is_relaunch(label) and started is None:
            return False
        if label is not None:
            self._observe(label, asked_at)
        if info.has_lora:
            await self._list_adapters(is_new=False)
        if time.monotonic() - self._caught_up_at > _ADAPTER_RETRY_SECS and self._adapters.lacks_some(worker):
            await self._catch_up_on_adapters()
        return True

    async def _catch_up_on_adapters(self) -> None:
        problem, self._caught_up_at = await self._adapters.catch_up(self._worker), time.monotonic()
        if problem:
            raise UnfitError(problem)

    async def fetch_report(self) -> None:
        """Ask for the loads alone, beside whatever else is being read."""
        with suppress(OSError):
            await self._read_loads()

    async def fetch_label(self) -> bool:
        """Bring the ledger up to date now, beside whatever else is being read. Returns whether the worker told it."""
        asked_at = self._ledger.clock
        label = await self._read_label(self._worker.info)
        if label is not None and self._is_relaunch(label):
            self._worker.recheck()
            return False
        if label is not None:
            self._observe(label, asked_at)
        return label is not None

    async def relabel(self, authorization: bytes, again: bool) -> None:
        """Give the worker the label that the ledger owes it. Without `again`, a refusal is not asked for twice."""
        process = self._worker.process
        version = process and self._ledger.owed_version(process)
        if process is None or version is None or (self._last_relabel == (process, version) and not again):
            return
        body = orjson.dumps({"new_version": version, "abort_all_requests": False})
        reply = await self._worker.call(
            "POST", b"/update_weight_version", body, access="admin", authorization=authorization, timeout=_READ_SECS
        )
        self._last_relabel = None if reply.status == 200 else (process, version)
        if reply.status == 200:
            self._ledger.relabelled(process, version)
        else:
            log.warning("%s gives %d when asked to take the label %s", self._worker.url, reply.status, version)

    def _is_relaunch(self, label: Label | None) -> bool:
        """Whether the label has gone back to that of the launch. Behind a proxy, a restart may show in nothing else."""
        process = self._worker.process
        return process is not None and label == process.launch != self._ledger.reported(process)

    def _begin(self, info: ServerInfo, label: Label) -> None:
        worker, now = self._worker, time.time()
        started = info.started or (self._epoch if now - self._epoch < _FIRST_SECS else now)
        launch = Label(label.version and (info.launch.version or DEFAULT), info.launch.path or label.path)
        process = Process(worker.url, info.started or info.startup_times or made_up_serial(), launch, started)
        if info.tokenizers > 1 and label.version is None:
            log.warning("%s has several tokenizer processes, so its direct weight updates cannot be seen", worker.url)
        self._ledger.join(process, label)
        worker.begin(process)
        self._restarts.note_begun(worker)

    def _observe(self, label: Label, asked_at: int) -> None:
        worker = self._worker
        if worker.process is not None and self._ledger.observe(worker.process, label, asked_at):
            log.info("%s now has weight_version %s and model_path %s", worker.url, *label)
            worker.lose_cache()

    async def _read_loads(self) -> float | None:
        """Returns the start time of the process, if it tells. Counters that have moved count as output."""
        worker, pool = self._worker, self._worker.pool
        fields = (await worker.ask(LOADS)).fields()
        self.answers += 1
        worker.note_report(report := Report.of(fields, worker.report, time.monotonic()))
        # Output since the last poll accounts for the counters, and the worker may have frozen after it.
        if report is not None and report.has_stepped and pool.outputs == self._outputs:
            pool.hear()
        self._outputs = pool.outputs
        started = fields.get("process_start_time")
        return float(started) if isinstance(started, int | float) else None

    async def _ask_by_either_name(self, name: bytes, timeout: float | None = None) -> tuple[int, dict[str, Any]]:
        for old in (self._old_names, not self._old_names):
            reply = await self._worker.ask((b"/get_" if old else b"/") + name, timeout)
            if reply.status != 404:
                self._old_names = old
                break
        if reply.status >= 500:
            raise ConnectionError(f"/{name.decode()} gives {reply.status}")
        return reply.status, reply.fields() if reply.status == 200 else {}

    async def _read_info(self, started: float | None) -> tuple[ServerInfo, bool]:
        """Also returns whether the worker wants a key."""
        status, fields = await self._ask_by_either_name(b"server_info", _READ_SECS)
        if status == 404:
            raise UnfitError("it has no /server_info, so it is no SGLang server; of several nodes, list only the first")
        if status == 401 and self._worker.api_key:
            raise UnfitError("it refuses the api_key that it was added with")
        if status == 401 and self._args.api_key:
            raise UnfitError("it refuses the router's --api-key")
        if status != 200 and self._worker.process is None:
            log.warning("%s gives %d for /server_info, so it is taken as listed", self._worker.url, status)
        try:
            return ServerInfo.of(fields, started), status == 401
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UnfitError("it does not answer /server_info as SGLang does") from None

    async def _read_label(self, info: ServerInfo) -> Label | None:
        if info.tokenizers > 1:  # Only the tokenizer process that took an update knows of it, but the scheduler does.
            return info.scheduler_label
        status, fields = await self._ask_by_either_name(b"model_info")
        if status != 200:
            return None
        self._worker.rename(str(fields.get("served_model_name") or fields.get("model_path") or "") or None)
        return Label.of(fields)

    async def _list_adapters(self, is_new: bool) -> None:
        """An engine leaves out the adapters that it has evicted, though it would load them again when asked."""
        worker = self._worker
        reply = await worker.ask(b"/v1/models")
        cards = reply.fields().get("data")
        if isinstance(cards, list) and cards and isinstance(cards[0], dict):
            worker.note_card(cards[0])
        if is_new or isinstance(cards, list):
            listed = {str(card.get("id")) for card in (cards or [])[1:] if isinstance(card, dict)}
            kept = worker.info.launch_adapters if is_new else worker.info.launch_adapters & worker.adapters
            worker.list_adapters(frozenset({*listed, *kept, *worker.engine.loaded}))

    def _check_fit(self, info: ServerInfo) -> None:
        worker = self._worker
        if info.rust_frontend and info.ranks > 1:
            raise UnfitError(
                "it runs the Rust front end (SGLANG_RUST_SERVER=1) with several ranks, each on a port of its own"
            )
        if info.role is None or info.role == worker.role or Reason.SWITCHING in worker.reasons:
            return
        # A restart undoes a role switch. A new router meets a switched worker under the role of its launch.
        if worker.listed_role not in (info.role, info.launch_role):
            role, listed = ROLE_NAMES[info.role], ROLE_NAMES[worker.role]
            raise UnfitError(f"it runs as a {role} worker, but was given as a {listed} worker")
        worker.take_role(info.role)
