"""Every route: its methods, who may call it, and how it is served."""

import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote

# Each of these names a class in dialects.py.
DialectName = Literal[
    "generate", "vertex", "chat", "completions", "responses", "messages", "invocations", "openai", "sglang", "opaque"
]

Access = Literal[
    "open",
    "normal",  # The caller needs the API key, if there is one.
    "optional",  # The caller needs the admin key if there is one, and otherwise what "normal" needs.
    "admin",  # This is "optional", except that with no admin key the caller's address must be trusted too.
]

# The relay serves these handlers. Every other handler is a method in control/.
RELAYED = (
    "pair",  # A prefill and a decode worker serve the route together, or a plain worker does.
    "plain",  # Only a plain worker serves it.
    "scorer",  # A plain worker serves it or, if there is none, a prefill worker alone.
)
# Of the "normal" routes, a tenant may call those of these handlers. The others tell of single workers.
_FOR_TENANTS = (
    *RELAYED,
    *("open_session", "close_session", "stored_response", "websocket"),
    *("any_worker", "models", "model_info", "readiness", "total_load"),
)


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    methods: tuple[str, ...]
    access: Access
    handler: str
    dialect: DialectName

    @property
    def is_for_tenants(self) -> bool:
        return (
            self.access == "open"
            or self.handler == "abort"
            or (self.access == "normal" and self.handler in _FOR_TENANTS)
        )


# fmt: off
_TABLE: list[tuple[str, Access, str, DialectName, str]] = [
    # methods       access      handler            dialect        paths
    ("POST PUT",    "normal",   "pair",            "generate",    "/generate"),
    ("POST",        "normal",   "pair",            "vertex",      "/vertex_generate"),
    ("POST",        "normal",   "pair",            "chat",        "/v1/chat/completions"),
    ("POST",        "normal",   "pair",            "completions", "/v1/completions"),
    ("POST",        "normal",   "pair",            "responses",   "/v1/responses"),
    ("POST",        "normal",   "pair",            "messages",    "/v1/messages"),
    ("POST",        "normal",   "pair",            "invocations", "/invocations"),
    ("POST PUT",    "normal",   "plain",           "sglang",      "/encode /classify"),
    ("POST",        "normal",   "plain",           "sglang",      "/api/chat /api/generate"),
    ("POST",        "normal",   "plain",           "openai",      "/v1/embeddings /v2/embed /v1/classify"),
    ("POST",        "normal",   "plain",           "opaque",      "/v1/audio/transcriptions /generate_from_file"),
    ("POST",        "normal",   "scorer",          "openai",      "/v1/score /v1/decisions /v1/systemone"),
    ("POST PUT",    "normal",   "scorer",          "openai",      "/v1/rerank"),

    ("GET POST",    "normal",   "open_session",    "sglang",      "/open_session"),
    ("GET POST",    "normal",   "close_session",   "sglang",      "/close_session"),
    ("GET",         "normal",   "stored_response", "responses",   "/v1/responses/{id}"),
    ("POST",        "normal",   "stored_response", "responses",   "/v1/responses/{id}/cancel"),
    ("GET",         "normal",   "websocket",       "openai",      "/v1/realtime"),

    ("POST",        "normal",   "any_worker",      "openai",      "/tokenize /v1/tokenize /detokenize /v1/detokenize"),
    ("POST",        "normal",   "any_worker",      "messages",    "/v1/messages/count_tokens"),
    ("POST",        "normal",   "any_worker",      "sglang",      "/parse_function_call /separate_reasoning /api/show"),
    ("GET",         "normal",   "models",          "openai",      "/v1/models /v1/models/{path}"),
    ("GET",         "normal",   "any_worker",      "sglang",      "/ /api/tags /openapi.json /docs /redoc"
                                                                  " /get_hicache_l3_cache_layout"),
    ("GET",         "optional", "any_worker",      "sglang",      "/list_external_corpora"),
    ("GET POST",    "admin",    "any_worker",      "sglang",      "/get_weights_by_name"),
    ("GET",         "normal",   "model_info",      "sglang",      "/model_info /get_model_info"),

    ("GET",         "open",     "liveness",        "sglang",      "/health /liveness"),
    ("GET",         "open",     "readiness",       "sglang",      "/readiness"),
    ("GET",         "open",     "ready",           "sglang",      "/ready"),
    ("GET",         "normal",   "readiness",       "sglang",      "/ping"),
    ("GET",         "open",     "health_generate", "sglang",      "/health_generate"),
    ("GET",         "normal",   "server_info",     "sglang",      "/server_info /get_server_info"),
    ("GET",         "normal",   "engine_loads",    "sglang",      "/v1/loads"),
    ("GET",         "normal",   "total_load",      "sglang",      "/get_load"),
    ("GET",         "normal",   "loads",           "sglang",      "/get_loads"),
    ("GET",         "normal",   "engine_metrics",  "sglang",      "/engine_metrics /metrics"),

    ("GET",         "optional", "status",          "sglang",      "/status"),
    ("GET",         "optional", "list_workers",    "sglang",      "/workers"),
    ("POST",        "admin",    "add_worker",      "sglang",      "/workers"),
    ("GET",         "optional", "get_worker",      "sglang",      "/workers/{id}"),
    ("DELETE",      "admin",    "remove_worker",   "sglang",      "/workers/{id}"),
    ("POST",        "admin",    "readmit_worker",  "sglang",      "/workers/{id}/readmit"),
    ("POST",        "admin",    "cordon_worker",   "sglang",      "/workers/{id}/cordon"),
    ("POST",        "admin",    "uncordon_worker", "sglang",      "/workers/{id}/uncordon"),
    ("GET POST PUT DELETE", "admin", "named_worker", "sglang",    "/workers/{id}/{path}"),
    ("GET",         "optional", "list_urls",       "sglang",      "/list_workers"),
    ("POST",        "admin",    "add_url",         "sglang",      "/add_worker"),
    ("POST",        "admin",    "remove_url",      "sglang",      "/remove_worker"),
    ("POST",        "admin",    "register",        "sglang",      "/register"),
    ("POST",        "admin",    "switch_role",     "sglang",      "/pd_role_switch"),

    ("POST",        "optional", "abort",           "sglang",      "/abort_request"),
    ("GET POST",    "optional", "flush_cache",     "sglang",      "/flush_cache"),
    ("GET POST",    "optional", "every_worker",    "sglang",      "/freeze_gc /set_trace_level"),
    ("POST",        "optional", "every_worker",    "sglang",      "/hicache/storage-backend/clear"),
    ("GET POST",    "admin",    "every_worker",    "sglang",      "/start_profile /stop_profile /configure_logging"
                                                                  " /slow_down /start_expert_distribution_record"
                                                                  " /stop_expert_distribution_record"
                                                                  " /dump_expert_distribution_record"),
    ("POST PUT",    "admin",    "every_worker",    "sglang",      "/set_internal_state"),
    ("POST",        "admin",    "every_worker",    "sglang",      "/add_external_corpus /remove_external_corpus"),
    ("GET PUT DELETE", "admin", "every_worker",    "sglang",      "/hicache/storage-backend"),
    ("PUT DELETE",  "admin",    "every_worker",    "sglang",      "/unified-cache/external-linker"),
    ("GET POST",    "admin",    "check_weights",   "sglang",      "/weights_checker"),
    ("POST",        "admin",    "load_adapter",    "sglang",      "/load_lora_adapter"),
    ("POST",        "admin",    "unload_adapter",  "sglang",      "/unload_lora_adapter"),
    ("POST",        "admin",    "pause",           "sglang",      "/pause_generation"),
    ("POST",        "admin",    "unpause",         "sglang",      "/continue_generation"),
    ("GET POST",    "admin",    "release_memory",  "sglang",      "/release_memory_occupation"),
    ("GET POST",    "admin",    "resume_memory",   "sglang",      "/resume_memory_occupation"),

    ("POST",        "admin",    "init_group",      "sglang",      "/init_weights_update_group"),
    ("POST",        "admin",    "destroy_group",   "sglang",      "/destroy_weights_update_group"),
    ("POST",        "admin",    "begin_update",    "sglang",      "/begin_weight_update"),
    ("POST",        "admin",    "end_update",      "sglang",      "/end_weight_update"),
    ("POST",        "admin",    "update_weights",  "sglang",      "/update_weights_from_distributed"
                                                                  " /update_weights_from_disk"),
    ("POST",        "admin",    "update_version",  "sglang",      "/update_weight_version"),

    ("POST",        "admin",    "named_only",      "sglang",      "/update_weights_from_tensor /update_weights_from_ipc"
                                                                  " /load_lora_adapter_from_tensors /scale_elastic_ep"
                                                                  " /plugin_weight_update /checkpoint/prepare"
                                                                  " /checkpoint/restore"
                                                                  " /send_weights_to_remote_instance"
                                                                  " /init_weights_send_group_for_remote_instance"),
    ("GET POST",    "optional", "named_only",      "sglang",      "/checkpoint/status /is_scaling_elastic_ep"
                                                                  " /remote_instance_transfer_engine_info"
                                                                  " /get_remote_instance_transfer_engine_info"),
]
# fmt: on

ROUTES = [
    Route(path, tuple(methods.split()), access, handler, dialect)
    for methods, access, handler, dialect, paths in _TABLE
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
    plain = unquote(path) if "%" in path else path
    if routes := _EXACT.get(plain) or _EXACT.get(plain.rstrip("/")):
        return routes, {}
    for pattern, routes in _PATTERNS:
        # A proxy in front of a worker would resolve "..", and so reach a route of another level.
        if (found := pattern.fullmatch(path)) and ".." not in plain.split("/"):
            return routes, {name: unquote(value) for name, value in found.groupdict().items()}
    return [], {}
