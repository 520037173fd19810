"""The LoRA adapters that were loaded through the router."""

import logging

import orjson

from ..args import RouterArgs
from ..formats.records import Adapter, StaleAdapters
from ..http.fetch import Reply
from .records import ModelRecords
from .worker import Worker

log = logging.getLogger("fastlb.fleet")

_CALL_SECS = 120.0  # The worker serves nothing meanwhile, so a load that takes longer counts as refused.
_LOAD, _UNLOAD = b"/load_lora_adapter", b"/unload_lora_adapter"


class Adapters:
    """Remembers each adapter's last load or unload, and repeats it on a worker that has missed it."""

    def __init__(self, records: ModelRecords, args: RouterArgs) -> None:
        self._records, self._args = records, args

    def want(self, name: str, body: bytes | None, authorization: bytes) -> None:
        """Write down a load, or with None an unload. Call `doubt` first for each worker that has not taken it."""
        self._records.write((Adapter, name), Adapter(body, b"" if self._args.api_key else authorization))

    def is_wanted(self, name: str) -> bool:
        return (adapter := self._records.get(Adapter, name)) is not None and adapter.body is not None

    def doubt(self, url: str, always: bool = False) -> None:
        """The worker may have missed a load or an unload, so what it has under an adapter's name may be older."""
        if always or self._records.all(Adapter):
            self._records.put(url, StaleAdapters())

    def _is_in_doubt(self, worker: Worker) -> bool:
        return self._records.get(StaleAdapters, worker.url) is not None

    def apply(self, name: str, workers: list[Worker], just_now: bool) -> None:
        """The record of this adapter has changed."""
        adapter = self._records.get(Adapter, name)
        for worker in workers:
            if adapter is not None and just_now and not self._is_in_doubt(worker):
                worker.note_adapter(name, adapter.body)
            else:
                worker.recheck()

    def lacks_some(self, worker: Worker) -> bool:
        return any(worker.engine.loaded.get(name) != each.body for name, each in self._records.all(Adapter).items())

    async def catch_up(self, worker: Worker) -> str | None:
        """Repeat what the worker has missed. If it cannot load an adapter, it loses only that adapter's requests.

        Returns why the worker must not serve at all, if it would answer with an older adapter. Raises OSError.
        """
        wanted = self._records.all(Adapter)
        for name, adapter in wanted.items():
            body, key = adapter.body, adapter.authorization
            if body is None and name in worker.adapters:
                reply = await _unload(worker, name, key)
                if reply.status != 200 and b"not exist" not in reply.body:
                    log.warning("%s cannot unload the LoRA adapter %r (%d)", worker.url, name, reply.status)
                worker.note_adapter(name, None)
            elif body is not None and worker.engine.loaded.get(name) != body:
                reply = await _call(worker, _LOAD, body, key)
                if _has_it(reply) and self._may_be_older(worker, name):
                    await _unload(worker, name, key)
                    reply = await _call(worker, _LOAD, body, key)
                    if _has_it(reply):
                        return f"it cannot unload an older LoRA adapter of the name {name!r}"
                if reply.status != 200 and not _has_it(reply):
                    log.warning("%s cannot load the LoRA adapter %r (%d)", worker.url, name, reply.status)
                    if self._may_be_older(worker, name) and name in worker.adapters:
                        await _unload(worker, name, key)
                worker.note_adapter(name, body if reply.status == 200 or _has_it(reply) else None)
        if wanted == self._records.all(Adapter):
            self._records.delete(worker.url, StaleAdapters)
        return None

    def _may_be_older(self, worker: Worker, name: str) -> bool:
        """With a store, another router may have loaded the adapter, and requests would fail while it was reloaded."""
        return not self._args.state or self._is_in_doubt(worker) or name in worker.info.launch_adapters


def _has_it(reply: Reply) -> bool:
    return reply.status != 200 and b"already" in reply.body


async def _unload(worker: Worker, name: str, key: bytes) -> Reply:
    return await _call(worker, _UNLOAD, orjson.dumps({"lora_name": name}), key)


async def _call(worker: Worker, path: bytes, body: bytes, key: bytes) -> Reply:
    try:
        return await worker.call("POST", path, body, access="admin", authorization=key, timeout=_CALL_SECS)
    except TimeoutError:
        return Reply(504)
