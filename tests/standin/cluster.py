"""What engines share behind the router's back: bootstrap rooms and weight-update groups."""

import asyncio
import itertools
from collections import defaultdict
from contextlib import contextmanager

from .engine import Engine


class Room:
    """Where one sequence's KV passes from prefill to decode. Neither side learns that the other has left."""

    def __init__(self):
        self.occupants = set()
        self.decode_arrived = asyncio.Event()
        self.transferred = asyncio.Event()
        self.kv = None
        self.prefill_job = None


class Cluster:
    def __init__(self):
        self.engines = []
        self.violations = []  # whatever would have crashed or hung a real engine
        self.files = {}  # A checkpoint that is not listed here holds weights that are named after its path.
        self._rooms = defaultdict(Room)
        self._collectives = defaultdict(lambda: (set(), asyncio.Event()))
        self._bootstrap_ports = itertools.count(9100)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for engine in self.engines:
            await engine.close()

    async def start(self, role="plain", **settings):
        """Start a "plain", "prefill" or "decode" engine. See `Engine` for the settings."""
        engine = Engine(self, role, **{"bootstrap_port": next(self._bootstrap_ports), **settings})
        self.engines.append(engine)
        await engine.start()
        return engine

    def read_checkpoint(self, path):
        return self.files.get(path, path)

    def is_blocked(self, port):
        return any(each.bootstrap_blocked and each.bootstrap_port == port for each in self.engines)

    @contextmanager
    def room(self, host, port, number, role):
        key = host.strip("[]").replace("localhost", "127.0.0.1"), port, number
        room = self._rooms[key]
        if role in room.occupants or (room.kv and role == "prefill"):
            self.violations.append(f"two {role} sequences share room {number}")
        room.occupants.add(role)
        try:
            yield room
        finally:
            room.occupants.discard(role)
            if not room.occupants:
                self._rooms.pop(key, None)

    async def collective(self, name, ranks, world_size):
        """Return once every rank but the trainer's 0 has called."""
        present, complete = self._collectives[name]
        if present & set(ranks) or not set(ranks) <= set(range(1, world_size)):
            self.violations.append(f"ranks {list(ranks)} do not fit {name} of size {world_size}, which has {present}")
        present.update(ranks)
        if len(present) == world_size - 1:
            del self._collectives[name]
            complete.set()
        try:
            await complete.wait()
        finally:
            present.difference_update(ranks)
