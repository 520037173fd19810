"""Virtual time, and a network in memory. The routers run on the loop, and everything else on the timeline."""

import asyncio
import os
import random
import secrets
import time
from functools import partial
from types import SimpleNamespace

from perf.engine.timeline import Timeline

LATENCY = 0.0002
_SOCKET = SimpleNamespace(fileno=lambda: -1, setsockopt=lambda *_: None)
_Random = random.Random


class World(asyncio.BaseEventLoop):
    """Where a real loop would sleep, this one runs the timeline until something has arrived for a router."""

    current = None

    def __init__(self, seed):
        super().__init__()
        World.current = self
        self.timeline = Timeline()
        self.timeline.now = 1000.0
        self.chance = _Random(seed)  # The routers draw from this.
        self.listeners = {}  # Each port has the factory of its protocols.
        self.arrived = []
        self._stopped_until = 0.0
        self._deaf_turns = 0
        self._selector = self
        random.seed(seed)

    def time(self):
        return self.timeline.now

    def stop_routers(self, seconds):
        """As after SIGSTOP: when the routers go on, their timers run before they read anything."""
        self._stopped_until = self.time() + seconds

    def select(self, timeout):
        timeline = self.timeline
        if self._deaf_turns:
            self._deaf_turns -= 1
            return []
        deadline = timeline.now + (60 if timeout is None else timeout)
        while not self.arrived and timeline.next_at <= deadline and self._stopped_until <= timeline.now:
            timeline.run(timeline.next_at)
        if self._stopped_until > timeline.now:
            timeline.run(self._stopped_until)
            timeline.now, self._deaf_turns = self._stopped_until, 5
            return []
        if not self.arrived:
            timeline.now = deadline
        arrived, self.arrived = self.arrived, []
        return arrived

    def _process_events(self, arrived):
        for action in arrived:
            self.call_soon(action)

    def _write_to_self(self):
        pass

    async def create_connection(self, factory, host, port, **_):
        await asyncio.sleep(0)
        if port not in self.listeners:
            raise ConnectionRefusedError("connection refused")
        protocol = factory()
        return self.connect(protocol, self.listeners[port](), port), protocol

    def connect(self, routers, other, port):
        """Join a router's protocol to another. Returns the router's transport."""
        near = End(routers, port, lambda action: self.arrived.append(action))
        far = End(other, port, lambda action: self.timeline.at(self.time() + LATENCY, action))
        near.peer, far.peer = far, near
        routers.connection_made(near)
        other.connection_made(far)
        return near

    def spawn(self, script, result=None):
        """Run a generator on the timeline. It yields seconds to wait, or a function that is given how to go on."""
        try:
            step = script.send(result)
        except StopIteration:
            return
        if callable(step):
            step(partial(self.spawn, script))
        else:
            self.timeline.at(self.time() + step, partial(self.spawn, script))


class End(asyncio.Transport):
    """One end of a connection. `later` runs an action in the process that owns it."""

    def __init__(self, protocol, port, later):
        address = ("127.0.0.1", port)
        super().__init__({"socket": _SOCKET, "peername": address, "sockname": address})
        self._protocol, self._later = protocol, later
        self._unread = []
        self._is_paused = self._is_closing = self._has_eof = False

    def write(self, data):
        if data and not self._is_closing:
            self.peer._unread.append(bytes(data))
            if len(self.peer._unread) == 1:
                self.peer._later(self.peer._read)

    def _read(self):
        if self._unread and not (self._is_paused or self._is_closing):
            data, self._unread = b"".join(self._unread), []
            self._protocol.data_received(data)
        if self._has_eof and not (self._is_paused or self._is_closing):
            self._protocol.eof_received()
            self.close()

    def close(self):
        if not self._is_closing:
            self._is_closing = self.peer._has_eof = True
            self._later(partial(self._protocol.connection_lost, None))
            self.peer._later(self.peer._read)

    abort = close

    def is_closing(self):
        return self._is_closing

    def pause_reading(self):
        self._is_paused = True

    def resume_reading(self):
        self._is_paused = False
        self._later(self._read)

    def get_write_buffer_size(self):
        return 0

    def set_write_buffer_limits(self, high=None, low=None):
        pass

    def can_write_eof(self):
        return False


class Port:
    """Stands in for the router's listening sockets."""

    is_secure = False

    def __init__(self, protocol, *_):
        self._protocol = protocol

    async def bind(self, host, port):
        self._port, self.url = port, f"http://{host}:{port}"

    async def start(self):
        World.current.listeners[self._port] = self._protocol

    async def stop(self):
        World.current.listeners.pop(self._port, None)

    close = stop


def take_over():
    """Give this process the world's clock, chance and network. It must not have imported fastlb yet."""
    os.environ["FASTLB_COMPILED"] = "0"  # Compiled modules cannot be patched.
    time.monotonic = lambda: World.current.timeline.now if World.current else time.perf_counter()
    time.time = lambda: 1e9 + time.monotonic()
    time.time_ns = lambda: int(time.time() * 1e9)

    from fastlb.dispatch import retry, rooms
    from fastlb.fleet import connect
    from fastlb.http import server
    from fastlb.state import state

    from .store import MemoryStore

    secrets.randbits = lambda bits: World.current.chance.getrandbits(bits)
    secrets.token_hex = lambda size: World.current.chance.randbytes(size).hex()
    retry.random = rooms.random = SimpleNamespace(Random=lambda: World.current.chance)
    retry.random.SystemRandom = retry.random.Random
    connect._keep_alive, server.Port = lambda descriptor: None, Port
    state._store_for = lambda args, replica: MemoryStore(World.current, replica)
