"""The routes that change an engine: cache, pause, weights, adapters and role. `ROUTES` maps a path to its handler."""

import asyncio
import functools
from contextlib import asynccontextmanager

from .faults import Failure
from .native import flat_error

ROUTES = {}
MEMORY_TAGS = ("kv_cache", "weights", "cuda_graph")


def route(handler):
    """Register under the function's name a handler that needs a JSON body and may raise `Failure`."""

    @functools.wraps(handler)
    async def serve(engine, call):
        if not call.body or "json" not in call.headers.get("content-type", ""):
            return await call.reply(flat_error("body: Field required"), 400)
        try:
            reply = await handler(engine, call, call.json)
        except KeyError as missing:
            return await call.reply(flat_error(f"{missing}: Field required"), 400)
        except Failure as failure:
            reply = {"success": False, "message": failure.message}
        await call.reply(reply, 400 if isinstance(reply, dict) and reply.get("success") is False else 200)

    ROUTES[f"/{handler.__name__}"] = serve
    return serve


def done(message="Success", **fields):
    return {"success": True, "message": message, **fields}


async def idle(engine):
    while engine.jobs:
        await asyncio.sleep(0.002)


def flush(engine):
    if engine.jobs and engine.pause_mode != "retract":
        return False
    engine.cache.clear()
    return True


async def flush_cache(engine, call):
    if timeout := float(call.query.get("timeout", 0)):
        try:
            await asyncio.wait_for(idle(engine), timeout)
        except TimeoutError:
            return await call.reply("Timed out waiting for idle state.", 400)
    if flush(engine):
        return await call.reply("Cache flushed.\nPlease check backend logs for more details.\n")
    await call.reply("Flush cache failed.\n", 400)


ROUTES["/flush_cache"] = flush_cache


@route
async def abort_request(engine, call, body):
    """The exact rid must be live; then every rid with that prefix goes. An unknown one dooms a later request."""
    rid = body.get("rid")
    if body.get("abort_all"):
        engine.abort_all()
    elif any(rid in job.rids for job in engine.jobs):
        for job in engine.jobs:
            if all(other.startswith(rid) for other in job.rids):
                job.abort()
            elif rid in job.rids:
                job.abort_item(rid)
    elif rid:
        engine.pending_aborts.add(rid)
    return b""


@route
async def pause_generation(engine, call, body):
    engine.pause_mode = body.get("mode", "abort")
    engine.unpaused.clear()
    if engine.pause_mode == "abort":
        engine.abort_all()
        await idle(engine)
    return {"message": "Generation paused successfully.", "status": "ok"}


@route
async def continue_generation(engine, call, body):
    engine.pause_mode = None
    engine.unpaused.set()
    return {"message": "Generation continued successfully.", "status": "ok"}


@route
async def release_memory_occupation(engine, call, body):
    if engine.jobs and engine.pause_mode != "retract":
        if not engine.is_at_least(1):
            engine.cluster.violations.append("an engine before 1.0 ends if its memory is released while it is busy")
        raise Failure(400, "Memory was not released because requests are still running or queued.")
    engine.memory_released.update(body.get("tags") or MEMORY_TAGS)


@route
async def resume_memory_occupation(engine, call, body):
    tags = set(body.get("tags") or MEMORY_TAGS)
    if tags - engine.memory_released and not engine.is_at_least(1):
        engine.cluster.violations.append("an engine before 1.0 ends if it must resume memory that it has not released")
    engine.memory_released -= tags


@asynccontextmanager
async def exclusive(engine, body):
    """Block new requests and, unless paused, wait for the running ones."""
    if body.get("abort_all_requests"):
        engine.abort_all()
    async with engine.update_lock:
        if not engine.pause_mode:
            await idle(engine)
        yield


async def load(engine, call, weights):
    await call.fault.on_step(0)
    engine.weights = weights
    if call.json.get("flush_cache", True) and not flush(engine):
        raise Failure(400, "Weights were updated, but the cache was not flushed because requests are still running.")
    engine.weight_version = call.json.get("weight_version") or engine.weight_version


@route
async def update_weights_from_disk(engine, call, body):
    """The path becomes the weights and, as in SGLang, the model's name. Paths under /missing fail."""
    path = body["model_path"]
    if path.startswith("/missing"):
        return {"success": False, "message": "Failed to get weights iterator.", "num_paused_requests": 0}
    async with exclusive(engine, body):
        await load(engine, call, engine.cluster.read_checkpoint(path))
    engine.model_path = path
    return done("Succeeded to update model weights.", num_paused_requests=len(engine.jobs))


@route
async def init_weights_update_group(engine, call, body):
    name = body.get("group_name", "weight_update_group")
    if name in engine.groups or engine.dp_size > 1:
        raise Failure(400, "Failed to initialize custom process group.")
    group = range(body["rank_offset"], body["rank_offset"] + engine.tp_size), body["world_size"]
    await engine.cluster.collective(f"init {name}", *group)
    await call.fault.on_step(0)
    engine.groups[name] = group
    return done("Succeeded to initialize custom process group.")


@route
async def destroy_weights_update_group(engine, call, body):
    if not engine.groups.pop(body.get("group_name", "weight_update_group"), None):
        raise Failure(400, "The group to be destroyed does not exist.")
    return done("Succeeded to destroy custom process group.")


@route
async def begin_weight_update(engine, call, body):
    if engine.in_bracket:
        raise Failure(400, "a weight-update session is already open; call end_weight_update() first")
    engine.in_bracket = True
    return done()


@route
async def end_weight_update(engine, call, body):
    if not engine.in_bracket:
        raise Failure(400, "no weight-update session is open; call begin_weight_update() first")
    engine.in_bracket = False
    return done()


def require_bracket(engine, call):
    if engine.has_brackets and not engine.in_bracket:
        raise Failure(400, f"{call.path[1:]} must run between begin_weight_update() and end_weight_update()")


@route
async def update_weights_from_distributed(engine, call, body):
    """Each batch appends its tensor names to the weights."""
    name, names = body.get("group_name", "weight_update_group"), body["names"]
    require_bracket(engine, call)
    if name not in engine.groups:
        raise Failure(400, f"Group {name} not in the update groups. Please call init_weights_update_group first.")
    async with exclusive(engine, body):
        await engine.cluster.collective(f"broadcast {name}", *engine.groups[name])
        await load(engine, call, "+".join([engine.weights, *names]))
    return done("Succeeded to update parameter online.")


@route
async def update_weights_from_tensor(engine, call, body):
    require_bracket(engine, call)
    async with exclusive(engine, body):
        await load(engine, call, "+".join([engine.weights, *body["serialized_named_tensors"]]))
    return done()


@route
async def update_weight_version(engine, call, body):
    if body.get("abort_all_requests", True):
        engine.abort_all()
    engine.weight_version = body["new_version"]
    return done(f"Weight version updated to {engine.weight_version}", new_version=engine.weight_version)


def adapters(engine, error=None):
    return {"success": not error, "error_message": error or "", "loaded_adapters": engine.adapters}


@route
async def load_lora_adapter(engine, call, body):
    if body["lora_name"] in engine.adapters:
        return adapters(engine, f"Failed to load LoRA adapter {body['lora_name']} because it is already loaded.")
    if body["lora_path"].startswith("/missing"):
        return adapters(engine, f"No adapter at {body['lora_path']}")
    await call.fault.on_step(0)
    engine.adapters[body["lora_name"]] = body["lora_path"]
    return adapters(engine)


@route
async def unload_lora_adapter(engine, call, body):
    found = engine.adapters.pop(body["lora_name"], None)
    return adapters(engine, None if found else f"LoRA with name {body['lora_name']} does not exist.")


@route
async def pd_role_switch(engine, call, body):
    roles = {"old_role": engine.role, "new_role": body["new_role"]}

    def refuse(message, safe=True):
        return {"success": False, "message": message, **roles, "safe_to_restore": safe}

    if engine.role == "plain" or body["new_role"] not in ("prefill", "decode"):
        return refuse(f"cannot switch from {engine.role} to {body['new_role']}")
    if body["new_role"] != engine.role:
        if engine.jobs:
            return refuse("instance is not idle; drain all requests before switching")
        if engine.launch_role == "prefill" == engine.role and body.get("decode_cuda_graph_memory_gb") is None:
            return refuse("decode_cuda_graph_memory_gb is required before capturing decode graphs")
        try:
            await call.fault.on_step(0)
        except Failure as failure:
            return refuse(f"role switch failed; instance unhealthy, restart required: {failure}", safe=False)
        engine.role = body["new_role"]
        engine.cache.clear()
    return done("ok", **roles, safe_to_restore=False)
