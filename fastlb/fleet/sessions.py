"""Which worker has a session or a stored response."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from urllib.parse import quote

import orjson

from .homes import Homes, key_of
from .worker import ASK_SECS, Endpoint, Worker

_RESPONSE = "resp_"  # SGLang looks up no stored response whose id starts otherwise.
_MAX_SEARCHES = 1024
_MAX_NAME = 1024
_SETTLED_SECS = 1.0  # The requests that waited for a search go on within this time, and start no other.

_Question = tuple[str, bytes]  # A name, and the key of the client that gave it.


class Sessions:
    """Remembers the home of each name, and asks the workers for one that it has never known or has forgotten."""

    def __init__(self, homes: Homes, workers: dict[str, Worker], ended: Callable[[str], None]) -> None:
        """`ended` is called with the name at the end of each search."""
        self._homes, self._workers, self._ended = homes, workers, ended
        self._running: dict[_Question, asyncio.Task[None]] = {}
        self._settled: dict[_Question, float] = {}  # Each search ended at this time. The oldest comes first.

    def settle(self, name: str, endpoint: Endpoint | None) -> None:
        """None means that the session was closed."""
        url, rank = (endpoint.worker.url, endpoint.rank) if endpoint else (None, None)
        self._homes.settle(key_of(name), url, rank)

    def home_of(self, name: str) -> Endpoint | None:
        home = self._homes.find(key_of(name))
        worker = home and self._workers.get(home.url or "")
        return worker.endpoint_at(home.rank) if home and worker else None

    def seek(self, name: str, authorization: bytes) -> asyncio.Task[None] | None:
        """Returns the search for `name`, which all its requests share, or None if there is nothing to wait for."""
        question = name, authorization
        workers = [each for each in self._workers.values() if each.role == "regular" and each.is_up]
        while self._settled and next(iter(self._settled.values())) < monotonic() - _SETTLED_SECS:
            del self._settled[next(iter(self._settled))]
        is_new = question not in self._running and question not in self._settled
        if is_new and len(workers) > 1 and len(name) <= _MAX_NAME and len(self._running) < _MAX_SEARCHES:
            self._running[question] = asyncio.create_task(self._search(question, workers))
        return self._running.get(question)

    async def _search(self, question: _Question, workers: list[Worker]) -> None:
        calls = [asyncio.create_task(_if_holder(worker, *question)) for worker in workers]
        holder = None
        try:
            for call in asyncio.as_completed(calls):
                if holder := await call:
                    break
        finally:
            for each in calls:
                each.cancel()
            del self._running[question]
            self._settled[question] = monotonic()
            if holder is not None and self.home_of(question[0]) is None:
                self.settle(question[0], holder.endpoints[0])
            self._ended(question[0])

    async def close(self) -> None:
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)


async def _if_holder(worker: Worker, name: str, key: bytes) -> Worker | None:
    with suppress(OSError, UnicodeError, orjson.JSONEncodeError):
        if await (_has_response if name.startswith(_RESPONSE) else _has_session)(worker, name, key):
            return worker
    return None


async def _has_response(worker: Worker, name: str, key: bytes) -> bool:
    if "/" in name:  # A proxy in front of the worker could resolve the path to another route.
        return False
    target = b"/v1/responses/" + quote(name).encode()
    return (await worker.call("GET", target, authorization=key, timeout=ASK_SECS, read_only=True)).status == 200


async def _has_session(worker: Worker, name: str, key: bytes) -> bool:
    """No route lists sessions. So this asks for a turn that every engine refuses, the holder in words of its own."""
    if worker.reasons:  # It may be paused, or have released its memory.
        return False
    turn = {"id": name, "rid": "fastlb-no-such-turn", "replace": True}
    body = orjson.dumps({"input_ids": [0], "sampling_params": {"max_new_tokens": 1}, "session_params": turn})
    reply = await worker.call("POST", b"/generate", body, authorization=key, timeout=ASK_SECS, read_only=True)
    return b"does not exist" not in reply.body and (reply.status == 200 or b"session" in reply.body.lower())
