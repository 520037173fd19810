"""The LoRA adapters that were loaded through the router."""

import orjson

from ..args import RouterArgs
from ..http.fetch import Reply
from .records import Adapter, Records, StaleAdapters
from .worker import Worker

_LOAD, _UNLOAD = b"/load_lora_adapter", b"/unload_lora_adapter"


class Adapters:
    """Remembers each adapter's last load or unload, and repeats it on a worker that has missed it."""

    def __init__(self, records: Records, args: RouterArgs) -> None:
        self._records, self._args = records, args

    def want(self, name: str, body: bytes | None, authorization: bytes) -> None:
        self._records.put(name, Adapter(body, b"" if self._args.api_key else authorization))

    def doubt(self, worker: Worker) -> None:
        """The worker has missed a load, so what it has under an adapter's name may be older."""
        if self._records.all(Adapter):
            self._records.put(worker.url, StaleAdapters())

    def is_in_doubt(self, worker: Worker) -> bool:
        return self._records.get(StaleAdapters, worker.url) is not None

    async def apply_to(self, worker: Worker) -> str | None:
        """Returns what went wrong, if anything did. Raises OSError."""
        wanted = self._records.all(Adapter)
        for name, adapter in wanted.items():
            body, key = adapter.body, adapter.authorization
            if body is None and name in worker.adapters:
                reply = await _unload(worker, name, key)
                if reply.status != 200 and b"not exist" not in reply.body:
                    return f"it cannot unload the LoRA adapter {name!r} ({reply.status})"
                worker.note_adapter(name, None)
            elif body is not None and worker.loaded.get(name) != body:
                reply = await worker.call("POST", _LOAD, body, access="admin", authorization=key)
                has_it = b"already" in reply.body and reply.status != 200
                if has_it and self._may_be_older(worker, name):
                    has_it = False
                    await _unload(worker, name, key)
                    reply = await worker.call("POST", _LOAD, body, access="admin", authorization=key)
                if reply.status != 200 and not has_it:
                    return f"it cannot load the LoRA adapter {name!r} ({reply.status})"
                worker.note_adapter(name, body)
        if wanted == self._records.all(Adapter):
            self._records.delete(worker.url, StaleAdapters)
        return None

    def _may_be_older(self, worker: Worker, name: str) -> bool:
        """With a store, another router may have loaded the adapter, and requests would fail while it was reloaded."""
        return not self._args.state or self.is_in_doubt(worker) or name in worker.info.launch_adapters


async def _unload(worker: Worker, name: str, key: bytes) -> Reply:
    return await worker.call("POST", _UNLOAD, orjson.dumps({"lora_name": name}), access="admin", authorization=key)
