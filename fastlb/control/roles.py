"""Turning a prefill worker into a decode worker, or back."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Any

import msgspec

from ..dispatch.dispatcher import Dispatcher
from ..fleet.fleet import Fleet
from ..fleet.info import ServerInfo
from ..fleet.reader import UnfitError
from ..fleet.reasons import WAIT
from ..fleet.registry import Registry
from ..fleet.worker import Worker
from ..formats.records import Added
from ..http.errors import HttpError
from ..http.fetch import Reply
from ..options import word
from ..roles import Role
from ..state import State
from .fanout import Outcome, outcome_of
from .membership import Port
from .request import AdminRequest

_RETRY_SECS = 0.25
_ROLES: dict[str, Role] = {"prefill": "prefill", "decode": "decode"}


class _Wish(msgspec.Struct, kw_only=True):
    """What the router reads of a call to one worker's own route."""

    new_role: str
    force: bool = False


class _Switch(_Wish, kw_only=True):
    worker_url: str
    bootstrap_port: Port | None = None
    decode_cuda_graph_bs: Any = None
    decode_cuda_graph_memory_gb: Any = None
    drain: bool = True
    drain_timeout_secs: float = 300


class Roles:
    """Switches one worker at a time. The worker gets no requests from the call's start until it has been read again."""

    def __init__(self, registry: Registry, fleet: Fleet, dispatcher: Dispatcher, state: State) -> None:
        self._registry, self._fleet, self._dispatcher, self._state = registry, fleet, dispatcher, state
        self._one_at_a_time = asyncio.Lock()

    async def switch_role(self, request: AdminRequest) -> Reply:
        fleet, switch = self._fleet, request.read(_Switch)
        if (role := _ROLES.get(word(switch.new_role))) is None:
            raise HttpError(400, f"new_role must be prefill or decode, not {switch.new_role!r}.")
        try:
            stranger = self._registry.create(switch.worker_url, role)
        except ValueError as error:
            raise HttpError(400, str(error)) from None
        async with self._one_at_a_time:
            worker = fleet.workers.get(stranger.url, stranger)
            await self.refuse_harm(request, worker)
            async with self._state.switching(worker):
                outcome = await self._ask_worker(request, worker, role, switch)
                if outcome.ok:
                    port = switch.bootstrap_port or worker.bootstrap.given_port
                    fleet.amend(worker, role=role, bootstrap_port=port, role_unknown=None)
                elif not _changed_nothing(outcome):
                    why = f"its role switch failed half way ({outcome.why}); restart or readmit it"
                    fleet.amend(worker, role_unknown=why)
            await fleet.look_at(worker)
            if outcome.ok and worker is stranger:
                try:
                    await self._registry.add(worker.url, Added(role, None, switch.bootstrap_port, None))
                except UnfitError as error:
                    raise HttpError(400, f"It switched, but cannot join: {error}") from None
        if outcome.error is not None or not outcome.reply.fields():
            raise HttpError(
                502 if outcome.error or outcome.ok else outcome.reply.status, f"{worker.url}: {outcome.why}"
            )
        return outcome.reply

    async def refuse_harm(self, request: AdminRequest, worker: Worker) -> None:
        """Raises HttpError if the switch would stop the fleet, end the engine or empty a cache that others use."""
        wish = request.read(_Wish)
        if wish.force or request.is_forced:
            return
        info = worker.info if worker.process else await _info_of(request, worker)
        role = _ROLES.get(word(wish.new_role))
        if role is None or role == (worker.role if worker.process else info.role):
            return
        if self._is_last(worker):
            harm = f"it is the last {worker.role} worker that can serve, so every request would fail"
        elif info.traits.caches and info.has_shared_cache:
            harm = "it would clear its HiCache storage backend, with all that other workers keep there"
        elif info.traits.caches and (info.launch_role, role) == ("prefill", "decode") and not info.older_than(1):
            harm = "as a decode worker it would exit on a repeated prompt, since it runs without --disable-radix-cache"
        else:
            return
        raise HttpError(409, f'{worker.url} was not switched: {harm}. Send "force": true to switch it all the same.')

    def _is_last(self, worker: Worker) -> bool:
        """Whether no other worker of its role is well, or none of those has a partner."""
        lineup = self._fleet.lineup
        if worker not in lineup.standings or worker.role == "regular":
            return False
        others = [each for each in lineup.standings.values() if each.worker.role == worker.role]
        if not any(each.worker is not worker and each.reasons.keys() <= WAIT for each in others):
            return True
        return bool(lineup.prefill) and not lineup.only(worker, lambda each: each.worker is not worker).prefill

    async def _ask_worker(self, request: AdminRequest, worker: Worker, role: Role, switch: _Switch) -> Outcome:
        graphs = {name: getattr(switch, name) for name in ("decode_cuda_graph_bs", "decode_cuda_graph_memory_gb")}
        body = {"new_role": role} | {name: value for name, value in graphs.items() if value is not None}
        deadline = monotonic() + (switch.drain_timeout_secs if switch.drain else 0)
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline - monotonic()):
                await self._dispatcher.changes.until(lambda: not worker.load)
        while True:  # The engine may have other clients, and it tells nobody when it turns idle.
            outcome = await outcome_of(worker, request.forward(worker, document=body))
            if outcome.ok or "not idle" not in outcome.why.lower() or monotonic() >= deadline:
                return outcome
            await asyncio.sleep(_RETRY_SECS)


async def _info_of(request: AdminRequest, worker: Worker) -> ServerInfo:
    """Read a worker that is no member. One that does not answer will not take the switch either."""
    outcome = await outcome_of(worker, request.forward(worker, b"/server_info", {}, method="GET", access="normal"))
    return ServerInfo.of(outcome.reply.fields(), None)


def _changed_nothing(outcome: Outcome) -> bool:
    safe = outcome.reply.fields().get("safe_to_restore")
    return outcome.unsent or safe is True or (safe is None and 400 <= outcome.reply.status < 500)
