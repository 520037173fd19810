"""An HTTP client that sends exactly the bytes it is given, and reads replies with h11, which forgives nothing."""

import asyncio
import json
from urllib.parse import urlsplit

import h11

from .waiting import PATIENCE


def request_bytes(method, target, body=None, headers=None, version="1.1"):
    """A request. A body that is not bytes is sent as JSON; a header whose value is None is left out."""
    fields = {"host": "localhost"}
    if body is not None:
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        fields |= {"content-type": "application/json", "content-length": len(body)}
    lines = [f"{name}: {value}\r\n" for name, value in (fields | (headers or {})).items() if value is not None]
    return f"{method} {target} HTTP/{version}\r\n{''.join(lines)}\r\n".encode("latin-1") + (body or b"")


def bearer(key):
    return {"authorization": f"Bearer {key}"}


class Reply:
    def __init__(self, connection, head):
        self.connection = connection
        self.status = head.status_code
        self.header_list = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]
        self.headers = dict(self.header_list)
        self.body = b""
        self.complete = None  # once it has ended: whether its framing was whole

    def __repr__(self):
        return f"<{self.status} complete={self.complete} {self.body[:400]!r}>"

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        """The data of each whole server-sent event so far. Comments are an error: SGLang's clients choke on them."""
        lines = [line for event in self.body.split(b"\n\n")[:-1] for line in event.decode().split("\n")]
        assert all(line.startswith(("data: ", "event: ")) for line in lines), self
        data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
        return [item if item == "[DONE]" else json.loads(item) for item in data]

    async def read(self, events=None):
        """Read to the end, or until that many events have come."""
        while self.complete is None and (events is None or len(self.events) < events):
            try:
                event = await self.connection.next_event()
            except (h11.RemoteProtocolError, ConnectionError):
                self.complete = False
            else:
                if isinstance(event, h11.Data):
                    self.body += event.data
                else:
                    self.complete = True
        return self

    def close(self):
        self.connection.close()


class Connection:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self._parser = None

    @classmethod
    async def open(cls, url, **options):
        address = urlsplit(url)
        return cls(*await asyncio.open_connection(address.hostname, address.port, **options))

    def send(self, data):
        self.writer.write(data)

    async def head(self, method="POST"):
        """Read the next response head, which may be an interim one."""
        unread = self._parser.trailing_data[0] if self._parser else b""
        self._parser = h11.Connection(h11.CLIENT)
        self._parser.send(h11.Request(method=method, target="/", headers={"host": "localhost"}.items()))
        if unread:
            self._parser.receive_data(unread)
        try:
            return Reply(self, await self.next_event())
        except h11.RemoteProtocolError as error:
            if self._parser.trailing_data == (b"", True):
                raise ConnectionError("closed without a reply") from error
            raise

    async def reply(self, method="POST"):
        return await (await self.head(method)).read()

    async def next_event(self):
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(await self.receive())
        return event

    async def receive(self):
        async with asyncio.timeout(PATIENCE):  # not wait_for, which can swallow a cancellation
            return await self.reader.read(1 << 18)

    async def is_closed(self):
        """Wait for the peer: whether it closes without sending more."""
        try:
            unread = self._parser and self._parser.trailing_data[0]
            return not (unread or await self.receive())
        except ConnectionError:
            return True

    def close(self):
        self.writer.transport.abort()


class Client:
    """Opens a connection for each request. Requests are tasks: await them now or later."""

    def __init__(self, url, headers=None, ssl=None):
        self.url, self.headers, self.ssl = url, headers or {}, ssl
        self._connections, self._tasks = set(), set()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for connection in self._connections:
            connection.close()

    async def connect(self, first_bytes=b""):
        connection = await Connection.open(self.url, ssl=self.ssl)
        self._connections.add(connection)
        connection.send(first_bytes)
        return connection

    async def send(self, path, body, headers=None, method="POST"):
        """Send a request and read nothing."""
        return await self.connect(request_bytes(method, path, body, self.headers | (headers or {})))

    async def stream(self, path, body, headers=None, events=1):
        """Send a request and read its first events."""
        return await (await (await self.send(path, body, headers)).head()).read(events)

    def request(self, method, path, body=None, headers=None):
        async def run():
            connection = await self.send(path, body, headers, method)
            try:
                return await connection.reply(method)
            finally:
                connection.close()
                self._connections.discard(connection)

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body=None, headers=None):
        return self.request("POST", path, body, headers)

    def delete(self, path, headers=None):
        return self.request("DELETE", path, None, headers)


async def tell(engines, path, **body):
    """Call each engine directly, as a trainer does."""
    for engine in engines:
        async with Client(engine.url) as client:
            assert (await client.post(path, body)).status == 200
