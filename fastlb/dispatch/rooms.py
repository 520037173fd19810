"""Bootstrap rooms, and the fields that bring two workers together in them."""

import random

import orjson

from ..fleet.worker import Endpoint
from ..protocol.request import RequestInfo


class Rooms:
    """Hands out rooms that no running pair has. Item i of a batch takes room + i, so the rooms are spaced."""

    def __init__(self, names_every_rank: bool) -> None:
        self._names_every_rank = names_every_rank
        self._bits = random.Random().getrandbits  # Trainers seed the shared generator, and then fork.
        self._next = self._bits(62)

    def edits(self, info: RequestInfo, prefill: Endpoint, decode: Endpoint) -> tuple[bytes, bytes]:
        """The router's fields for each leg."""
        worker = prefill.worker
        is_spread = info.size > 1 and not self._names_every_rank  # The engines spread a batch over their ranks.
        rank = None if is_spread else prefill.rank
        ranks = 1 if rank is None else worker.info.ranks
        room = (self._next & worker.room_mask & decode.worker.room_mask) + 1
        # Prefill's rank follows room % ranks, which even steps would tie to a round-robin choice of worker.
        self._next += (info.size + 1) * ranks + self._bits(6)
        peer = worker.bootstrap.edits_for(decode.worker.info, decode.worker.dialer, worker.process)
        if rank is None:
            both = to_prefill = b"%b%d" % (peer, room)
        else:
            room += (rank - room) % ranks
            rooms = orjson.dumps([room + item * ranks for item in range(info.size)] if info.room_list else room)
            both = b'%b%b,"disagg_prefill_dp_rank":%d' % (peer, rooms, rank)
            to_prefill = both + _rank_edits(prefill)
        return to_prefill, both if is_spread or decode.rank is None else both + _rank_edits(decode)

    def edits_alone(self, info: RequestInfo, endpoint: Endpoint) -> bytes:
        """The router's fields for a worker that serves alone. A plain worker gets any rank that the client named."""
        if endpoint.rank is not None and self._names_every_rank:
            return _rank_edits(endpoint)
        if info.rank_edits and endpoint.worker.role == "regular":
            return info.rank_edits
        if endpoint.rank is None or info.size * info.samples > 1 or info.needs.plain_only:
            return b""
        return _rank_edits(endpoint)


def _rank_edits(endpoint: Endpoint) -> bytes:
    return b"" if endpoint.rank is None else b',"routed_dp_rank":%d' % endpoint.rank
