"""Every route: its methods, who may call it, and how it is served."""

import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote

# The shape of a route's requests, answers and errors. "openai" and "native" hold no generation; "opaque" is not JSON.
Dialect = Literal[
    "generate", "vertex", "chat", "completions", "responses", "messages", "invocations", "openai", "native", "opaque"
]

Access = Literal[
    "open",
    "normal",  # the API key, if there is one
    "optional",  # the admin key if there is one, else as normal
    "admin",  # the admin key if there is one, else as normal and only from a trusted address
]

# Relayed by policy; every other way is the name of an endpoint in control/.
RELAYED = (
    "pair",  # a prefill and a decode worker, or a plain one
    "plain",  # a plain worker
    "scorer",  # a plain worker or, with none, a prefill worker alone
)


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    methods: tuple[str, ...]
    access: Access
    way: str
    dialect: Dialect


# fmt: off
_TABLE: list[tuple[str, Access, str, Dialect, str]] = [
    # methods       access      way                dialect        paths
    ("POST PUT",    "normal",   "pair",            "generate",    "/generate"),
    ("POST",        "normal",   "pair",            "vertex",      "/vertex_generate"),
    ("POST",        "normal",   "pair",            "chat",        "/v1/chat/completions"),
    ("POST",        "normal",   "pair",            "completions", "/v1/completions"),
    ("POST",        "normal",   "pair",            "responses",   "/v1/responses"),
    ("POST",        "normal",   "pair",            "messages",    "/v1/messages"),
    ("POST",        "normal",   "pair",            "invocations", "/invocations"),
    ("POST PUT",    "normal",   "plain",           "native",      "/encode /classify"),
    ("POST",        "normal",   "plain",           "native",      "/api/chat /api/generate"),
    ("POST",        "normal",   "plain",           "openai",      "/v1/embeddings /v2/embed /v1/classify"),
    ("POST",        "normal",   "plain",           "opaque",      "/v1/audio/transcriptions /generate_from_file"),
    ("POST",        "normal",   "scorer",          "openai",      "/v1/score /v1/decisions /v1/systemone"),
    ("POST PUT",    "normal",   "scorer",          "openai",      "/v1/rerank"),

    ("GET POST",    "normal",   "open_session",    "native",      "/open_session"),
    ("GET POST",    "normal",   "close_session",   "native",      "/close_session"),
    ("GET",         "normal",   "stored_response", "responses",   "/v1/responses/{id}"),
    ("POST",        "normal",   "stored_response", "responses",   "/v1/responses/{id}/cancel"),
    ("GET",         "normal",   "websocket",       "openai",      "/v1/realtime"),

    ("POST",        "normal",   "any_worker",      "openai",      "/tokenize /v1/tokenize /detokenize /v1/detokenize"),
    ("POST",        "normal",   "any_worker",      "messages",    "/v1/messages/count_tokens"),
    ("POST",        "normal",   "any_worker",      "native",      "/parse_function_call /separate_reasoning /api/show"),
    ("GET",         "normal",   "any_worker",      "openai",      "/v1/models /v1/models/{path}"),
    ("GET",         "normal",   "any_worker",      "native",      "/ /api/tags /openapi.json /docs /redoc"
                                                                  " /get_hicache_l3_cache_layout"),
    ("GET",         "optional", "any_worker",      "native",      "/list_external_corpora"),
    ("GET POST",    "admin",    "any_worker",      "native",      "/get_weights_by_name"),
    ("GET",         "normal",   "model_info",      "native",      "/model_info /get_model_info"),

    ("GET",         "open",     "liveness",        "native",      "/health /liveness"),
    ("GET",         "open",     "readiness",       "native",      "/readiness"),
    ("GET",         "open",     "ready",           "native",      "/ready"),
    ("GET",         "normal",   "readiness",       "native",      "/ping"),
    ("GET",         "open",     "health_generate", "native",      "/health_generate"),
    ("GET",         "normal",   "server_info",     "native",      "/server_info /get_server_info"),
    ("GET",         "normal",   "engine_loads",    "native",      "/v1/loads"),
    ("GET",         "normal",   "total_load",      "native",      "/get_load"),
    ("GET",         "normal",   "loads",           "native",      "/get_loads"),
    ("GET",         "normal",   "engine_metrics",  "native",      "/engine_metrics /metrics"),

    ("GET",         "optional", "list_workers",    "native",      "/workers"),
    ("POST",        "admin",    "add_worker",      "native",      "/workers"),
    ("GET",         "optional", "get_worker",      "native",      "/workers/{id}"),
    ("DELETE",      "admin",    "remove_worker",   "native",      "/workers/{id}"),
    ("POST",        "admin",    "readmit_worker",  "native",      "/workers/{id}/readmit"),
    ("GET POST PUT DELETE", "admin", "named_worker", "native",    "/workers/{id}/{path}"),
    ("GET",         "optional", "list_urls",       "native",      "/list_workers"),
    ("POST",        "admin",    "add_url",         "native",      "/add_worker"),
    ("POST",        "admin",    "remove_url",      "native",      "/remove_worker"),
    ("POST",        "admin",    "register",        "native",      "/register"),
    ("POST",        "admin",    "switch_role",     "native",      "/pd_role_switch"),

    ("POST",        "optional", "abort",           "native",      "/abort_request"),
    ("GET POST",    "optional", "flush_cache",     "native",      "/flush_cache"),
    ("GET POST",    "optional", "every_worker",    "native",      "/freeze_gc /set_trace_level"),
    ("POST",        "optional", "every_worker",    "native",      "/hicache/storage-backend/clear"),
    ("GET POST",    "admin",    "every_worker",    "native",      "/start_profile /stop_profile /configure_logging"
                                                                  " /slow_down /start_expert_distribution_record"
                                                                  " /stop_expert_distribution_record"
                                                                  " /dump_expert_distribution_record"),
    ("POST PUT",    "admin",    "every_worker",    "native",      "/set_internal_state"),
    ("POST",        "admin",    "every_worker",    "native",      "/add_external_corpus /remove_external_corpus"),
    ("GET PUT DELETE", "admin", "every_worker",    "native",      "/hicache/storage-backend"),
    ("PUT DELETE",  "admin",    "every_worker",    "native",      "/unified-cache/external-linker"),
    ("GET POST",    "admin",    "check_weights",   "native",      "/weights_checker"),
    ("POST",        "admin",    "load_adapter",    "native",      "/load_lora_adapter"),
    ("POST",        "admin",    "unload_adapter",  "native",      "/unload_lora_adapter"),
    ("POST",        "admin",    "pause",           "native",      "/pause_generation"),
    ("POST",        "admin",    "unpause",         "native",      "/continue_generation"),
    ("GET POST",    "admin",    "release_memory",  "native",      "/release_memory_occupation"),
    ("GET POST",    "admin",    "resume_memory",   "native",      "/resume_memory_occupation"),

    ("POST",        "admin",    "init_group",      "native",      "/init_weights_update_group"),
    ("POST",        "admin",    "destroy_group",   "native",      "/destroy_weights_update_group"),
    ("POST",        "admin",    "begin_update",    "native",      "/begin_weight_update"),
    ("POST",        "admin",    "end_update",      "native",      "/end_weight_update"),
    ("POST",        "admin",    "update_weights",  "native",      "/update_weights_from_distributed"
                                                                  " /update_weights_from_disk"),
    ("POST",        "admin",    "update_version",  "native",      "/update_weight_version"),

    ("POST",        "admin",    "named_only",      "native",      "/update_weights_from_tensor /update_weights_from_ipc"
                                                                  " /load_lora_adapter_from_tensors /scale_elastic_ep"
                                                                  " /plugin_weight_update /checkpoint/prepare"
                                                                  " /checkpoint/restore"
                                                                  " /send_weights_to_remote_instance"
                                                                  " /init_weights_send_group_for_remote_instance"),
    ("GET POST",    "optional", "named_only",      "native",      "/checkpoint/status /is_scaling_elastic_ep"
                                                                  " /remote_instance_transfer_engine_info"
                                                                  " /get_remote_instance_transfer_engine_info"),
]
# fmt: on

ROUTES = [
    Route(path, tuple(methods.split()), access, way, dialect)
    for methods, access, way, dialect, paths in _TABLE
    for path in paths.split()
]
_EXACT = {route.path: [other for other in ROUTES if other.path == route.path] for route in ROUTES}
_PATTERNS = [
    (re.compile(path.replace("{id}", "(?P<id>[^/]+)").replace("{path}", "(?P<path>.+)")), _EXACT.pop(path))
    for path in list(_EXACT)
    if "{" in path
]


def find(path: str) -> tuple[list[Route], dict[str, str]]:
    """The routes at `path`, whatever their methods, and the values of its {placeholders}."""
    plain = unquote(path)
    if routes := _EXACT.get(plain) or _EXACT.get(plain.rstrip("/")):
        return routes, {}
    for pattern, routes in _PATTERNS:
        # A proxy in front of a worker would resolve "..", and so reach a route of another level.
        if (found := pattern.fullmatch(path)) and ".." not in plain.split("/"):
            return routes, {name: unquote(value) for name, value in found.groupdict().items()}
    return [], {}
