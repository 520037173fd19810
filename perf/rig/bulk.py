"""A watched router between workers that give canned answers and a client that only counts bytes."""

import asyncio
import json
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import httptools

from perf.process import Process
from perf.rig.measure import BadAnswers
from perf.rig.processes import ROUTER_CORE, RigError, pinned, resident_mib

_READ = 2**20
_HOLD = b"hold"  # A worker never answers a generation request that starts with a rid of this prefix.


class Message:
    """Reads one request or answer, and keeps only its size and both its ends."""

    def __init__(self) -> None:
        self.path = self.start = self.end = b""
        self.size = 0
        self._is_whole = False

    def on_url(self, url: bytes) -> None:
        self.path += url

    def on_body(self, body: bytes) -> None:
        self.size += len(body)
        self.start, self.end = self.start or body[:200], (self.end + body[-200:])[-200:]

    def on_message_complete(self) -> None:
        self._is_whole = True

    async def read(
        self, reader: asyncio.StreamReader, parser: httptools.HttpRequestParser | httptools.HttpResponseParser
    ) -> None:
        while not self._is_whole:
            if not (data := await reader.read(_READ)):
                raise ConnectionError("the message was cut")
            parser.feed_data(data)


class Workers:
    """All stand-ins. `answers` maps a path, or a role for generation, to a body; one of events is sent as a stream."""

    def __init__(self, answers: dict[str, bytes]) -> None:
        self.connections = self.held = 0
        self._answers = answers

    async def serve(self, role: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        with suppress(ConnectionError, asyncio.CancelledError):
            while True:
                request = Message()
                await request.read(reader, httptools.HttpRequestParser(request))
                if request.start.startswith(b'{"rid": "' + _HOLD):
                    self.held += 1
                    continue
                body = self._answer(role, request.path.decode())
                kind = b"text/event-stream" if body.startswith(b"data:") else b"application/json"
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n" % (kind, len(body)))
                await _write(writer, body)
        writer.close()

    def _answer(self, role: str, path: str) -> bytes:
        if path in ("/generate", "/v1/chat/completions"):
            return self._answers.get(role, b'{"text":"a"}')
        if path.endswith("_info"):
            info = {"model_path": "rig", "version": "1.0.1", "disaggregation_mode": role, "weight_version": "1"}
            return json.dumps(info).encode()[:-1] + self._answers.get(path, b"") + b"}"
        return self._answers.get(path, b"{}")


class Rig:
    """The client's side of a watched router."""

    def __init__(self, process: Process, port: int, metrics_port: int, workers: Workers) -> None:
        self.process, self.workers, self._port, self._metrics_port = process, workers, port, metrics_port

    async def call(self, path: str, body: bytes | None = None, *, pause: float = 0, head: bytes = b"") -> Message:
        """Send a request, wait for `pause` seconds, and read its answer, which must be a whole 200."""
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", self._metrics_port if path == "/metrics" else self._port
        )
        framing = b"" if b"chunked" in head else b"content-length: %d\r\n" % len(body or b"")
        method = b"POST" if body else b"GET"
        writer.write(b"%b %b HTTP/1.1\r\nhost: localhost\r\n%b%b\r\n" % (method, path.encode(), head, framing))
        answer = Message()
        parser = httptools.HttpResponseParser(answer)
        try:
            await _write(writer, body or b"")
            await asyncio.sleep(pause)
            await answer.read(reader, parser)
        except ConnectionError as error:
            raise BadAnswers(f"{path}: {error}") from error
        finally:
            writer.close()
        if parser.get_status_code() != 200:
            raise BadAnswers(f"{path}: status {parser.get_status_code()}, {answer.start!r}")
        return answer

    async def stall_ms(self) -> float:
        """The longest stall since the last call."""
        assert self.process.stdin
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        return float(await _line_from(self.process)) * 1000

    @property
    def peak_mib(self) -> float:
        return resident_mib(self.process, peak=True)


@asynccontextmanager
async def rig(
    answers: dict[str, bytes], pairs: int = 1, stderr: int = subprocess.DEVNULL, flags: Sequence[str] = ()
) -> AsyncIterator[Rig]:
    workers = Workers(answers)
    command = [sys.executable, "-m", "perf.rig.watched", "--pd-disaggregation", "--host", "127.0.0.1", "--port", "0"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", "0", *flags]
    async with AsyncExitStack() as stack:
        for role in ("prefill", "decode") * pairs:
            server = await asyncio.start_server(partial(workers.serve, role), "127.0.0.1", 0, backlog=4096)
            stack.callback(server.close)
            command += [f"--{role}", f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        process = stack.enter_context(pinned(ROUTER_CORE, command, **pipes))
        port, metrics_port = map(int, (await _line_from(process)).split())
        started = Rig(process, port, metrics_port, workers)
        async with asyncio.timeout(60):
            while not await _has_healthy(started, 2 * pairs):
                await asyncio.sleep(0.05)
        await started.stall_ms()
        yield started


async def _has_healthy(started: Rig, count: int) -> bool:
    with suppress(BadAnswers):
        return bool(json.loads((await started.call("/readiness")).start)["healthy_workers"] == count)
    return False


async def _line_from(process: Process) -> bytes:
    assert process.stdout
    if not (line := await asyncio.to_thread(process.stdout.readline)):
        raise RigError("the watched router has exited")
    return line


async def _write(writer: asyncio.StreamWriter, body: bytes) -> None:
    for at in range(0, len(body), _READ):
        writer.write(memoryview(body)[at : at + _READ])
        await writer.drain()
