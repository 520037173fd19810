"""The simulated workers of a replay, behind real sockets."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial

from perf.engine.engine import Engine, Network, Role
from perf.engine.rank import Job
from perf.engine.server import BOOTSTRAP_PORT, Connection, Json, Server
from perf.engine.spec import Request, Spec
from perf.engine.timeline import LiveTimeline

_RID = "replay-"


class Fleet:
    """The workers of one replay, and the record of every job that they ran. They know a request by its `rid`."""

    def __init__(
        self,
        requests: Sequence[Request],
        workers: int,
        spec: Spec,
        timeline: LiveTimeline,
        reports_loads: bool,
        is_plain: bool = False,
    ) -> None:
        self.jobs: dict[int, Job] = {}
        self.ended_at: dict[int, float] = {}  # Both workers had answered the request in full at this time.
        self._requests, self._timeline = requests, timeline
        roles: list[Role] = ["plain" if is_plain else "prefill"] * workers
        roles += [] if is_plain else ["decode"] * max(workers // 2, 1)
        network = Network(timeline)
        self._servers = [_Recorded(self, Engine(role, spec, network), reports_loads) for role in roles]

    async def listen(self, stack: AsyncExitStack) -> list[str]:
        """Start the workers, and return the router flags that name them."""
        flags, loop = (
            ["--worker-urls" if self._servers[0].engine.role == "plain" else "--pd-disaggregation"],
            asyncio.get_running_loop(),
        )
        for server in self._servers:
            listener = await loop.create_server(partial(Connection, server), "127.0.0.1", 0, backlog=4096)
            stack.callback(listener.close)
            url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
            flags += {"prefill": ["--prefill", url, str(BOOTSTRAP_PORT)], "decode": ["--decode", url], "plain": [url]}[
                server.engine.role
            ]
        return flags

    def request_in(self, body: Json) -> Request | None:
        number = _number_in(body)
        return None if number is None else self._requests[number]

    def record(self, body: Json, job: Job) -> None:
        if (number := _number_in(body)) is not None:
            self.jobs[number], self.ended_at[number] = job, self._timeline.now


class _Recorded(Server):
    def __init__(self, fleet: Fleet, engine: Engine, reports_loads: bool) -> None:
        super().__init__(engine, fleet.request_in, reports_loads)
        self._fleet = fleet

    def tell(self, connection: Connection, body: Json, job: Job) -> None:
        super().tell(connection, body, job)
        if job.ending is not None and job.ending.reason == "length":
            self._fleet.record(body, job)


def _number_in(body: Json) -> int | None:
    rid = str(body.get("rid"))
    return int(rid.removeprefix(_RID)) if rid.startswith(_RID) else None
