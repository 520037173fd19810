"""A store in memory, for replicas that share one loop."""

import asyncio


class MemoryStore:
    name = "memory"

    def __init__(self, world, replica):
        self._world, self._replica = world, replica
        self._listeners, self._rows = vars(world).setdefault("store", ({}, {}))

    def _tell_others(self, method, *arguments):
        for replica, listener in self._listeners.items():
            if replica != self._replica:
                self._world.call_later(0.001, getattr(listener, method), *arguments)

    async def connect(self, listener):
        self._listeners[self._replica] = listener
        self._tell_others("replicas_changed")
        return 1

    async def load_rows(self):
        return [row for row in self._rows.values() if row.value]

    async def load_homes(self):
        return []

    async def save(self, batch, format):
        self._rows.update({row.key: row for row in batch.rows})
        self._tell_others("saved", batch)

    async def publish(self, gossip):
        self._tell_others("published", self._replica, gossip)

    async def beat(self):
        return {replica: 0 for replica in self._listeners if replica != self._replica}

    async def listen(self):
        await asyncio.Future()

    async def disconnect(self):
        self._listeners.pop(self._replica, None)

    close = disconnect
