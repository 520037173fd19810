"""/generate and /vertex_generate."""

from contextlib import aclosing

from .faults import Failure
from .scheduler import Invalid, Job
from .wire import dumps

DONE = b"data: [DONE]\n\n"


def event(value):
    return b"data: " + dumps(value) + b"\n\n"


def flat_error(message, status=400):
    kind = "BadRequestError" if status == 400 else "InternalServerError"
    return {"object": "error", "message": message, "type": kind, "param": None, "code": status}


def raise_if_failed(sequence):
    if status := (sequence.finish_reason or {}).get("status_code"):
        raise Failure(status, sequence.finish_reason["message"])


async def finish(job):
    """Run a job that is not streamed. One failed item fails it all."""
    async with aclosing(job.run()) as gossip:
        async for sequence in gossip:
            raise_if_failed(sequence)
    return job.sequences


async def generate(engine, call, body=None, wrap=lambda results: results):
    body = body or call.json
    if not isinstance(body.get("stream", False), bool):
        return await call.reply({"error": "stream must be a boolean"}, 400)
    if body.get("stream"):
        return await _stream(engine, call, body)
    try:
        job = Job(engine, call, body)
        results = [sequence.result() for sequence in await finish(job)]
    except Invalid as error:
        return await call.reply({"error": {"message": str(error)}}, 400)
    except Failure as failure:
        return await call.reply(flat_error(failure.message, failure.status), failure.status)
    await call.reply(wrap(results[0] if job.is_single else results))


async def _stream(engine, call, body):
    call.start_stream()
    try:
        job = Job(engine, call, body)
    except Invalid as invalid:
        error = {"message": str(invalid), "type": "invalid_request_error", "code": 400, "retryable": False}
        await call.write(event({"error": error}) + DONE)
        return call.end()
    reported = dict.fromkeys(job.sequences, 0)
    async with aclosing(job.run()) as gossip:
        async for sequence in gossip:
            result = sequence.result(reported[sequence] if engine.incremental else 0)
            reported[sequence] = len(sequence.output)
            if job.is_single:
                await call.write(event(result) + (DONE if sequence.finish_reason else b""))
            else:
                await call.write(event({**result, "index": sequence.index}))
    if not job.is_single:
        await call.write(DONE)
    call.end()


async def vertex_generate(engine, call):
    instances = call.json.get("instances")
    if not isinstance(instances, list):
        return await call.reply(flat_error("instances: Field required"), 400)
    if not instances:
        return await call.reply([])
    name = "text" if instances[0].get("text") else "input_ids"
    body = {**(call.json.get("parameters") or {}), name: [instance.get(name) for instance in instances]}
    await generate(engine, call, body, lambda results: {"predictions": results})
