"""Every route of an engine, with the key that it wants."""

import asyncio
import time
import uuid

from . import admin, dialects, model, native, speller

OPEN_PREFIXES = ("/health", "/ready", "/liveness", "/metrics")

# Routes whose work does not matter to a router: they answer with text, or say which engine served them.
TEXT_ROUTES = {
    *("/start_profile", "/stop_profile", "/freeze_gc", "/set_trace_level", "/hicache/storage-backend/clear"),
    *(f"/{verb}_expert_distribution_record" for verb in ("start", "stop", "dump")),
}
SCORING_ROUTES = {"/v1/score", "/v1/rerank", "/v1/decisions", "/v1/systemone"}  # prefill answers these alone
UNPAIRED_ROUTES = {  # no bootstrap fields, so only a plain engine serves them
    *("/encode", "/classify", "/v1/embeddings", "/v2/embed", "/v1/classify"),
    *SCORING_ROUTES,
    *("/api/chat", "/api/generate", "/v1/audio/transcriptions"),
    "/generate_from_file",
}
ANY_ROLE_ROUTES = {
    *("/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize", "/v1/messages/count_tokens", "/api/tags"),
    *("/api/show", "/parse_function_call", "/separate_reasoning", "/get_hicache_l3_cache_layout"),
    *("/openapi.json", "/docs", "/redoc"),
}
OTHER_ADMIN_ROUTES = {
    *("/configure_logging", "/slow_down", "/hicache/storage-backend", "/unified-cache/external-linker"),
    *("/add_external_corpus", "/remove_external_corpus", "/list_external_corpora", "/get_weights_by_name"),
    *("/update_weights_from_ipc", "/load_lora_adapter_from_tensors", "/plugin_weight_update", "/scale_elastic_ep"),
    *("/checkpoint/prepare", "/checkpoint/restore", "/checkpoint/status", "/is_scaling_elastic_ep"),
    *("/init_weights_send_group_for_remote_instance", "/send_weights_to_remote_instance"),
    *("/remote_instance_transfer_engine_info", "/weights_checker", "/set_internal_state"),
}
ADMIN_OPTIONAL = {
    *("/abort_request", "/flush_cache", "/freeze_gc", "/set_trace_level", "/hicache/storage-backend/clear"),
    *("/list_external_corpora", "/checkpoint/status", "/is_scaling_elastic_ep"),
    "/remote_instance_transfer_engine_info",
}
ADMIN_FORCED = {*admin.ROUTES, *TEXT_ROUTES, *OTHER_ADMIN_ROUTES} - ADMIN_OPTIONAL


def refusal(engine, call):
    """The status with which the engine's key check ends this call, if it does."""
    if call.method == "OPTIONS" or call.path.startswith(OPEN_PREFIXES):
        return None
    key = engine.api_key
    if call.path in ADMIN_FORCED and not engine.admin_key and engine.strict_admin:
        return 403
    if call.path in ADMIN_FORCED or call.path in ADMIN_OPTIONAL:
        key = engine.admin_key or key
    return 401 if key and call.headers.get("authorization") != f"Bearer {key}" else None


async def health(engine, call):
    if engine.status != "up":
        return await call.reply(status=503)
    if engine.is_hung:
        give_up = lambda: setattr(engine, "has_failed_probe", engine.is_hung)  # noqa: E731
        asyncio.get_running_loop().call_later(engine.probe_secs, give_up)
        await asyncio.Future()
    await engine.admit()  # The probe is a generation.
    engine.has_failed_probe = False
    await call.reply()


async def ready(engine, call):
    await call.reply(status=503 if engine.pause_mode or engine.status != "up" or engine.has_failed_probe else 200)


async def ping(engine, call):
    await call.reply()


def mode(role):
    return "null" if role == "plain" else role


async def server_info(engine, call):
    """The top level keeps the launch values; only the internal states follow a role switch."""
    settings = {
        "model_path": engine.model,
        "served_model_name": engine.served_name or engine.model,
        "tokenizer_path": engine.model,
        "lora_paths": [f"{name}=/adapters/{name}" for name in engine.lora_paths],
        "host": engine.host,
        "port": engine.port,
        "api_key": engine.api_key,
        "admin_api_key": engine.admin_key,
        "tp_size": engine.tp_size,
        "pp_size": 1,
        "dp_size": engine.dp_size,
        "attn_dp_size": 1,
        "prefill_answers_alone": engine.launch_role == "prefill",
        "enable_response_store": engine.role == "plain",
        "launch_command": f"sglang serve --api-key {engine.api_key} --admin-api-key={engine.admin_key}",
        "random_seed": engine.random_seed,
        "weight_version": engine.label if engine.is_at_least(0, 5, 23) else engine.weight_version,
        "incremental_streaming_output": engine.incremental,
        "load_balance_method": "follow_bootstrap_room" if engine.launch_role == "prefill" else "round_robin",
        "disaggregation_mode": mode(engine.launch_role),
        "disaggregation_bootstrap_port": engine.bootstrap_port,
        **engine.extra_info,
    }
    state = settings | {
        "disaggregation_mode": mode(engine.role),
        "weight_version": engine.weight_version,
        "model_path": engine.model_path,
        "last_gen_throughput": 12.5,
        "effective_max_running_requests_per_dp": 64,
        "decode_cuda_graph_memory_gb": 0.0,
    }
    await call.reply(settings | {"internal_states": [state] * engine.dp_size, "version": engine.version})


async def model_info(engine, call):
    names = {"model_path": engine.model_path, "served_model_name": engine.model_path, "tokenizer_path": engine.model}
    live = {"weight_version": engine.weight_version, "disaggregation_mode": mode(engine.role)}
    await call.reply(names | {"is_generation": True, "model_type": "llama", "architectures": ["Llama"]} | live)


async def models(engine, call):
    card = {"id": engine.model_path, "object": "model", "root": engine.model_path}
    name = call.path.removeprefix("/v1/models").removeprefix("/")
    if name and name != engine.model_path:
        return await call.reply({"error": {"message": f"No model '{name}'", "code": "model_not_found"}}, 404)
    await call.reply(card if name else {"object": "list", "data": [card, *({"id": each} for each in engine.adapters)]})


async def loads(engine, call):
    if call.query.get("format") == "prometheus":
        return await metrics(engine, call)
    load = {"num_running_reqs": len(engine.jobs), "num_used_tokens": 0, "num_total_tokens": 0}
    load["num_waiting_reqs"] = waiting = sum(job.waits_for_partner for job in engine.jobs)
    queue = "prefill_bootstrap_queue_reqs" if engine.role == "prefill" else "decode_transfer_queue_reqs"
    load["disaggregation"] = {queue: waiting}
    if all(job.waits_for_partner for job in engine.jobs) and not engine.is_hung:  # No step is under way.
        engine.renewed_at = time.time()
    load |= {"timestamp": engine.renewed_at} | engine.extra_load
    load |= {"decode_moments": [engine.steps]} if engine.counts_steps else {}
    ranks = [{"dp_rank": rank, **load} for rank in range(engine.dp_size)]
    head = {"timestamp": "2026-01-01T00:00:00+00:00", "version": engine.version}
    if engine.is_at_least(1):  # Each tokenizer process gives its own time.
        head["process_start_time"] = engine.start_time + len(engine.calls) % engine.extra_info.get(
            "tokenizer_worker_num", 1
        )
    await call.reply(head | {"loads": ranks})


async def metrics(engine, call):
    await call.reply(
        "# HELP sglang:num_running_reqs The number of running requests.\n"
        "# TYPE sglang:num_running_reqs gauge\n"
        f'sglang:num_running_reqs{{model_name="a {{model}}"}} {len(engine.jobs)}.0\n'
        "# HELP process_open_fds Number of open file descriptors.\n"
        "# TYPE process_open_fds gauge\n"
        "process_open_fds 42.0\n"
    )


async def invocations(engine, call):
    if "messages" in call.json or "prompt" in call.json:
        dialect = dialects.Chat if "messages" in call.json else dialects.Completions
        return await dialect.serve(engine, call)
    await unpaired(engine, call)


async def identify(engine, call):
    await call.fault.on_step(0)
    await call.reply({"success": True, "message": "Success", "path": call.path, "served_by": engine.url})


async def tokenize(engine, call):
    text = dialects.templated(engine, call.json) if "messages" in call.json else call.json["prompt"]
    await call.reply({"tokens": model.encode(text)})


async def detokenize(engine, call):
    await call.reply({"text": speller.decode(call.json["tokens"])})


async def unpaired(engine, call):
    if engine.role == "plain" or (engine.role == "prefill" and call.path in SCORING_ROUTES):
        return await identify(engine, call)
    await call.reply(native.flat_error("Disaggregated request received without bootstrap room id"), 400)


async def text(engine, call):
    await call.reply(f"Done: {call.path}.\n")


async def set_internal_state(engine, call):
    await call.reply([True] * engine.dp_size)


async def weights_checker(engine, call):
    checksum = f"{model.digest(engine.weights):08x}"
    ranks = [{"checksums": {"all": checksum}}]
    await call.reply({"success": True, "message": "Success.", "ranks": ranks, "per_engine_checksum": checksum})


async def open_session(engine, call):
    session = call.json.get("session_id") or uuid.uuid4().hex
    if session in engine.sessions:
        return await call.reply({"error": {"message": "Failed to open the session."}}, 400)
    engine.sessions.add(session)
    await call.reply(native.dumps(session))


async def close_session(engine, call):
    engine.sessions.discard(call.json["session_id"])
    await call.reply()


async def stored_response(engine, call):
    found = engine.responses.get(call.path.split("/")[3])
    await call.reply(found or {"error": {"message": "Response not found."}}, 200 if found else 404)


GENERATION = {
    "/generate": native.generate,
    "/vertex_generate": native.vertex_generate,
    "/v1/completions": dialects.Completions.serve,
    "/v1/chat/completions": dialects.Chat.serve,
    "/v1/responses": dialects.Responses.serve,
    "/v1/messages": dialects.Messages.serve,
    "/invocations": invocations,
}
ROUTES = {
    **dict.fromkeys(TEXT_ROUTES, text),
    **dict.fromkeys(UNPAIRED_ROUTES, unpaired),
    **dict.fromkeys(ANY_ROLE_ROUTES | OTHER_ADMIN_ROUTES, identify),
    **dict.fromkeys(("/health", "/health_generate"), health),
    **dict.fromkeys(("/server_info", "/get_server_info"), server_info),
    **dict.fromkeys(("/model_info", "/get_model_info"), model_info),
    **{f"/{handler.__name__}": handler for handler in (ready, ping, metrics, open_session, close_session)},
    **{f"/{handler.__name__}": handler for handler in (set_internal_state, weights_checker)},
    "/v1/loads": loads,
    **GENERATION,
    **admin.ROUTES,
}


def find(engine, path):
    if engine.spells and path in ("/tokenize", "/detokenize"):
        return tokenize if path == "/tokenize" else detokenize
    if path.startswith("/v1/models"):
        return models
    if path.startswith("/v1/responses/"):
        return stored_response
    if path in ("/begin_weight_update", "/end_weight_update") and not engine.has_brackets:
        return None
    if path in ("/server_info", "/model_info", "/v1/loads") and engine.version == "0.5.0":
        return None
    if path == "/ready" and not engine.is_at_least(0, 5, 20):
        return None
    return ROUTES.get(path)
