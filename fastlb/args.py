"""Every option of the router. The flags and docs/options.md derive from these declarations."""

import argparse
import copy
import dataclasses
import ipaddress
import os
import re
from dataclasses import dataclass
from posixpath import normpath
from typing import Any

from .config import mistake, options_in, read_config
from .foreign_flags import add_peer_flags, is_ignored
from .http.address import Address
from .options import add_flag, checked, declared, option, word
from .policies import ASSIGNMENT_MODES, POLICY_NAMES, Policy, PolicyOptions
from .tenant_args import THE_REST, tenants_of

_LOG_LEVELS = ("debug", "info", "warn", "warning", "error", "critical")
_NEVER_PREFIXED = ("host", "port", "worker_urls")
_SELECTORS = ("selector", "prefill_selector", "decode_selector")
# A trainer may have attributes of these names that mean something else.
_ONLY_PREFIXED = (
    *("prefill_urls", "decode_urls", *_SELECTORS),
    *("state", "state_name", "log_format", "reuse_port", "ignored_flags", "same_weights", "replica_timeout_secs"),
    *("state_format", "config", "given_flags", "tenants", "earlier_api_keys", "cache_salt_key"),
    *("model_aliases", "model_policies"),
)
_POLICY_DEFAULTS = PolicyOptions()
_CACHE_POLICIES = ("cache_aware", "consistent_hashing")  # The second routes as the first does when there is no key.


def _secs(default: float, help: str, low: float = 0.001, **details: Any) -> Any:
    return option(default, help, float, low=low, **details)


def _count(default: int, help: str, low: int = 1, **details: Any) -> Any:
    return option(default, help, int, low=low, **details)


def _key(help: str, env: str, **details: Any) -> Any:
    return option(None, help, env=env, secret=True, live=True, **details)


def _ignored(default: int, reason: str) -> Any:
    return option(default, f"Has no effect: {reason}", int, ignored=reason)


# fmt: off
@dataclass
class RouterArgs:
    """The router's options, under sglang-router's names.

    Trainers build one from their own flags, set attributes on it and pickle it for another process, so nothing is
    checked at construction. A router runs on the copy that `resolved` returns, and never changes the original.
    """

    # Listening
    host: str = option("127.0.0.1", "Address to listen on; :: serves IPv6 and IPv4")
    port: int = option(30000, "Port to listen on; 0 takes a free one", int, low=0, high=65535)
    reuse_port: bool = option(False, "Share the ports with another router, and listen only once ready")
    server_cert_path: str | None = option(None, "Certificate chain (PEM) for serving HTTPS", flag="tls-cert-path")
    server_key_path: str | None = option(None, "Private key (PEM) of that certificate", flag="tls-key-path")
    cors_allowed_origins: list[str] = option([], "Origins whose web pages may call the router, or *")
    shutdown_grace_period_secs: float = _secs(180, "Time that running requests get after SIGTERM", low=0)
    sse_keepalive_secs: float | None = option(
        None, "Send a comment line on a stream that is silent this long; off if left out or 0", float, low=0)

    # Workers
    worker_urls: list[str] = option([], "Plain workers", live=True)
    pd_disaggregation: bool = option(
        False, "Send each request to a prefill and a decode worker; implied if such workers are listed or selected")
    prefill_urls: list[tuple[str, int | None]] = option(
        [], "A prefill worker and its bootstrap port, which is read from the worker if left out or 'none'",
        flag="prefill", repeated="URL PORT", live=True)
    decode_urls: list[str] = option([], "A decode worker", flag="decode", repeated="URL URL", live=True)
    same_weights: list[str] = option([], "Model paths that hold the same weights, so that their workers may be paired")
    worker_startup_timeout_secs: float = _secs(600, "Exit if the listed workers leave the router unready this long")
    worker_startup_check_interval: float = _secs(30, "Longest wait, in seconds, between tries at a worker that is down")
    connect_timeout_secs: float = _secs(5, "Time that opening a connection to a worker may take")
    dp_aware: bool | None = option(
        None, "Route to each data-parallel rank of a worker; by default, where the engine supports it", negatable=True)
    test_external_dp_routing: bool = option(False, "As --dp-aware, and fail a /generate that another rank answered")
    client_cert_path: str | None = option(None, "Certificate chain (PEM) to present to https:// workers")
    client_key_path: str | None = option(None, "Private key (PEM) of that certificate")
    ca_cert_paths: list[str] = option([], "Authorities (PEM) to trust for https:// workers, besides the system's")

    # Several models
    enable_igw: bool = option(False, "Serve several models, each from its own workers; a request's `model` chooses")
    model_aliases: dict[str, str] = option({}, "ALIAS=NAME, another name for a model", flag="model-alias")
    model_policies: dict[str, str] = option({}, "NAME=POLICY, the policy for one model's workers", flag="model-policy")
    model_id_from: str | None = option(
        None, "What names a discovered pod's model: namespace, label:KEY or annotation:KEY")

    # Routing
    policy: str | Policy = option("cache_aware", "How to choose a worker", word, choices=POLICY_NAMES)
    prefill_policy: str | Policy | None = option(None, "--policy for prefill workers", word, choices=POLICY_NAMES)
    decode_policy: str | Policy | None = option(None, "--policy for decode workers", word, choices=POLICY_NAMES)
    mini_lb: bool = option(False, "Use the random policy, as MiniLB does")
    disable_prefill_queue: bool = option(False, "Send each request as it arrives, with no wait for room on a worker")
    memory_hold_secs: float = _secs(
        500, "Longest wait of a cold turn while the workers' caches thrash. 0 turns that hold off", low=0)
    cache_threshold: float = option(
        _POLICY_DEFAULTS.cache_threshold,
        "cache_aware: the cached share of a prompt worth a longer wait for a warm worker",
        float, low=0, high=1, policies=_CACHE_POLICIES)
    balance_abs_threshold: int = _count(
        _POLICY_DEFAULTS.balance_abs_threshold, "cache_aware: balance by load when loads differ by more than this",
        low=0, policies=_CACHE_POLICIES)
    balance_rel_threshold: float = option(
        _POLICY_DEFAULTS.balance_rel_threshold, "cache_aware: ...and by more than this factor",
        float, low=1, policies=_CACHE_POLICIES)
    eviction_interval_secs: float = _secs(
        _POLICY_DEFAULTS.eviction_interval_secs, "cache_aware: least time between sweeps of the prefix index",
        policies=_CACHE_POLICIES)
    max_tree_size: int = _count(
        _POLICY_DEFAULTS.max_tree_size, "cache_aware: bytes of recent prompts remembered per worker",
        policies=_CACHE_POLICIES)
    assignment_mode: str = option(
        _POLICY_DEFAULTS.assignment_mode, "manual: where a new routing key goes",
        word, choices=ASSIGNMENT_MODES, policies=("manual",))
    max_idle_secs: float = _secs(
        _POLICY_DEFAULTS.max_idle_secs, "manual: forget a routing key that is unused this long", policies=("manual",))

    # State
    state: str | None = option(
        None, "File, or redis:// or rediss:// URL, that keeps the fleet's state", env="FASTLB_STATE", secret=True)
    state_name: str = option("default", "The fleet's name in a store that several fleets share")
    replica_timeout_secs: float = _secs(
        300, "Time to wait for a replica that has vanished from Redis, or for Redis itself at the start", low=0)
    state_format: int = option(2, "Newest format to store. 1 lets fastlb 0.2.0 open the state", int, choices=(1, 2))

    # Keys
    api_key: str | None = _key(
        "Key that clients must present. If it is repeated, all are accepted. Workers get the last", "FASTLB_API_KEY",
        gathers=True)
    earlier_api_keys: list[str] = option([], "The keys of --api-key before its last", flag="", secret=True, live=True)
    admin_api_key: str | None = _key("Key for the admin routes", "FASTLB_ADMIN_API_KEY")
    worker_admin_api_key: str | None = _key(
        "The workers' admin key, if it is not --admin-api-key", "FASTLB_WORKER_ADMIN_API_KEY")
    admin_allow: list[str] = option(
        [], "Networks (CIDR) that may use the admin routes while there is no admin key", env="FASTLB_ADMIN_ALLOW",
        live=True)

    # Tenants
    config: str | None = option(None, "TOML file with any of these options, and a table for each tenant")
    tenant_api_key: list[str] = option([], "ID:KEY, a key by which a tenant is known", secret=True, live=True)
    trust_tenant_header: bool = option(False, "Let callers name their tenant in a header, as a gateway does", live=True)
    tenant_header_name: str = option("x-smg-tenant-id", "That header", live=True)
    tenants: dict[str, Any] = option({}, "Each tenant's [table](tenants.md#settings)", flag="", secret=True, live=True)
    cache_salt_key: str | None = _key(
        "Secret behind the tenants' private caches, the same on all replicas", "FASTLB_CACHE_SALT_KEY")

    # Limits
    max_payload_size: int = _count(512 * 2**20, "Largest request body, in bytes", live=True)
    max_buffered_bytes: int = _count(4 * 2**30, "Limit on all buffered request bodies together", live=True)
    max_concurrent_requests: int = _count(-1, "Requests that may run at once; -1 or 0 for no limit", low=-1, live=True)
    rate_limit_tokens_per_second: float | None = option(
        None, "Requests that may start per second", float, low=0, live=True)
    queue_size: int = _count(
        100, "Requests of one class and tenant that may wait for those two limits", low=0, live=True)
    queue_timeout_secs: float = _secs(60, "Longest wait in that queue", live=True)
    request_timeout_secs: float = _secs(1800, "Longest life of a request, streaming included", live=True)
    client_timeout_secs: float = _secs(30, "Longest stall of a client that is sending or being sent to")
    hold_timeout_secs: float = _secs(300, "Longest hold for a weight update or pause, and longest silence of a trainer")
    hold_for_workers: bool = option(False, "Also hold a request that finds no worker, as while the only one restarts")
    stream_processes: int | str = option(
        "auto", "Processes that forward streams on other cores: a number, or auto to start them as load needs",
        or_number=True)

    # Retries
    retry_max_retries: int = _count(5, "Tries per request, the first included", low=0)
    retry_initial_backoff_ms: float = option(50, "Wait before the second try", float, low=0)
    retry_max_backoff_ms: float = option(30000, "Longest wait between tries", float, low=0)
    retry_backoff_multiplier: float = option(1.5, "Growth of that wait with each try", float, low=1)
    retry_jitter_factor: float = option(0.2, "Share by which that wait varies at random", float, low=0, high=1)
    disable_retries: bool = option(False, "Try each request once, on a new connection")
    resume_streams: bool = option(False, "Continue a stream on another worker if its own fails")
    resume_buffer_bytes: int = _count(2**30, "Limit on all that is kept for that; past it, streams are not resumed")
    stream_idle_timeout_secs: float | None = option(
        None, "End or resume a stream that has begun and stalls this long; off if left out or 0", float, low=0)

    # Health checks
    health_check_endpoint: str = option("/health", "Path that is probed")
    health_check_interval_secs: float = _secs(60, "Time between probes of a worker that has no work")
    health_check_timeout_secs: float = _secs(5, "Time that a probe may take")
    health_failure_threshold: int = _count(3, "Failed probes in a row that eject a worker")
    health_success_threshold: int = _count(2, "Good probes in a row that bring it back")
    disable_health_check: bool = option(False, "Send no probes")

    # Circuit breaker
    cb_failure_threshold: int = _count(10, "Failed requests in a row that open a worker's breaker")
    cb_window_duration_secs: float = _secs(120, "Time after which a failure no longer counts")
    cb_timeout_duration_secs: float = _secs(60, "Time until an open breaker lets requests through on trial")
    cb_success_threshold: int = _count(3, "Good requests on trial that close it")
    disable_circuit_breaker: bool = option(False, "Never open a breaker")

    # Kubernetes
    service_discovery: bool = option(False, "Find workers among Kubernetes pods")
    selector: dict[str, str] = option({}, "Labels (KEY=VALUE) of plain workers' pods")
    prefill_selector: dict[str, str] = option({}, "Labels of prefill workers' pods")
    decode_selector: dict[str, str] = option({}, "Labels of decode workers' pods")
    service_discovery_port: int = option(80, "Port that those pods serve on", int, low=1, high=65535)
    service_discovery_namespace: str | None = option(None, "Namespace to look in; all if left out")
    bootstrap_port_annotation: str = option(
        "sglang.ai/bootstrap-port", "Pod annotation that holds a prefill worker's bootstrap port", flag="")
    worker_ports_annotation: str = option(
        "smg.ai/worker-ports", "Pod annotation that lists the ports of its workers, with commas", flag="")

    # gRPC workers
    model_path: str | None = option(None, "Folder or hub name of the model, for the tokenizer of grpc:// workers")
    tokenizer_path: str | None = option(None, "Folder or hub name of the tokenizer, if it is not the model's")
    chat_template: str | None = option(None, "File with a Jinja chat template, if it is not the tokenizer's")

    # Logs and metrics
    log_level: str | None = option(None, "Least level that is logged", word, choices=_LOG_LEVELS, cli_default="info")
    log_format: str = option("text", "Form of the log's lines", word, choices=("text", "json"))
    log_json: bool = option(False, "As --log-format json")
    log_dir: str | None = option(None, "Folder for log files, besides the console")
    request_id_headers: list[str] | None = option(None, "Headers to take the request id from", many=True)
    prometheus_host: str | None = option(None, "Address to serve metrics on", cli_default="127.0.0.1")
    prometheus_port: int | None = option(None, "Port to serve metrics on", int, low=0, high=65535, cli_default=29000)
    prometheus_duration_buckets: list[float] | None = option(None, "Histogram bounds, in seconds", float, many=True)
    enable_trace: bool = option(False, "Send OpenTelemetry traces")
    otlp_traces_endpoint: str = option("localhost:4317", "Their OTLP collector, unless OTEL_* variables name one")

    # These only tune sglang-router's internals, and have its defaults.
    bucket_adjust_interval_secs: int = _ignored(5, "fastlb has no bucket policy")
    tokenizer_cache_enable_l0: bool = _ignored(False, "fastlb has no tokenizer cache")
    tokenizer_cache_l0_max_entries: int = _ignored(10000, "fastlb has no tokenizer cache")
    tokenizer_cache_enable_l1: bool = _ignored(False, "fastlb has no tokenizer cache")
    tokenizer_cache_l1_max_memory: int = _ignored(50 * 2**20, "fastlb has no tokenizer cache")
    ignored_flags: list[str] = option([], "The peers' other tuning flags that were given, for the log", flag="")
    given_flags: list[str] = option([], "Flags that win over --config even where they have their default", flag="")
    # fmt: on

    @staticmethod
    def add_cli_args(
        parser: argparse.ArgumentParser, use_router_prefix: bool = False, exclude_host_port: bool = False
    ) -> None:
        """Add the router's flags to `parser`, as --router-... with `use_router_prefix`."""
        defaults = RouterArgs()
        for name, flag, spec in declared(RouterArgs):
            if flag and not (exclude_host_port and name in ("host", "port")):
                prefix = "router-" if use_router_prefix and name not in _NEVER_PREFIXED else ""
                add_flag(parser, prefix, flag, spec, getattr(defaults, name))
        if use_router_prefix:  # Trainers parse in several passes, each of which skips the flags that it does not know.
            add_peer_flags(parser, "router-", RouterArgs)

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace, use_router_prefix: bool = False) -> "RouterArgs":
        """Take each field from its prefixed attribute or, if there is none, from the plain one."""
        given, prefix, values = vars(args), "router_" if use_router_prefix else "", {}
        for name, flag, _ in declared(cls):
            attribute = flag.replace("-", "_") or name
            value = given.get(prefix + attribute, None if name in _ONLY_PREFIXED else given.get(attribute))
            if value is not None:
                values[name] = value
        values["prefill_urls"] = [_prefill(*entry) for entry in values.get("prefill_urls", ())]
        values["decode_urls"] = [url for entry in values.get("decode_urls", ()) for url in entry]
        for name in _SELECTORS:
            values[name] = _pairs("a selector is KEY=VALUE", _words(values.get(name, ())))
        values["model_aliases"] = _pairs("--model-alias takes ALIAS=NAME", values.get("model_aliases", ()))
        values["model_policies"] = _pairs("--model-policy takes NAME=POLICY", values.get("model_policies", ()))
        return cls(**values)

    def resolved(self, config_text: str | None = None) -> "RouterArgs":
        """Return a checked copy, with the values of the config file and the environment filled in. Raises ValueError.

        `config_text` is the content of that file, if the caller has read it.
        """
        if not self.config:
            return self._checked()
        text = read_config(self.config) if config_text is None else config_text
        try:
            return self._over(options_in(text, RouterArgs))._checked()
        except ValueError as error:
            raise mistake(self.config, error) from None

    def _over(self, values: dict[str, Any]) -> "RouterArgs":
        """A copy in which these values stand for the options that were not given."""
        args, defaults = copy.copy(self), RouterArgs()
        for name, flag, spec in declared(self):
            is_default = getattr(self, name) in (getattr(defaults, name), spec.cli_default)
            if name in values and is_default and flag not in self.given_flags:
                setattr(args, name, values[name])
        args.ignored_flags = [*self.ignored_flags, *values["ignored_flags"]]
        return args

    def update(self, newer: "RouterArgs") -> list[str]:
        """Take the options that a running router can change. Returns the flags of the others that differ."""
        for name, _, spec in declared(self):
            if spec.live:
                setattr(self, name, getattr(newer, name))
        return [flag or name for name, flag, _ in declared(self) if getattr(self, name) != getattr(newer, name)]

    def _checked(self) -> "RouterArgs":
        args = dataclasses.replace(self)
        added = {name: name.replace("_", "-") for name in vars(self) if name not in vars(args)}
        if unknown := [name for name, flag in added.items() if not is_ignored(flag, getattr(self, name))]:
            raise ValueError(f"fastlb has no option {', '.join(sorted(unknown))}")
        for name, flag, spec in declared(self):
            value = getattr(self, name)
            if spec.env and not value:
                value = os.environ.get(spec.env) or value
            setattr(args, name, checked(flag, spec, value))
        args._settle_keys()
        args.admin_allow = [_network(text) for text in _words(args.admin_allow)]
        args.cors_allowed_origins = [origin.lower().rstrip("/") for origin in _words(args.cors_allowed_origins)]
        args.same_weights = [normpath(path) for path in _words(args.same_weights)]
        args.worker_urls = [_url("worker-urls", url) for url in _words(args.worker_urls)]
        args.decode_urls = [_url("decode", url) for url in _words(args.decode_urls)]
        prefills = [_prefill(*(each.split() or [""]) if isinstance(each, str) else each) for each in args.prefill_urls]
        args.prefill_urls = [(_url("prefill", url), port) for url, port in prefills]
        args.health_check_endpoint = "/" + args.health_check_endpoint.strip().lstrip("/")
        args.stream_processes = _stream_processes(args.stream_processes)
        args.ignored_flags = list(dict.fromkeys([*args.ignored_flags, *added.values()]))
        for name in (*_SELECTORS, "model_aliases", "model_policies"):
            if odd := [key for key, value in getattr(args, name).items() if not isinstance(value, str)]:
                raise ValueError(f"{name}.{odd[0]} must be a string; put quotes around it, and around a key with a dot")
        args._settle_models()
        if args.prefill_urls or args.decode_urls or args.prefill_selector or args.decode_selector:
            args.pd_disaggregation = True
        args.state = str(args.state or "").strip() or None
        args.sse_keepalive_secs = args.sse_keepalive_secs or None
        if args.test_external_dp_routing:
            args.dp_aware = True
        if args.log_json:
            args.log_format = "json"
        if args.mini_lb:
            args.policy, args.prefill_policy, args.decode_policy = "random", None, None
        args._check_combinations()
        return args

    def _settle_keys(self) -> None:
        given = [*self.earlier_api_keys, *(self.api_key if isinstance(self.api_key, list) else [self.api_key])]
        keys = [key for each in given if (key := _stripped("api_key", each))]
        self.earlier_api_keys, self.api_key = keys[:-1], keys[-1] if keys else None
        for name in ("admin_api_key", "worker_admin_api_key", "cache_salt_key"):
            setattr(self, name, _stripped(name, getattr(self, name)))
        pairs = [self.tenant_api_key] if isinstance(self.tenant_api_key, str) else self.tenant_api_key
        self.tenants, self.tenant_api_key = tenants_of(self.tenants, pairs, self.own_keys), []
        self.tenant_header_name = self.tenant_header_name.strip().lower()
        if not re.fullmatch(r"[\w.-]+", self.tenant_header_name, re.ASCII):
            raise ValueError(f"--tenant-header-name must be a header's name, not {self.tenant_header_name!r}")
        for name, tenant in self.tenants.items():
            if tenant.private_cache and not self.cache_salt_key:
                raise ValueError(f"tenants.{name}.private_cache needs --cache-salt-key, a secret of your choice")

    def _settle_models(self) -> None:
        self.model_aliases = {alias.strip(): name.strip() for alias, name in self.model_aliases.items()}
        for alias, name in self.model_aliases.items():
            if not (alias and name) or name in self.model_aliases:
                raise ValueError(f"--model-alias {alias}={name} must lead to a model, and not to an alias")
        self.model_policies = {name.strip(): word(policy) for name, policy in self.model_policies.items()}
        for policy in self.model_policies.values():
            if policy not in POLICY_NAMES:
                raise ValueError(f"--model-policy takes one of {', '.join(POLICY_NAMES)}, not {policy!r}")
        if self.model_id_from:
            source, _, key = (part.strip() for part in self.model_id_from.partition(":"))
            if (word(source), bool(key)) not in (("namespace", False), ("label", True), ("annotation", True)):
                raise ValueError(f"--model-id-from takes namespace, label:KEY or annotation:KEY, not {source!r}")
            self.model_id_from = f"{word(source)}:{key}".rstrip(":")
        if self.enable_igw and self.state and self.state_format == 1:
            raise ValueError("--enable-igw needs --state-format 2, in which records name their model")

    @property
    def own_keys(self) -> list[str]:
        """The keys that are no tenant's."""
        keys = (*self.earlier_api_keys, self.api_key, self.admin_api_key, self.worker_admin_api_key)
        return [key for key in keys if key]

    @property
    def has_tenants(self) -> bool:
        return bool(self.tenants) or self.trust_tenant_header

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key) or any(tenant.keys for tenant in self.tenants.values())

    @property
    def retries_enabled(self) -> bool:
        return not self.disable_retries and self.retry_max_retries > 1

    def notices(self) -> list[str]:
        """Return a sentence for each option that was changed from its default but has no effect, or looks wrong.

        Call it on the result of `resolved`, which has settled the policies.
        """
        defaults, notices = RouterArgs(), []
        in_use = (self.policy, self.prefill_policy, self.decode_policy, *self.model_policies.values())
        for name, flag, spec in declared(self):
            reason = spec.ignored
            if spec.policies and not any(policy in spec.policies for policy in in_use):
                reason = f"it needs the {' or '.join(spec.policies)} policy"
            if reason and getattr(self, name) != getattr(defaults, name):
                notices.append(f"--{flag} has no effect: {reason}")
        notices += [f"--{flag} has no effect: it tunes another router's internals" for flag in self.ignored_flags]
        for_models = {"alias": self.model_aliases, "policy": self.model_policies, "id-from": self.model_id_from}
        unused = [flag for flag, value in for_models.items() if value and not self.enable_igw]
        notices += [f"--model-{flag} has no effect: it needs --enable-igw" for flag in unused]
        if self.enable_igw and self.model_id_from and not self.service_discovery:
            notices.append("--model-id-from has no effect: it needs --service-discovery")
        if self.resume_streams and not self.retries_enabled:
            notices.append("--resume-streams has no effect: it needs retries")
        if not self.resume_streams and self.resume_buffer_bytes != defaults.resume_buffer_bytes:
            notices.append("--resume-buffer-bytes has no effect: it needs --resume-streams")
        if not self.trust_tenant_header:
            keyless = [name for name, tenant in self.tenants.items() if not tenant.keys and name != THE_REST]
            notices += [f"tenants.{name} has no effect: it needs keys, or --trust-tenant-header" for name in keyless]
            if self.tenant_header_name != defaults.tenant_header_name:
                notices.append("--tenant-header-name has no effect: it needs --trust-tenant-header")
        if self.needs_key and not (self.api_key or self.admin_api_key):
            notices.append("Only tenants have keys, so nobody can call the admin routes: set --admin-api-key")
        for url in (*self.worker_urls, *self.decode_urls, *(url for url, _ in self.prefill_urls)):
            if url.endswith("/v1"):
                notices.append(f"{url} ends in /v1, so chats go to {url}/v1/chat/completions: is that meant?")
        return notices

    def _check_combinations(self) -> None:
        if bool(self.selector or self.prefill_selector or self.decode_selector) != self.service_discovery:
            raise ValueError("--service-discovery goes with --selector, --prefill-selector or --decode-selector")
        if self.server_key_path and not self.server_cert_path:
            raise ValueError("--tls-key-path needs --tls-cert-path")
        if self.client_key_path and not self.client_cert_path:
            raise ValueError("--client-key-path needs --client-cert-path")
        roles = [set(self.worker_urls), set(self.decode_urls), {url for url, _ in self.prefill_urls}]
        if twice := roles[0] & roles[1] | roles[0] & roles[2] | roles[1] & roles[2]:
            raise ValueError(f"{min(twice)} is listed in two roles")


def _words(values: str | list[str]) -> list[str]:
    return (values if isinstance(values, str) else " ".join(values)).replace(",", " ").split()


def _url(flag: str, text: str) -> str:
    try:
        return str(Address.parse(text))
    except ValueError as error:
        raise ValueError(f"--{flag}: {error}") from None


def _stripped(name: str, key: str | None) -> str | None:
    key = (key or "").strip()
    if not key.isprintable():
        raise ValueError(f"--{name.replace('_', '-')} holds a line break or another control character")
    return key or None


def _stream_processes(value: int | str) -> int | str:
    text = word(str(value))
    if text != "auto" and not text.isdecimal():
        raise ValueError(f"--stream-processes takes a number or auto, not {value!r}")
    return text if text == "auto" else int(text)


def _network(text: str) -> str:
    try:
        return str(ipaddress.ip_network(text, strict=False))
    except ValueError:
        raise ValueError(f"--admin-allow takes networks such as 10.0.0.0/8, not {text!r}") from None


def _prefill(url: str, port: str | int | None = None, *more: str) -> tuple[str, int | None]:
    if more:
        raise ValueError(f"--prefill takes one URL and one port, not also {more[0]!r}: repeat the flag")
    if port is None or word(str(port)) == "none":
        return url, None
    if not (str(port).strip().isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"the bootstrap port of --prefill {url} must be a port number or 'none', not {port!r}")
    return url, int(port)


def _pairs(rule: str, items: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        key, equals, value = (part.strip() for part in item.replace("==", "=", 1).partition("="))
        if not (key and equals):  # Dropping a selector's item would select more pods than were meant.
            raise ValueError(f"{rule}, not {key + equals!r}")
        if pairs.setdefault(key, value) != value:
            raise ValueError(f"{rule}, with one value for {key!r}")
    return pairs
