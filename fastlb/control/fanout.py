"""Calling many workers at once, and answering as one server would."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

import orjson

from ..fleet.fleet import Fleet
from ..fleet.fleets import Fleets
from ..fleet.worker import Worker
from ..http.errors import ConnectError, HttpError
from ..http.fetch import Reply
from ..protocol.dialects import DIALECTS

_STRAGGLER_SECS = _PING_SECS = 5
QUICK_SECS = 30  # A call that only reads gets this long.


@dataclass(frozen=True)
class Outcome:
    worker: Worker
    reply: Reply
    error: OSError | None = None

    @property
    def ok(self) -> bool:
        return self.reply.status < 300 and self.reply.fields().get("success") is not False

    @property
    def unsent(self) -> bool:
        return isinstance(self.error, ConnectError)

    @property
    def why(self) -> str:
        if self.error is not None:
            return str(self.error)
        fields = self.reply.fields()
        said = fields.get("message") or fields.get("error_message") or fields.get("error") or fields.get("detail")
        text = said.get("message") if isinstance(said, dict) else said or self.reply.body.decode(errors="replace")
        return f"{self.reply.status} {str(text).strip()[:1000]}".strip()


async def outcome_of(worker: Worker, call: Awaitable[Reply]) -> Outcome:
    try:
        return Outcome(worker, await call)
    except OSError as error:
        return Outcome(worker, Reply(504 if isinstance(error, TimeoutError) else 502), error)


async def fan_out(workers: Iterable[Worker], call: Callable[[Worker], Awaitable[Reply]]) -> list[Outcome]:
    """Call all workers at once. There is no cap, because in a collective call each waits for the others."""
    return await asyncio.gather(*(outcome_of(worker, call(worker)) for worker in workers))


async def fan_out_together(
    workers: list[Worker],
    call: Callable[[Worker], Awaitable[Reply]],
    patience: Callable[[Outcome, float], float | None],
) -> list[Outcome]:
    """Fan out, and give up on stragglers. `patience` gets each outcome and its time, and may set the rest a limit."""
    loop, limits = asyncio.get_running_loop(), set[asyncio.Timeout]()
    started = loop.time()

    async def limited(worker: Worker) -> Outcome:
        try:
            async with asyncio.timeout(None) as limit:
                limits.add(limit)
                outcome = await outcome_of(worker, call(worker))
        except TimeoutError:
            return Outcome(worker, Reply(504), TimeoutError("it had not answered long after another worker had"))
        finally:
            limits.discard(limit)
        if (seconds := patience(outcome, loop.time() - started)) is not None:
            for other in limits:
                if other.when() is None:
                    other.reschedule(loop.time() + seconds)
        return outcome

    return await asyncio.gather(*map(limited, workers))


async def fan_out_collective(workers: list[Worker], call: Callable[[Worker], Awaitable[Reply]]) -> list[Outcome]:
    """Once one member has failed, the others get only a moment, since they may be waiting for it for ever."""
    return await fan_out_together(workers, call, lambda outcome, _: None if outcome.ok else _STRAGGLER_SECS)


async def ping(workers: list[Worker], scheduler: bool = False) -> list[Outcome]:
    """The HTTP side alone answers /ping, while /server_info needs the scheduler too."""
    target, limit = (b"/server_info", 2 * _PING_SECS) if scheduler else (b"/ping", _PING_SECS)
    return await fan_out(workers, lambda each: each.call("GET", target, authorization=each.client_key, timeout=limit))


def members(fleet: Fleet | Fleets) -> list[Worker]:
    if not (workers := fleet.known):
        raise HttpError(503, "No worker is up.")
    return workers


def naming(failed: list[Outcome]) -> dict[str, object]:
    """The field of a reply that names the workers that failed, if any did."""
    details = [{"url": each.worker.url, "status": each.reply.status, "message": each.why} for each in failed]
    return {"failed_workers": details} if details else {}


def failure_of(outcomes: list[Outcome], status: int | None = None) -> Reply | None:
    """A reply that names each worker that failed and why, if any did."""
    failed = [outcome for outcome in outcomes if not outcome.ok]
    if not failed:
        return None
    statuses = {max(outcome.reply.status, 400) for outcome in failed}
    status = status or (statuses.pop() if len(statuses) == 1 else 502)
    message = "; ".join(f"{outcome.worker.url}: {outcome.why}" for outcome in failed)
    return Reply.of(
        orjson.loads(DIALECTS["sglang"].error_body(status, message)) | {"error_message": message, **naming(failed)},
        status,
    )


def as_one(outcomes: list[Outcome]) -> Reply:
    return failure_of(outcomes) or outcomes[0].reply
