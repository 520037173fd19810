"""Bootstrap rooms, and the fields that bring two workers together in them."""

import random

import orjson

from ..fleet.connect import ip_of
from ..fleet.worker import Endpoint, Worker
from ..protocol.request import RequestInfo


class Rooms:
    """Hands out rooms that no running pair has. Item i of a batch takes room + i, so the rooms are spaced."""

    def __init__(self) -> None:
        self._bits = random.Random().getrandbits  # Trainers seed the shared generator, and then fork.
        self._next = self._bits(62)

    def edits(self, info: RequestInfo, prefill: Endpoint, decode: Endpoint) -> tuple[bytes, bytes]:
        """The router's fields for each leg."""
        worker, rank = prefill.worker, prefill.rank
        ranks = 1 if rank is None else worker.info.ranks
        room = (self._next & worker.room_mask & decode.worker.room_mask) + 1
        # Prefill's rank follows room % ranks, which even steps would tie to a round-robin choice of worker.
        self._next += (info.size + 1) * ranks + self._bits(6)
        peer = _as_seen_by(decode.worker, worker) if worker.is_named_locally else worker.bootstrap_edits
        if rank is None:
            both = to_prefill = b"%b%d" % (peer, room)
        else:
            room += (rank - room) % ranks
            rooms = orjson.dumps([room + item * ranks for item in range(info.size)] if info.room_list else room)
            both = b'%b%b,"disagg_prefill_dp_rank":%d' % (peer, rooms, rank)
            to_prefill = both + rank_edits(prefill)
        return to_prefill, both if decode.rank is None else both + rank_edits(decode)


def rank_edits(endpoint: Endpoint) -> bytes:
    return b"" if endpoint.rank is None else b',"routed_dp_rank":%d' % endpoint.rank


def _as_seen_by(decode: Worker, prefill: Worker) -> bytes:
    """A decode worker on another machine finds the router's `localhost` at the address that the router has there."""
    own_ip = decode.dialer.own_ip
    is_remote = own_ip != "127.0.0.1" and not getattr(ip_of(own_ip), "is_loopback", True)
    return prefill.bootstrap_edits_at(own_ip) if is_remote else prefill.bootstrap_edits
