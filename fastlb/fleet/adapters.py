"""The LoRA adapters that were loaded through the router."""

import orjson

from ..http.fetch import Reply
from .worker import Worker

_LOAD, _UNLOAD = b"/load_lora_adapter", b"/unload_lora_adapter"


class Adapters:
    """Remembers each adapter's last load or unload, and repeats it on a worker that has missed it."""

    def __init__(self) -> None:
        # Each name has the body that loaded it, or None once it is unloaded, and the caller's key.
        self._wanted: dict[str, tuple[bytes | None, bytes]] = {}

    def want(self, name: str, body: bytes | None, authorization: bytes) -> None:
        self._wanted[name] = body, authorization

    async def apply_to(self, worker: Worker) -> str | None:
        """Returns what went wrong, if anything did. Raises OSError."""
        for name, (body, key) in list(self._wanted.items()):
            if body is None and name in worker.adapters:
                reply = await _unload(worker, name, key)
                if reply.status != 200 and b"not exist" not in reply.body:
                    return f"it cannot unload the LoRA adapter {name!r} ({reply.status})"
                worker.note_adapter(name, None)
            elif body is not None and worker.loaded.get(name) != body:
                reply = await worker.call("POST", _LOAD, body, access="admin", authorization=key)
                if b"already" in reply.body and reply.status != 200:  # What it has under that name may be older.
                    await _unload(worker, name, key)
                    reply = await worker.call("POST", _LOAD, body, access="admin", authorization=key)
                if reply.status != 200:
                    return f"it cannot load the LoRA adapter {name!r} ({reply.status})"
                worker.note_adapter(name, body)
        return None


async def _unload(worker: Worker, name: str, key: bytes) -> Reply:
    return await worker.call("POST", _UNLOAD, orjson.dumps({"lora_name": name}), access="admin", authorization=key)
