"""The flags of sglang-router and smg that are not fastlb's own, and what becomes of each."""

import argparse
from collections.abc import Sequence
from typing import Any

from .options import declared, word

# These only tune a peer's internals, so they are accepted, and the log says that they have no effect.
_TUNING = """
    block-size cache-boundaries cache-index cache-ttl-secs kv-index overlap-decay selection-policy
    selection-temperature selection-accounting-ttl-ms balance-token-usage-threshold overload-token-usage-threshold
    prefix-token-count prefix-hash-load-factor prefix-hash-balance-abs-threshold power-of-two-load-metric
    least-load-kv-pressure-weight least-load-default-throughput least-load-mean-prefill-tokens
    least-load-max-waiting-requests load-monitor-interval disable-load-monitoring dp-minimum-tokens-scheduler
    routing-key-override sticky-sessions routing-key-headers engine-metrics
    worker-overload-protection disable-worker-overload-protection worker-overload-waiting-requests
    worker-overload-token-usage worker-stall-secs worker-wedge-secs worker-stale-secs worker-startup-delay
    worker-warmup-secs worker-warmup-share worker-warmup-blocks worker-warmup-thin-ratio worker-warmup-divert-every
    remove-unhealthy-workers no-remove-unhealthy-workers worker-auto-recovery no-worker-auto-recovery drain-settle-secs
    pd-admission-wait-secs prefill-max-inflight-requests-per-worker prefill-queue-size prefill-queue-timeout-secs
    upstream-http2 upstream-pool-idle-timeout-secs header-read-timeout-secs idle-connection-timeout-secs
    stream-body-stall-timeout-secs max-buffered-request-bytes max-background-responses
    job-queue-capacity job-queue-concurrency runtime-worker-threads jemalloc-prof-dir
    disable-tokenizer-autoload tokenizer-cache-l0-max-memory kv-connector-annotation kv-engine-id-annotation
    history-memory-max-responses history-memory-max-items history-memory-retention-secs disable-audit-logging
    multimodal-tensor-transport multimodal-shm-min-bytes multimodal-max-inflight-bytes mm-processing mm-pixel-cache-mb
    mm-pixel-rdma rdma-listen-ip rdma-slot-ttl-s log-mm-timing
    priority-scheduler-enabled priority-scheduler-tenant-metric-top-n
""".split()  # noqa: SIM905

# To ignore one of these would change answers, access or what is recorded.
_REFUSED = """
    backend runtime zmq-engine-count parser reasoning-parser tool-call-parser
    epd-disaggregation encode encode-policy encode-selector health-check-port worker-overload-shed
    discovery-provider discovery-file discovery-check-interval-secs enable-rl rl-control-timeout-secs
    rl-fanout-concurrency mcp-config-path enable-wasm storage-hook-wasm-path storage-context-headers
    webrtc-bind-addr webrtc-stun-server mm-per-request-image-limit mm-allowed-media-domains mm-allow-private-media-hosts
    history-backend schema-config oracle-wallet-path oracle-tns-alias oracle-connect-descriptor oracle-dsn
    oracle-username oracle-user oracle-password oracle-external-auth oracle-pool-min oracle-pool-max
    oracle-pool-timeout-secs postgres-db-url postgres-pool-max postgres-pool-max-size postgres-op-timeout-secs
    redis-url redis-pool-max redis-pool-max-size redis-retention-days redis-op-timeout-secs
    control-plane-api-keys control-plane-audit-enabled jwt-issuer jwt-audience jwt-jwks-uri jwt-role-mapping
    jwt-role-claim enable-mesh mesh-server-name mesh-host mesh-advertise-host mesh-port
    mesh-peer-urls mesh-tls-ca-cert mesh-tls-cert mesh-tls-key router-selector
""".split()  # noqa: SIM905

# These are refused too, but the same can be said in the file of --config.
_TOKEN_LIMITS = "give each [tenants.NAME] its tokens_per_minute and max_concurrent_requests"
_IN_THE_CONFIG = {
    "tenant-rate-limit-enabled": _TOKEN_LIMITS,
    "tenant-rate-limit-config": _TOKEN_LIMITS,
    "priority-scheduler-config": "give each [tenants.NAME] its max_class; the classes themselves need no settings",
    "priority-scheduler-default-max-class": 'set max_class under [tenants."*"]',
}

# With one of these values, a refused flag asks for nothing that fastlb lacks, and is treated as a tuning flag.
_HARMLESS = {
    "backend": ("sglang",),
    "runtime": ("sglang",),
    "history-backend": ("memory", "none"),
    "parser": ("legacy",),
}

# These are smg's second names for flags that fastlb has too.
_ALIASES = {
    "model": "model_path",
    "cache-match-threshold": "cache_threshold",
    "spill-abs-threshold": "balance_abs_threshold",
    "spill-rel-threshold": "balance_rel_threshold",
    "sticky-key-idle-secs": "max_idle_secs",
}
# sglang-router takes these abbreviations of two switches. Beside smg's flags they would be ambiguous.
_SHORT_SWITCHES = {"pd": "pd_disaggregation", "dp": "dp_aware"}


def is_ignored(flag: str, value: object) -> bool:
    return flag in _TUNING or str(value).strip().lower() in _HARMLESS.get(flag, ())


def is_refused(flag: str) -> bool:
    return flag in _REFUSED or flag in _IN_THE_CONFIG


class _PeerFlag(argparse.Action):
    """Notes a flag that has no effect, and fails on any other, which a parser that skips unknown flags would drop."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, *_: Any) -> None:
        if not is_ignored(self.const, " ".join(values)):
            parser.error(lacks(self.option_strings))
        setattr(namespace, self.dest, [*getattr(namespace, self.dest, ()), self.const])


def add_peer_flags(parser: argparse.ArgumentParser, prefix: str, options: type) -> None:
    """Add the aliases of `options`, the tuning flags, whose names go to `ignored_flags`, and the refused flags."""

    def add(flag: str, name: str, **how: Any) -> None:
        dest, hidden = prefix.replace("-", "_") + name, argparse.SUPPRESS
        parser.add_argument(f"--{prefix}{flag}", dest=dest, default=hidden, help=hidden, **how)

    specs = {name: spec for name, _, spec in declared(options)}
    for flag, name in _ALIASES.items():
        add(flag, name, type=specs[name].parse)
    for flag, name in _SHORT_SWITCHES.items():
        add(flag, name, action="store_true")
    for flag in (*_TUNING, *_REFUSED, *_IN_THE_CONFIG):
        add(flag, "ignored_flags", action=_PeerFlag, nargs="*", const=flag)


def lacks(flags: Sequence[str]) -> str:
    if way := _IN_THE_CONFIG.get(word(flags[0].lstrip("-")).replace("_", "-").removeprefix("router-")):
        return f"fastlb has no {flags[0]}: in the TOML file of --config, {way} (see docs/tenants.md)"
    return f"fastlb has no {', '.join(flags)}; docs/migration.md lists what it lacks of sglang-router and smg"
