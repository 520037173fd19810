"""One engine: its ranks, and its half of a pair. This module does no I/O."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Literal

from .rank import Ending, Job, Rank
from .scheduler import Scheduler
from .spec import Spec
from .timeline import Action, Timeline

Role = Literal["prefill", "decode", "plain"]

PARTNER_SECONDS = 300  # Each side of a pair waits this long for the other.
HANDSHAKE_SECONDS = 15  # Decode tries this long to reach prefill.
_BY_REQUEST = "Aborted by AbortReq."
_BY_DECODE = "Aborted by decode-side abort notification."
_FAILURES = {"bootstrap": "Prefill bootstrap", "prealloc": "Decode handshake", "transfer": "Decode transfer"}


@dataclass
class Room:
    prefill: "tuple[Engine, Job] | None" = None
    decode: "tuple[Engine, Job] | None" = None


class Network:
    """What engines share behind the router's back."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.rooms: defaultdict[int | None, Room] = defaultdict(Room)


class Engine:
    """Decode reserves memory for a whole prompt before prefill may start it, and keeps it to the last token.

    While a step runs, a prefill engine answers nothing: a prompt whose transfer has ended waits for the end of that
    step. Errors have SGLang's words, since a router reads them.
    """

    def __init__(self, role: Role, spec: Spec, network: Network) -> None:
        self.role, self.spec, self.timeline = role, spec, network.timeline
        self.weights = ""
        self.jobs: dict[Job, None] = {}
        self.lost_ranks: set[int] = set()
        self.is_reachable = True  # Otherwise its handshakes fail.
        self.can_transfer = True
        memory = spec.decode_tokens if role == "decode" else spec.cache_tokens
        self.ranks = [Rank(memory, spec.slots) for _ in range(spec.ranks)]
        groups = [self.ranks] if spec.dp_attention else [[rank] for rank in self.ranks]
        self.schedulers = [Scheduler(group, spec, self.timeline, self) for group in groups]
        self._scheduler_of = {rank: each for each in self.schedulers for rank in each.ranks}
        self._rooms = network.rooms
        self._turns = count()
        self._transferred: dict[Job, Ending] = {}

    def submit(self, job: Job) -> None:
        self.jobs[job] = None
        live = [number for number in range(len(self.ranks)) if number not in self.lost_ranks]
        turn = job.room if self.role == "prefill" and job.room is not None else next(self._turns)
        number = live[turn % len(live)] if job.wanted_rank is None else job.wanted_rank
        if number in live:
            job.rank = self.ranks[number]
            self._scheduler_of[job.rank].later(job.request.media_seconds, partial(self._receive, job, job.rank))
        else:
            self.end(job, Ending("abort", f"DP rank {number} is not active."))

    def abort(self, job: Job, why: str = _BY_REQUEST) -> None:
        partner = self._rooms[job.room].prefill if job.stage in ("prealloc", "transfer") else None
        if job.stage in _FAILURES:
            self.end(job, Ending("abort", f"{_FAILURES[job.stage]} failed for request with exception {why}", 500))
        else:
            self.end(job, Ending("abort", "Aborted"))
        if partner is not None and partner[1].stage == "bootstrap":
            partner[0].abort(partner[1], _BY_DECODE)

    def end(self, job: Job, ending: Ending) -> None:
        if job.ending is not None:
            return
        job.ending = ending
        del self.jobs[job]
        if job.rank is not None:
            scheduler = self._scheduler_of[job.rank]
            scheduler.decode()
            job.rank.move(job, None)
            job.rank.free(job)
            scheduler.later(0, lambda: None)
        if job.room in self._rooms:
            room = self._rooms[job.room]
            if all(side is None or side[1].ending for side in (room.prefill, room.decode)):
                del self._rooms[job.room]
        if ending.reason == "length" and self.role != "prefill":
            job.weights.append(self.weights)
        job.tell(job)

    def has_spoken(self, since: float) -> bool:
        """Whether a probe would have passed. On a full decode engine that runs nothing, it waits like any request."""
        for scheduler in self.schedulers:
            if scheduler.is_busy:
                if scheduler.busy_since > since:
                    return True
            elif any(rank.queues["running"] or not rank.queues["prealloc"] for rank in scheduler.ranks):
                return True
        return False

    def _receive(self, job: Job, rank: Rank) -> None:
        if job.ending is not None:
            return
        if self.role == "plain":
            rank.move(job, "waiting")
        elif self.role == "prefill":
            self._rooms[job.room].prefill = self, job
            rank.move(job, "bootstrap")
            self._time_out(job, "Bootstrapping")
            self._meet(job.room)
        else:
            self._rooms[job.room].decode = self, job
            rank.move(job, "prealloc")

    def _time_out(self, job: Job, waiting_in: str) -> None:
        stage = job.stage

        def give_up() -> None:
            if job.stage == stage:
                self.abort(job, f"Request {job.room} timed out after {PARTNER_SECONDS:.1f}s in KVPoll.{waiting_in}")

        self._later(job, PARTNER_SECONDS, give_up)

    def _later(self, job: Job, seconds: float, action: Action) -> None:
        assert job.rank is not None
        self._scheduler_of[job.rank].later(seconds, action)

    # The handshake and the transfer

    def reserved(self, job: Job) -> None:
        self._time_out(job, "WaitingForInput")
        self._meet(job.room)

    def _meet(self, number: int | None) -> None:
        room = self._rooms[number]
        if room.prefill is None or room.decode is None or room.decode[1].stage != "transfer":
            return
        (prefill, sent), (decode, received) = room.prefill, room.decode
        if prefill.is_reachable and decode.is_reachable:
            prefill._later(sent, self.spec.handshake_seconds, partial(prefill._enqueue, sent))
        else:  # Decode then has the very words of an abort, and cannot tell prefill.
            ending = Ending("abort", f"Decode handshake failed for request with exception {_BY_REQUEST}", 500)
            decode._later(received, HANDSHAKE_SECONDS, partial(decode.end, received, ending))

    def _enqueue(self, job: Job) -> None:
        if job.rank is not None and job.stage == "bootstrap":
            job.rank.move(job, "waiting")

    def computed(self, job: Job) -> None:
        assert job.rank is not None
        job.weights.append(self.weights)
        if self.role == "plain":
            self._run(job)
        else:
            job.rank.move(job, "sending")
            self._later(job, self.spec.transfer_seconds(job.request.tokens), partial(self._end_transfer, job, job.rank))

    def _end_transfer(self, job: Job, rank: Rank) -> None:
        if job.ending is not None or (partner := self._rooms[job.room].decode) is None:
            return
        decode, received = partner
        if received.ending is not None:
            self._transferred[job] = Ending("abort", _BY_DECODE)
        elif self.can_transfer and decode.can_transfer:
            self._transferred[job] = Ending("length")
            received.cached, received.weights = job.cached, list(job.weights)
            decode._later(received, 0, partial(decode._run, received))
        else:
            why = "for request with exception Decode instance could be dead"
            self._transferred[job] = Ending("abort", f"Prefill transfer failed {why}", 500)
            ending = Ending("abort", "Decode transfer failed for request with exception Failed to get kvcache", 500)
            decode._later(received, 0, partial(decode.end, received, ending))
        if not self._scheduler_of[rank].steps:
            self.between_steps([rank])

    def between_steps(self, ranks: list[Rank]) -> None:
        for job in [job for job in self._transferred if job.rank in ranks]:
            self.end(job, self._transferred.pop(job))

    def _run(self, job: Job) -> None:
        if job.rank is not None and job.ending is None:
            job.rank.move(job, "running")
            job.tell(job)
