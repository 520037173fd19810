"""Clients of the routers, and what became of each of their requests."""

import asyncio
import re

import orjson

from perf.engine.server import MODEL
from perf.replay.trace import prompt_text

_WEIGHTS = re.compile(rb"\bw\d+\b|(?<=a)w\d+\b")
_WHOLE = re.compile(rb'"finish_reason":(?:\{"type":)?"length"')


class Call(asyncio.Protocol):
    """One request, on a connection of its own. `ended` is given the call, whose `status` is 0 if it had no answer."""

    def __init__(self, world, port, method, path, body, ended, headers=None):
        self.data, self._ended = b"", ended
        world.connect(world.listeners[port](), self, port)
        head = f"{method} {path} HTTP/1.1\r\nhost: 127.0.0.1:{port}\r\ncontent-type: application/json\r\n"
        head += "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        self.transport.write(b"%bconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (head.encode(), len(body), body))

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.data += data

    def connection_lost(self, error):
        self.status = int(self.data[9:12] or 0)
        self._ended(self)


class Record:
    """One request, as its client and the engines saw it."""

    def __init__(self, run, ask):
        self.ask, self._run = ask, run
        self.number = len(run.records)
        self.sent_at, self.ended_at = run.world.time(), None
        self.first_tokens = {}  # Each job that decoded it had its first token at this time.
        self.legs = []  # Each has its worker, the time of its arrival and a list for the time of its end.
        self.cached = 0
        self.aborts = []  # An engine gave it up for each of these reasons.
        self.may_be_aborted = self.has_left = False
        run.records.append(self)
        run.open.add(self)
        path = "/v1/chat/completions" if ask.is_chat else "/generate"
        self.call = Call(
            run.world, run.ports[self.number % len(run.ports)], "POST", path, self._body(), self._ended, ask.headers
        )
        run.world.timeline.at(self.sent_at + ask.patience, self._lose_patience)

    def _body(self):
        ask, request = self.ask, self.ask.request
        body = {"user": str(self.number), "stream": ask.streams} | ({"rid": f"r{self.number}."} if ask.has_rid else {})
        body["model"] = ask.model or MODEL
        text, video = prompt_text(request).decode(), f"https://media.example/{self.number}.mp4"
        if ask.is_chat:
            parts = [{"type": "text", "text": text}, {"type": "video_url", "video_url": {"url": video}}]
            body["messages"] = [{"role": "user", "content": parts if request.media_seconds else text}]
        else:
            body |= {"text": text, "sampling_params": {"n": ask.samples, "max_new_tokens": request.output_tokens}}
            body |= {"video_data": video} if request.media_seconds else {}
        return orjson.dumps(body)

    def note_token(self, job):
        self.cached = job.cached
        self.first_tokens.setdefault(job, self._run.world.time())

    def note_abort(self, worker, ending):
        self.aborts.append(ending.message)

    def _lose_patience(self):
        if not self.call.data and self.ended_at is None:
            self.has_left = True
            self.call.transport.abort()

    def _ended(self, call):
        self.ended_at = self._run.world.time()
        self._run.open.remove(self)
        if self.ask.next_turn is not None:
            self._run.plan(self.ask.next_turn)

    @property
    def first_token_seconds(self):
        """With n > 1, this is the mean over the samples. A request that had no token counts until its end."""
        times = list(self.first_tokens.values()) or [self.ended_at]
        return sum(times) / len(times) - self.sent_at

    @property
    def is_whole(self):
        data = self.call.data
        is_complete = not self.ask.streams or data.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n")
        return self.call.status == 200 and is_complete and bool(_WHOLE.search(data)) and b'"abort"' not in data

    @property
    def weights(self):
        return set(_WEIGHTS.findall(self.call.data))

    def __str__(self):
        legs = " ".join(f"{worker.port % 100}@{time - self._run.zero:.1f}" for worker, time, _ in self.legs[:12])
        sent = f"request {self.number} (sent at {self.sent_at - self._run.zero:.1f} s, legs {legs})"
        return f"{sent} got {self.call.data[:12]} ... {self.call.data[-200:]}"
