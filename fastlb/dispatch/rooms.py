"""Bootstrap rooms, and the fields that bring two workers together in them."""

import random
from typing import Final

import orjson

from ..fleet.connect import is_loopback
from ..fleet.worker import Endpoint, Worker
from ..protocol.request import RequestInfo

_FASTEST_START_SECS: Final = 10  # No engine serves sooner than this after its process has started.


class Rooms:
    """Hands out rooms that no running pair has. Item i of a batch takes room + i, so the rooms are spaced."""

    def __init__(self, pins_every_request: bool) -> None:
        self._pins_every_request = pins_every_request
        self._bits = random.Random().getrandbits  # Trainers seed the shared generator, and then fork.
        self._next = self._bits(62)

    def edits(self, info: RequestInfo, prefill: Endpoint, decode: Endpoint) -> tuple[bytes, bytes]:
        """The router's fields for each leg."""
        worker = prefill.worker
        is_spread = info.size > 1 and not self._pins_every_request  # The engines spread a batch over their ranks.
        rank = None if is_spread else prefill.rank
        ranks = 1 if rank is None else worker.info.ranks
        room = (self._next & worker.room_mask & decode.worker.room_mask) + 1
        # Prefill's rank follows room % ranks, which even steps would tie to a round-robin choice of worker.
        self._next += (info.size + 1) * ranks + self._bits(6)
        peer = worker.bootstrap_edits
        if worker.is_named_locally or _may_be_mistaken(decode.worker, worker):
            peer = _as_seen_by(decode.worker, worker)
        if rank is None:
            both = to_prefill = b"%b%d" % (peer, room)
        else:
            room += (rank - room) % ranks
            rooms = orjson.dumps([room + item * ranks for item in range(info.size)] if info.room_list else room)
            both = b'%b%b,"disagg_prefill_dp_rank":%d' % (peer, rooms, rank)
            to_prefill = both + _rank_edits(prefill)
        if info.count_edits and worker.address.scheme != "grpc":
            to_prefill += info.count_edits
        return to_prefill, both if is_spread or decode.rank is None else both + _rank_edits(decode)

    def edits_alone(self, info: RequestInfo, endpoint: Endpoint) -> bytes:
        """The router's fields for a worker that serves alone. A plain worker gets any rank that the client named."""
        if endpoint.rank is not None and self._pins_every_request:
            return _rank_edits(endpoint)
        if info.rank_edits and endpoint.worker.role == "regular":
            return info.rank_edits
        if endpoint.rank is None or info.size * info.samples > 1 or info.needs.plain_only:
            return b""
        return _rank_edits(endpoint)


def _rank_edits(endpoint: Endpoint) -> bytes:
    return b"" if endpoint.rank is None else b',"routed_dp_rank":%d' % endpoint.rank


def _may_be_mistaken(decode: Worker, prefill: Worker) -> bool:
    """Whether decode may have known an earlier process at prefill's address, even before this router started."""
    ours, theirs = prefill.info.started, decode.info.started
    return prefill.has_predecessor or (ours is not None and theirs is not None and ours - theirs > _FASTEST_START_SECS)


def _as_seen_by(decode: Worker, prefill: Worker) -> bytes:
    """The bootstrap fields for a decode worker that the usual `bootstrap_host` would mislead."""
    usual = host = prefill.bootstrap_host
    # A decode worker on another machine finds the router's `localhost` at the address that the router has there.
    if prefill.is_named_locally and not is_loopback(decode.dialer.own_ip or "localhost"):
        host = decode.dialer.own_ip
    # Decode keeps a prefill worker's transfer ports under the text of `bootstrap_host` for as long as that address
    # answers its heartbeats, which after a quick restart is for ever. It uses the text only in URLs, so a user name
    # before the host makes it look the ports up again, and changes nothing else. An IPv6 address cannot take one.
    if prefill.process is not None and _may_be_mistaken(decode, prefill) and ":" not in host:
        host = f"{int(prefill.process.started)}@{host}"
    return prefill.bootstrap_edits if host == usual else prefill.bootstrap_edits_at(host)
