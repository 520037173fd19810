"""Bootstrap rooms, and the fields that bring two workers together in them."""

import random

import orjson

from ..fleet.worker import Seat
from ..protocol.job import Job


class Rooms:
    def __init__(self) -> None:
        self._bits = random.Random().getrandbits  # our own: trainers seed the shared one, and fork
        self._next = self._bits(62)

    def edits(self, job: Job, prefill: Seat, decode: Seat) -> tuple[bytes, bytes]:
        """The router's fields for each leg. Item i of a batch takes room + i."""
        worker = prefill.worker
        ranks = 1 if prefill.rank is None else worker.card.ranks
        # Prefill's rank follows room % ranks, which even steps would tie to a round-robin choice of worker.
        room = (self._next & worker.room_mask & decode.worker.room_mask) + 1
        self._next += (job.size + 1) * ranks + self._bits(6)
        if prefill.rank is None:
            both = to_prefill = b"%b%b%d" % (job.pair_edits, worker.bootstrap_edits, room)
        else:
            room += (prefill.rank - room) % ranks
            rooms = orjson.dumps([room + item * ranks for item in range(job.size)] if job.room_list else room)
            both = b'%b%b%b,"disagg_prefill_dp_rank":%d' % (job.pair_edits, worker.bootstrap_edits, rooms, prefill.rank)
            to_prefill = both + rank_edits(prefill)
        return to_prefill, both if decode.rank is None else both + rank_edits(decode)


def rank_edits(seat: Seat) -> bytes:
    return b"" if seat.rank is None else b',"routed_dp_rank":%d' % seat.rank
