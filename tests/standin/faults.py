"""Ways for an engine to misbehave. Pass one to `Engine.inject`."""

import asyncio


class Failure(Exception):
    """The scheduler gave the request up."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status, self.message = status, message


class Fault:
    """The base class does nothing."""

    def __init__(self):
        self.hit = asyncio.Event()

    async def on_request(self, call):
        """Return true to keep the call from the engine."""

    async def on_step(self, tokens):
        """Runs before each unit of work: prefill's pass, an admin action (both 0), or the token after `tokens`."""

    async def on_write(self, call, data):
        """Runs before each piece of the reply's body."""


class Refuse(Fault):
    """Answer at once with this status."""

    def __init__(self, status=500, body=None, headers=()):
        super().__init__()
        self.status, self.headers = status, headers
        self.body = {"error": {"message": f"refused with {status}"}} if body is None else body

    async def on_request(self, call):
        self.hit.set()
        await call.reply(self.body, self.status, headers=self.headers)
        return True


class Stall(Fault):
    """Say nothing, not even a response head, until `release`."""

    def __init__(self):
        super().__init__()
        self._released = asyncio.Event()

    def release(self):
        self._released.set()

    async def wait(self):
        self.hit.set()
        await self._released.wait()

    async def on_request(self, call):
        await self.wait()


class Hold(Stall):
    """Accept the request, make `after` tokens, and go on only at `release`. An abort still ends it."""

    def __init__(self, after=0):
        super().__init__()
        self.after = after

    async def on_request(self, call):
        pass

    async def on_step(self, tokens):
        if tokens >= self.after:
            await self.wait()


class Reset(Fault):
    """Read the request and reset the connection."""

    async def on_request(self, call):
        self.hit.set()
        call.connection.reset()
        return True


class Raw(Fault):
    """Write these pieces, one loop turn apart, in place of a reply, then close."""

    def __init__(self, *pieces):
        super().__init__()
        self.pieces = pieces

    async def on_request(self, call):
        self.hit.set()
        for piece in self.pieces:
            call.connection.send_raw(piece)
            await asyncio.sleep(0.001)
        return True


class FailInside(Fault):
    """Fail in the scheduler after `after` tokens: a stream has sent its 200 by then."""

    def __init__(self, status=500, message="KV transfer failed", after=0):
        super().__init__()
        self.status, self.message, self.after = status, message, after

    async def on_step(self, tokens):
        if tokens >= self.after:
            self.hit.set()
            raise Failure(self.status, self.message)


class Cut(Fault):
    """Close after `after` writes (events) and, with `midway`, half of the next. With `when`, wait for that event."""

    def __init__(self, after=0, midway=False, when=None):
        super().__init__()
        self.after, self.midway, self.when = after, midway, when

    async def on_write(self, call, data):
        self.after -= 1
        if self.after >= 0:
            return
        if self.when:
            await self.when.wait()
        if self.midway:
            framing = b"%x\r\n" % len(data) if data.startswith((b"data:", b"event:")) else b""
            call.connection.send_raw(framing + data[: len(data) // 2])
        self.hit.set()
        call.connection.transport.close()
        await asyncio.Future()  # until the lost connection cancels us


class Flood(Fault):
    """Stream 200 MB of padded copies of the first event, as fast as the reader takes them."""

    async def on_write(self, call, data):
        self.call, call.fault = call, Fault()
        self.hit.set()
        for _ in range(2000):
            await call.write(data.replace(b'"text":"', b'"text":"' + b"x" * 100_000, 1))
            await asyncio.sleep(0)

    async def stalls_at(self):
        """Wait until nothing more is taken, and return the bytes that were."""
        await self.hit.wait()
        sent = -1
        while sent < self.call.sent:
            sent = self.call.sent
            await asyncio.sleep(0.1)
        return sent


class LateReply(Stall):
    """Do the work, such as handing the KV over, but write no body until `release`."""

    async def on_request(self, call):
        pass

    async def on_write(self, call, data):
        await self.wait()
